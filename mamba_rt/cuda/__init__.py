"""The CUDA backend. Its ops record launches of the kernels in `kernels/`; a program replays them."""

from mamba_rt.cuda.ops.layers import Layers
from mamba_rt.cuda.ops.mamba1 import Mamba1
from mamba_rt.cuda.ops.mamba2 import Mamba2
from mamba_rt.cuda.ops.optim import Optim


class CudaBackend(Mamba1, Layers, Mamba2, Optim):
    pass
