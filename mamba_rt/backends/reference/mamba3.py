"""Mamba-3 in NumPy. Arrays have the axes (sequence, token, head, rank, channel), or the first few of them.

Each class is one stage of one pass: making it runs the stage forward.
"""

from typing import Any

import numpy as np

from mamba_rt.backends.interface.mamba3 import Mamba3Scan, Mamba3Shape
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor, split
from mamba_rt.backends.reference import maths
from mamba_rt.backends.reference.runtime import CpuRuntime, through_slots
from mamba_rt.backends.reference.ssd import ChunkedScan


class Mamba3(CpuRuntime):
    @through_slots
    def mamba3_scan(
        self, scan: Mamba3Scan, inputs: Tensor, batch: Batch, state: Carry, pending: Tensor = None
    ) -> tuple[Tensor, Any]:
        if pending is not None:
            self._add_pending(scan, batch, state, pending)
        shape, (scan_state, last) = scan.shape, state.split(*scan.shape.state_widths)
        z, x, b, c, raw_dt, a, trap, angle = (_unfold(part, batch) for part in split(inputs, *shape.input_widths))
        z, x = (part.reshape(*raw_dt.shape, 1, -1) for part in (z, x))
        history = History(shape, batch, last.initial, self.wide)
        old_k, old_x, old_turn, old_own = history.before

        steps = Steps(scan, raw_dt, a, trap, old_own, batch)
        rotation = Rotation(angle, steps.dt, old_turn, batch)
        keys = Keys(scan, b, scan.b_gain, scan.b_bias, rotation)
        queries = Keys(scan, c, scan.c_gain, scan.c_bias, rotation)
        history.save(last.final, keys.rotated, x, rotation.turns.view(self.wide), steps.own)

        rows, earlier_x = Rows(shape, batch), _delay(old_x, x)
        chunks = ChunkedScan(shape.scan, rows.batch, rows.first(steps.log_decay), rows.each(steps.weight))
        v, k = rows.spread(_scale(earlier_x, scan.mimo_x)), rows.spread(_delay(old_k, keys.rotated))
        y = rows.gather(chunks.forward(v, k, rows.spread(queries.rotated), scan_state))

        dots = queries.rotated @ keys.rotated.mT
        mix = steps.own[..., None, None] * dots + scan.skip.value[:, None, None] * np.eye(shape.rank, dtype=self.wide)
        gate = Gate(scan, y + mix @ _scale(x, scan.mimo_x), z)
        saved = history, steps, rotation, keys, queries, rows, chunks, gate, x, earlier_x, dots, mix
        return gate.out.reshape(len(inputs), -1), saved

    def mamba3_scan_backward(self, d_out: Tensor, scan: Mamba3Scan, saved: Any, batch: Batch, d_state: Carry) -> Tensor:
        history, steps, rotation, keys, queries, rows, chunks, gate, x, earlier_x, dots, mix = saved
        d_scan_state, d_last = d_state.split(*scan.shape.state_widths)
        dy, dz = gate.backward(d_out.reshape(x.shape))
        dv, dk, dq, d_log_decay, d_weight = map(rows.gather, chunks.backward(rows.spread(dy), d_scan_state))

        d_last_k, d_last_x, d_turns, d_own = history.save_backward(d_last.final)
        d_old_k, dk = _delay_backward(dk)
        d_old_x, dx = _delay_backward(_scale_backward(dv, earlier_x, scan.mimo_x))
        dx += d_last_x + _scale_backward(mix.mT @ dy, x, scan.mimo_x)

        d_mix = dy @ _scale(x, scan.mimo_x).mT
        scan.skip.grad += np.einsum("sthrr->h", d_mix)
        d_own += np.einsum("sthrq,sthrq->sth", d_mix, dots)
        d_dots = d_mix * steps.own[..., None, None]
        db, d_key_angles = keys.backward(dk + d_last_k + d_dots.mT @ queries.rotated)
        dc, d_query_angles = queries.backward(dq + d_dots @ keys.rotated)

        d_angle, d_dt, d_old_turn = rotation.backward(d_key_angles + d_query_angles, d_turns)
        *d_steps, d_old_own = steps.backward(d_dt, d_own, d_log_decay[..., 0, 0], d_weight.sum(axis=(3, 4)))
        history.before_backward(d_last, d_old_k, d_old_x, d_old_turn, d_old_own)
        return np.concatenate([d.reshape(len(d_out), -1) for d in (dz, dx, db, dc, *d_steps, d_angle)], axis=1)

    def mamba3_flush(self, target: Tensor, scan: Mamba3Scan, state: Tensor, pending: Tensor, positions: Tensor) -> None:
        """This backend leaves no token pending."""
        target[...] = state

    def mamba3_spare_width(self, scan: Mamba3Scan) -> int:
        return 0

    def _add_pending(self, scan: Mamba3Scan, batch: Batch, state: Carry, pending: np.ndarray) -> None:
        """Moves the tokens that a GPU left pending into the state."""
        shape, first = scan.shape, batch.positions[:, :1]
        tokens, statuses = split(pending, *shape.pending_widths)
        counts = np.where(statuses[:, :1] != 0, np.maximum(first, 0) % shape.span, 0)
        if counts.any():
            places, width = np.arange(shape.span), sum(shape.input_widths)
            inputs = np.zeros((batch.sequences, shape.span, width), self.dtype)
            kept = tokens.reshape(batch.sequences, shape.span, -1)[..., : width - shape.channels]
            inputs[..., shape.channels :] = np.where((places < counts)[..., None], kept, 0)
            earlier = Batch(np.where(places < counts, first - counts + places, -1).astype(np.int32), "train")
            self.mamba3_scan(scan, inputs.reshape(-1, width), earlier, state)
        statuses[first[:, 0] >= 0] = 0


