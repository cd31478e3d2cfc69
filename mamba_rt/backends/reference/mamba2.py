"""Mamba-2's scan in NumPy."""

from typing import Any

import numpy as np

from mamba_rt.backends.interface.mamba2 import PENDING_TOKENS, Mamba2Scan, ScanInputs, ScanShape
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.backends.reference import maths
from mamba_rt.backends.reference.runtime import CpuRuntime, through_slots
from mamba_rt.backends.reference.ssd import ChunkedScan


class Mamba2(CpuRuntime):
    @through_slots
    def mamba2_scan(
        self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Carry, pending: Tensor = None
    ) -> tuple[Tensor, Any]:
        dt = np.clip(maths.softplus(inputs.raw_dt + scan.dt_bias.value), *scan.dt_limit)
        dt[batch.positions.ravel() < 0] = 0
        log_decay = -dt * np.exp(scan.a_log.value)
        if pending is not None:
            _add_pending(scan, batch, state.final, pending)
        through = inputs.x * scan.skip.value.repeat(scan.shape.head_dim)
        if batch.mode == "decode":
            return _step(scan.shape, inputs, log_decay, dt, batch.positions[:, 0] == 0, state) + through, None
        chunks = ChunkedScan(scan.shape, batch, log_decay, dt)
        return chunks.forward(inputs.x, inputs.b, inputs.c, state) + through, (inputs, dt, chunks)

    def mamba2_scan_backward(
        self, d_inputs: ScanInputs, dy: Tensor, scan: Mamba2Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        inputs, dt, chunks = saved
        dx, d_inputs.b[...], d_inputs.c[...], d_log_decay, d_weight = chunks.backward(dy, d_state)
        np.add(dx, dy * scan.skip.value.repeat(scan.shape.head_dim), out=d_inputs.x)
        scan.skip.grad += maths.column_dots(dy, inputs.x).reshape(scan.shape.heads, -1).sum(axis=1)

        rate = -np.exp(scan.a_log.value)
        scan.a_log.grad += maths.column_dots(d_log_decay, dt) * rate
        moves = (dt > scan.dt_limit[0]) & (dt < scan.dt_limit[1])
        d_biased = (d_log_decay * rate + d_weight) * maths.sigmoid(inputs.raw_dt + scan.dt_bias.value)
        d_inputs.raw_dt[...] = np.where(moves, d_biased, 0)
        scan.dt_bias.grad += d_inputs.raw_dt.sum(axis=0)

    def mamba2_flush(
        self, target: np.ndarray, scan: Mamba2Scan, state: Tensor, pending: Tensor, positions: Tensor
    ) -> None:
        """This backend leaves no token pending."""
        target[...] = state

    def mamba2_packed_widths(self, scan: Mamba2Scan) -> tuple[int, int] | None:
        return None

    def mamba2_pack(
        self, state: Tensor, pending: Tensor, scan: Mamba2Scan, saved_state: Tensor, saved_pending: Tensor | None
    ) -> None:
        state[...], pending[...] = saved_state, 0 if saved_pending is None else saved_pending

    def mamba2_unpack(
        self, saved_state: Tensor, saved_pending: Tensor, scan: Mamba2Scan, state: Tensor, pending: Tensor
    ) -> None:
        saved_state[...], saved_pending[...] = state, pending


def _step(
    shape: ScanShape, inputs: ScanInputs, log_decay: np.ndarray, dt: np.ndarray, starts: np.ndarray, state: Carry
) -> np.ndarray:
    """One token of the recurrence, with the axes (sequence, group, head of the group, channel, state)."""
    heads = len(dt), shape.groups, shape.heads // shape.groups
    b, c = (each.reshape(len(dt), shape.groups, 1, 1, -1) for each in (inputs.b, inputs.c))
    before, after = (side.reshape(*heads, shape.head_dim, -1) for side in (state.initial, state.final))
    np.multiply(before, maths.decay(log_decay).reshape(*heads, 1, 1), out=after)
    after[starts] = 0
    after += (inputs.x.reshape(*heads, -1) * dt.reshape(*heads, 1))[..., None] * b
    return (after @ c.mT).reshape(inputs.x.shape)


def _add_pending(scan: Mamba2Scan, batch: Batch, state: np.ndarray, pending: np.ndarray) -> None:
    """Moves the tokens that a GPU left pending into S. This backend leaves none."""
    shape, tokens = scan.shape, pending[:, : scan.saved_tokens_width]
    edges = np.cumsum([shape.channels, shape.keys, shape.heads])
    *parts, _ = np.split(tokens.reshape(batch.sequences, PENDING_TOKENS, -1), edges, axis=2)
    counted = np.arange(PENDING_TOKENS) < np.maximum(batch.positions[:, :1], 0) % PENDING_TOKENS
    if parts[2][counted].any():
        x, b, dt = (np.where(counted[..., None], part, 0).reshape(counted.size, -1) for part in parts)
        chunks = ChunkedScan(
            shape, Batch(np.ones(counted.shape, np.int32), "train"), -dt * np.exp(scan.a_log.value), dt
        )
        chunks.forward(x, b, b, Carry(state.copy(), state))
    parts[2][batch.positions[:, 0] >= 0] = 0
