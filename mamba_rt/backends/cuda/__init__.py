"""The CUDA backend. Its ops record launches of the kernels in `kernels/`; a program replays them."""

from mamba_rt.backends.cuda.launch.attention import Attention
from mamba_rt.backends.cuda.launch.extras.bags import Bags
from mamba_rt.backends.cuda.launch.extras.block_codes import BlockCodes
from mamba_rt.backends.cuda.launch.extras.compressed import Compressed
from mamba_rt.backends.cuda.launch.extras.matmul import Matmuls
from mamba_rt.backends.cuda.launch.extras.memories import Memories
from mamba_rt.backends.cuda.launch.extras.pointwise_norm import PointwiseNorms
from mamba_rt.backends.cuda.launch.extras.projections import Projections
from mamba_rt.backends.cuda.launch.extras.rho import Rho
from mamba_rt.backends.cuda.launch.extras.scans import Scans
from mamba_rt.backends.cuda.launch.extras.scores import Scores
from mamba_rt.backends.cuda.launch.fp8 import Fp8
from mamba_rt.backends.cuda.launch.layers import Layers
from mamba_rt.backends.cuda.launch.losses import Losses
from mamba_rt.backends.cuda.launch.mamba1 import Mamba1
from mamba_rt.backends.cuda.launch.mamba2 import Mamba2
from mamba_rt.backends.cuda.launch.mamba3 import Mamba3
from mamba_rt.backends.cuda.launch.moe import Moe
from mamba_rt.backends.cuda.launch.muon import Muon
from mamba_rt.backends.cuda.launch.optim import Optim
from mamba_rt.backends.cuda.launch.sampling import Sampling


class _Extras(Matmuls, Compressed, Bags, Scans, Rho, Projections, PointwiseNorms, Memories, Scores, BlockCodes):
    """What `ExtraOps` adds to `Backend`."""


class CudaBackend(Muon, _Extras, Mamba3, Mamba1, Attention, Layers, Losses, Fp8, Moe, Mamba2, Optim, Sampling):
    pass
