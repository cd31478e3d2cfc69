"""The NumPy backend: the reference, in f32 or f64. Its tensors are plain arrays."""

from mamba_rt.cpu.attention import Attention
from mamba_rt.cpu.bags import Bags
from mamba_rt.cpu.block_codes import BlockCodes
from mamba_rt.cpu.compressed import Compressed
from mamba_rt.cpu.layers import Layers
from mamba_rt.cpu.mamba1 import Mamba1
from mamba_rt.cpu.mamba2 import Mamba2
from mamba_rt.cpu.mamba3 import Mamba3
from mamba_rt.cpu.memories import Memories
from mamba_rt.cpu.optim import Optim
from mamba_rt.cpu.products import Products
from mamba_rt.cpu.projections import Projections
from mamba_rt.cpu.quantized import QuantizedLinear
from mamba_rt.cpu.rho import Rho
from mamba_rt.cpu.sampling import Sampling
from mamba_rt.cpu.scans import Scans
from mamba_rt.cpu.scores import Scores


class _Operators(Products, Compressed, Bags, Scans, Rho, Projections, Memories, Scores, BlockCodes):
    """What the operator library and the Dragon add to the Mambas' ops."""


class CpuBackend(_Operators, QuantizedLinear, Mamba3, Mamba1, Attention, Layers, Mamba2, Optim, Sampling):
    pass
