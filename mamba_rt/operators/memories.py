"""A step of the sparse-graph, local-grid or pyramid memory: they differ only in their wiring."""

import numbers
from typing import Any

from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.memories import Memory, Wiring
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.operators.call import Call, Result
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

STATE = "B slots H L E"


def memory_step(
    q: Array,
    v: Array,
    decay: Array | float = None,
    state: Array = None,
    hub_weights: Array = None,
    *,
    wiring: Wiring,
    stream: Any = None,
) -> tuple[Array, Array]:
    """What each cell reads from `state`, and the state after every cell's write."""
    call = Call(stream)
    q, *others = _take(call, q, v, decay, state, hub_weights, wiring)
    return call.run(
        _step, q.dtype, (q, *others, wiring), [(_read_axes(wiring), q.dtype), (STATE, accum_dtype(q.dtype))]
    )


def memory_step_backward(
    d_out: Array,
    q: Array,
    v: Array,
    decay: Array | float = None,
    state: Array = None,
    hub_weights: Array = None,
    *,
    wiring: Wiring,
    d_state: Array = None,
    stream: Any = None,
) -> tuple[Array, ...]:
    """The gradients of q, v, state, decay and hub_weights. A decay that is a number has none."""
    call = Call(stream)
    inputs = _take(call, q, v, decay, state, hub_weights, wiring)
    dtype = inputs[0].dtype
    d_out = call.take("d_out", d_out, _read_axes(wiring), dtype)
    d_state = call.take("d_state", d_state, STATE, accum_dtype(dtype), optional=True)
    results: list[Result] = [(each.shape, each.dtype) if _is_array(each) else None for each in inputs]
    return call.run(_step_backward, dtype, (d_out, d_state, *inputs, wiring), results)


def _take(call: Call, q: Any, v: Any, decay: Any, state: Any, hub_weights: Any, wiring: Any) -> tuple[Any, ...]:
    if not isinstance(wiring, Wiring):
        raise MambaError(
            f"'wiring' must come from graph_wiring, grid_wiring or pyramid_wiring, not be a {type(wiring).__name__}"
        )
    if hub_weights is not None and not wiring.hubs:
        raise MambaError("'hub_weights' needs a wiring with hubs")
    call.sizes |= {"cells": wiring.cells, "slots": wiring.slots, "hubs": wiring.hubs}
    q = call.take("q", q, "B cells H L")
    v = call.take("v", v, "B cells H|1 E", q.dtype)
    state = call.take("state", state, STATE, accum_dtype(q.dtype), optional=True)
    if decay is None or isinstance(decay, numbers.Real):
        decay = schema.convert(float, 1 if decay is None else decay, "decay")
    elif (decay := call.take("decay", decay, "...", accum_dtype(q.dtype))).shape not in ((), q.shape[2:3], q.shape[2:]):
        raise MambaError(
            f"'decay' must have the shape (), (H) or (H, L) with (H, L) = {q.shape[2:]}, not {decay.shape}"
        )
    return q, v, decay, state, call.take("hub_weights", hub_weights, "B cells hubs", q.dtype, optional=True)


def _read_axes(wiring: Wiring) -> str:
    return "B cells H E" if wiring.reads == 1 else f"B cells {wiring.reads} H E"


def _is_array(given: Any) -> bool:
    return hasattr(given, "shape")


def _step(ops: ExtraOps, *arguments: Any) -> tuple[Tensor, Tensor]:
    return ops.memory_step(_memory(ops, *arguments))


def _step_backward(ops: ExtraOps, d_out: Array, d_state: Array, *arguments: Any) -> list[Tensor]:
    memory = _memory(ops, *arguments)
    d_state = ops.blank(memory.state.shape, ops.wide) if d_state is None else ops.matrix(d_state, 3)
    gradients = ops.memory_step_backward(ops.matrix(d_out, len(d_out.shape) - 2), d_state, memory)
    return [gradient for gradient, given in zip(gradients, arguments, strict=False) if _is_array(given)]


def _memory(ops: ExtraOps, q: Array, v: Array, decay: Any, state: Array, hub_weights: Array, wiring: Wiring) -> Memory:
    batch, _, heads, latent = q.shape
    shape = batch * wiring.slots, heads * latent * v.shape[-1]
    state = ops.blank(shape, ops.wide) if state is None else ops.matrix(state, 3)
    decay = ops.vector(decay) if _is_array(decay) else decay
    return Memory(wiring, heads, ops.matrix(q, 2), ops.matrix(v, 2), decay, state, ops.matrix(hub_weights))
