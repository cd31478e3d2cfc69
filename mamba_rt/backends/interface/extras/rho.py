"""The Dragon's memories. For each head, rho is latent x width, q serves as query and key, and reads precede writes:

rho attention   y = q^T rho                          rho = decay (rho + q v^T)
rwkv8           y = a^T (rho / (n + eps))            rho = w rho + q v^T      n = w n + q      a = q / (sum(q) + eps)

Each has q of heads x latent columns and y of heads x width. v has as many as y, or only `width` if the heads share it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor

EPSILON = 1e-6
THETA = 65536.0

Rotation = Literal["rope", "pope"]


@dataclass(frozen=True)
class RhoAttention:
    """A rotation turns q by its token's position first. RoPE needs an even `latent`, and PoPE doubles rho's rows."""

    heads: int
    latent: int
    width: int
    decay: tuple[float, ...] | Parameter | None = None  # (heads,), clamped to [0, 1]; None is 1
    rotation: Rotation | None = None
    theta: float = THETA
    start: Tensor = None  # (sequences,) in int32: each row is turned as if its positions counted up from this

    @property
    def rows(self) -> int:
        return self.latent * (2 if self.rotation == "pope" else 1)

    @property
    def frequencies(self) -> np.ndarray:
        """The radians by which each pair of rows turns from one position to the next."""
        return self.theta ** (-np.arange(self.rows // 2) / (self.rows // 2))

    @property
    def state_width(self) -> int:
        return self.heads * self.rows * self.width


@dataclass(frozen=True)
class Rwkv8:
    """q must not be negative."""

    heads: int
    latent: int
    width: int
    raw_decay: Parameter  # (heads x latent,): w = sigmoid(raw_decay) has a value for each row of rho

    @property
    def state_widths(self) -> tuple[int, int]:
        """rho and n."""
        return self.heads * self.latent * self.width, self.heads * self.latent


class Inputs(NamedTuple):
    """All that a backward pass needs. It computes the chunks' states again, as they are far larger than these."""

    q: Tensor
    v: Tensor
    rho: Tensor = None
    n: Tensor = None


def alibi_decay(heads: int, slopes: Sequence[float] | None = None) -> tuple[float, ...]:
    slopes = [2 ** (-head / heads) for head in range(heads)] if slopes is None else slopes
    return tuple(math.exp(-slope) for slope in slopes)


def initial_raw_decay(heads: int, latent: int) -> np.ndarray:
    """What an untrained rwkv8 memory starts with."""
    w = 0.995 - 0.22 * np.linspace(0, 1, latent) - 0.03 * np.linspace(0, 1, heads)[:, None]
    return np.log(w / (1 - w)).reshape(-1)


class RhoOps(Protocol):
    def rho_attention(
        self, memory: RhoAttention, q: Tensor, v: Tensor, batch: Batch, rho: Carry
    ) -> tuple[Tensor, Inputs]:
        """y, which is 0 for padding, and what the backward pass needs."""

    def rho_attention_backward(
        self, dy: Tensor, memory: RhoAttention, saved: Inputs, batch: Batch, d_rho: Carry
    ) -> tuple[Tensor, Tensor]:
        """dq and dv. Fills `d_rho.initial`, and adds to the decay's `grad` if it has one."""

    def rwkv8(self, memory: Rwkv8, q: Tensor, v: Tensor, batch: Batch, rho: Carry, n: Carry) -> tuple[Tensor, Inputs]:
        """As `rho_attention`."""

    def rwkv8_backward(
        self, dy: Tensor, memory: Rwkv8, saved: Inputs, batch: Batch, d_rho: Carry, d_n: Carry
    ) -> tuple[Tensor, Tensor]:
        """dq and dv. Fills `d_rho.initial` and `d_n.initial`."""
