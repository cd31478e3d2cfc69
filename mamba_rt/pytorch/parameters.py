"""The parameters that the three modules make alike."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mamba_rt.operators.passes.scans import MAX_TAPS
from mamba_rt.pytorch.arguments import inverse_softplus
from mamba_rt.utils.errors import MambaError


def first_dt_bias(count: int, dt_min: float, dt_max: float, floor: float, device: Any, dtype: Any) -> Tensor:
    """With it, dt starts log-uniform between the two limits."""
    share = torch.rand(count, device=device, dtype=dtype)
    return inverse_softplus(torch.exp(math.log(dt_min) + share * math.log(dt_max / dt_min)).clamp(min=floor))


def undecayed(values: Tensor) -> nn.Parameter:
    """With the mark by which training scripts for mamba-ssm spare it weight decay."""
    parameter = nn.Parameter(values)
    parameter._no_weight_decay = True
    return parameter


def depthwise_conv(channels: int, taps: int, bias: bool, device: Any, dtype: Any) -> nn.Conv1d:
    if not 1 <= taps <= MAX_TAPS:
        raise MambaError(f"'d_conv' must be from 1 to {MAX_TAPS}, not {taps}")
    return nn.Conv1d(channels, channels, taps, padding=taps - 1, groups=channels, bias=bias, device=device, dtype=dtype)


def count_heads(channels: int, headdim: int, ngroups: int) -> int:
    if channels % headdim:
        raise MambaError(f"'headdim' must divide the {channels} inner channels, and {headdim} does not")
    if channels // headdim % ngroups:
        raise MambaError(f"'ngroups' must divide the {channels // headdim} heads, and {ngroups} does not")
    return channels // headdim
