"""The ops that only the Dragon, ternary weights and the operator library use. A backend may do without them."""

from typing import Protocol, runtime_checkable

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.eager import EagerOps
from mamba_rt.backends.interface.extras.bags import BagsOps
from mamba_rt.backends.interface.extras.block_codes import BlockCodesOps
from mamba_rt.backends.interface.extras.compressed import CompressedOps
from mamba_rt.backends.interface.extras.matmul import MatmulOps
from mamba_rt.backends.interface.extras.memories import MemoriesOps
from mamba_rt.backends.interface.extras.pointwise_norm import PointwiseNormOps
from mamba_rt.backends.interface.extras.projections import ProjectionsOps
from mamba_rt.backends.interface.extras.rho import RhoOps
from mamba_rt.backends.interface.extras.scans import ScansOps
from mamba_rt.backends.interface.extras.scores import ScoresOps
from mamba_rt.utils.errors import MambaError


@runtime_checkable
class ExtraOps(
    Backend,
    EagerOps,
    MatmulOps,
    CompressedOps,
    BagsOps,
    ScansOps,
    RhoOps,
    ProjectionsOps,
    PointwiseNormOps,
    MemoriesOps,
    ScoresOps,
    BlockCodesOps,
    Protocol,
):
    pass


def extra_ops(ops: Backend, feature: str) -> ExtraOps:
    if not isinstance(ops, ExtraOps):
        raise MambaError(f"{feature} cannot run on {ops.description}")
    return ops
