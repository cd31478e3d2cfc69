"""A step of the sparse-graph, local-grid or pyramid memory: they differ only in their wiring.

A split pyramid is three such memories, called banks, which share `v`.
"""

import numbers
from collections.abc import Sequence
from typing import Any

from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.memories import Memory, Wiring
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.operators.call import Call, Result
from mamba_rt.operators.wiring import SplitWiring
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

BANKS = "[0]", "[1]", "[2]"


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
        _step, q.dtype, (q, *others, wiring), [(_read_axes(wiring), q.dtype), (_state_axes(), accum_dtype(q.dtype))]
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
    """The gradients of q, v, decay, state and hub_weights. A decay that is a number has none."""
    call = Call(stream)
    inputs = _take(call, q, v, decay, state, hub_weights, wiring)
    dtype = inputs[0].dtype
    d_out = call.take("d_out", d_out, _read_axes(wiring), dtype)
    d_state = call.take("d_state", d_state, _state_axes(), accum_dtype(dtype), optional=True)
    return call.run(_step_backward, dtype, (d_out, d_state, *inputs, wiring), _gradients_of(inputs))


def split_pyramid_step(
    q: Sequence[Array],
    v: Array,
    decay: Sequence[Array | float] | None = None,
    state: Sequence[Array] | None = None,
    hub_weights: Array = None,
    *,
    wiring: SplitWiring,
    stream: Any = None,
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """Each bank's reads, and each bank's new state. `q`, `decay` and `state` have an entry for each bank."""
    call = Call(stream)
    banks = _take_banks(call, q, v, decay, state, hub_weights, wiring)
    dtype = banks[0][0].dtype
    forms = [form for bank in BANKS for form in (("B cells H E", dtype), (_state_axes(bank), accum_dtype(dtype)))]
    made = call.run(_split_step, dtype, banks, forms)
    return made[::2], made[1::2]


def split_pyramid_step_backward(
    d_out: Sequence[Array],
    q: Sequence[Array],
    v: Array,
    decay: Sequence[Array | float] | None = None,
    state: Sequence[Array] | None = None,
    hub_weights: Array = None,
    *,
    wiring: SplitWiring,
    d_state: Sequence[Array] | None = None,
    stream: Any = None,
) -> tuple[Any, ...]:
    """The gradients of q, v, decay, state and hub_weights, with an entry for each bank where those have one."""
    call = Call(stream)
    banks = _take_banks(call, q, v, decay, state, hub_weights, wiring)
    dtype, arguments, forms = banks[0][0].dtype, [], []
    for bank, inputs, dy, d in zip(BANKS, banks, _by_bank(d_out, "d_out"), _by_bank(d_state, "d_state"), strict=True):
        dy = call.take(f"d_out{bank}", dy, "B cells H E", dtype)
        d = call.take(f"d_state{bank}", d, _state_axes(bank), accum_dtype(dtype), optional=True)
        arguments.append((dy, d, *inputs))
        forms += _gradients_of([inputs[0], *inputs[2:5]])
    dv, *made = call.run(_split_step_backward, dtype, tuple(arguments), [*_gradients_of(banks[0][1:2]), *forms])
    return tuple(made[0::4]), dv, tuple(made[1::4]), tuple(made[2::4]), made[-1]


def _take(
    call: Call, q: Any, v: Any, decay: Any, state: Any, hub_weights: Any, wiring: Any, bank: str = ""
) -> tuple[Any, ...]:
    """`bank` ends the names of the arguments and axes that each bank of a split pyramid has for itself."""
    if not isinstance(wiring, Wiring):
        raise MambaError(
            f"'wiring' must come from graph_wiring, grid_wiring or pyramid_wiring, not be a {type(wiring).__name__}"
        )
    if hub_weights is not None and not wiring.hubs:
        raise MambaError("'hub_weights' needs a wiring with hubs")
    call.sizes |= {"cells": wiring.cells, f"slots{bank}": wiring.slots, "hubs": wiring.hubs}
    q = call.take(f"q{bank}", q, f"B cells H L{bank}")
    v = call.take("v", v, "B cells H|1 E", q.dtype)
    state = call.take(f"state{bank}", state, _state_axes(bank), accum_dtype(q.dtype), optional=True)
    name = f"decay{bank}"
    if decay is None or isinstance(decay, numbers.Real):
        decay = schema.convert(float, 1 if decay is None else decay, name)
    elif (decay := call.take(name, decay, "...", accum_dtype(q.dtype))).shape not in ((), q.shape[2:3], q.shape[2:]):
        raise MambaError(
            f"{name!r} must have the shape (), (H) or (H, L) with (H, L) = {q.shape[2:]}, not {decay.shape}"
        )
    call.sizes.pop("...", None)  # the next bank's decay may have another shape
    return q, v, decay, state, call.take("hub_weights", hub_weights, "B cells hubs", q.dtype, optional=True)


def _take_banks(call: Call, q: Any, v: Any, decay: Any, state: Any, hub_weights: Any, wiring: Any) -> tuple[Any, ...]:
    """The arguments of `_step` for each bank."""
    if not isinstance(wiring, SplitWiring):
        raise MambaError(f"'wiring' must come from split_pyramid_wiring, not be a {type(wiring).__name__}")
    banks = zip(BANKS, _by_bank(q, "q"), _by_bank(decay, "decay"), _by_bank(state, "state"), wiring, strict=True)
    return tuple(
        (*_take(call, q, v, decay, state, hub_weights if own.hubs else None, own, bank), own)
        for bank, q, decay, state, own in banks
    )


def _by_bank(given: Any, name: str) -> Sequence[Any]:
    if given is None:
        return [None] * len(BANKS)
    if not isinstance(given, list | tuple) or len(given) != len(BANKS):
        raise MambaError(f"{name!r} must be a list of three: for the patch bank, the coarse bank and the hubs")
    return given


def _gradients_of(inputs: Sequence[Any]) -> list[Result]:
    return [(each.shape, each.dtype) if _is_array(each) else None for each in inputs]


def _state_axes(bank: str = "") -> str:
    return f"B slots{bank} H L{bank} E"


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


def _split_step(ops: ExtraOps, *banks: tuple[Any, ...]) -> list[Tensor]:
    return [result for bank in banks for result in _step(ops, *bank)]


def _split_step_backward(ops: ExtraOps, *banks: tuple[Any, ...]) -> list[Tensor]:
    """The gradient of v, and then each bank's others."""
    dv: Tensor = None
    others: list[Tensor] = []
    for bank in banks:
        dq, share, *rest = _step_backward(ops, *bank)
        dv = share if dv is None else ops.scaled_sum(1, share, dv)
        others += dq, *rest
    return [dv, *others]


def _memory(ops: ExtraOps, q: Array, v: Array, decay: Any, state: Array, hub_weights: Array, wiring: Wiring) -> Memory:
    batch, _, heads, latent = q.shape
    shape = batch * wiring.slots, heads * latent * v.shape[-1]
    state = ops.blank(shape, ops.wide) if state is None else ops.matrix(state, 3)
    decay = ops.vector(decay) if _is_array(decay) else decay
    return Memory(wiring, heads, ops.matrix(q, 2), ops.matrix(v, 2), decay, state, ops.matrix(hub_weights))
