"""A program's inputs, side by side in one buffer, so that they reach the device in one copy."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.interface.runtime import Runtime, Tensor
from mamba_rt.utils.sizes import round_up

Field = tuple[tuple[int, ...], DTypeLike]  # a shape and a type
ALIGNMENT = 64  # bytes


class Inputs:
    """`inputs[name]` is a field's tensor, and `host[name]` the array that is uploaded to it."""

    def __init__(self, ops: Runtime, **fields: Field) -> None:
        self._ops, self._fields = ops, fields
        self._spans: dict[str, slice] = {}
        size = 0
        for name, (shape, dtype) in fields.items():
            self._spans[name] = slice(size, size + math.prod(shape) * np.dtype(dtype).itemsize)
            size = round_up(self._spans[name].stop, ALIGNMENT)
        self._host_bytes, self._bytes = np.zeros(size, np.uint8), ops.zeros((size,), np.uint8)
        self.host = self._views(self._host_bytes)
        self._tensors = self._views(self._bytes)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def upload(self, **values: Any) -> None:
        """Sets these fields, and copies everything from the first of them to the last. Without any, copies all."""
        for name, given in values.items():
            self.host[name].reshape(-1)[:] = given.reshape(-1) if isinstance(given, np.ndarray) else given
        spans = [self._spans[name] for name in values or self._spans]
        span = slice(min(each.start for each in spans), max(each.stop for each in spans))
        self._ops.write(self._bytes[span], self._host_bytes[span])

    def _views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {
            name: buffer[self._spans[name]].view(dtype).reshape(*shape) for name, (shape, dtype) in self._fields.items()
        }
