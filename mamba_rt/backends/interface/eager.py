"""Running ops at once on a caller's arrays, as the operator library does."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.interface.runtime import Tensor

# A caller's array, with any axes and strides. Outside a backend, only its `shape` and `dtype` are read.
Array: TypeAlias = Any


@dataclass(frozen=True)
class Stream:
    """A GPU's stream, numbered as DLPack has it, and whatever keeps it alive."""

    handle: int
    owner: Any = field(default=None, compare=False)


class Form(NamedTuple):
    """Of a result, which is dense."""

    shape: tuple[int, ...]
    dtype: np.dtype


@functools.lru_cache(1024)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Those of an array with no gaps, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def accum_dtype(dtype: np.dtype) -> np.dtype:
    """The type of the states, and of the small parameters, that go with activations of this type."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


class Routine(Protocol):
    kernels: tuple[str, ...]  # in the order of their launches
    workspace: int  # bytes

    def __call__(self, arguments: tuple[Any, ...], stream: Stream, workspace: Array = None) -> list[Any]:
        """The results. Given a workspace, or needing none, it allocates only those."""


class GpuRoutine(Routine, Protocol):
    def start_at(self, stream: int, workspace: int, saved: int, addresses: Sequence[int]) -> None:
        """Runs in memory that the caller provides. `addresses` are those of the arrays, and then of the results."""


class Halves(Protocol):
    """A forward and a backward pass on a GPU. The first leaves `saved` bytes, which the caller hands to the second.

    The backward routine's arrays are the forward one's, and then a dense and aligned gradient for each of its results.
    """

    saved: int

    @property
    def forward(self) -> GpuRoutine: ...

    @property
    def backward(self) -> GpuRoutine: ...


class EagerOps(Protocol):
    def routine(self, function: Callable[..., Any], arguments: tuple[Any, ...], forms: Sequence[Form]) -> Routine:
        """What `function(ops, *arguments)` does, ready for arguments that differ only in where their arrays lie.

        An argument is an array, a hashable setting, or a plain tuple of arguments. The function returns a tensor for
        each form, with its elements in order and in any float type if the form's is one.
        """

    def matrix(self, array: Array, axes: int = 1) -> Tensor:
        """An array whose last `axes` become the columns and the rest the rows, or None for None.

        It is a view if the strides allow, with no promise of alignment. The CPU widens 16-bit floats.
        """

    def vector(self, array: Array) -> Tensor:
        """The same with all axes as one."""

    def unpadded(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """A contiguous temporary, which can become a result as it is."""

    def blank(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """The same, holding zeros whenever its program runs."""
