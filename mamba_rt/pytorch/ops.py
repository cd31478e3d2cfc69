"""The custom ops, which are all that `torch.compile` sees. One pair of them serves every pass.

Dispatching a custom op takes the host longer than a small scan takes the GPU, so an eager call goes round the pair.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.scans import StateUpdate
from mamba_rt.operators.passes.base import Named, Pass
from mamba_rt.operators.passes.mixers import Mamba1MixerPass, Mamba2MixerPass
from mamba_rt.operators.passes.norms import AddNormPass, GatedNormPass
from mamba_rt.operators.passes.scans import ConvPass, Mamba1Pass, Mamba2Pass, Mamba3Pass
from mamba_rt.pytorch import devices
from mamba_rt.pytorch.arguments import wide_type
from mamba_rt.pytorch.devices import Call
from mamba_rt.utils.errors import MambaError

PASSES: dict[str, type[Pass]] = {
    "conv": ConvPass,
    "mamba1_scan": Mamba1Pass,
    "mamba2_scan": Mamba2Pass,
    "mamba1_mixer": Mamba1MixerPass,
    "mamba2_mixer": Mamba2MixerPass,
    "mamba3_mixer": Mamba3Pass,
    "add_norm": AddNormPass,
    "gated_norm": GatedNormPass,
}


def run(
    kind: str, named: dict[str, Tensor | None], settings: Sequence[Number], shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """A pass, on tensors whose shapes have been checked. It has a result of each of the `shapes`.

    The first result has the first tensor's type, and any other is a state or a residual in the wide type.
    """
    names = [name for name, tensor in named.items() if tensor is not None]
    tensors = [tensor for tensor in named.values() if tensor is not None]
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    sizes, ranks = [size for shape in shapes for size in shape], [len(shape) for shape in shapes]
    forward = _forward if _is_traced(tensors) else _forward_eagerly
    return list(forward(kind, " ".join(names), tensors, list(settings), sizes, ranks, trains)[: len(shapes)])


def channels_last(x: Tensor) -> Tensor:
    """(batch, channels, length) as (batch, length, channels), with a token's channels side by side in memory."""
    return x.transpose(1, 2) if x.stride(1) == 1 else _transposed(x)


def channels_first(y: Tensor, like: Tensor) -> Tensor:
    """The other way, in the layout of the tensor that went in."""
    return y.transpose(1, 2) if like.stride(1) == 1 else _transposed(y)


@torch.library.custom_op("mamba_rt::forward", mutates_args=())
def _forward(
    kind: str, names: str, tensors: list[Tensor], settings: Sequence[Number], sizes: list[int], ranks: list[int],
    trains: bool,
) -> list[Tensor]:  # fmt: skip
    """If it `trains`, a last result holds what the backward pass needs."""
    call = _call(kind, names, tensors, settings, sizes, ranks, trains)
    runner = _runner(call.names, tensors)
    return runner.forward(call, tensors) if trains else runner.run(call, tensors)


@_forward.register_fake
def _(
    kind: str, names: str, tensors: list[Tensor], settings: Sequence[Number], sizes: list[int], ranks: list[int],
    trains: bool,
) -> list[Tensor]:  # fmt: skip
    call, first = _call(kind, names, tensors, settings, sizes, ranks, trains), tensors[0]
    results = [first.new_empty(shape, dtype=dtype) for shape, dtype in call.results]
    if not trains:
        return results
    runner = devices.runner(torch.device("cpu") if first.is_meta else first.device)
    numbers = [*settings, *sizes, *(number for each in tensors for number in (*each.shape, *each.stride()))]
    if isinstance(runner, devices.OnHost) or all(isinstance(number, int | float) for number in numbers):
        count = runner.saved_bytes(call, tensors)
    else:  # only a recording tells, and that takes actual sizes
        count = torch.library.get_ctx().new_dynamic_size()
    return [*results, first.new_empty(count, dtype=torch.uint8)]


@torch.library.custom_op("mamba_rt::backward", mutates_args=())
def _backward(
    kind: str, names: str, tensors: list[Tensor], settings: Sequence[Number], saved: Tensor, d_results: list[Tensor]
) -> list[Tensor]:
    """The gradients of the float tensors."""
    results = tuple((each.shape, each.dtype) for each in d_results)
    call = Call(PASSES[kind], tuple(names.split()), tuple(settings), results)
    return devices.runner(tensors[0].device).backward(call, tensors, saved, d_results)