class History:
    """The part of the state that describes each sequence's last token."""

    def __init__(self, shape: Mamba3Shape, batch: Batch, initial: np.ndarray | None, dtype: np.dtype) -> None:
        self.shape, self.batch, self.dtype = shape, batch, dtype
        counts = (batch.positions >= 0).sum(axis=1)
        self.moved = counts > 0
        self.ends = self.moved.nonzero()[0], counts[self.moved] - 1
        self.kept = np.zeros((batch.sequences, shape.state_widths[1]), dtype)
        if initial is not None:
            np.copyto(self.kept, initial, where=batch.positions[:, :1] != 0)
        self.before = self._fields(self.kept)

    def save(self, final: np.ndarray | None, *fields: np.ndarray) -> None:
        if final is not None:
            final[...] = self.kept
            for target, field in zip(self._fields(final), fields, strict=True):
                target[self.moved] = field[self.ends]

    def save_backward(self, d_final: np.ndarray | None) -> list[np.ndarray]:
        d_fields = [np.zeros((*self.batch.positions.shape, *field.shape[1:]), self.dtype) for field in self.before]
        if d_final is not None:
            for target, d_field in zip(d_fields, self._fields(d_final), strict=True):
                target[self.ends] = d_field[self.moved]
        return d_fields

    def before_backward(self, d_state: Carry, *d_fields: np.ndarray) -> None:
        if d_state.initial is not None:
            for target, d_field in zip(self._fields(d_state.initial), d_fields, strict=True):
                target[...] = d_field
            d_state.initial[~self.moved] = 0 if d_state.final is None else d_state.final[~self.moved]

    def _fields(self, state: np.ndarray) -> list[np.ndarray]:
        heads = state.reshape(len(state), self.shape.heads, -1)
        k, x, turn, own = np.split(heads, np.cumsum(self.shape.last_widths[:-1]), axis=2)
        return [k.reshape(*k.shape[:2], self.shape.rank, -1), x[:, :, None], turn, own[..., 0]]


