"""Causal softmax attention, y = softmax(scale q k^T) v, and the rotary embedding.

A token's entry is its keys and then its values. The state is a cache with one entry for each position, as many as its
width has room for. A row's first document also sees the entries before its first position, so far as a cache holds
them: without a cache there are none. The final cache is the initial one with the entries of the row's last document
written at their positions, where there is room. Other entries are carried along but never read.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_heads: int  # query head h reads key head h // group
    head_dim: int
    scale: float

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def channels(self) -> int:
        """The width of q, and of y."""
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return 2 * self.key_heads * self.head_dim

    def capacity(self, cache: Tensor) -> int:
        return 0 if cache is None else cache.shape[1] // self.kv_width


@dataclass(frozen=True)
class Rotary:
    """Channels i and i + pairs of the first `heads` heads turn by position * base^(-i / pairs) radians."""

    heads: int
    head_dim: int
    pairs: int
    base: float


class AttentionOps(Protocol):
    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch, direction: int = 1) -> None:
        """In place. The direction -1 turns back, which is the backward pass."""

    def attention(self, shape: AttentionShape, qkv: Tensor, batch: Batch, cache: Carry) -> tuple[Tensor, Any]:
        """y, and what the backward pass needs. A row of `qkv` is a token's queries and then its entry."""

    def attention_backward(self, dy: Tensor, shape: AttentionShape, saved: Any, batch: Batch, d_cache: Carry) -> Tensor:
        """The gradient of `qkv`. Also fills `d_cache.initial`."""
