import numpy as np

from mamba_rt.backends.cuda.launch.eager import Strided
from mamba_rt.backends.interface.eager import dense_strides
from mamba_rt.backends.interface.extras.scans import StateUpdate
from mamba_rt.backends.interface.mamba3 import Mamba3Scan, Mamba3Shape
from mamba_rt.backends.interface.runtime import Batch, Parameter


def record(backend):
    """Only what the operators add. The scans' own kernels are the models'."""
    ops, shape = backend("bf16"), Mamba3Shape(24, 64, 1, 128, 4, 32, mimo=True)
    scan = Mamba3Scan(shape, 1e-5, 1e-4, True, *[Parameter(ops.zeros((24, 4 * 64), np.float32))] * 10)
    resets, state = ops.zeros((16, 2048), bool), ops.zeros((16, sum(shape.state_widths)), np.float32)
    ops.compile(
        lambda: ops.last_document(
            state[:, : 3 * 1536], 1536, Batch(ops.count_positions(resets, (16, 2048), 0), "train")
        )
    )
    ops.compile(lambda: ops.mamba3_carry(scan, ops.mamba3_plain(scan, state)))

    def array(*shape):
        return Strided(shape, dense_strides(shape), ops.dtype, 0)

    x, keys, weights = array(16, 24, 64), array(16, 1, 128), array(24, 64)
    update = StateUpdate(array(16, 24, 64, 128), x, x, array(24, 64, 128), keys, keys, weights, x, weights, None)
    ops.compile(lambda: (ops.transposed(array(32, 768, 3136)), ops.state_update(update, softplus=True)))
