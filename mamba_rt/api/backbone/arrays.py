"""Checks the caller's arrays, and hands results back where those came from."""

from typing import Any

import numpy as np

from mamba_rt import backends
from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.inputs import Inputs
from mamba_rt.backends.interface.runtime import DTYPES, Tensor
from mamba_rt.utils.errors import MambaError

Wanted = tuple[int | str, ...]  # a shape, with names for the sizes that may be anything from 1


def floats(ops: Backend, given: Any, name: str, wanted: Wanted) -> Any:
    """What `ops.take` takes."""
    array = ops.borrow(given)
    if array is None:
        array = on_host(given, name, f" or on the backbone's device, {ops.description}")
    _check_shape(array.shape, name, wanted)
    return array


def flags(given: Any, name: str, wanted: Wanted) -> np.ndarray:
    array = on_host(given, name)
    _check_shape(array.shape, name, wanted)
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise MambaError(f"{name!r} must hold only true and false, or 1 and 0")
    return array.astype(bool, copy=False)


def on_host(given: Any, name: str, elsewhere: str = "") -> np.ndarray:
    try:
        array = backends.as_numpy(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MambaError(f"{name!r} must be an array on the host{elsewhere} ({error!s:.100})") from None
    if array.dtype.kind not in "biuf" and array.dtype != DTYPES["bf16"]:
        raise MambaError(f"{name!r} must hold real numbers, not {array.dtype}")
    return array


def feed(ops: Backend, inputs: Inputs, x: Any, **values: Any) -> None:
    """Uploads the values, and x with them if it lies on the host."""
    if isinstance(x, np.ndarray):
        inputs.upload(x=x, **values)
    else:
        inputs.upload(**values)
        ops.take(inputs["x"], x)


def result(ops: Backend, tensor: Tensor, shape: tuple[int, ...], like: Any) -> Any:
    if isinstance(like, np.ndarray):
        return ops.read(tensor).astype(ops.wide, copy=False).reshape(shape)
    return ops.give(tensor, shape)


def _check_shape(shape: tuple[int, ...], name: str, wanted: Wanted) -> None:
    fits = (size > 0 if isinstance(each, str) else size == each for size, each in zip(shape, wanted, strict=True))
    if shape != wanted and (len(shape) != len(wanted) or not all(fits)):
        raise MambaError(f"{name!r} must have the shape ({', '.join(map(str, wanted))}), not {shape}")
