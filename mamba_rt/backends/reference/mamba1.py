"""Mamba-1's scan in NumPy."""

from typing import Any

import numpy as np

from mamba_rt.backends.interface.mamba1 import BareGradients, BareInputs, BareScan, Mamba1Scan
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor, split
from mamba_rt.backends.reference import maths
from mamba_rt.backends.reference.layers import Layers
from mamba_rt.backends.reference.runtime import through_slots

CHUNK = 32  # tokens from one kept state to the next


class Mamba1(Layers):
    @through_slots
    def mamba1_scan(self, scan: Mamba1Scan, x: Tensor, z: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        parts = split(self.linear(x, scan.x_proj), *scan.widths)
        norms = [maths.normalize(part, scan.eps) for part in parts] if scan.eps else []
        r, b, c = [unit for unit, _ in norms] or parts
        if scan.gains:
            r, b, c = (part * gain.value for part, gain in zip((r, b, c), scan.gains, strict=True))
        inputs = BareInputs(x, z, self.linear(r, scan.dt_proj), b, c)
        out, scanned = self.bare_scan(scan.bare, inputs, batch, state)
        return out, (inputs, r, norms, scanned)

    def mamba1_scan_backward(
        self, dx: Tensor, dz: Tensor, d_out: Tensor, scan: Mamba1Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        inputs, r, norms, scanned = saved
        d = BareGradients(dx, dz, self.empty(dx.shape, self.dtype), self.empty((len(dx), 2 * scan.state), self.dtype))
        self.bare_scan_backward(d, d_out, scan.bare, inputs, scanned, batch, d_state)
        d_parts = [self.linear_backward(d.raw_dt, r, scan.dt_proj), *split(d.keys, scan.state, scan.state)]
        for index, gain in enumerate(scan.gains):
            gain.grad += maths.column_dots(d_parts[index], norms[index][0])
            d_parts[index] = d_parts[index] * gain.value
        if norms:
            d_parts = [maths.normalize_backward(part, *norm) for part, norm in zip(d_parts, norms, strict=True)]
        dx += self.linear_backward(np.concatenate(d_parts, axis=1), inputs.x, scan.x_proj)

    def bare_scan(self, scan: BareScan, inputs: BareInputs, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        x, z, raw_dt, b, c = inputs
        dt = maths.softplus(raw_dt + scan.dt_bias.value)
        dt[batch.positions.ravel() < 0] = 0
        recurrence = _Recurrence(batch, -np.exp(scan.a_log.value), dt, dt * x, b, c)
        y = recurrence.forward(state) + x * scan.skip.value
        return y if z is None else self.gate(y, z), (dt, recurrence, y)

    def bare_scan_backward(
        self, d: BareGradients, d_out: Tensor, scan: BareScan, inputs: BareInputs, saved: Any, batch: Batch,
        d_state: Carry,
    ) -> None:  # fmt: skip
        (dt, recurrence, y), x, dy = saved, inputs.x, d_out
        if inputs.z is not None:
            self.gate_backward(dy := np.empty_like(y), d.z, d_out, y, inputs.z)
        d_rate, d_dt, d_written, *d_keys = recurrence.backward(dy, d_state)
        d.x[...] = d_written * dt + dy * scan.skip.value
        d.raw_dt[...] = (d_dt + d_written * x) * -np.expm1(-dt)  # softplus's slope, from its value
        np.concatenate(d_keys, axis=1, out=d.keys)
        scan.dt_bias.grad += d.raw_dt.sum(axis=0)
        scan.a_log.grad -= d_rate * np.exp(scan.a_log.value)
        scan.skip.grad += maths.column_dots(dy, x)


class _Recurrence:
    """S = exp(dt rate) S + written b,  y = S . c, a token at a time for all sequences and channels at once.

    Arguments and results have a row for each token. A state here has the axes (sequence, state, channel).
    """

    def __init__(self, batch: Batch, rate: np.ndarray, *inputs: np.ndarray) -> None:
        self.batch, self.rate = batch, np.ascontiguousarray(rate.T)
        self.dt, self.written, self.b, self.c = map(self._by_time, inputs)
        self.starts = batch.positions.T == 0
        self.checkpoints: list[np.ndarray] = []

    def forward(self, carry: Carry) -> np.ndarray:
        state, y = self._read(carry.initial), np.empty_like(self.dt)
        for t in range(self.batch.length):
            if self.batch.backward and t % CHUNK == 0:
                self.checkpoints.append(state)
            _, _, state = self._step(state, t)
            np.matmul(self.c[t], state, out=y[t])
        self._write(carry.final, state)
        return self._by_row(y)

    def backward(self, dy: np.ndarray, d_carry: Carry) -> list[np.ndarray]:
        """The gradients of rate, dt, written, b and c."""
        dy, d_state, d_rate = self._by_time(dy), self._read(d_carry.final), np.zeros_like(self.rate)
        d_dt, d_written, db, dc = gradients = [np.empty_like(each) for each in (self.dt, self.written, self.b, self.c)]
        for chunk, state in reversed(list(enumerate(self.checkpoints))):
            steps = []
            for t in range(self.batch.length)[chunk * CHUNK :][:CHUNK]:
                decay, kept, state = self._step(state, t)
                np.matmul(dy[t], state.mT, out=dc[t])
                steps.append((t, decay, kept))
            for t, decay, kept in reversed(steps):
                d_state += self.c[t].mT * dy[t]
                np.matmul(self.b[t], d_state, out=d_written[t])
                np.matmul(self.written[t], d_state.mT, out=db[t])
                d_log_decay = np.multiply(kept, d_state, out=kept)
                d_dt[t, :, 0] = np.einsum("snc,nc->sc", d_log_decay, self.rate)
                d_rate += np.einsum("snc,sc->nc", d_log_decay, self.dt[t, :, 0])
                d_state *= decay
                d_state[self.starts[t]] = 0
        self._write(d_carry.initial, d_state)
        return [d_rate.T, *map(self._by_row, gradients)]

    def _step(self, state: np.ndarray, t: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The decay, what it keeps of the state, and the new state."""
        decay = maths.decay(self.dt[t] * self.rate)
        kept = decay * state
        kept[self.starts[t]] = 0
        state = self.b[t].mT * self.written[t]
        state += kept
        return decay, kept, state

    def _by_time(self, rows: np.ndarray) -> np.ndarray:
        """As (token, sequence, 1, column)."""
        return rows.reshape(self.batch.sequences, self.batch.length, 1, -1).swapaxes(0, 1)

    def _by_row(self, by_time: np.ndarray) -> np.ndarray:
        return by_time.swapaxes(0, 1).reshape(-1, by_time.shape[-1])

    def _read(self, carried: np.ndarray | None) -> np.ndarray:
        if carried is None:
            return np.zeros((self.batch.sequences, *self.rate.shape), self.rate.dtype)
        return carried.reshape(self.batch.sequences, -1, len(self.rate)).mT.copy()

    def _write(self, carried: np.ndarray | None, state: np.ndarray) -> None:
        if carried is not None:
            carried[...] = state.mT.reshape(carried.shape)
