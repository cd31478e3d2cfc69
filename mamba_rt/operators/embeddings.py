"""Looking up a table's rows, alone or pooled in bags. docs/operators/embeddings.md describes them."""

import math
from typing import Any

import numpy as np

from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.bags import Bagging, Mode
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.operators.call import I32, INDICES, Call
from mamba_rt.operators.replay import replayed
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

MAX_INDICES = 2**30 - 1


@replayed
def embedding(table: Any, indices: Any, *, padding_idx: int | None = None, stream: Any = None) -> Any:
    """The rows of `table` (V, D) that `indices` name. Any other index, and `padding_idx`, gives zeros."""
    return _Request(table, indices, padding_idx, stream).forward(False)[0]


@replayed
def embedding_backward(
    d_out: Any, table: Any, indices: Any, *, padding_idx: int | None = None, into: Any = None, stream: Any = None
) -> Any:
    """The table's gradient. Given `into`, adds it to that array and returns that."""
    return _Request(table, indices, padding_idx, stream).backward(d_out, None, into)


@replayed
def embedding_bag(
    table: Any,
    indices: Any,
    offsets: Any,
    *,
    mode: Mode = "mean",
    padding_idx: int | None = None,
    return_winners: bool = False,
    stream: Any = None,
) -> Any:
    """The sum, mean or maximum of each bag's rows. Bag b has the indices from `offsets[b]` up to the next bag's.

    With `return_winners`, also the row that each maximum comes from.
    """
    request = _Request(table, indices, padding_idx, stream, (offsets, mode))
    if schema.convert(bool, return_winners, "return_winners") and mode != "max":
        raise MambaError(f"'return_winners' needs the mode 'max', not {mode!r}")
    out, winners = request.forward(return_winners)
    return (out, winners) if return_winners else out


@replayed
def embedding_bag_backward(
    d_out: Any,
    table: Any,
    indices: Any,
    offsets: Any,
    *,
    mode: Mode = "mean",
    padding_idx: int | None = None,
    winners: Any = None,
    into: Any = None,
    stream: Any = None,
) -> Any:
    """The table's gradient, or `into` with that added. The forward pass's `winners` save finding them again."""
    request = _Request(table, indices, padding_idx, stream, (offsets, mode))
    if winners is not None and mode != "max":
        raise MambaError(f"'winners' needs the mode 'max', not {mode!r}")
    return request.backward(d_out, winners, into)


class _Request:
    """The checked arguments that both directions share. A lookup has no `bags`, which are the offsets and the mode."""

    def __init__(
        self, table: Any, indices: Any, padding_idx: Any, stream: Any, bags: tuple[Any, Mode] | None = None
    ) -> None:
        self.call = call = Call(stream)
        table = call.take("table", table, "V D")
        indices = call.take("indices", indices, "N" if bags else "...", INDICES, empty=True)
        offsets = call.take("offsets", bags[0], "B", INDICES, empty=True) if bags else None
        for name, array in ("indices", indices), ("offsets", offsets):
            if array is not None and math.prod(array.shape) > MAX_INDICES:
                raise MambaError(f"{name!r} must have fewer than 2**30 elements, and has the shape {array.shape}")
        padding = -1 if padding_idx is None else schema.convert(schema.Natural, padding_idx, "padding_idx")
        if padding >= table.shape[0]:
            raise MambaError(f"'padding_idx' must be a row, from 0 to {table.shape[0] - 1}, not {padding}")
        mode = schema.convert(Mode, bags[1], "mode") if bags else "sum"
        self.dtype, self.axes = table.dtype, "B D" if bags else "... D"
        self.arguments = table, (indices, offsets, table.shape[0], padding, mode)

    def forward(self, winners: bool) -> tuple[Any, ...]:
        results = [(self.axes, self.dtype), (self.axes, I32) if winners else None]
        return self.call.run(_forward, self.dtype, (*self.arguments, winners), results, gpu_f64=True)

    def backward(self, d_out: Any, winners: Any, into: Any) -> Any:
        call, dtype = self.call, self.dtype
        d_out = call.take("d_out", d_out, self.axes, dtype, empty=True)
        winners = call.take("winners", winners, self.axes, I32, optional=True, empty=True)
        target = call.take("into", into, "V D", [dtype, accum_dtype(dtype)], optional=True)
        if isinstance(target, np.ndarray) and not (target.flags.writeable and np.may_share_memory(target, into)):
            raise MambaError("'into' must be an array that can be written")
        results = [("V D", dtype) if into is None else None]
        (d_table,) = call.run(_backward, dtype, (*self.arguments, d_out, winners, target), results, gpu_f64=True)
        return d_table if into is None else into


def _bagging(ops: ExtraOps, indices: Array, offsets: Array, *settings: Any) -> Bagging:
    return Bagging(ops.vector(indices), ops.vector(offsets), *settings)


def _forward(ops: ExtraOps, table: Array, lists: tuple[Any, ...], winners: bool) -> tuple[Tensor, ...]:
    return ops.pool_bags(table, _bagging(ops, *lists), winners)[: 1 + winners]


def _backward(
    ops: ExtraOps, table: Array, lists: tuple[Any, ...], d_out: Array, winners: Array, into: Array
) -> list[Tensor]:
    bagging, best = _bagging(ops, *lists), ops.matrix(winners)
    if bagging.mode == "max" and best is None:
        best = ops.pool_bags(table, bagging, winners=True)[1]
    d_table = ops.pool_bags_backward(d_out, bagging, best, into)
    return [d_table] if into is None else []
