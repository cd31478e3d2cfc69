"""What every operator does with its arguments: checks them, finds their device, and runs there."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from mamba_rt import backends
from mamba_rt.backends.interface.eager import Array, Form, Routine, Stream
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

F64, F32, BF16, F16 = FLOATS = tuple(DTYPES[name] for name in ("f64", "f32", "bf16", "f16"))
I32 = np.dtype(np.int32)
INDICES = I32, np.dtype(np.int64)
DEFAULT_STREAM, PER_THREAD = Stream(1), 2
MAX_AXES = 32  # that NumPy broadcasts
WATCHED: ContextVar[list["Call"] | None] = ContextVar("watched", default=None)  # a list that each call joins as it runs

# The names of a result's axes, or its shape, and its type. None stands for a result that this call does not have.
Result = tuple[str | tuple[int, ...], np.dtype] | None


def like(*arrays: Array) -> list[Result]:
    """A result with the shape and the type of each array that is present, as its gradient has."""
    return [None if each is None else (each.shape, each.dtype) for each in arrays]


class Call:
    def __init__(self, stream: Any = None) -> None:
        self.stream = as_stream(stream)
        self.sizes: dict[str, Any] = {}  # of the axes named so far
        self.gpu: Any = None
        self.taken: list[tuple[Any, Array]] = []  # as given, and as checked
        self.ran: tuple[Any, ...] = ()  # the routine, its arguments and its results
        self._first = ""

    def take(
        self,
        name: str,
        given: Any,
        axes: str,
        types: np.dtype | Sequence[np.dtype] = FLOATS,
        *,
        optional: bool = False,
        empty: bool = False,
    ) -> Array:
        """An argument, checked. `axes` is like "B T H|1 3": a name has one size, from 1, throughout the call.

        The name "..." comes first, and stands for any number of axes.
        """
        if given is None and optional:
            return None
        types = [types] if isinstance(types, np.dtype) else types
        original = given
        if getattr(given, "requires_grad", False):  # PyTorch shares such a tensor only once it is detached
            given = given.detach()
        gpu, array = backends.locate(given, name, self.stream)
        if array is None:
            array = _on_host(given, name, types)
        if self._first and gpu is not self.gpu:
            here, there = _whereabouts(gpu, self.gpu), _whereabouts(self.gpu, gpu)
            raise MambaError(f"{name!r} is {here}, but {self._first!r} is {there}")
        self.gpu, self._first = gpu, self._first or name
        if array.dtype not in types:
            raise MambaError(
                f"{name!r} must be {' or '.join(each.name for each in dict.fromkeys(types))}, not {array.dtype}"
            )
        if 0 in array.shape and not empty:
            raise MambaError(f"{name!r} must not be empty, and has the shape {array.shape}")
        self.sizes = dict(_matched(name, array.shape, axes, *self.sizes.items()))
        self.taken.append((original, array))
        return array

    def run(
        self,
        function: Callable[..., Any],
        dtype: np.dtype,
        arguments: tuple[Any, ...],
        results: Sequence[Result],
        *,
        gpu_f64: bool = False,
    ) -> tuple[Any, ...]:
        """Runs `function(ops, *arguments)`, which returns a tensor for each of the results that is not None."""
        routine = self.prepare(function, dtype, arguments, results, gpu_f64=gpu_f64)
        self.ran = routine, arguments, routine(arguments, self.stream)
        if (calls := WATCHED.get()) is not None:
            calls.append(self)
        made = iter(self.ran[2])
        return tuple(result and next(made) for result in results)

    def prepare(
        self,
        function: Callable[..., Any],
        dtype: np.dtype,
        arguments: tuple[Any, ...],
        results: Sequence[Result],
        *,
        gpu_f64: bool = False,
    ) -> Routine:
        """`dtype` is the backend's. `function` is the routine's key, so it must be the same object in every call."""
        if self.gpu and dtype == F64 and not gpu_f64:
            raise MambaError(f"this operator takes float64 only on the host, and {self._first!r} is on the GPU")
        forms = [Form(self.shape(result[0]), result[1]) for result in results if result]
        return backends.eager_backend(self.gpu, dtype).routine(function, arguments, forms)

    def shape(self, axes: str | tuple[int, ...]) -> tuple[int, ...]:
        if not isinstance(axes, str):
            return axes
        sizes: list[Any] = [int(axis) if axis.isdigit() else self.sizes[axis] for axis in axes.split()]
        return (*sizes[0], *sizes[1:]) if axes.startswith("...") else tuple(sizes)


def to_gpu(values: Any, device: str = "cuda") -> Any:
    """A dense copy of a NumPy array on a GPU, which is `cuda` or `cuda:N`."""
    if not schema.convert(backends.Device, device, "device").startswith("cuda"):
        raise MambaError(f"'device' must be cuda or cuda:N, not {device!r}")
    return backends.to_gpu(_on_host(values, "values", ()), backends.open_gpu(device))


def _whereabouts(gpu: Any, other: Any) -> str:
    if gpu and other:
        return f"on cuda:{gpu.dlpack_device[1]}"
    return "on the GPU" if gpu else "on the host"


@functools.lru_cache(4096)
def _matched(name: str, shape: tuple[int, ...], pattern: str, *known: tuple[str, Any]) -> dict[str, Any]:
    """The sizes of the known axes and of this array's."""
    if len(shape) > MAX_AXES:
        raise MambaError(f"{name!r} must have at most {MAX_AXES} axes, not {len(shape)}")
    axes, sizes = pattern.split(), dict(known)
    found: Sequence[Any] = shape
    if axes[:1] == ["..."] and (lead := len(shape) - len(axes) + 1) >= 0:
        found = shape[:lead], *shape[lead:]
    stated = {each: sizes[each] for axis in axes for each in axis.split("|") if each in sizes}

    def fits(axis: str, size: Any) -> bool:
        return size in (int(each) if each.isdigit() else sizes.setdefault(each, size) for each in axis.split("|"))

    if len(found) != len(axes) or not all(map(fits, axes, found)):
        where = " with " + ", ".join(f"{axis} = {size}" for axis, size in stated.items()) if stated else ""
        wanted = ", ".join(axis.replace("|", " or ") for axis in axes)
        raise MambaError(f"{name!r} must have the shape ({wanted}){where}, not {shape}")
    return sizes


