"""Attention in NumPy, one document at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mamba_rt.backends.interface.attention import AttentionShape, Rotary
from mamba_rt.backends.interface.runtime import PAGE, Batch, Carry, Tensor, split
from mamba_rt.backends.reference import maths
from mamba_rt.backends.reference.runtime import CpuRuntime

BLOCK = 64  # queries whose scores exist at one time


class Attention(CpuRuntime):
    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch, direction: int = 1) -> None:
        rates = direction * np.array(rotary.frequencies)
        angles = batch.positions.reshape(-1, 1, 1) * rates
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        heads = x.reshape(len(x), -1, rotary.head_dim)[:, : rotary.heads]
        a, b = heads[..., : rotary.pairs], heads[..., rotary.pairs : 2 * rotary.pairs]
        a[...], b[...] = a * cos - b * sin, a * sin + b * cos

    def attention(self, shape: AttentionShape, qkv: Tensor, batch: Batch, cache: Carry) -> tuple[Tensor, Any]:
        q, kv = split(qkv, shape.channels, shape.kv_width)
        y, documents = np.zeros_like(q), []
        for row, tokens, position in _documents(batch):
            earlier = _slots(shape, cache.initial, row)[:position]
            documents.append(_Document(shape, q[tokens], np.concatenate([earlier, kv[tokens]])))
            documents[-1].forward(y[tokens])
        if cache.final is not None:
            _carry_over(shape, cache.final, cache.initial)
            for slots, written in _writes(shape, cache.final, kv, batch):
                slots[...] = written
        return y, documents

    def paged_attention(self, shape: AttentionShape, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        q, kv = split(qkv, shape.channels, shape.kv_width)
        y = np.zeros_like(q)
        for row, tokens, position in _documents(batch):
            positions = np.arange(position + tokens.stop - tokens.start)
            places = batch.page_table[row, positions // PAGE].astype(np.int64) * PAGE + positions % PAGE
            pages[places[position:]] = kv[tokens]
            _Document(shape, q[tokens], pages[places]).forward(y[tokens])
        return y

    def attention_backward(self, dy: Tensor, shape: AttentionShape, saved: Any, batch: Batch, d_cache: Carry) -> Tensor:
        d_qkv = np.zeros((len(dy), shape.channels + shape.kv_width), dy.dtype)
        dq, d_kv = split(d_qkv, shape.channels, shape.kv_width)
        if d_cache.final is not None:
            for d_slots, d_written in _writes(shape, d_cache.final, d_kv, batch):
                d_written += d_slots
        if d_cache.initial is not None:
            _carry_over(shape, d_cache.initial, d_cache.final)
            for d_slots, _ in _writes(shape, d_cache.initial, d_kv, batch):
                d_slots[...] = 0
        for (row, tokens, _), document in zip(_documents(batch), saved, strict=True):
            d_earlier, d_own = np.split(document.backward(dq[tokens], dy[tokens]), [document.past])
            d_kv[tokens] += d_own
            if d_cache.initial is not None:
                _slots(shape, d_cache.initial, row)[: document.past] += d_earlier
        return d_qkv


class _Document:
    """The queries of a document's tokens in one row, and every kv that they see: `past` ones, then their own."""

    def __init__(self, shape: AttentionShape, q: np.ndarray, kv: np.ndarray) -> None:
        self.shape, self.kv, self.past = shape, kv, len(kv) - len(q)
        self.q, (self.k, self.v) = self._heads(q) * shape.scale, self._keys_and_values(kv)

    def forward(self, y: np.ndarray) -> None:
        for queries, keys, weights in self._blocks():
            self._heads(y)[queries] = weights @ self.v[keys]

    def backward(self, dq: np.ndarray, dy: np.ndarray) -> np.ndarray:
        """Fills `dq`, and returns the gradient of kv."""
        d_kv = np.zeros_like(self.kv)
        dk, dv = self._keys_and_values(d_kv)
        for queries, keys, weights in self._blocks():
            d_out = self._heads(dy)[queries]
            d_weights = d_out @ self.v[keys].mT
            d_scores = weights * (d_weights - np.vecdot(weights, d_weights)[..., None])
            self._heads(dq)[queries] = d_scores @ self.k[keys] * self.shape.scale
            dk[keys] += (d_scores.mT @ self.q[queries]).sum(axis=1, keepdims=True)
            dv[keys] += (weights.mT @ d_out).sum(axis=1, keepdims=True)
        return d_kv

    def _blocks(self) -> Iterator[tuple[Any, Any, np.ndarray]]:
        """The index of some queries, that of the keys that they see, and the softmax between the two."""
        for first in range(0, self.q.shape[2], BLOCK):
            queries, keys = np.s_[:, :, first : first + BLOCK], np.s_[:, :, : self.past + first + BLOCK]
            scores = self.q[queries] @ self.k[keys].mT
            own, later = np.s_[..., self.past + first :], ~np.tri(scores.shape[2], dtype=bool)
            np.copyto(scores[own], -np.inf, where=later)
            weights = maths.decay(scores - scores.max(axis=-1, keepdims=True))
            np.copyto(weights[own], 0, where=later)
            yield queries, keys, weights / weights.sum(axis=-1, keepdims=True)

    def _heads(self, x: np.ndarray) -> np.ndarray:
        """A view as (key heads, heads that share one, tokens, head_dim)."""
        return x.reshape(len(x), self.shape.key_heads, -1, self.shape.head_dim).transpose(1, 2, 0, 3)

    def _keys_and_values(self, kv: np.ndarray) -> list[np.ndarray]:
        return [self._heads(half) for half in np.split(kv, 2, axis=1)]


def _documents(batch: Batch) -> Iterator[tuple[int, slice, int]]:
    """Each document's row, its tokens in the whole batch, and its first position."""
    for row, positions in enumerate(batch.positions):
        edges = sorted({0, *np.flatnonzero(positions == 0).tolist(), int(np.count_nonzero(positions >= 0))})
        for start, end in itertools.pairwise(edges):
            yield row, slice(row * batch.length + start, row * batch.length + end), int(positions[start])


def _slots(shape: AttentionShape, cache: Tensor, row: int) -> np.ndarray:
    """A view of one sequence's cache, with a token in each row."""
    if cache is None:
        return np.empty((0, shape.kv_width), np.float32)
    return cache[row, : shape.capacity(cache) * shape.kv_width].reshape(-1, shape.kv_width)


def _carry_over(shape: AttentionShape, target: Tensor, source: Tensor) -> None:
    """In place this costs nothing: NumPy skips copying a view onto itself."""
    used = np.s_[:, : shape.capacity(target) * shape.kv_width]
    target[used] = 0 if source is None else source[used]


def _writes(shape: AttentionShape, cache: Tensor, kv: Tensor, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """For each row, views of the slots that its last document writes and of the kv that go there."""
    last = {row: (tokens, position) for row, tokens, position in _documents(batch)}
    for row, (tokens, position) in last.items():
        slots = _slots(shape, cache, row)[position:][: tokens.stop - tokens.start]
        yield slots, kv[tokens][: len(slots)]
