"""Dense scores whose rows are divided by their L1 norms, and attention with them."""

from typing import Any

from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.scores import Scored
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.operators.call import Call, like
from mamba_rt.operators.replay import replayed


@replayed
def l1_scores(q: Array, slopes: Array = None, *, stream: Any = None) -> Array:
    """(B, H, T, T): q[t] . q[s] / sqrt(L) + slope * (s - t), over the sum of the row's absolute values plus 1e-6."""
    call = Call(stream)
    q, slopes = _take(call, q, slopes)
    return call.run(_scores, q.dtype, (q, slopes), [("B H T T", q.dtype)])[0]


@replayed
def l1_scores_backward(d_out: Array, q: Array, slopes: Array = None, *, stream: Any = None) -> tuple[Array, ...]:
    """The gradients of q and slopes."""
    call = Call(stream)
    q, slopes = _take(call, q, slopes)
    d_out = call.take("d_out", d_out, "B H T T", q.dtype)
    return call.run(_scores_backward, q.dtype, (d_out, q, slopes), like(q, slopes))


@replayed
def l1_attention(q: Array, v: Array, slopes: Array = None, *, stream: Any = None) -> Array:
    """(B, T, H, E): `l1_scores` times v. A GPU never stores the scores."""
    call = Call(stream)
    q, slopes = _take(call, q, slopes)
    v = call.take("v", v, "B T H|1 E", q.dtype)
    return call.run(_attention, q.dtype, (q, v, slopes), [("B T H E", q.dtype)])[0]


@replayed
def l1_attention_backward(
    d_out: Array, q: Array, v: Array, slopes: Array = None, *, stream: Any = None
) -> tuple[Array, ...]:
    """The gradients of q, v and slopes."""
    call = Call(stream)
    q, slopes = _take(call, q, slopes)
    v, d_out = call.take("v", v, "B T H|1 E", q.dtype), call.take("d_out", d_out, "B T H E", q.dtype)
    return call.run(_attention_backward, q.dtype, (d_out, q, v, slopes), like(q, v, slopes))


def _take(call: Call, q: Any, slopes: Any) -> tuple[Array, Array]:
    q = call.take("q", q, "B T H L")
    return q, call.take("slopes", slopes, "H", accum_dtype(q.dtype), optional=True)


def _scored(ops: ExtraOps, q: Array, slopes: Array) -> Scored:
    return Scored(q.shape[1], q.shape[2], ops.matrix(q, 2), ops.vector(slopes))


def _scores(ops: ExtraOps, q: Array, slopes: Array) -> list[Tensor]:
    return [ops.l1_scores(_scored(ops, q, slopes))]


def _scores_backward(ops: ExtraOps, d_out: Array, q: Array, slopes: Array) -> tuple[Tensor, ...]:
    gradients = ops.l1_scores_backward(ops.matrix(d_out), _scored(ops, q, slopes))
    return gradients[:-1] if slopes is None else gradients


def _attention(ops: ExtraOps, q: Array, v: Array, slopes: Array) -> list[Tensor]:
    return [ops.l1_attention(_scored(ops, q, slopes), ops.matrix(v, 2), v.shape[-1])]


def _attention_backward(ops: ExtraOps, d_out: Array, q: Array, v: Array, slopes: Array) -> tuple[Tensor, ...]:
    gradients = ops.l1_attention_backward(ops.matrix(d_out, 2), _scored(ops, q, slopes), ops.matrix(v, 2))
    return gradients[:-1] if slopes is None else gradients
