"""The Dragon's memories in NumPy. Arrays here have the axes (sequence, token, head, channel)."""

import numpy as np

from mamba_rt.backends.interface.extras.rho import EPSILON, Inputs, RhoAttention, Rwkv8
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter
from mamba_rt.backends.reference.eager import Eager
from mamba_rt.backends.reference.extras.rho_scan import RhoScan
from mamba_rt.backends.reference.maths import sigmoid, softplus
from mamba_rt.backends.reference.runtime import through_slots


class Rho(Eager):
    @through_slots
    def rho_attention(
        self, memory: RhoAttention, q: np.ndarray, v: np.ndarray, batch: Batch, rho: Carry
    ) -> tuple[np.ndarray, Inputs]:
        saved = Inputs(q, v, _kept(rho, batch))
        keys = _Rotation(memory, batch, _heads(q, batch, memory.latent)).keys
        return _forward(batch, _decay(memory), 1, keys, keys, _heads(v, batch, memory.width), rho), saved

    def rho_attention_backward(
        self, dy: np.ndarray, memory: RhoAttention, saved: Inputs, batch: Batch, d_rho: Carry
    ) -> tuple[np.ndarray, np.ndarray]:
        rotation = _Rotation(memory, batch, _heads(saved.q, batch, memory.latent))
        scan = RhoScan(batch, _decay(memory), 1, rotation.keys, rotation.keys, _heads(saved.v, batch, memory.width))
        dr, dk, dv, d_decay = scan.backward(_heads(dy, batch, memory.width), saved.rho, d_rho)
        if isinstance(memory.decay, Parameter) and memory.decay.grad is not None:
            memory.decay.grad += d_decay[:, 0]
        return _rows(rotation.backward(dr + dk)), _rows(dv)

    @through_slots
    def rwkv8(
        self, memory: Rwkv8, q: np.ndarray, v: np.ndarray, batch: Batch, rho: Carry, n: Carry
    ) -> tuple[np.ndarray, Inputs]:
        saved = Inputs(q, v, _kept(rho, batch), _kept(n, batch))
        reader = _Reader(memory, batch, _heads(q, batch, memory.latent), n)
        return _forward(batch, reader.w, 0, reader.r, reader.q, _heads(v, batch, memory.width), rho), saved

    def rwkv8_backward(
        self, dy: np.ndarray, memory: Rwkv8, saved: Inputs, batch: Batch, d_rho: Carry, d_n: Carry
    ) -> tuple[np.ndarray, np.ndarray]:
        reader = _Reader(memory, batch, _heads(saved.q, batch, memory.latent), Carry(saved.n))
        scan = RhoScan(batch, reader.w, 0, reader.r, reader.q, _heads(saved.v, batch, memory.width))
        dr, dk, dv, dw = scan.backward(_heads(dy, batch, memory.width), saved.rho, d_rho)
        dq, dw_of_n = reader.backward(dr, d_n)
        raw = memory.raw_decay
        raw.grad += (dw + dw_of_n).reshape(-1) * sigmoid(raw.value) * sigmoid(-raw.value)
        return _rows(dq + dk), _rows(dv)


class _Rotation:
    """A pair of channels is a complex number, which a position multiplies."""

    def __init__(self, memory: RhoAttention, batch: Batch, q: np.ndarray) -> None:
        self.kind, self.q, self.keys = memory.rotation, q, q
        if self.kind:
            positions = batch.positions if memory.start is None else memory.start[:, None] + np.arange(batch.length)
            pair = np.result_type(q.dtype, np.complex64)
            distinct, index = np.unique(positions, return_inverse=True)
            self.turns = np.exp(1j * distinct[:, None, None] * memory.frequencies).astype(pair)[index]
        if self.kind == "rope":
            self.keys = (np.ascontiguousarray(q).view(pair) * self.turns).view(q.dtype)
        elif self.kind == "pope":
            self.q = np.where(batch.positions[..., None, None] < 0, 0, q)
            size = softplus(self.q)
            self.keys = np.concatenate([size * self.turns.real, size * self.turns.imag], axis=-1)

    def backward(self, d_keys: np.ndarray) -> np.ndarray:
        if self.kind == "rope":
            return (np.ascontiguousarray(d_keys).view(self.turns.dtype) * self.turns.conj()).view(d_keys.dtype)
        if self.kind == "pope":
            d_real, d_imaginary = np.split(d_keys, 2, axis=-1)
            return (d_real * self.turns.real + d_imaginary * self.turns.imag) * sigmoid(self.q)
        return d_keys


