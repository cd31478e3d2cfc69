"""Mamba-1's selective scan, bare or with the projections that select. For each channel, with S of `state` values:

r, b, c = split(x_proj x)      raw_dt = dt_proj r      dt = softplus(raw_dt + dt_bias)
S = exp(-dt exp(a_log)) S + dt x b      out = (S . c + skip x) silu(z)
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor


class BareScan(NamedTuple):
    channels: int
    state: int
    dt_bias: Parameter
    a_log: Parameter
    skip: Parameter


class BareInputs(NamedTuple):
    x: Tensor
    z: Tensor  # None for no gate
    raw_dt: Tensor
    b: Tensor
    c: Tensor


class BareGradients(NamedTuple):
    x: Tensor
    z: Tensor
    raw_dt: Tensor
    keys: Tensor  # of b and c, side by side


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
    gains: tuple[Parameter, ...] = ()  # and then multiplied by these three, if given

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of r, b and c."""
        return self.rank, self.state, self.state

    @property
    def bare(self) -> BareScan:
        return BareScan(self.channels, self.state, self.dt_bias, self.a_log, self.skip)


class Mamba1Ops(Protocol):
    def mamba1_scan(self, scan: Mamba1Scan, x: Tensor, z: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        """The output, and what the backward pass needs. The state's columns are (channels, state)."""

    def mamba1_scan_backward(
        self, dx: Tensor, dz: Tensor, d_out: Tensor, scan: Mamba1Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        """Fills `dx`, `dz` and `d_state.initial`."""

    def bare_scan(self, scan: BareScan, inputs: BareInputs, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        """`mamba1_scan` from `raw_dt`, b and c on."""

    def bare_scan_backward(
        self, d: BareGradients, d_out: Tensor, scan: BareScan, inputs: BareInputs, saved: Any, batch: Batch,
        d_state: Carry,
    ) -> None:  # fmt: skip
        """Fills `d` and `d_state.initial`."""
