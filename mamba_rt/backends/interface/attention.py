"""Causal softmax attention, y = softmax(scale q k^T) v, and the rotary embedding.

A token's kv is its keys and then its values. At inference they lie in pages, which the batch's page table finds.

Training may carry them in a dense state instead, which has a gradient. That holds a kv for each position, as many as
its width has room for. A row's first document also sees those before its first position. The final state is the initial
one with the kv of the row's last document written at their positions, where there is room.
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
        """The tokens that a dense state has room for."""
        return 0 if cache is None else cache.shape[1] // self.kv_width


@dataclass(frozen=True)
class Rotary:
    """Channels i and i + pairs of the first `heads` heads turn by position * frequencies[i] radians."""

    heads: int
    head_dim: int
    frequencies: tuple[float, ...]

    @property
    def pairs(self) -> int:
        return len(self.frequencies)


class AttentionOps(Protocol):
    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch, direction: int = 1) -> None:
        """In place. The direction -1 turns back, which is the backward pass."""

    def attention(self, shape: AttentionShape, qkv: Tensor, batch: Batch, cache: Carry) -> tuple[Tensor, Any]:
        """y, and what the backward pass needs. A row of `qkv` is a token's queries and then its kv."""

    def paged_attention(self, shape: AttentionShape, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        """y, after writing the tokens' kv to `pages`, which has a row for each token, in the backend's dtype."""

    def attention_backward(self, dy: Tensor, shape: AttentionShape, saved: Any, batch: Batch, d_cache: Carry) -> Tensor:
        """The gradient of `qkv`. Also fills `d_cache.initial`."""
