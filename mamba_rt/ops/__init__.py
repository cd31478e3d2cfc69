"""What a model may ask of a backend. These protocols are the ops' one definition; both backends follow it."""

from typing import Protocol

from mamba_rt.ops.attention import AttentionOps
from mamba_rt.ops.core import CoreOps
from mamba_rt.ops.mamba1 import Mamba1Ops
from mamba_rt.ops.mamba2 import Mamba2Ops
from mamba_rt.ops.mamba3 import Mamba3Ops
from mamba_rt.ops.quantized import QuantizedOps
from mamba_rt.ops.runtime import Runtime
from mamba_rt.ops.sampling import SamplingOps


class Backend(Runtime, CoreOps, SamplingOps, Mamba2Ops, AttentionOps, Mamba1Ops, Mamba3Ops, QuantizedOps, Protocol):
    pass
