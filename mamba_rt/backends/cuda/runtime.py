"""Tensors and programs on a GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.cuda.compiler import Constant, Kernel
from mamba_rt.backends.cuda.device import Argument, Device, Launch, Work
from mamba_rt.backends.cuda.hazards import check_early_loads
from mamba_rt.backends.cuda.memory import Allocator
from mamba_rt.backends.cuda.program import Program
from mamba_rt.backends.cuda.tensor import Buffer, Tensor, vector_width
from mamba_rt.backends.interface.runtime import Parameter, Result, Traits
from mamba_rt.utils.sizes import ceil_div, round_up


def value_of(parameter: Parameter | None) -> Tensor | None:
    return parameter.value if parameter else None


class CudaRuntime:
    traits = Traits(is_gpu=True, asynchronous=True, prefill_tokens=16384, cheap_tokens=1024, keeps_pending=True)

    def __init__(
        self,
        device: Device,
        dtype: DTypeLike,
        graphs: bool = True,
        isolate: bool = False,
        gemm_mode: str = "deterministic",
        tf32: bool = False,
    ) -> None:
        """`isolate` is for finding faults: each temporary gets an allocation of its own, filled with NaN."""
        self.device, self.graphs, self.isolate, self.gemm_mode, self.tf32 = device, graphs, isolate, gemm_mode, tf32
        self.description = f"cuda ({device.name})"
        self.dtype: np.dtype = np.dtype(dtype)
        self.wide: np.dtype = np.dtype(np.float32)
        self.memory = Allocator(device)
        self._recordings: list[list[Work]] = []
        self._constants: WeakValueDictionary[tuple, Tensor] = WeakValueDictionary()

    @property
    def matrix_dtype(self) -> np.dtype:
        return self.dtype

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        size, dtype = math.prod(shape), np.dtype(dtype)
        return Tensor(self.memory.new(size * dtype.itemsize), (size,), dtype, 0).reshape(*shape)

    def constant(self, values: np.ndarray) -> Tensor:
        key = values.dtype, values.shape, values.tobytes()
        if (tensor := self._constants.get(key)) is None:
            tensor = self._constants[key] = self.zeros(values.shape, values.dtype)
            self.write(tensor, values)
        return tensor

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        # Every row starts on 16 bytes, and a long one on a cache line.
        stride = round_up(shape[1], 64 if shape[1] > 512 else 8) if len(shape) == 2 else 0
        dtype = np.dtype(dtype)
        return Tensor(Buffer(shape[0] * (stride or 1) * dtype.itemsize, temporary=True), shape, dtype, stride)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        assert tensor.contiguous and values.size == tensor.size
        self.memory.provide(tensor.buffer)
        self.device.upload(tensor.address, np.ascontiguousarray(values, tensor.dtype).reshape(-1).view(np.uint8))

    def copy(self, target: Tensor, source: Tensor) -> None:
        assert target.contiguous and source.contiguous and target.span == source.span
        self.memory.provide(target.buffer)
        self.memory.provide(source.buffer)
        self.device.copy(target.address, source.address, target.span)

    def fetch(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        self.memory.provide(tensor.buffer)
        arrived = self.device.download(tensor.address, tensor.span)
        strides = None if tensor.contiguous else (tensor.stride * tensor.dtype.itemsize, tensor.dtype.itemsize)
        return lambda: np.ascontiguousarray(np.ndarray(tensor.shape, tensor.dtype, arrived().data, strides=strides))

    def read(self, tensor: Tensor) -> np.ndarray:
        return self.fetch(tensor)()

    def compile(self, function: Callable[[], Result]) -> Program[Result]:
        self._recordings.append([])
        try:
            result = function()
        finally:
            launches = self._recordings.pop()
        check_early_loads(launches)
        return Program(self.memory, launches, result, self.graphs, self.isolate)

    def prepare(self, programs: Sequence[Callable[[], object]]) -> None:
        self.device.load(kernel for program in programs for kernel in cast(Program, program).kernels())

    def reserve(self, advice: str) -> None:
        self.memory.reserve(advice)

    def fits(self) -> bool:
        return self.memory.planned_bytes <= self.memory.available_bytes

    def free_bytes(self) -> int | None:
        return self.device.free_bytes()

    def launch(self, path: str, blocks: int, *arguments: Argument, **constants: Constant) -> None:
        """Records a launch of `kernels/{path}.cu`, whose element type T is the backend's unless given."""
        kernel = Kernel(path, tuple({"T": self.dtype, **constants}.items()))
        self.record(Launch(kernel, blocks, arguments))

    def declare(self, writes: Sequence[Tensor], early_loads: Sequence[Tensor] = (), leaves_room: bool = False) -> None:
        """Says of the last launch what it writes. Any launch that reads a weight matrix must: see hazards.py."""
        launch = cast(Launch, self.recording[-1])
        self.recording[-1] = replace(
            launch, writes=tuple(writes), early_loads=tuple(early_loads), leaves_room=leaves_room
        )

    @property
    def recording(self) -> list[Work]:
        """The launches so far of the program being compiled."""
        return self._recordings[-1]

    def record(self, work: Work) -> None:
        self.recording.append(work)

    def elementwise(
        self, path: str, shape: tuple[int, ...], *arguments: Argument, most: int = 8, **constants: Constant
    ) -> None:
        """For a kernel whose threads each take VEC neighbours of a matrix, and whose last arguments are its shape."""
        matrices = [each for each in arguments if isinstance(each, Tensor) and len(each.shape) == 2]
        vector = vector_width(most, shape[1], *matrices)
        self.launch(path, ceil_div(shape[0] * shape[1] // vector, 256), *arguments, *shape, VEC=vector, **constants)
