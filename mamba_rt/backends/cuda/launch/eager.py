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
from mamba_rt.backends.cuda.device import Launch, SharedDevice
from mamba_rt.backends.cuda.dlpack import View
from mamba_rt.backends.cuda.fusion import fuse
from mamba_rt.backends.cuda.launch.copies import Copies
from mamba_rt.backends.cuda.planner import ALIGNMENT, plan
from mamba_rt.backends.cuda.pool import Pool
from mamba_rt.backends.cuda.tensor import Buffer, Tensor
from mamba_rt.backends.interface.eager import Form, Stream
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import ceil_div

KEPT_ROUTINES, KEPT_STARTS, SPARE_BLOCKS = 256, 128, 512
MAX_AXES = 6  # that gather.cu follows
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
        return functools.lru_cache(KEPT_ROUTINES)(functools.partial(Routine, self))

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
        if result.dtype != dtype:
            self.convert(result := self.unpadded(rows.shape, dtype), rows)
        elif not (result.buffer.temporary and result.contiguous and result.span == result.buffer.size) or (
            result.buffer in taken
        ):
            result = self._gather(Strided(rows.shape, (rows.stride, 1), dtype, rows.offset, rows.buffer))
        return result.buffer


class Routine:
    def __init__(
        self, ops: Eager, function: Callable[..., Any], arguments: tuple[Any, ...], forms: tuple[Form, ...]
    ) -> None:
        self.ops, self.forms, self.pool = ops, forms, ops.pool
        self.inputs = [each.buffer for each in _arrays(arguments)]
        self.outputs: list[Buffer] = []

        def record() -> None:
            for result, form in zip(function(ops, *arguments), forms, strict=True):
                assert result.size == math.prod(form.shape), f"{result.shape} cannot become {form.shape}"
                self.outputs.append(ops._owned(result, form.dtype, self.outputs))

        self.launches = [work for work in fuse(ops._draft(record)[0]) if isinstance(work, Launch) and work.blocks]
        self.kernels = tuple(launch.name for launch in self.launches)
        given = {*self.inputs, *self.outputs}
        own = [[each.buffer for each in launch.tensors() if each.buffer not in given] for launch in self.launches]
        self.offsets, self.workspace = plan([[buffer for buffer in used if buffer.temporary] for used in own])
        ops.device.load(launch.kernel for launch in self.launches)
        if tables := [buffer for used in own for buffer in used if not buffer.temporary]:
            for buffer in tables:
                ops.memory.provide(buffer)
            self.pool.drain()  # they are filled on our own stream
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
            addresses = [each & ~15 for each in addresses] + [each.buffer.address for each in results]
            self._start(stream.handle, base, *addresses)()
            self.pool.spare.extend(scratch)
        return [
            GpuArray._of(self.pool.device, self.pool.spare, lease, *form)
            for lease, form in zip(results, self.forms, strict=True)
        ]

    def _bind(self, stream: int, base: int, *addresses: int) -> Callable[[], None]:
        for buffer, address in zip([*self.inputs, *self.outputs], addresses, strict=True):
            buffer.address = address
        for buffer, offset in self.offsets.items():
            if self.ops.isolate:
                self.ops.memory.provide(buffer, byte=0xFF)
            else:
                buffer.address = base + offset
        return self.pool.device.sequence_on(stream, self.launches)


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
