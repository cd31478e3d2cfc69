"""Ops on a caller's arrays, on the caller's stream. They are recorded once for each layout, over stand-ins."""

import functools
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.cuda.array import GpuArray
from mamba_rt.backends.cuda.device import Launch, SharedDevice, Work
from mamba_rt.backends.cuda.dlpack import View
from mamba_rt.backends.cuda.fusion import fuse
from mamba_rt.backends.cuda.launch.copies import Copies
from mamba_rt.backends.cuda.planner import ALIGNMENT, plan
from mamba_rt.backends.cuda.pool import Pool
from mamba_rt.backends.cuda.tensor import Buffer, Tensor
from mamba_rt.backends.interface.eager import Form, Stream, dense_strides
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import ceil_div, round_up

KEPT_ROUTINES, KEPT_STARTS, SPARE_BLOCKS = 256, 128, 512
MAX_AXES = 6  # that gather.cu follows
CONVERTIBLE = DTYPES["f32"], DTYPES["bf16"], DTYPES["f16"]
_POOLS: dict[SharedDevice, Pool] = {}
_LOCK = threading.RLock()  # recording and binding change what all threads share


@dataclass(frozen=True)
class Strided:
    """Stands in for a caller's array. It knows where that lies within 16 bytes, and its buffer learns the rest."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # elements
    dtype: np.dtype
    offset: int  # bytes
    buffer: Buffer = field(compare=False, default_factory=lambda: Buffer(0, temporary=False))

    def tensor(self, shape: tuple[int, ...], stride: int = 0) -> Tensor:
        """A vector or a matrix that starts at the first element."""
        return Tensor(self.buffer, shape, self.dtype, stride, self.offset)

    def runs(self, axes: slice = slice(None)) -> list[tuple[int, int]]:
        """Sizes and strides, with neighbouring axes merged where they step evenly and those of size 1 dropped."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape[axes], self.strides[axes], strict=True):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size != 1:
                runs.append((size, stride))
        return runs


