"""The chunked scan (state space duality) in NumPy. For each head:

    S_t = exp(log_decay_t) S_{t-1} + weight_t x_t b_t^T          y_t = S_t c_t

Within a chunk this is a masked matrix product, so only the chunks are walked in order. Arrays here have the axes
(sequence, chunk, group, head of the group, token, channel).
"""

import numpy as np

from mamba_rt.backends.interface.mamba2 import ScanShape
from mamba_rt.backends.interface.runtime import Batch, Carry
from mamba_rt.backends.reference.maths import decay


class ChunkedScan:
    """One pass. Arguments and results have a row for each token; padding has no decay and no weight."""

    def __init__(self, shape: ScanShape, batch: Batch, log_decay: np.ndarray, weight: np.ndarray) -> None:
        self.shape, self.batch = shape, batch
        self.size = min(64 if shape.state >= 64 else 32, batch.length)  # balances the work in and across chunks
        self.weight = self._cut(weight, shape.heads)

        self.starts = self._pad(batch.positions == 0).reshape(batch.sequences, -1, 1, 1, self.size, 1)
        document = self.starts.cumsum(axis=-2)
        block = np.arange(self.size) // shape.rank
        self.visible = ((document == document.mT) & (block <= block[:, None])).astype(weight.dtype)
        sums = self.visible @ np.where(self.starts, 0, self._cut(log_decay, shape.heads))
        self.between = decay(sums - sums.mT) * self.visible  # the share of token s's input that token t sees
        self.from_start = decay(sums) * (document == 0)
        self.to_end = self.between[..., -1:, :].mT
        self.across = self.from_start[..., -1:, :]

    def forward(self, x: np.ndarray, b: np.ndarray, c: np.ndarray, state: Carry) -> np.ndarray:
        self.x = x = self._cut(x, self.shape.heads)
        self.b, self.c = b, c = self._cut(b, self.shape.groups), self._cut(c, self.shape.groups)
        self.scores = c @ b.mT
        y = (self.scores * self.between) @ (x * self.weight)
        self.states: np.ndarray | None = None  # a lone chunk from no state to none needs none
        if x.shape[1] > 1 or state.initial is not None or state.final is not None:
            self.states = self._walk((x * (self.weight * self.to_end)).mT @ b, state.initial, state.final, step=1)
            y += self.from_start * (c @ self.states.mT)
        return self._join(y)

    def backward(self, dy: np.ndarray, d_state: Carry) -> list[np.ndarray]:
        """The gradients of x, b, c, log_decay and weight."""
        x, b, c, dy = self.x, self.b, self.c, self._cut(dy, self.shape.heads)
        written = x * self.weight
        d_scores = (dy @ written.mT) * self.between
        d_shared = d_scores.sum(axis=3, keepdims=True)
        db, dc, d_written = d_shared.mT @ c, d_shared @ b, (self.scores * self.between).mT @ dy

        # A decay's gradient is the flow (value times gradient) of every path that crosses it.
        flow = d_scores * (self.scores * np.tri(self.size, k=-1, dtype=x.dtype))
        d_log_decay = self.visible.mT @ (np.einsum("...ts->...t", flow) - np.einsum("...ts->...s", flow))[..., None]

        assert self.states is not None or d_state.initial is d_state.final is None
        if self.states is not None:
            dy_start = dy * self.from_start
            d_states = self._walk(dy_start.mT @ c, d_state.final, d_state.initial, step=-1)
            dc_start, d_written_end = dy_start @ self.states, self.to_end * (b @ d_states.mT)
            db += ((written * self.to_end) @ d_states).sum(axis=3, keepdims=True)
            dc += dc_start.sum(axis=3, keepdims=True)
            d_written += d_written_end
            d_log_decay += self.visible.mT @ np.vecdot(dc_start, c)[..., None]
            d_log_decay += np.tril(self.visible, -1) @ np.vecdot(d_written_end, written)[..., None]
            d_log_decay += self.across * np.einsum("...pn,...pn->...", self.states, d_states)[..., None, None]
        d_log_decay, d_weight = np.where(self.starts, 0, d_log_decay), np.vecdot(d_written, x)[..., None]
        return [self._join(d) for d in (d_written * self.weight, db, dc, d_log_decay, d_weight)]

    def _walk(self, added: np.ndarray, first: np.ndarray | None, last: np.ndarray | None, step: int) -> np.ndarray:
        """The state as it enters each chunk, from `first`; `last` gets what leaves the last chunk walked."""
        entering = np.empty_like(added)
        state = np.zeros_like(added[:, 0]) if first is None else first.reshape(added[:, 0].shape)
        for chunk in range(added.shape[1])[::step]:
            entering[:, chunk] = state
            if step > 0:  # before a new document, the state may hold anything
                entering[self.starts[:, chunk, 0, 0, 0, 0], chunk] = 0
            state = self.across[:, chunk] * entering[:, chunk] + added[:, chunk]
        if last is not None:
            last[...] = state.reshape(last.shape)
        return entering

    def _pad(self, sequences: np.ndarray) -> np.ndarray:
        missing = -self.batch.length % self.size
        return np.pad(sequences, [(0, 0), (0, missing)] + [(0, 0)] * (sequences.ndim - 2)) if missing else sequences

    def _cut(self, rows: np.ndarray, parts: int) -> np.ndarray:
        """Into chunks, with the columns split into `parts`: one for each head, or for each group."""
        sequences, groups = self.batch.sequences, self.shape.groups
        padded = self._pad(rows.reshape(sequences, self.batch.length, -1))
        chunks = padded.reshape(sequences, -1, self.size, groups, parts // groups, rows.shape[1] // parts)
        return np.ascontiguousarray(np.moveaxis(chunks, 2, 4))

    def _join(self, chunks: np.ndarray) -> np.ndarray:
        padded = np.moveaxis(chunks, 4, 2).reshape(self.batch.sequences, chunks.shape[1] * self.size, -1)
        return padded[:, : self.batch.length].reshape(-1, padded.shape[2])
