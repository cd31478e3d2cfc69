"""The chunked scan under both of the Dragon's memories, in NumPy. For each head:

    y_t = r_t^T rho          rho = w rho + w^lag k_t v_t^T

w is one number, or has one for each row of rho. It only ever appears as a power from 0 up, so it may be 0. Arrays here
have the axes (sequence, chunk, head, token, channel).
"""

from typing import NamedTuple

import numpy as np

from mamba_rt.backends.interface.runtime import Batch, Carry

CHUNK = 64
NEGLIGIBLE = 1e-17  # smaller powers become 0, which keeps products clear of subnormal numbers, which are slow


class Share(NamedTuple):
    """Powers of w, and their derivatives."""

    value: np.ndarray
    slope: np.ndarray


class RhoScan:
    """One pass. Arguments and results have the axes (sequence, token, head, channel), and v may have one head."""

    def __init__(self, batch: Batch, w: np.ndarray, lag: int, r: np.ndarray, k: np.ndarray, v: np.ndarray) -> None:
        """w is (heads, 1), or with a lag of 0 (heads, rows)."""
        self.length, self.size = batch.length, min(CHUNK, 1 << (batch.length - 1).bit_length())
        positions = np.pad(batch.positions, [(0, 0), (0, -self.length % self.size)], constant_values=-1)
        positions = positions.reshape(batch.sequences, -1, 1, self.size, 1)
        self.live, self.fresh = positions >= 0, positions[:, :, 0, 0, 0] == 0
        self.r, self.v = self._cut(r), self._cut(v)
        self.k = self.r if k is r else self._cut(k)

        exponents = np.arange(self.size + 1)[:, None]
        powers = w[:, None].astype(np.float64) ** exponents
        powers[powers < NEGLIGIBLE] = 0
        self.powers = Share(powers.astype(r.dtype), (exponents * np.roll(powers, 1, axis=1)).astype(r.dtype))

        t, document = exponents[:-1], (positions == 0).cumsum(axis=3)
        tokens, last = self.live.sum(axis=3, keepdims=True), document[..., -1:, :]
        self.from_start = self._share(t, document == 0)
        self.to_end = self._share(tokens - 1 - t + lag, document == last)
        self.across = Share(*(each.mT for each in self._share(tokens, last == 0)))
        self.visible = (document == document.mT) & (t > t.T)
        between = Share(*(each[:, np.maximum(t - t.T - 1 + lag, 0), 0] for each in self.powers))
        self.pairs = _Pairs(between) if w.shape[1] == 1 else _PairsByRow(self.powers, self.size)

    def forward(self, state: Carry) -> np.ndarray:
        y = np.where(self.visible, self.pairs.scores(self.r, self.k), 0) @ self.v
        if self.r.shape[1] > 1 or state.initial is not None or state.final is not None:
            states = self._walk((self.k * self.to_end.value).mT @ self.v, state.initial, state.final, step=1)
            y += (self.r * self.from_start.value) @ states
        return self._join(y)

    def backward(self, dy: np.ndarray, initial: np.ndarray | None, d_state: Carry) -> list[np.ndarray]:
        """The gradients of r, k, v and w."""
        r, k, v, dy = self.r, self.k, self.v, self._cut(dy)
        dv = np.where(self.visible, self.pairs.scores(r, k), 0).mT @ dy
        dr, dk, dw = self.pairs.backward((dy @ v.mT) * self.visible, r, k)
        if r.shape[1] > 1 or any(side is not None for side in (initial, d_state.initial, d_state.final)):
            written = k * self.to_end.value
            states = self._walk(written.mT @ v, initial, None, step=1)
            d_states = self._walk((r * self.from_start.value).mT @ dy, d_state.final, d_state.initial, step=-1)
            d_read, d_written = dy @ states.mT, v @ d_states.mT
            dv += written @ d_states
            dr += d_read * self.from_start.value
            dk += d_written * self.to_end.value
            by_row = _by_row(d_read, r, self.from_start.slope) + _by_row(d_written, k, self.to_end.slope)
            by_row += (np.vecdot(states, d_states) * self.across.slope[..., 0]).sum(axis=(0, 1))
            dw += by_row.reshape(*dw.shape, -1).sum(axis=2)
        dv = dv.sum(axis=2, keepdims=True) if v.shape[2] == 1 else dv
        return [self._join(dr), self._join(dk), self._join(dv), dw]

    def _share(self, exponents: np.ndarray, kept: np.ndarray) -> Share:
        """w to a power for each token, or 0 where it is not kept."""
        heads = np.arange(len(self.powers.value))[:, None]
        return Share(*(each[heads, np.maximum(exponents[..., 0], 0)] * kept for each in self.powers))

    def _walk(self, added: np.ndarray, first: np.ndarray | None, last: np.ndarray | None, step: int) -> np.ndarray:
        """The state as it enters each chunk, from `first`; `last` gets what leaves the last chunk walked."""
        entering = np.empty_like(added)
        state = 0 if first is None else first.reshape(added[:, 0].shape)
        for chunk in range(added.shape[1])[::step]:
            entering[:, chunk] = state
            if step > 0:  # before a new document, the state may hold anything
                entering[self.fresh[:, chunk], chunk] = 0
            state = self.across.value[:, chunk] * entering[:, chunk] + added[:, chunk]
        if last is not None:
            last[...] = np.reshape(state, last.shape)
        return entering

    def _cut(self, tokens: np.ndarray) -> np.ndarray:
        """Into chunks, with zeros for padding."""
        if missing := -self.length % self.size:
            tokens = np.pad(tokens, [(0, 0), (0, missing), (0, 0), (0, 0)])
        chunks = tokens.reshape(len(tokens), -1, self.size, *tokens.shape[2:]).swapaxes(2, 3)
        return np.ascontiguousarray(chunks if self.live.all() else np.where(self.live, chunks, 0))

    def _join(self, chunks: np.ndarray) -> np.ndarray:
        return chunks.swapaxes(2, 3).reshape(len(chunks), -1, chunks.shape[2], chunks.shape[4])[:, : self.length]


