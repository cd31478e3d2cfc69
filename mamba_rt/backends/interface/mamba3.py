"""Mamba-3 between its two projections. For each head, with S of head_dim x state, and r counting up to the rank:

    dt = softplus(raw_dt + dt_bias)      lam = sigmoid(trap)      alpha = exp(-dt max(f(a), a_floor))
    theta += pi tanh(angle) dt           k_r = rotate(rms(b_r) b_gain + b_bias_r, theta), and q_r likewise from c
    v_r = x mimo_x_r                     U = sum of v_r k_r^T
    S = alpha S + alpha (1 - lam) dt U' + lam dt U                  where ' marks the previous token
    y_r = S q_r + skip v_r               out = sum of mimo_o_r [rms(y_r) gain, or y_r] silu(z mimo_z_r)

The state holds Z = S - lam dt U, which is Mamba-2's scan over the previous token's keys and values:

    Z = alpha Z + alpha (lam' dt' + (1 - lam) dt) U'
    y_r = Z q_r + sum of mix_rs v_s      mix_rs = lam dt (q_r . k_s) + (skip if r = s)
"""

from dataclasses import dataclass
from typing import Any, Protocol

from mamba_rt.backends.interface.mamba2 import ScanShape
from mamba_rt.backends.interface.runtime import PAGE, Batch, Carry, Parameter, Tensor
from mamba_rt.utils.sizes import round_up


@dataclass(frozen=True)
class Mamba3Shape:
    heads: int
    head_dim: int
    groups: int
    state: int
    rank: int
    angles: int  # pairs of a key that rotate
    mimo: bool  # pair i is columns (i, i + state / 2) of b and c, and not (2i, 2i + 1)

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim

    @property
    def input_widths(self) -> tuple[int, ...]:
        """Of z, x, b, c, raw_dt, a, trap and angle. b and c are laid out (rank, groups, state)."""
        keys = self.rank * self.groups * self.state
        return self.channels, self.channels, keys, keys, self.heads, self.heads, self.heads, self.angles

    @property
    def last_widths(self) -> tuple[int, ...]:
        """What a head keeps of the last token: k, x, the pairs (cos theta, sin theta), and lam dt."""
        return self.rank * self.state, self.head_dim, 2 * self.angles, 1

    @property
    def state_widths(self) -> tuple[int, int]:
        """Every head's Z, then every head's last token. In Z and k, the two columns of a pair are neighbours."""
        return self.channels * self.state, self.heads * sum(self.last_widths)

    @property
    def span(self) -> int:
        """The tokens in a chunk."""
        return PAGE // self.scan.rank

    @property
    def pending_widths(self) -> tuple[int, int]:
        """Of the pending tokens and the statuses of kernels/mamba3/pending.cuh."""
        inputs, made = sum(self.input_widths[1:]), self.input_widths[2] + self.angles
        return self.span * round_up(round_up(inputs, 8) + made, 8), round_up(self.heads, 32)

    @property
    def scan(self) -> ScanShape:
        """The chunked scan sees a token as `rank` rows, and rows of zeros up to a power of two."""
        return ScanShape(self.heads, self.head_dim, self.heads, self.state, 1 << (self.rank - 1).bit_length())


@dataclass(frozen=True)
class Mamba3Scan:
    shape: Mamba3Shape
    eps: float
    a_floor: float
    heavy_tail: bool  # f(a) is 1 + a above zero and 1 / (1 - a) below, and not softplus
    dt_bias: Parameter
    skip: Parameter
    b_gain: Parameter
    c_gain: Parameter
    b_bias: Parameter
    c_bias: Parameter
    gain: Parameter | None
    mimo_x: Parameter | None  # absent ones read as 1
    mimo_z: Parameter | None
    mimo_o: Parameter | None


class Mamba3Ops(Protocol):
    def mamba3_scan(
        self, scan: Mamba3Scan, inputs: Tensor, batch: Batch, state: Carry, pending: Tensor = None
    ) -> tuple[Tensor, Any]:
        """The gated output, and what the backward pass needs.

        With `pending`, the state is updated in place. A backend may leave a chunk's first tokens there, instead of
        adding them to the state, and so give the same bits however a sequence is cut into passes.
        """

    def mamba3_flush(self, target: Tensor, scan: Mamba3Scan, state: Tensor, pending: Tensor, positions: Tensor) -> None:
        """Fills `target` with the state, its pending tokens added. `positions` are the next tokens'."""

    def mamba3_spare_width(self, scan: Mamba3Scan) -> int:
        """The room that a slot needs after its pending tokens. It is never saved, and may be cleared at any time."""

    def mamba3_scan_backward(self, d_out: Tensor, scan: Mamba3Scan, saved: Any, batch: Batch, d_state: Carry) -> Tensor:
        """Returns the gradient of `inputs`, and fills `d_state.initial`."""
