"""The CUDA backend. Its ops record launches of the kernels in `kernels/`; a program replays them."""

from mamba_rt.cuda.ops.layers import Layers
from mamba_rt.cuda.ops.mamba2 import Mamba2
from mamba_rt.cuda.ops.mamba3 import Mamba3
from mamba_rt.cuda.ops.optim import Optim


class CudaBackend(Mamba3, Layers, Mamba2, Optim):
    pass
