"""Tensors and programs on the CPU, where every op runs when it is called."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.interface.runtime import Batch, Carry, Result, Traits

Op = TypeVar("Op", bound=Callable[..., Any])


def through_slots(op: Op) -> Op:
    """For an op that takes a `Batch` and then states: hands it the batch's rows of those, and writes them back."""

    @functools.wraps(op)
    def with_own_rows(*arguments: Any) -> Any:
        after = next(place for place, each in enumerate(arguments, 1) if isinstance(each, Batch))
        slots = arguments[after - 1].slots
        if slots is None:
            return op(*arguments)
        neighbours = np.array_equal(slots, slots[0] + np.arange(len(slots)))
        rows = slice(slots[0], slots[-1] + 1) if neighbours else slots  # a slice gives views, which cost no copy
        taken = []

        def own_rows(argument: Any) -> Any:
            if isinstance(argument, Carry) and argument.final is None:
                return Carry(argument.initial[rows])
            if isinstance(argument, Carry):
                return Carry(own := own_rows(argument.final), own)
            if isinstance(argument, np.ndarray):
                taken.append((argument, argument[rows]))
                return taken[-1][1]
            return argument

        result = op(*arguments[:after], *map(own_rows, arguments[after:]))
        for whole, own in taken:
            whole[rows] = own
        return result

    return cast(Op, with_own_rows)


class CpuRuntime:
    description = "cpu (NumPy)"
    traits = Traits(is_gpu=False, asynchronous=False, prefill_tokens=1024, cheap_tokens=0)

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        self.dtype: np.dtype = np.dtype(dtype)
        self.wide: np.dtype = self.dtype

    @property
    def matrix_dtype(self) -> np.dtype:
        return self.dtype

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.zeros(shape, dtype)

    def constant(self, values: np.ndarray) -> np.ndarray:
        return values

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.empty(shape, dtype)

    def write(self, tensor: np.ndarray, values: np.ndarray) -> None:
        tensor[...] = values.reshape(tensor.shape)

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        self.write(target, source)

    def fetch(self, tensor: np.ndarray) -> Callable[[], np.ndarray]:
        values = self.read(tensor)
        return lambda: values

    def read(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.copy()

    def compile(self, function: Callable[[], Result]) -> Callable[[], Result]:
        # As on the GPU, an overflow gives infinity in silence, and the optimizer reports it.
        return np.errstate(over="ignore", invalid="ignore")(function)

    def prepare(self, programs: Sequence[Callable[[], Any]]) -> None:
        """There are no kernels."""

    def reserve(self, advice: str) -> None:
        """The operating system hands out memory as it is touched."""

    def fits(self) -> bool:
        return True

    def free_bytes(self) -> int | None:
        return None

    def compile_halves(self, first: Callable[[], Result], second: Callable[[], Any]) -> tuple[Callable, Callable]:
        return self.compile(first), self.compile(second)

    def borrow(self, array: Any) -> None:
        return None

    def take(self, tensor: np.ndarray, array: np.ndarray) -> None:
        self.write(tensor, array)

    def give(self, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return self.read(tensor).reshape(shape)

    def clear(self, tensor: np.ndarray) -> None:
        tensor[...] = 0

    def convert(self, target: np.ndarray, source: np.ndarray) -> None:
        target[...] = source

    def reverse(self, x: np.ndarray, batch: Batch, plus: np.ndarray | None = None) -> np.ndarray:
        starts = batch.positions <= 0  # a token of padding counts as a document
        starts[:, 0] = True
        edges, document = np.append(np.flatnonzero(starts), starts.size), np.cumsum(starts)
        turned = x[edges[document - 1] + edges[document] - 1 - np.arange(starts.size)]
        return turned if plus is None else turned + plus
