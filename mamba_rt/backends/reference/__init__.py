"""The NumPy backend: the reference, in f32 or f64. Its tensors are plain arrays."""

from mamba_rt.backends.reference.attention import Attention
from mamba_rt.backends.reference.extras.bags import Bags
from mamba_rt.backends.reference.extras.block_codes import BlockCodes
from mamba_rt.backends.reference.extras.compressed import Compressed
from mamba_rt.backends.reference.extras.matmul import Matmuls
from mamba_rt.backends.reference.extras.memories import Memories
from mamba_rt.backends.reference.extras.pointwise_norm import PointwiseNorms
from mamba_rt.backends.reference.extras.projections import Projections
from mamba_rt.backends.reference.extras.rho import Rho
from mamba_rt.backends.reference.extras.scans import Scans
from mamba_rt.backends.reference.extras.scores import Scores
from mamba_rt.backends.reference.fp8 import Fp8
from mamba_rt.backends.reference.layers import Layers
from mamba_rt.backends.reference.mamba1 import Mamba1
from mamba_rt.backends.reference.mamba2 import Mamba2
from mamba_rt.backends.reference.mamba3 import Mamba3
from mamba_rt.backends.reference.moe import Moe
from mamba_rt.backends.reference.optim import Optim
from mamba_rt.backends.reference.sampling import Sampling


class _Extras(Matmuls, Compressed, Bags, Scans, Rho, Projections, PointwiseNorms, Memories, Scores, BlockCodes):
    """What `ExtraOps` adds to `Backend`."""


class CpuBackend(_Extras, Moe, Mamba3, Mamba1, Attention, Layers, Fp8, Mamba2, Optim, Sampling):
    pass
