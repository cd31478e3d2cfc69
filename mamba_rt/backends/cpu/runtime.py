"""Launches and programs. An op runs when it is called, but a decode program is recorded once and then replayed."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.cpu.compiler import instruction_set
from mamba_rt.backends.cpu.pool import allowed_threads, encode, shared_pool
from mamba_rt.backends.interface.runtime import Batch, Carry, Result, Tensor
from mamba_rt.backends.reference import CpuBackend
from mamba_rt.backends.reference.runtime import CpuRuntime
from mamba_rt.utils.sizes import ceil_div

ALIGNMENT = 64  # bytes, so that no vector straddles two cache lines
TASK_SIZE = 1 << 14  # values in a task of a kernel that goes row by row
MAX_RECORDED_BYTES = 64 << 20  # of temporaries. A step with more is so long that Python's share does not matter


@dataclass
class Recording:
    steps: list[bytes | Callable[[], None]] = field(default_factory=list)  # launches, and calls of NumPy's ops
    arguments: list[Any] = field(default_factory=list)  # keeps alive what the launches point to
    temporary_bytes: int = 0
    decodes: bool = False


class Recorder(CpuBackend):
    """The reference, with each op wrapped so that a recording hears of it."""

    _recording: Recording | None = None


def _heard(name: str) -> Callable[..., Any]:
    """An op that only fills its arguments can be called again. One that returns new arrays ends the recording."""

    def call(self: Recorder, *arguments: Any, **options: Any) -> Any:
        recording, self._recording = self._recording, None
        op = functools.partial(getattr(super(Recorder, self), name), *arguments, **options)
        result = op()
        if recording and result is None:
            recording.steps.append(op)
            self._recording = recording
        return result

    return call


for _name in {*dir(CpuBackend)} - {*dir(CpuRuntime)} | {"write", "copy", "clear", "convert", "reverse"}:
    if not _name.startswith("_") and callable(getattr(CpuBackend, _name)):
        setattr(Recorder, _name, _heard(_name))


class CompiledRuntime(Recorder):
    traits = replace(CpuRuntime.traits, shortest_pass=2)

    def __init__(self, matrix_dtype: DTypeLike = np.float32, threads: int | None = None) -> None:
        """Only weight matrices take `matrix_dtype`. All else is f32."""
        super().__init__(np.float32)
        self._matrix_dtype, self.threads = np.dtype(matrix_dtype), threads or allowed_threads()
        self._pool = shared_pool()
        threads_used = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        self.description = f"cpu (compiled for {instruction_set()[0]}, {threads_used})"

    @property
    def matrix_dtype(self) -> np.dtype:
        return self._matrix_dtype

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return _aligned(np.zeros, shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
        made = _aligned(np.empty, shape, dtype)
        if self._recording:
            self._recording.temporary_bytes += made.nbytes
            if self._recording.temporary_bytes > MAX_RECORDED_BYTES:
                self._recording = None
        return made

    def compile(self, function: Callable[[], Result]) -> Callable[[], Result]:
        direct = super().compile(function)
        chosen: list[Callable[[], Result]] = []  # by the first call

        def program() -> Result:
            if chosen:
                return chosen[0]()
            self._recording = Recording()
            try:
                result = direct()
            finally:
                recording, self._recording = self._recording, None
            chosen.append(self._replay(recording, result) if recording and recording.decodes else direct)
            return result

        return program

    def _replay(self, recording: Recording, result: Result) -> Callable[[], Result]:
        """Neighbouring launches become one call of the library."""
        calls: list[Callable[[], None]] = []
        for launches, steps in itertools.groupby(recording.steps, key=lambda step: isinstance(step, bytes)):
            run: list[Any] = list(steps)
            if launches:
                calls.append(functools.partial(self._pool.run, b"".join(run), self.threads))
            else:
                calls += map(super().compile, run)

        def replay(_alive: list[Any] = recording.arguments) -> Result:
            for call in calls:
                call()
            return result

        return replay

    def _note_mode(self, batch: Batch) -> None:
        """Every op that takes a batch calls this, since only a decode program is recorded."""
        if self._recording and batch.mode == "decode":
            self._recording.decodes = True
        elif batch.mode != "decode":
            self._recording = None

    def _launch(self, kernel: str, tasks: int, *arguments: Any) -> None:
        launch = encode(kernel, tasks, arguments)
        if self._recording:
            self._recording.steps.append(launch)
            self._recording.arguments.append(arguments)
        self._pool.run(launch, self.threads if tasks > 1 else 1)

    def _by_rows(self, kernel: str, shape: tuple[int, ...], *arguments: Any) -> None:
        """For a kernel whose first member is `Rows`."""
        self._launch(kernel, row_tasks(shape), *shape, _rows_per_task(shape), *arguments)

    def _or_scratch(self, state: Tensor, batch: Batch, width: int) -> Tensor:
        """The scans work in the state that they leave, so they need one even if nobody wants it."""
        return self.empty((batch.sequences, width)) if state is None else state

    def _add_rows(self, total: Tensor, x: Tensor, targets: Tensor = None) -> None:
        """Adds each row of x to `total`, or to the row of it that `targets` names."""
        columns = max(64, TASK_SIZE // max(1, len(x)) // 64 * 64)
        self._launch("add_rows", ceil_div(x.shape[1], columns), total, x, targets, *x.shape, columns)


def with_own_rows(batch: Batch, state: Carry) -> tuple[Batch, Carry]:
    """Slots that a scan may only read are copied, since a scratch state has no row for a slot."""
    if batch.slots is None or state.final is not None:
        return batch, state
    rows = state.initial[batch.slots]
    return replace(batch, slots=None), Carry(rows, rows)


def row_tasks(shape: tuple[int, ...]) -> int:
    return ceil_div(shape[0], _rows_per_task(shape))


def _rows_per_task(shape: tuple[int, ...]) -> int:
    return ceil_div(TASK_SIZE, shape[1])


def _aligned(allocate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    memory = allocate(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % ALIGNMENT)
