"""The kernels as functions, on NumPy arrays or on GPU arrays. docs/operators.md describes them."""

from mamba_rt.devices import GpuArray  # noqa: F401
from mamba_rt.operators.call import to_gpu  # noqa: F401
from mamba_rt.operators.compressed import *  # noqa: F403
from mamba_rt.operators.embeddings import *  # noqa: F403
from mamba_rt.operators.memories import *  # noqa: F403
from mamba_rt.operators.products import *  # noqa: F403
from mamba_rt.operators.projections import *  # noqa: F403
from mamba_rt.operators.rho import *  # noqa: F403
from mamba_rt.operators.scans import *  # noqa: F403