class _Pairs:
    """What token t reads of an earlier token s of its chunk, where one decay serves all rows."""

    def __init__(self, between: Share) -> None:
        self.between = between

    def scores(self, r: np.ndarray, k: np.ndarray) -> np.ndarray:
        self.dots = r @ k.mT
        return self.dots * self.between.value

    def backward(self, d_scores: np.ndarray, r: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, ...]:
        d_dots = d_scores * self.between.value
        dw = np.einsum("bchts,bchts,hts->h", d_scores, self.dots, self.between.slope)
        return d_dots @ k, d_dots.mT @ r, dw[:, None]


class _PairsByRow:
    """The same with a decay for each row, which must go into r and k before their product.

    Halve the chunk again and again. Each pair is parted by one cut, and its decay is that from s up to the cut times
    that from there to t. So each size of half takes one product, of the later halves' r and the earlier halves' k.
    """

    def __init__(self, powers: Share, size: int) -> None:
        self.powers, self.halves = powers, [1 << level for level in range(size.bit_length() - 1)]

    def scores(self, r: np.ndarray, k: np.ndarray) -> np.ndarray:
        scores = np.zeros((*r.shape[:-1], r.shape[-2]), r.dtype)
        for half in self.halves:
            rising = self.powers.value[:, None, :half]
            later, earlier = _half(r, half, 1) * rising, _half(k, half, 0) * rising[:, :, ::-1]
            _parted(scores, half)[...] = later @ earlier.mT
        return scores

    def backward(self, d_scores: np.ndarray, r: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, ...]:
        dr, dk, dw = np.zeros_like(r), np.zeros_like(k), np.zeros_like(self.powers.value[:, 0])
        for half in self.halves:
            rising, slope = (each[:, None, :half] for each in self.powers)
            later, earlier, d_parted = _half(r, half, 1), _half(k, half, 0), _parted(d_scores, half)
            d_later, d_earlier = d_parted @ (earlier * rising[:, :, ::-1]), d_parted.mT @ (later * rising)
            _half(dr, half, 1)[...] += d_later * rising
            _half(dk, half, 0)[...] += d_earlier * rising[:, :, ::-1]
            flows = [np.einsum("bchntl,bchntl->htl", *pair) for pair in ((d_later, later), (d_earlier, earlier))]
            dw += ((flows[0] + flows[1][:, ::-1]) * slope[:, 0]).sum(axis=1)
        return dr, dk, dw


def _half(chunks: np.ndarray, half: int, which: int) -> np.ndarray:
    """A view of the earlier (0) or later (1) half of each run of 2 * half tokens."""
    return chunks.reshape(*chunks.shape[:3], -1, 2, half, chunks.shape[4])[..., which, :, :]


def _parted(pairs: np.ndarray, half: int) -> np.ndarray:
    """A view of the pairs that have t in the later half of such a run, and s in the earlier."""
    runs = pairs.shape[3] // (2 * half)
    blocks = pairs.reshape(*pairs.shape[:3], runs, 2, half, runs, 2, half)[..., 1, :, :, 0, :]
    return np.einsum("...ntns->...nts", blocks)


def _by_row(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.einsum("bchtl,bchtl,bchtl->hl", a, b, c)