class Eager(Copies):
    def routine(self, function: Callable[..., Any], arguments: tuple[Any, ...], forms: Sequence[Form]) -> "Routine":
        with _LOCK:
            return self._routines(function, _stand_in(arguments), tuple(forms))

    def halves(
        self, load: Callable[..., Any], arguments: tuple[Any, ...], forms: Sequence[Form], d_forms: Sequence[Form]
    ) -> "Halves":
        """For the `forward()` and the `differentiate(*d_results)` of what `load(ops, *arguments)` returns."""
        with _LOCK:
            return Halves(self, load, _stand_in(arguments), tuple(forms), tuple(d_forms))

    def matrix(self, array: Strided | None, axes: int = 1) -> Tensor | None:
        if array is None:
            return None
        return self.matrix_view(array, axes) or self._gather(array).reshape(*_folded(array, axes))

    def vector(self, array: Strided | None) -> Tensor | None:
        matrix = self.matrix(array, len(array.shape)) if array else None
        return matrix and matrix[0]

    def matrix_view(self, array: Strided, axes: int = 1) -> Tensor | None:
        """`matrix`, or None if that would be a copy."""
        (rows, cols), edge = _folded(array, axes), len(array.shape) - axes
        down, across = array.runs(slice(edge)) or [(1, cols)], array.runs(slice(edge, None)) or [(1, 1)]
        if rows * cols == 0:
            return array.tensor((rows, cols), cols)
        fits = len(down) == 1 and across == [(cols, 1)] and cols <= down[0][1] < 2**31
        return array.tensor((rows, cols), down[0][1]) if fits else None

    def unpadded(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        return self.empty((math.prod(shape),), dtype).reshape(*shape)

    def blank(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        size = (out := self.unpadded(shape, dtype)).buffer.size
        self.launch("copy/clear", ceil_div(size, 16 * 256), out, struct.pack("q", size), T=np.dtype(np.uint8))
        return out

    def to_device(self, values: np.ndarray) -> GpuArray:
        with _LOCK:
            lease = self.pool.lease(values.nbytes, Stream(self._shared.stream))
        self.device.upload(lease.buffer.address, np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        return GpuArray._of(self.pool.device, self.pool.spare, lease, values.shape, values.dtype)

    @functools.cached_property
    def pool(self) -> Pool:
        return _POOLS.setdefault(self._shared, Pool(self._shared, SPARE_BLOCKS))

    @functools.cached_property
    def _routines(self) -> Callable[..., "Routine"]:
        return functools.lru_cache(KEPT_ROUTINES)(self._record)

    def _record(self, function: Callable[..., Any], arguments: tuple[Any, ...], forms: tuple[Form, ...]) -> "Routine":
        work, results = self._draft(lambda: function(self, *arguments))
        return Routine(self, work, arguments, results, forms, saved={})

    def _gather(self, array: Strided) -> Tensor:
        """The elements in order, as a new vector."""
        if len(runs := array.runs()) > MAX_AXES:
            raise MambaError(f"an array's strides must merge into at most {MAX_AXES} axes: make it contiguous")
        out = self.empty((math.prod(array.shape),), array.dtype)
        sizes, strides = zip(*reversed(runs), *[(1, 0)] * (MAX_AXES - len(runs)), strict=True)
        axes, bits = struct.pack("12q", *sizes, *strides), np.dtype(f"u{array.dtype.itemsize}")
        self.launch("copy/gather", ceil_div(out.size, 256), out, array.tensor((1,)), axes, T=bits, AXES=len(runs))
        return out

    def _owned(self, result: Tensor, dtype: np.dtype, taken: list[Buffer]) -> Buffer:
        """A temporary with nothing but the result in it, which can thus become the caller's."""
        rows = result if len(result.shape) == 2 else result.reshape(1, result.size)
        alone = result.buffer.temporary and result.contiguous and result.span == result.buffer.size
        if result.dtype != dtype or (dtype in CONVERTIBLE and not result.contiguous):
            self.convert(result := self.unpadded(rows.shape, dtype), rows)
        elif not alone or result.buffer in taken:
            result = self._gather(Strided(rows.shape, (rows.stride, 1), dtype, rows.offset, rows.buffer))
        return result.buffer


class Routine:
    def __init__(
        self, ops: Eager, work: list[Work], arguments: tuple[Any, ...], results: Sequence[Tensor],
        forms: tuple[Form, ...], saved: dict[Buffer, int],
    ) -> None:  # fmt: skip
        """`saved` gives the offsets of the temporaries that it shares with another routine."""
        self.ops, self.forms, self.saved, self.pool = ops, forms, saved, ops.pool
        self.inputs = [each.buffer for each in _arrays(arguments)]
        self.outputs: list[Buffer] = []

        def hand_over() -> None:
            for result, form in zip(results, forms, strict=True):
                assert result.size == math.prod(form.shape), f"{result.shape} cannot become {form.shape}"
                self.outputs.append(ops._owned(result, form.dtype, [*saved, *self.outputs]))

        work = fuse(work + ops._draft(hand_over)[0])
        self.launches = [launch for launch in work if isinstance(launch, Launch) and launch.blocks]
        self.kernels = tuple(launch.name for launch in self.launches)
        given = {*self.inputs, *self.outputs, *saved}
        own = [[each.buffer for each in launch.tensors() if each.buffer not in given] for launch in self.launches]
        self.offsets, self.workspace = plan([[buffer for buffer in used if buffer.temporary] for used in own])
        ops.device.load(launch.kernel for launch in self.launches)
        if tables := [buffer for used in own for buffer in used if not buffer.temporary]:
            for buffer in tables:
                ops.memory.provide(buffer)
            self.pool.drain()  # they are filled on our own stream
        self._isolated = {buffer: Buffer(buffer.size, temporary=False) for buffer in self.offsets}
        self._start = functools.lru_cache(KEPT_STARTS)(self._bind)

    def __call__(self, arguments: tuple[Any, ...], stream: Stream, workspace: View | None = None) -> list[GpuArray]:
        return self.start([each.address for each in _arrays(arguments)], stream, workspace)

    @staticmethod
    def arrays(arguments: tuple[Any, ...]) -> Iterator[View]:
        return _arrays(arguments)

    def start(self, addresses: list[int], stream: Stream, workspace: View | None = None) -> list[GpuArray]:
        """Takes the address of each of the arguments' `arrays`."""
        with _LOCK:
            results = [self.pool.lease(buffer.size, stream) for buffer in self.outputs]
            scratch = [self.pool.lease(self.workspace, stream)] if self.workspace and not workspace else []
            if workspace and workspace.address % ALIGNMENT:
                raise MambaError(f"'workspace' must start on a multiple of {ALIGNMENT} bytes")
            base = workspace.address if workspace else scratch[0].buffer.address if scratch else 0
            self.start_at(stream.handle, base, 0, addresses + [each.buffer.address for each in results])
            self.pool.spare.extend(scratch)
        return [
            GpuArray._of(self.pool.device, self.pool.spare, lease, *form)
            for lease, form in zip(results, self.forms, strict=True)
        ]

    def start_at(self, stream: int, workspace: int, saved: int, addresses: Sequence[int]) -> None:
        with _LOCK:
            self._start(stream, workspace, saved, *addresses)()

    def _bind(self, stream: int, workspace: int, saved: int, *addresses: int) -> Callable[[], None]:
        for buffer, address in zip([*self.inputs, *self.outputs], addresses, strict=True):
            buffer.address = address & ~15  # an array's stand-in holds the rest
        for base, offsets in (workspace, self.offsets), (saved, self.saved):
            for buffer, offset in offsets.items():
                buffer.address = base + offset
        if self.ops.isolate:
            for buffer, own in self._isolated.items():
                self.ops.memory.provide(own, byte=0xFF)
                buffer.address = own.address
        return self.pool.device.sequence_on(stream, self.launches)


class Halves:
    """Both passes are recorded together. Each repeats the launches that load, and the rest of what they share is saved.

    What is saved thus depends on the arrays' shapes alone, and not on which of them had to be copied.
    """

    def __init__(
        self, ops: Eager, load: Callable[..., Any], arguments: tuple[Any, ...], forms: tuple[Form, ...],
        d_forms: tuple[Form, ...],
    ) -> None:  # fmt: skip
        d_results = tuple(Strided(shape, dense_strides(shape), dtype, 0) for shape, dtype in forms)
        loading, loaded = ops._draft(lambda: load(ops, *arguments))
        forward, results = ops._draft(loaded.forward)
        backward, gradients = ops._draft(lambda: loaded.differentiate(*d_results))

        needed = set(_temporaries(backward)) - set(_temporaries(loading))
        offsets, self.saved = {}, 0
        for buffer in _temporaries(forward):
            if buffer in needed:
                offsets[buffer] = self.saved
                self.saved += round_up(buffer.size, ALIGNMENT)
        self._forward = ops, loading + forward, arguments, results, forms, offsets
        self._backward = ops, loading + backward, (*arguments, d_results), gradients, d_forms, offsets

    @functools.cached_property
    def forward(self) -> Routine:
        with _LOCK:
            return Routine(*self._forward)

    @functools.cached_property
    def backward(self) -> Routine:
        with _LOCK:
            return Routine(*self._backward)


def _temporaries(launches: list[Work]) -> list[Buffer]:
    """In the order of their first use."""
    buffers = (tensor.buffer for launch in launches for tensor in launch.tensors())
    return [buffer for buffer in dict.fromkeys(buffers) if buffer.temporary]


def _stand_in(argument: Any) -> Any:
    if isinstance(argument, View):
        return Strided(argument.shape, argument.strides, argument.dtype, argument.address % 16)
    return tuple(map(_stand_in, argument)) if type(argument) is tuple else argument


def _arrays(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for each in arguments:
        if isinstance(each, View | Strided):
            yield each
        elif type(each) is tuple:
            yield from _arrays(each)


def _folded(array: Strided, axes: int) -> tuple[int, int]:
    edge = len(array.shape) - axes
    shape = math.prod(array.shape[:edge]), math.prod(array.shape[edge:])
    if max(shape) >= 2**31:
        raise MambaError(f"an array of the shape {array.shape} is too large: its rows and its columns must be < 2**31")
    return shape
