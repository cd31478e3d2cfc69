"""What a model may ask of a backend. These protocols are the ops' one definition, and every backend follows it."""

from typing import Protocol

from mamba_rt.backends.interface.attention import AttentionOps
from mamba_rt.backends.interface.core import CoreOps
from mamba_rt.backends.interface.fp8 import Fp8Ops
from mamba_rt.backends.interface.mamba1 import Mamba1Ops
from mamba_rt.backends.interface.mamba2 import Mamba2Ops
from mamba_rt.backends.interface.mamba3 import Mamba3Ops
from mamba_rt.backends.interface.moe import MoeOps
from mamba_rt.backends.interface.quantized import QuantizedOps
from mamba_rt.backends.interface.runtime import Runtime
from mamba_rt.backends.interface.sampling import SamplingOps


class Backend(
    Runtime, CoreOps, Mamba1Ops, Mamba2Ops, Mamba3Ops, AttentionOps, MoeOps, QuantizedOps, Fp8Ops, SamplingOps, Protocol
):
    """All that the Mambas and their hybrids need. `extras` has the rest."""
