"""Mamba-2's scan. For each head, with S of head_dim x state, and b and c shared by the heads of a group:

dt = clamp(softplus(raw_dt + dt_bias))      S = exp(-dt exp(a_log)) S + dt x b^T      y = S c + skip x
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor
from mamba_rt.utils.sizes import round_up

PENDING_TOKENS = 64


@dataclass(frozen=True)
class ScanShape:
    heads: int
    head_dim: int
    groups: int
    state: int
    rank: int = 1  # a power of two: rows come in blocks of so many that see each other, and only the first one decays

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        """The width of b, and of c."""
        return self.groups * self.state

    @property
    def state_size(self) -> int:
        return self.channels * self.state


@dataclass(frozen=True)
class Mamba2Scan:
    """The state is S, as (heads, head_dim, state).

    For inference there is also room for 64 pending tokens, each a row of x, b and dt. A backend may leave the tokens
    since the last multiple of 64 there instead of adding them to S, and so give the same bits however a sequence is cut
    into passes. That is how states are saved. In a slot of the cache, a backend may pack both in a form of its own.
    """

    shape: ScanShape
    dt_bias: Parameter
    a_log: Parameter
    skip: Parameter
    dt_limit: tuple[float, float]

    @property
    def saved_tokens_width(self) -> int:
        return PENDING_TOKENS * round_up(self.shape.channels + self.shape.keys + self.shape.heads, 8)

    @property
    def saved_pending_width(self) -> int:
        """State files have unused columns after the tokens."""
        strips = self.shape.heads * round_up(self.shape.head_dim, 64) // 64
        return self.saved_tokens_width + round_up(strips, 32) + strips * 32 * round_up(self.shape.state, 64)


class ScanInputs(NamedTuple):
    x: Tensor
    b: Tensor
    c: Tensor
    raw_dt: Tensor


class Mamba2Ops(Protocol):
    def mamba2_scan(
        self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Carry, pending: Tensor = None
    ) -> tuple[Tensor, Any]:
        """y, and what the backward pass needs. With `pending`, the state is a slot's, and is updated in place."""

    def mamba2_scan_backward(
        self, d_inputs: ScanInputs, dy: Tensor, scan: Mamba2Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        """Fills `d_inputs` and `d_state.initial`."""

    def mamba2_flush(self, target: Tensor, scan: Mamba2Scan, state: Tensor, pending: Tensor, positions: Tensor) -> None:
        """Fills `target` with S, its pending tokens added. `positions` are the next tokens'."""

    def mamba2_packed_widths(self, scan: Mamba2Scan) -> tuple[int, int] | None:
        """Of S and of the pending tokens in a slot. None if slots hold them as saved."""

    def mamba2_pack(
        self, state: Tensor, pending: Tensor, scan: Mamba2Scan, saved_state: Tensor, saved_pending: Tensor | None
    ) -> None:
        """Fills slots from saved states. Without `saved_pending`, S has all their tokens."""

    def mamba2_unpack(
        self, saved_state: Tensor, saved_pending: Tensor, scan: Mamba2Scan, state: Tensor, pending: Tensor
    ) -> None:
        """The other way."""
