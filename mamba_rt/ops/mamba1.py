"""Mamba-1's selective scan, with the projections that select. For each channel, with S a vector of `state` values:

r, b, c = split(x_proj x)      dt = softplus(dt_proj r + dt_bias)
S = exp(-dt exp(a_log)) S + dt x b      out = (S . c + skip x) silu(z)
"""

from dataclasses import dataclass
from typing import Any, Protocol

from mamba_rt.ops.runtime import Batch, Carry, Parameter, Tensor


@dataclass(frozen=True)
class Mamba1Scan:
    channels: int
    rank: int  # the width of r
    state: int
    x_proj: Parameter
    dt_proj: Parameter
    dt_bias: Parameter
    a_log: Parameter
    skip: Parameter
    eps: float | None  # if given, r, b and c are each divided by their root mean square

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of r, b and c."""
        return self.rank, self.state, self.state


class Mamba1Ops(Protocol):
    def mamba1_scan(self, scan: Mamba1Scan, x: Tensor, z: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        """The output, and what the backward pass needs. The state's columns are (channels, state)."""

    def mamba1_scan_backward(
        self, dx: Tensor, dz: Tensor, d_out: Tensor, scan: Mamba1Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        """Fills `dx`, `dz` and `d_state.initial`."""
