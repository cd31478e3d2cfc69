"""Rho attention and the rwkv8 memory. docs/operators/rho.md has their maths."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np

from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.rho import THETA, Inputs, RhoAttention, Rwkv8, alibi_decay
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor
from mamba_rt.operators.call import I32, Call, like
from mamba_rt.operators.replay import replayed
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import NotNegative, Rule, convert

Position = Literal["alibi", "rope", "pope"]
Theta = Annotated[float, Rule("at least 1 and finite", lambda value: 1 <= value < math.inf)]


@replayed
def rho_attention(
    q: Array, v: Array, decay: Array = None, state: Array = None, *,
    position: Position | None = None, slopes: tuple[float, ...] | None = None, theta: float = THETA,
    start: Array = None, resets: Array = None, stream: Any = None,
) -> tuple[Array, ...]:  # fmt: skip
    """y and the final state, where y_t = q_t^T state, and then state = decay (state + q_t v_t^T)."""
    call = Call(stream)
    q, v, resets = _take_tokens(call, q, v, resets)
    memory = _settings(q, v, position, slopes, theta)
    arguments = q, v, *_take_attention(call, memory, q.dtype, decay, state, start), resets, memory
    return call.run(_attention, q.dtype, arguments, [("B T H E", q.dtype), ("B H R E", accum_dtype(q.dtype))])


@replayed
def rho_attention_backward(
    d_out: Array, q: Array, v: Array, decay: Array = None, state: Array = None, *,
    position: Position | None = None, slopes: tuple[float, ...] | None = None, theta: float = THETA,
    start: Array = None, resets: Array = None, d_state: Array = None, stream: Any = None,
) -> tuple[Array, ...]:  # fmt: skip
    """The gradients of q, v, decay and state. `d_state` is that of the final state."""
    call = Call(stream)
    q, v, resets = _take_tokens(call, q, v, resets)
    memory = _settings(q, v, position, slopes, theta)
    arguments = q, v, *_take_attention(call, memory, q.dtype, decay, state, start), resets, memory
    d_out = call.take("d_out", d_out, "B T H E", q.dtype)
    d_state = call.take("d_state", d_state, "B H R E", accum_dtype(q.dtype), optional=True)
    return call.run(_attention_backward, q.dtype, (d_out, d_state, *arguments), like(*arguments[:4]))


@replayed
def rwkv8(
    q: Array, v: Array, raw_decay: Array, state: Array = None, norm: Array = None, *,
    resets: Array = None, stream: Any = None,
) -> tuple[Array, ...]:  # fmt: skip
    """y, the final state and the final norm. Each row of the state, over its norm, is a fading average of v."""
    call = Call(stream)
    q, v, resets = _take_tokens(call, q, v, resets)
    raw_decay = call.take("raw_decay", raw_decay, "H L", accum_dtype(q.dtype))
    arguments = q, v, raw_decay, *_take_rwkv8_states(call, q.dtype, state, norm), resets
    results = [("B T H E", q.dtype), ("B H L E", accum_dtype(q.dtype)), ("B H L", accum_dtype(q.dtype))]
    return call.run(_rwkv8, q.dtype, arguments, results)


@replayed
def rwkv8_backward(
    d_out: Array, q: Array, v: Array, raw_decay: Array, state: Array = None, norm: Array = None, *,
    resets: Array = None, d_state: Array = None, d_norm: Array = None, stream: Any = None,
) -> tuple[Array, ...]:  # fmt: skip
    """The gradients of q, v, raw_decay, state and norm. `d_state` and `d_norm` are those of the final ones."""
    call = Call(stream)
    q, v, resets = _take_tokens(call, q, v, resets)
    raw_decay = call.take("raw_decay", raw_decay, "H L", accum_dtype(q.dtype))
    arguments = q, v, raw_decay, *_take_rwkv8_states(call, q.dtype, state, norm), resets
    given = call.take("d_out", d_out, "B T H E", q.dtype), *_take_rwkv8_states(call, q.dtype, d_state, d_norm, "d_")
    return call.run(_rwkv8_backward, q.dtype, (*given, *arguments), like(*arguments[:5]))


def _take_tokens(call: Call, q: Array, v: Array, resets: Array) -> tuple[Array, Array, Array]:
    q = call.take("q", q, "B T H L")
    return q, call.take("v", v, "B T H|1 E", q.dtype), call.take("resets", resets, "B T", np.dtype(bool), optional=True)


def _settings(q: Array, v: Array, position: Any, slopes: Any, theta: Any) -> RhoAttention:
    (heads, latent), position = q.shape[2:], convert(Position | None, position, "position")
    if slopes is not None:
        if position != "alibi":
            raise MambaError("'slopes' needs position='alibi'")
        slopes = convert(tuple[NotNegative, ...], slopes.tolist() if type(slopes) is np.ndarray else slopes, "slopes")
        if len(slopes) != heads:
            raise MambaError(f"'slopes' must have a value for each of the {heads} heads, not {len(slopes)}")
    if position == "rope" and latent % 2:
        raise MambaError(f"'q' must have an even width for position='rope', not {latent}")
    decay, rotation = (alibi_decay(heads, slopes), None) if position == "alibi" else (None, position)
    return RhoAttention(heads, latent, v.shape[3], decay, rotation, convert(Theta, theta, "theta"))


def _take_attention(
    call: Call, memory: RhoAttention, dtype: np.dtype, decay: Array, state: Array, start: Array
) -> tuple[Array, Array, Array]:
    if memory.decay and decay is not None:
        raise MambaError("'decay' cannot be given with position='alibi', which sets it from the slopes")
    call.sizes["R"] = memory.rows
    decay = call.take("decay", decay, "H", accum_dtype(dtype), optional=True)
    state = call.take("state", state, "B H R E", accum_dtype(dtype), optional=True)
    return decay, state, call.take("start", start, "B", I32, optional=True)


def _take_rwkv8_states(call: Call, dtype: np.dtype, state: Array, norm: Array, prefix: str = "") -> tuple[Array, Array]:
    state = call.take(f"{prefix}state", state, "B H L E", accum_dtype(dtype), optional=True)
    return state, call.take(f"{prefix}norm", norm, "B H L", accum_dtype(dtype), optional=True)


def _attention(
    ops: ExtraOps, q: Array, v: Array, decay: Array, state: Array, start: Array, resets: Array, memory: RhoAttention
) -> tuple[Tensor, ...]:
    batch = _batch(ops, q, resets)
    memory, rho = _with_tensors(ops, memory, batch, decay, None, start), _carry(ops, batch, state, memory.state_width)
    return ops.rho_attention(memory, ops.matrix(q, 2), ops.matrix(v, 2), batch, rho)[0], rho.final


def _attention_backward(
    ops: ExtraOps, dy: Array, d_state: Array,
    q: Array, v: Array, decay: Array, state: Array, start: Array, resets: Array, memory: RhoAttention,
) -> list[Tensor]:  # fmt: skip
    batch, d_decay = _batch(ops, q, resets), None if decay is None else ops.blank(decay.shape, ops.wide)
    memory = _with_tensors(ops, memory, batch, decay, d_decay, start)
    saved, d_rho = Inputs(ops.matrix(q, 2), ops.matrix(v, 2), ops.matrix(state, 3)), _d_carry(ops, state, d_state)
    dq, dv = ops.rho_attention_backward(ops.matrix(dy, 2), memory, saved, batch, d_rho)
    return [each for each in (dq, dv, d_decay, d_rho.initial) if each is not None]


def _rwkv8(
    ops: ExtraOps, q: Array, v: Array, raw_decay: Array, state: Array, norm: Array, resets: Array
) -> tuple[Tensor, ...]:
    batch, memory = _batch(ops, q, resets), Rwkv8(q.shape[2], q.shape[3], v.shape[3], Parameter(ops.vector(raw_decay)))
    rho, n = (_carry(ops, batch, *each) for each in zip((state, norm), memory.state_widths, strict=True))
    return ops.rwkv8(memory, ops.matrix(q, 2), ops.matrix(v, 2), batch, rho, n)[0], rho.final, n.final


def _rwkv8_backward(
    ops: ExtraOps, dy: Array, d_state: Array, d_norm: Array,
    q: Array, v: Array, raw_decay: Array, state: Array, norm: Array, resets: Array,
) -> list[Tensor]:  # fmt: skip
    raw = Parameter(ops.vector(raw_decay), ops.blank((math.prod(raw_decay.shape),), ops.wide))
    memory = Rwkv8(q.shape[2], q.shape[3], v.shape[3], raw)
    saved = Inputs(ops.matrix(q, 2), ops.matrix(v, 2), ops.matrix(state, 3), ops.matrix(norm, 2))
    d_rho, d_n = _d_carry(ops, state, d_state), _d_carry(ops, norm, d_norm)
    dq, dv = ops.rwkv8_backward(ops.matrix(dy, 2), memory, saved, _batch(ops, q, resets), d_rho, d_n)
    return [each for each in (dq, dv, raw.grad, d_rho.initial, d_n.initial) if each is not None]


def _batch(ops: ExtraOps, q: Array, resets: Array) -> Batch:
    """Its positions only say where documents begin. They count from 1, so that the given state is kept."""
    return Batch(ops.count_positions(ops.matrix(resets), q.shape[:2], 1), "decode" if q.shape[1] == 1 else "train")


def _with_tensors(
    ops: ExtraOps, memory: RhoAttention, batch: Batch, decay: Array, d_decay: Tensor, start: Array
) -> RhoAttention:
    start = ops.zeros((batch.sequences,), I32) if start is None else ops.vector(start)
    return replace(memory, decay=memory.decay if decay is None else Parameter(ops.vector(decay), d_decay), start=start)


def _carry(ops: ExtraOps, batch: Batch, state: Array, width: int) -> Carry:
    return Carry(_by_sequence(ops, state), ops.empty((batch.sequences, width), ops.wide))


def _d_carry(ops: ExtraOps, state: Array, d_state: Array) -> Carry:
    d_initial = None if state is None else ops.empty((state.shape[0], math.prod(state.shape[1:])), ops.wide)
    return Carry(d_initial, _by_sequence(ops, d_state))


def _by_sequence(ops: ExtraOps, state: Array) -> Tensor:
    return None if state is None else ops.matrix(state, len(state.shape) - 1)