def _on_host(given: Any, name: str, types: Sequence[np.dtype]) -> np.ndarray:
    """Python's own numbers and lists have no type, so they take the first that holds them."""
    try:
        array = backends.as_numpy(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MambaError(f"{name!r} must be an array ({error!s:.100})") from None
    if array.dtype.kind in "OUS":
        raise MambaError(f"{name!r} must be an array of numbers, not {type(given).__name__}")
    if isinstance(given, list | tuple | int | float) and array.dtype not in types and array.dtype.kind != "c":
        for dtype in types:
            whole = array.dtype.kind != "f" or not array.size
            if dtype in FLOATS or (whole and np.array_equal(array.astype(dtype), array)):
                with np.errstate(over="ignore"):
                    return array.astype(dtype)
    return array


def as_stream(given: Any) -> Stream:
    """From a handle, or from a stream of PyTorch, CuPy or cuda-python."""
    if given is None:
        return DEFAULT_STREAM
    try:
        if hasattr(given, "__cuda_stream__"):
            handle = given.__cuda_stream__()[1]
        else:
            handle = getattr(given, "cuda_stream", getattr(given, "ptr", given))
        handle = -1 if isinstance(handle, bool | float | str | bytes) else int(handle)
    except (TypeError, ValueError):
        handle = -1
    if not 0 <= handle < 2**64:
        raise MambaError(f"'stream' must be a CUDA stream or its handle, not {str(given)!r:.60}")
    if handle == PER_THREAD:
        raise MambaError("'stream' must not be the per-thread default stream, whose one handle means many streams")
    return Stream(handle or DEFAULT_STREAM.handle, given)
