"""Moving values: between tensors, between programs, and to and from other libraries.

A graph holds addresses, and a caller's arrays have new ones every time. So the kernel that reads them, and the one that
writes a result, are launched on their own.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.cuda.array import GpuArray, borrow
from mamba_rt.backends.cuda.compiler import Kernel
from mamba_rt.backends.cuda.device import Launch, SharedDevice, Work
from mamba_rt.backends.cuda.dlpack import View
from mamba_rt.backends.cuda.pool import Lease
from mamba_rt.backends.cuda.runtime import CudaRuntime
from mamba_rt.backends.cuda.tensor import Buffer, Tensor, vector_width
from mamba_rt.backends.interface.eager import Stream
from mamba_rt.backends.interface.runtime import DTYPES, Batch, Result
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import ceil_div

SPARE_RESULTS = 8  # whose memory is kept for the next, since freeing it makes the host wait
KEPT_LAUNCHES = 256  # ready to start again, since a loop's arrays keep coming back to the same addresses


class Copies(CudaRuntime):
    def convert(self, target: Tensor, source: Tensor) -> None:
        self.record(_conversion(target, source))

    def copied(self, x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
        """A float vector or matrix as a new temporary, whose rows are therefore aligned."""
        copy = self.empty(x.shape, x.dtype if dtype is None else dtype)
        self.convert(*(each if len(each.shape) == 2 else each.reshape(1, each.size) for each in (copy, x)))
        return copy

    def copied_rows(self, x: Tensor, rows: Tensor | None) -> Tensor:
        """Those of a wide matrix, or all of them."""
        if rows is None:
            return self.copied(x)
        copy = self.empty((rows.size, x.shape[1]), self.wide)
        self.elementwise("layers/embed", copy.shape, copy, x, rows, T=self.wide)
        return copy

    def reverse(self, x: Tensor, batch: Batch, plus: Tensor | None = None) -> Tensor:
        out, positions = self.empty(x.shape, self.dtype), batch.positions.reshape(batch.positions.size)
        self.elementwise("copy/reverse", x.shape, out, x, plus, positions, batch.length)
        return out

    def compile_halves(self, first: Callable[[], Result], second: Callable[[], Any]) -> tuple[Callable, Callable]:
        halves = self._draft(first), self._draft(second)
        early, late = ({tensor.buffer for work in launches for tensor in work.tensors()} for launches, _ in halves)
        for buffer in early & late:
            buffer.temporary = False
            self.memory.lasting.add(buffer)
        return self.compile(lambda: self._repeat(*halves[0])), self.compile(lambda: self._repeat(*halves[1]))

    def borrow(self, array: Any) -> View | None:
        if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
            return None
        if tuple(array.__dlpack_device__()) != self._shared.dlpack_device:
            return None
        view = borrow(array, self._shared, Stream(self._shared.stream))
        if view.dtype not in (DTYPES["f32"], DTYPES["bf16"], DTYPES["f16"]):
            raise MambaError(f"an array on the GPU must be float32, bfloat16 or float16, not {view.dtype}")
        return view

    def take(self, tensor: Tensor, array: np.ndarray | View) -> None:
        if isinstance(array, np.ndarray):
            return self.write(tensor, array)
        length, token_stride = (array.shape[1], array.strides[1]) if len(array.shape) == 3 else (1, 0)
        if max(abs(token_stride), abs(array.strides[-1])) >= 2**31:
            raise MambaError("an array's tokens or features lie over 2**31 - 1 elements apart")
        source = Tensor(Buffer(0, False, array.address), tensor.shape, array.dtype, array.strides[0])
        self._convert_now(tensor, source, length, token_stride, array.strides[-1])
        if not isinstance(array.owner, GpuArray):
            # DLPack does not name the producer's stream, so only waiting keeps it from overwriting the array too soon.
            # That also ends whatever other libraries were doing with the results that they have dropped.
            dropped = list(self._spare)
            self._shared.drain()
            for lease in dropped:
                lease.lent = False

    def give(self, tensor: Tensor, shape: tuple[int, ...]) -> GpuArray:
        size, stream = tensor.size * self.wide.itemsize, Stream(self._shared.stream)
        if lease := next((each for each in list(self._spare) if each.buffer.size == size and not each.lent), None):
            self._spare.remove(lease)
        lease = Lease(lease.buffer if lease else self.memory.new(size), stream)
        self._convert_now(Tensor(lease.buffer, tensor.shape, self.wide, tensor.shape[1]), tensor)
        while len(self._spare) > SPARE_RESULTS:
            if self._spare[0].lent:
                self._shared.drain()
            self._spare.popleft()
        return GpuArray._of(self._shared, self._spare, lease, shape, self.wide)

    def clear(self, tensor: Tensor) -> None:
        assert tensor.contiguous
        self.memory.provide(tensor.buffer)
        self.device.fill(tensor.address, 0, tensor.span)

    @property
    def _shared(self) -> SharedDevice:
        return cast(SharedDevice, self.device)

    @functools.cached_property
    def _spare(self) -> deque[Lease]:
        return deque()

    @functools.cached_property
    def _conversions(self) -> dict[Any, Callable[[], None]]:
        return {}

    def _convert_now(self, target: Tensor, source: Tensor, *layout: int) -> None:
        self.memory.provide(target.buffer)
        self.memory.provide(source.buffer)
        key = layout, *((each.address, each.shape, each.dtype, each.stride) for each in (target, source))
        if key not in self._conversions:
            if len(self._conversions) == KEPT_LAUNCHES:
                self._conversions.clear()
            launch = _conversion(target, source, *layout)
            self.device.load([launch.kernel])
            self._conversions[key] = self.device.sequence([launch], graph=False)
        self._conversions[key]()

    def _draft(self, function: Callable[[], Result]) -> tuple[list[Work], Result]:
        self._recordings.append([])
        try:
            return self.recording, function()
        finally:
            self._recordings.pop()

    def _repeat(self, launches: list[Work], result: Result) -> Result:
        for work in launches:
            self.record(work)
        return result


def _conversion(
    target: Tensor, source: Tensor, length: int = 1, token_stride: int = 0, column_stride: int = 1
) -> Launch:
    """The rows of `source` are sequences of `length` tokens."""
    vector = vector_width(4, target.shape[1], target)
    kernel = Kernel("copy/convert", (("T", target.dtype), ("In", source.dtype), ("VEC", vector)))
    arguments = target, source, length, token_stride, column_stride, target.shape[0], target.shape[1]
    return Launch(kernel, ceil_div(target.size // vector, 256), arguments)
