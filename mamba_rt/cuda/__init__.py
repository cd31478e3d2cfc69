"""The CUDA backend. Its ops record launches of the kernels in `kernels/`; a program replays them."""

from mamba_rt.cuda.ops.attention import Attention
from mamba_rt.cuda.ops.layers import Layers
from mamba_rt.cuda.ops.mamba1 import Mamba1
from mamba_rt.cuda.ops.mamba2 import Mamba2
from mamba_rt.cuda.ops.mamba3 import Mamba3
from mamba_rt.cuda.ops.optim import Optim
from mamba_rt.cuda.ops.quantized import QuantizedLinear
from mamba_rt.cuda.ops.sampling import Sampling


class CudaBackend(QuantizedLinear, Mamba3, Mamba1, Attention, Layers, Mamba2, Optim, Sampling):
    pass
