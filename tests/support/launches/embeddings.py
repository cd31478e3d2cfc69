import numpy as np

from mamba_rt.backends.cuda.launch.eager import Strided
from mamba_rt.backends.interface.extras.bags import Bagging


def record(backend):
    ops = backend("bf16")
    table, d_out = (Strided((rows, 768), (768, 1), ops.dtype, 0) for rows in (50277, 4096))
    indices, offsets = ops.zeros((131072,), np.int64), ops.zeros((4096,), np.int64)
    lookups, means = Bagging(indices, None, 50277, -1, "sum"), Bagging(indices, offsets, 50277, -1, "mean")
    ops.compile(lambda: (ops.pool_bags(table, lookups), ops.pool_bags(table, means)))
    ops.compile(lambda: ops.pool_bags_backward(d_out, means, None))