@_backward.register_fake
def _(
    kind: str, names: str, tensors: list[Tensor], settings: Sequence[Number], saved: Tensor, d_results: list[Tensor]
) -> list[Tensor]:
    return [saved.new_empty(shape, dtype=dtype) for shape, dtype in devices.gradients_of(tensors)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.kind, ctx.names, tensors, ctx.settings, ctx.sizes, ctx.ranks, _ = inputs
    ctx.save_for_backward(*tensors, output[-1])
    ctx.set_materialize_grads(False)  # which would fill a gradient for the saved bytes too


def _differentiate(ctx: Any, d_output: list[Tensor | None]) -> tuple[Any, ...]:
    *tensors, saved = ctx.saved_tensors
    d_results = [
        saved.new_zeros(shape, dtype=dtype) if given is None else given
        for given, (shape, dtype) in zip(d_output, _results(tensors[0], ctx.sizes, ctx.ranks), strict=False)
    ]
    gradients = _backward(ctx.kind, ctx.names, tensors, ctx.settings, saved, d_results)
    return None, None, _beside(tensors, gradients), None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_keep)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.runner = call, _runner(call.names, tensors)
        *results, saved = ctx.runner.forward(call, tensors)
        ctx.save_for_backward(*tensors, saved)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, saved = ctx.saved_tensors
        return None, *_beside(tensors, ctx.runner.backward(ctx.call, tensors, saved, d_results))


@torch.compiler.disable  # which matters where the compiler has given up on the caller, and goes on with its callees
def _forward_eagerly(
    kind: str, names: str, tensors: list[Tensor], settings: Sequence[Number], sizes: list[int], ranks: list[int],
    trains: bool,
) -> Sequence[Tensor]:  # fmt: skip
    call = _call(kind, names, tensors, settings, sizes, ranks, trains)
    return _Eager.apply(call, *tensors) if trains else _runner(call.names, tensors).run(call, tensors)


def _is_traced(tensors: list[Tensor]) -> bool:
    """Whether something watches the ops, or the tensors may have no memory."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or tensors[0].is_meta:
        return True
    return not all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)


def _beside(tensors: Sequence[Tensor], gradients: list[Tensor]) -> list[Tensor | None]:
    """The float tensors' gradients, with None for each of the others."""
    found = iter(gradients)
    return [next(found) if each.dtype.is_floating_point else None for each in tensors]


@torch.library.custom_op("mamba_rt::transposed", mutates_args=())
def _transposed(x: Tensor) -> Tensor:
    """A dense copy with the last two of three axes swapped. PyTorch's own copy does not go through tiles."""
    call = Call(_transpose, ("x",), (), (((x.shape[0], x.shape[2], x.shape[1]), x.dtype),))
    return _runner(call.names, [x]).run(call, [x])[0]


_transposed.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[2], x.shape[1]))
_transposed.register_autograd(lambda ctx, d_out: channels_last(d_out))


@torch.library.custom_op("mamba_rt::state_update", mutates_args=("state",))
def state_update(
    state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, z: Tensor | None,
    dt_bias: Tensor | None, slots: Tensor | None, softplus: bool,
) -> Tensor:  # fmt: skip
    """The tensors are those of `StateUpdate`."""
    given = StateUpdate(state, x, dt, a, b, c, skip, z, dt_bias, slots)._asdict()
    named = {"x": x} | {name: tensor for name, tensor in given.items() if tensor is not None}
    call, tensors = Call(_update, tuple(named), (softplus,), ((x.shape, x.dtype),)), list(named.values())
    return _runner(call.names, tensors).run(call, tensors)[0]


state_update.register_fake(lambda state, x, *_: x.new_empty(x.shape))


def _transpose(ops: ExtraOps, named: Named, settings: tuple) -> list[Any]:
    return [ops.transposed(dict(named)["x"])]


def _update(ops: ExtraOps, named: Named, settings: tuple) -> list[Any]:
    return [ops.state_update(StateUpdate(*map(dict(named).get, StateUpdate._fields)), *settings)]


def _call(
    kind: str, names: str, tensors: list[Tensor], settings: Sequence[Number], sizes: list[int], ranks: list[int],
    trains: bool,
) -> Call:  # fmt: skip
    function = PASSES[kind] if trains else PASSES[kind].outputs
    return Call(function, tuple(names.split()), tuple(settings), _results(tensors[0], sizes, ranks))


def _results(first: Tensor, sizes: list[int], ranks: list[int]) -> tuple[devices.Result, ...]:
    edges = itertools.pairwise(itertools.accumulate(ranks, initial=0))
    return tuple((tuple(sizes[start:end]), wide_type(first) if start else first.dtype) for start, end in edges)


def _runner(names: Sequence[str], tensors: Sequence[Tensor]) -> devices.OnGpu | devices.OnHost:
    """A kernel that was given an address on another device would bring the process down."""
    device = tensors[0].device
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.device != device:
            raise MambaError(f"{name!r} is on {tensor.device}, but the input is on {device}")
    return devices.runner(device)
