"""What a model may ask of a backend. These protocols are the ops' one definition; both backends follow it."""

from typing import Protocol

from mamba_rt.backends.interface.attention import AttentionOps
from mamba_rt.backends.interface.core import CoreOps
from mamba_rt.backends.interface.eager import EagerOps
from mamba_rt.backends.interface.extras.bags import BagsOps
from mamba_rt.backends.interface.extras.block_codes import BlockCodesOps
from mamba_rt.backends.interface.extras.compressed import CompressedOps
from mamba_rt.backends.interface.extras.matmul import MatmulOps
from mamba_rt.backends.interface.extras.memories import MemoriesOps
from mamba_rt.backends.interface.extras.projections import ProjectionsOps
from mamba_rt.backends.interface.extras.rho import RhoOps
from mamba_rt.backends.interface.extras.scans import ScansOps
from mamba_rt.backends.interface.extras.scores import ScoresOps
from mamba_rt.backends.interface.mamba1 import Mamba1Ops
from mamba_rt.backends.interface.mamba2 import Mamba2Ops
from mamba_rt.backends.interface.mamba3 import Mamba3Ops
from mamba_rt.backends.interface.quantized import QuantizedOps
from mamba_rt.backends.interface.runtime import Runtime
from mamba_rt.backends.interface.sampling import SamplingOps


class _OperatorOps(
    EagerOps,
    MatmulOps,
    CompressedOps,
    BagsOps,
    ScansOps,
    RhoOps,
    ProjectionsOps,
    MemoriesOps,
    ScoresOps,
    BlockCodesOps,
    Protocol,
):
    """What the operator library and the Dragon add to the Mambas' ops."""


class Backend(
    Runtime, _OperatorOps, CoreOps, SamplingOps, Mamba2Ops, AttentionOps, Mamba1Ops, Mamba3Ops, QuantizedOps, Protocol
):
    pass
