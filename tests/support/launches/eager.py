import numpy as np

from mamba_rt.backends.cuda.launch.eager import Strided


def record(backend):
    ops, transposed = backend("bf16"), Strided((4, 64, 8, 32), (16384, 32, 2048, 1), np.dtype(np.float16), 0)
    ops.compile(lambda: (ops.matrix(transposed, 2), ops.blank((100,), np.float32)))