class Steps:
    """Each token's decay, the weight `own` of its own input, and the `weight` of the previous token's."""

    def __init__(
        self, scan: Mamba3Scan, raw_dt: np.ndarray, a: np.ndarray, trap: np.ndarray, old_own: np.ndarray, batch: Batch
    ) -> None:
        self.scan, self.positions, self.biased = scan, batch.positions[..., None], raw_dt + scan.dt_bias.value
        self.dt, self.lam = maths.softplus(self.biased) * (self.positions >= 0), maths.sigmoid(trap)
        if scan.heavy_tail:
            below = 1 / (1 - np.minimum(a, 0))
            rate, slope = below + np.maximum(a, 0), below * below
        else:
            rate, slope = maths.softplus(a), maths.sigmoid(a)
        self.rate, self.slope = np.maximum(rate, scan.a_floor), slope * (rate > scan.a_floor)
        self.log_decay, self.own = -self.dt * self.rate, self.lam * self.dt
        self.reach = maths.decay(self.log_decay) * (self.positions > 0)
        self.weight = self.reach * (_delay(old_own, self.own) + self.dt - self.own)

    def backward(
        self, d_dt: np.ndarray, d_own: np.ndarray, d_log_decay: np.ndarray, d_weight: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The gradients of raw_dt, a, trap and old_own."""
        d_log_decay, d_sum = d_log_decay + d_weight * self.weight, d_weight * self.reach
        d_old_own, d_from_next = _delay_backward(d_sum)
        d_own = d_own + d_from_next - d_sum
        d_dt = d_dt + d_sum + d_own * self.lam - d_log_decay * self.rate
        d_raw_dt = d_dt * maths.sigmoid(self.biased) * (self.positions >= 0)
        self.scan.dt_bias.grad += d_raw_dt.sum(axis=(0, 1))
        return d_raw_dt, -d_log_decay * self.dt * self.slope, d_own * self.own * (1 - self.lam), d_old_own


class Rotation:
    """`turns` is exp(i theta). The running sums are taken in f64, one document at a time."""

    def __init__(self, angle: np.ndarray, dt: np.ndarray, old_turn: np.ndarray, batch: Batch) -> None:
        self.tanh, self.dt, self.starts = np.tanh(angle), dt, batch.positions == 0
        self.old_turn = _complex(old_turn)
        theta = np.pi * np.einsum("sth,stm->sthm", dt, self.tanh, dtype=np.float64)
        theta[:, 0] += np.angle(self.old_turn)
        for document in self._documents(theta):
            np.cumsum(document, axis=0, out=document)
        theta = (theta - 2 * np.pi * np.rint(theta / (2 * np.pi))).astype(dt.dtype)
        self.turns = np.cos(theta) + 1j * np.sin(theta)

    def backward(self, d_theta: np.ndarray, d_turns: np.ndarray) -> tuple[np.ndarray, ...]:
        """The gradients of angle, dt and old_turn."""
        d_theta = d_theta + (self.turns.conj() * _complex(d_turns)).imag
        for document in self._documents(d_theta):
            np.cumsum(document[::-1], axis=0, out=document[::-1])
        d_angle = np.pi * (1 - self.tanh**2) * np.einsum("sthm,sth->stm", d_theta, self.dt)
        d_old_turn = 1j * self.old_turn * d_theta[:, 0]
        return d_angle, np.pi * np.vecdot(d_theta, self.tanh[:, :, None]), d_old_turn.view(d_theta.dtype)

    def _documents(self, values: np.ndarray) -> list[np.ndarray]:
        rows = zip(values, self.starts, strict=True)
        return [document for row, starts in rows for document in np.split(row, starts.nonzero()[0])]


class Keys:
    """Each head's keys from b, or its queries from c."""

    def __init__(self, scan: Mamba3Scan, raw: np.ndarray, gain: Parameter, bias: Parameter, rotation: Rotation) -> None:
        shape = self.shape = scan.shape
        self.gain, self.bias, self.turns = gain, bias, rotation.turns[:, :, :, None]
        columns = np.arange(shape.state)
        self.order = columns.reshape(2, -1).T.ravel() if shape.mimo else columns
        by_group = raw.reshape(*raw.shape[:2], shape.rank, shape.groups, -1).swapaxes(2, 3)
        self.unit, self.scale = maths.normalize(by_group, scan.eps)
        self.rotated = (self.unit * gain.value).take(self.order, axis=-1).repeat(shape.heads // shape.groups, axis=2)
        self.rotated += bias.value.reshape(shape.heads, shape.rank, -1)[..., self.order]
        self._pairs(self.rotated)[...] *= self.turns

    def backward(self, d_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of `raw` and of theta. Overwrites `d_keys`."""
        d_pairs, back = self._pairs(d_keys), self.order.argsort()
        d_theta = (self._pairs(self.rotated).conj() * d_pairs).imag.sum(axis=3)
        d_pairs *= self.turns.conj()
        self.bias.grad += d_keys.sum(axis=(0, 1))[..., back].reshape(self.shape.heads, -1)
        d_normed = d_keys.reshape(*self.unit.shape[:3], -1, *self.unit.shape[3:]).sum(axis=3)[..., back]
        self.gain.grad += maths.column_dots(d_normed, self.unit)
        return maths.normalize_backward(d_normed * self.gain.value, self.unit, self.scale).swapaxes(2, 3), d_theta

    def _pairs(self, keys: np.ndarray) -> np.ndarray:
        return keys.view(self.turns.dtype)[..., : self.shape.angles]


class Gate:
    def __init__(self, scan: Mamba3Scan, y: np.ndarray, z: np.ndarray) -> None:
        self.scan, self.z = scan, z
        if scan.gain:
            self.unit, self.scale = maths.normalize(y, scan.eps)
            y = self.unit * scan.gain.value.reshape(z.shape[2:])
        self.y, self.gates = y, _scale(z, scan.mimo_z)
        self.out = _scale(y * maths.silu(self.gates), scan.mimo_o).sum(axis=3)

    def backward(self, d_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of y and z."""
        scan, opened = self.scan, maths.silu(self.gates)
        if scan.mimo_o:
            _add_products(scan.mimo_o, d_out, self.y * opened)
        d_gated = _scale(d_out, scan.mimo_o)
        dy, dz = d_gated * opened, _scale_backward(d_gated * self.y * maths.silu_slope(self.gates), self.z, scan.mimo_z)
        if scan.gain:
            scan.gain.grad += np.einsum("sthrp,sthrp->hp", dy, self.unit).ravel()
            dy = maths.normalize_backward(dy * scan.gain.value.reshape(dz.shape[2:]), self.unit, self.scale)
        return dy, dz


class Rows:
    """Lays tokens out as the rows that the chunked scan sees."""

    def __init__(self, shape: Mamba3Shape, batch: Batch) -> None:
        self.shape, self.tokens, self.count = shape, batch.positions.shape, shape.scan.rank
        positions = batch.positions.repeat(self.count, axis=1)
        self.batch = Batch(positions * self.count + np.arange(positions.shape[1]) % self.count, "train")

    def spread(self, values: np.ndarray) -> np.ndarray:
        rows = np.zeros((*self.tokens, self.count, self.shape.heads, values.shape[4]), values.dtype)
        rows[:, :, : values.shape[3]] = values.swapaxes(2, 3)
        return rows.reshape(self.batch.positions.size, -1)

    def first(self, values: np.ndarray) -> np.ndarray:
        return self.spread(values[..., None, None])

    def each(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, self.shape.heads).repeat(self.count, axis=0)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        by_rank = rows.reshape(*self.tokens, self.count, self.shape.heads, -1)[:, :, : self.shape.rank]
        return np.ascontiguousarray(by_rank.swapaxes(2, 3))


def _unfold(rows: np.ndarray, batch: Batch) -> np.ndarray:
    return rows.reshape(batch.sequences, batch.length, -1)


def _complex(pairs: np.ndarray) -> np.ndarray:
    return pairs[..., ::2] + 1j * pairs[..., 1::2]


def _delay(first: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Gives each token the previous one's values."""
    return np.concatenate([first[:, None], values[:, :-1]], axis=1)


def _delay_backward(d: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return d[:, 0], np.concatenate([d[:, 1:], np.zeros_like(d[:, :1])], axis=1)


def _scale(values: np.ndarray, mimo: Parameter | None) -> np.ndarray:
    return values * mimo.value.reshape(values.shape[2], -1, values.shape[4]) if mimo else values


def _scale_backward(d: np.ndarray, values: np.ndarray, mimo: Parameter | None) -> np.ndarray:
    """For `values` that all ranks share."""
    if not mimo:
        return d
    _add_products(mimo, d, values)
    return _scale(d, mimo).sum(axis=3, keepdims=True)


def _add_products(mimo: Parameter, a: np.ndarray, b: np.ndarray) -> None:
    mimo.grad += np.einsum("sthrp,sthrp->hrp", a, b).reshape(mimo.grad.shape)