class _Reader:
    """What rwkv8 reads rho with: r = a / (n + eps)."""

    def __init__(self, memory: Rwkv8, batch: Batch, q: np.ndarray, n: Carry) -> None:
        self.w = w = sigmoid(memory.raw_decay.value).reshape(memory.heads, memory.latent)
        self.live, self.starts = (batch.positions >= 0)[..., None, None], (batch.positions == 0)[..., None, None]
        self.q = q = np.where(self.live, q, 0)
        self.n = np.empty_like(q)  # before each token's write
        now = np.zeros_like(q[:, 0]) if n.initial is None else n.initial.reshape(-1, *w.shape)
        for t in range(batch.length):
            self.n[:, t] = now = np.where(self.starts[:, t], 0, now)
            now = np.where(self.live[:, t], w * now + q[:, t], now)
        if n.final is not None:
            n.final[...] = now.reshape(n.final.shape)
        self.total = q.sum(axis=-1, keepdims=True) + EPSILON
        self.a = q / self.total
        self.r = self.a / (self.n + EPSILON)

    def backward(self, dr: np.ndarray, d_n: Carry) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of q and w."""
        da = dr / (self.n + EPSILON)
        d_read, d_written = -da * self.r, np.empty_like(da)
        now = np.zeros_like(da[:, 0]) if d_n.final is None else d_n.final.reshape(-1, *self.w.shape)
        for t in reversed(range(da.shape[1])):
            d_written[:, t] = now * self.live[:, t]
            now = np.where(self.live[:, t], self.w * now + d_read[:, t], now) * ~self.starts[:, t]
        if d_n.initial is not None:
            d_n.initial[...] = now.reshape(d_n.initial.shape)
        dq = (da - np.vecdot(da, self.a)[..., None]) / self.total + d_written
        return dq, np.einsum("bthl,bthl->hl", d_written, self.n)


def _forward(
    batch: Batch, w: np.ndarray, lag: int, r: np.ndarray, k: np.ndarray, v: np.ndarray, rho: Carry
) -> np.ndarray:
    """The scan, or for one token of each sequence the recurrence itself."""
    if batch.length > 1 or rho.initial is None or (batch.positions <= 0).any():
        return _rows(RhoScan(batch, w, lag, r, k, v).forward(rho))
    before, w = rho.initial.reshape(*r[:, 0].shape, -1), w.astype(r.dtype)
    y = r[:, 0, :, None] @ before
    if rho.final is not None:
        after = w[..., None] * before + (k[:, 0] * w**lag)[..., None] * v[:, 0, :, None]
        rho.final[...] = after.reshape(rho.final.shape)
    return y.reshape(batch.sequences, -1)


def _decay(memory: RhoAttention) -> np.ndarray:
    given = memory.decay.value if isinstance(memory.decay, Parameter) else memory.decay
    return np.clip(np.ones(memory.heads) if given is None else given, 0, 1)[:, None]


def _kept(state: Carry, batch: Batch) -> np.ndarray | None:
    return state.initial.copy() if batch.backward and state.in_place else state.initial


def _heads(rows: np.ndarray, batch: Batch, channels: int) -> np.ndarray:
    return rows.reshape(batch.sequences, batch.length, -1, channels)


def _rows(heads: np.ndarray) -> np.ndarray:
    return heads.reshape(heads.shape[0] * heads.shape[1], -1)
