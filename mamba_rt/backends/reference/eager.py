"""Ops on a caller's NumPy arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.interface.eager import Form, Stream
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.backends.reference.runtime import CpuRuntime


@dataclass
class Routine:
    ops: CpuRuntime
    function: Callable[..., Any]
    forms: Sequence[Form]
    kernels: tuple[str, ...] = ()
    workspace: int = 0

    def __call__(self, arguments: tuple[Any, ...], stream: Stream, workspace: Any = None) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            pairs = zip(self.function(self.ops, *arguments), self.forms, strict=True)
            return [np.array(result, form.dtype, order="C").reshape(form.shape) for result, form in pairs]


class Eager(CpuRuntime):
    def routine(self, function: Callable[..., Any], arguments: tuple[Any, ...], forms: Sequence[Form]) -> Routine:
        return Routine(self, function, forms)

    def matrix(self, array: np.ndarray | None, axes: int = 1) -> np.ndarray | None:
        if array is None:
            return None
        if array.dtype in (DTYPES["bf16"], DTYPES["f16"]):
            array = array.astype(self.dtype)
        return array.reshape(math.prod(array.shape[: array.ndim - axes]), math.prod(array.shape[array.ndim - axes :]))

    def vector(self, array: np.ndarray | None) -> np.ndarray | None:
        matrix = None if array is None else self.matrix(array, array.ndim)
        return None if matrix is None else matrix[0]

    def unpadded(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.empty(shape, dtype)

    def blank(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.zeros(shape, dtype)
