"""The scans on a caller's NumPy arrays. Mamba-3's states have the axes (sequence, head, row or rank, column)."""

import numpy as np

from mamba_rt.backends.interface.extras.scans import PlainState, StateUpdate
from mamba_rt.backends.interface.mamba3 import Mamba3Scan, Mamba3Shape
from mamba_rt.backends.interface.runtime import Batch, Tensor, split
from mamba_rt.backends.reference import maths
from mamba_rt.backends.reference.eager import Eager


class Scans(Eager):
    def as_rows(self, array: np.ndarray, axes: int) -> Tensor:
        return self.matrix(np.ascontiguousarray(array), axes)  # so that strides change no sum's order

    def as_weights(self, array: np.ndarray) -> Tensor:
        return np.ascontiguousarray(array if array.ndim == 1 else array.reshape(len(array), -1), self.wide)

    def transposed(self, array: np.ndarray) -> Tensor:
        return array.mT.flatten()

    def state_update(self, arrays: StateUpdate, softplus: bool) -> Tensor:
        x, dt, a, b, c = (each.astype(self.wide) for each in (arrays.x, arrays.dt, arrays.a, arrays.b, arrays.c))
        slots = np.arange(len(x)) if arrays.slots is None else arrays.slots
        active = (slots >= 0) & (slots < len(arrays.state))
        if arrays.dt_bias is not None:
            dt += arrays.dt_bias
        dt = maths.softplus(dt) if softplus else dt
        b, c = (each.repeat(x.shape[1] // each.shape[1], axis=1)[:, :, None] for each in (b, c))

        state = np.exp(dt[..., None] * a) * arrays.state[np.where(active, slots, 0)].astype(self.wide)
        state += (dt * x)[..., None] * b
        arrays.state[slots[active]] = state[active]
        out = (state @ c.mT)[..., 0]
        if arrays.skip is not None:
            out += arrays.skip * x
        if arrays.z is not None:
            out *= maths.silu(arrays.z.astype(self.wide))
        out[~active] = 0
        return out.ravel()

    def count_positions(self, resets: Tensor, shape: tuple[int, int], first: int) -> Tensor:
        tokens = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
        return tokens - np.maximum.accumulate(np.where(resets is not None and resets, tokens, -first), axis=1)

    def last_document(self, state: Tensor, channels: int, batch: Batch) -> Tensor:
        ages = np.arange(state.shape[1])[::-1] // channels
        return np.where(ages <= batch.positions[:, -1:], state, 0)

    def mamba3_carry(self, scan: Mamba3Scan, plain: PlainState) -> Tensor:
        state = _Carried.reordering(scan.shape, plain)
        state.turn[...] = np.stack([np.cos(plain.theta), np.sin(plain.theta)], axis=-1).reshape(state.turn.shape)
        return state.whole

    def mamba3_carry_backward(self, d_state: Tensor, scan: Mamba3Scan, state: Tensor) -> PlainState:
        d = _Carried(scan.shape, d_state)
        turn = np.nan_to_num(_Carried(scan.shape, state).turn)  # ahead of a reset, the state may hold anything
        return d.plain(d.z, turn[..., 0] * d.turn[..., 1] - turn[..., 1] * d.turn[..., 0])

    def mamba3_plain(self, scan: Mamba3Scan, state: Tensor) -> PlainState:
        at = _Carried(scan.shape, state)
        s = at.z + (at.own * at.x * _mimo_x(scan)).mT @ at.k
        return at.plain(s, np.arctan2(at.turn[..., 1], at.turn[..., 0]))

    def mamba3_plain_backward(self, d_plain: PlainState, scan: Mamba3Scan, state: Tensor) -> Tensor:
        at, d, mimo_x = _Carried(scan.shape, state), _Carried.reordering(scan.shape, d_plain), _mimo_x(scan)
        along = at.k @ d.z.mT
        through = (along * mimo_x).sum(axis=2, keepdims=True)
        d.k += (at.own * at.x * mimo_x) @ d.z
        d.x += at.own * through
        d.own[...] = (at.x * through).sum(axis=3, keepdims=True)
        d.turn[...] = at.turn[..., ::-1] * [-1, 1] * d_plain.theta.reshape(*d.turn.shape[:3], 1)
        if scan.mimo_x:
            scan.mimo_x.grad += (at.own * at.x * along).sum(axis=0).reshape(scan.mimo_x.grad.shape)
        return d.whole


class _Carried:
    """Views of the parts of a state that the scan carries, or of its gradient."""

    def __init__(self, shape: Mamba3Shape, whole: np.ndarray) -> None:
        self.whole, heads = whole, (len(whole), shape.heads)
        z, last = split(whole, *shape.state_widths)
        k, x, turn, own = np.split(last.reshape(*heads, 1, -1), np.cumsum(shape.last_widths[:-1]), axis=3)
        self.z, self.k = z.reshape(*heads, -1, shape.state), k.reshape(*heads, -1, shape.state)
        self.x, self.turn, self.own = x, turn.reshape(*heads, -1, 2), own
        self.order = np.arange(shape.state).reshape(2 if shape.mimo else 1, -1).T.ravel()

    @classmethod
    def reordering(cls, shape: Mamba3Shape, plain: PlainState) -> "_Carried":
        """With S, k and x in their places, and zeros for the rest."""
        made = cls(shape, np.zeros((plain.x.size // shape.channels, sum(shape.state_widths)), plain.x.dtype))
        made.z[...] = plain.s.reshape(made.z.shape)[..., made.order]
        made.k[...] = plain.k.reshape(made.k.shape)[..., made.order]
        made.x[...] = plain.x.reshape(made.x.shape)
        return made

    def plain(self, s: np.ndarray, theta: np.ndarray) -> PlainState:
        back = self.order.argsort()
        return PlainState(s[..., back].ravel(), self.k[..., back].ravel(), self.x.ravel(), theta.ravel())


def _mimo_x(scan: Mamba3Scan) -> np.ndarray | int:
    return scan.mimo_x.value.reshape(scan.shape.heads, scan.shape.rank, -1) if scan.mimo_x else 1
