"""What a model may ask of a backend. These protocols are the ops' one definition; both backends follow it."""

from typing import Protocol

from mamba_rt.ops.attention import AttentionOps
from mamba_rt.ops.bags import BagsOps
from mamba_rt.ops.block_codes import BlockCodesOps
from mamba_rt.ops.compressed import CompressedOps
from mamba_rt.ops.core import CoreOps
from mamba_rt.ops.eager import EagerOps
from mamba_rt.ops.mamba1 import Mamba1Ops
from mamba_rt.ops.mamba2 import Mamba2Ops
from mamba_rt.ops.mamba3 import Mamba3Ops
from mamba_rt.ops.memories import MemoriesOps
from mamba_rt.ops.products import ProductsOps
from mamba_rt.ops.projections import ProjectionsOps
from mamba_rt.ops.quantized import QuantizedOps
from mamba_rt.ops.rho import RhoOps
from mamba_rt.ops.runtime import Runtime
from mamba_rt.ops.sampling import SamplingOps
from mamba_rt.ops.scans import ScansOps
from mamba_rt.ops.scores import ScoresOps


class _OperatorOps(
    EagerOps,
    ProductsOps,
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
