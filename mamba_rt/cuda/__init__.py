"""The CUDA backend. Its ops record launches of the kernels in `kernels/`; a program replays them."""

from mamba_rt.cuda.ops.attention import Attention
from mamba_rt.cuda.ops.bags import Bags
from mamba_rt.cuda.ops.block_codes import BlockCodes
from mamba_rt.cuda.ops.compressed import Compressed
from mamba_rt.cuda.ops.layers import Layers
from mamba_rt.cuda.ops.mamba1 import Mamba1
from mamba_rt.cuda.ops.mamba2 import Mamba2
from mamba_rt.cuda.ops.mamba3 import Mamba3
from mamba_rt.cuda.ops.memories import Memories
from mamba_rt.cuda.ops.optim import Optim
from mamba_rt.cuda.ops.products import Products
from mamba_rt.cuda.ops.projections import Projections
from mamba_rt.cuda.ops.quantized import QuantizedLinear
from mamba_rt.cuda.ops.rho import Rho
from mamba_rt.cuda.ops.sampling import Sampling
from mamba_rt.cuda.ops.scans import Scans
from mamba_rt.cuda.ops.scores import Scores


class _Operators(Products, Compressed, Bags, Scans, Rho, Projections, Memories, Scores, BlockCodes):
    """What the operator library and the Dragon add to the Mambas' ops."""


class CudaBackend(_Operators, QuantizedLinear, Mamba3, Mamba1, Attention, Layers, Mamba2, Optim, Sampling):
    pass
