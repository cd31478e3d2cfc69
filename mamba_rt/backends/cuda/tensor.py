"""Views of device memory. A tensor has no arithmetic, and its buffer may have no address yet."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike


@dataclass(eq=False)
class Buffer:
    size: int  # bytes
    temporary: bool  # placed in the arena by its program
    address: int = 0


@dataclass(frozen=True, eq=False)
class Tensor:
    """A vector, or a matrix whose rows lie `stride` elements apart."""

    buffer: Buffer
    shape: tuple[int, ...]
    dtype: np.dtype
    stride: int
    offset: int = 0  # bytes

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        return len(self.shape) == 1 or self.shape[0] <= 1 or self.stride == self.shape[1]

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        return (
            self.size if self.contiguous else (self.shape[0] - 1) * self.stride + self.shape[1]
        ) * self.dtype.itemsize

    def overlaps(self, other: "Tensor") -> bool:
        """Whether their spans share a byte."""
        if self.buffer is not other.buffer:
            return False
        return self.offset < other.offset + other.span and other.offset < self.offset + self.span

    def aligned(self, boundary: int = 16) -> bool:
        """Whether every row starts on so many bytes."""
        return self.offset % boundary == 0 and self.stride * self.dtype.itemsize % boundary == 0

    def __getitem__(self, key: int | slice | tuple[slice, slice]) -> "Tensor":
        if isinstance(key, int):
            return self._moved(range(self.shape[0])[key] * self.stride, shape=self.shape[1:], stride=0)
        keys = key if isinstance(key, tuple) else (key, slice(None))
        picked = [range(size)[part] for size, part in zip(self.shape, keys, strict=False)]
        assert all(part.step == 1 for part in picked)
        start = picked[-1].start + (picked[0].start * self.stride if len(picked) == 2 else 0)
        return self._moved(start, shape=tuple(map(len, picked)))

    def reshape(self, *shape: int) -> "Tensor":
        assert self.contiguous and math.prod(shape) == self.size, f"cannot view {self.shape} as {shape}"
        return replace(self, shape=shape, stride=shape[1] if len(shape) == 2 else 0)

    def view(self, dtype: DTypeLike) -> "Tensor":
        old, new = self.dtype.itemsize, np.dtype(dtype).itemsize
        assert self.shape[-1] * old % new == 0 and self.aligned(new)
        shape = (*self.shape[:-1], self.shape[-1] * old // new)
        return replace(self, shape=shape, dtype=np.dtype(dtype), stride=self.stride * old // new)

    def _moved(self, elements: int, shape: tuple[int, ...], stride: int | None = None) -> "Tensor":
        offset = self.offset + elements * self.dtype.itemsize
        return Tensor(self.buffer, shape, self.dtype, self.stride if stride is None else stride, offset)


@dataclass(frozen=True)
class TensorMap:
    """A matrix as TMA sees it: it moves boxes of `rows` rows by 128 bytes, swizzled."""

    tensor: Tensor
    rows: int = 64
    tiles: int | None = None  # so many boxes side by side in one move; the columns must fill whole boxes
    slots: tuple[int, int] | None = None  # a third axis: so many such matrices, so many elements apart

    def geometry(self) -> tuple[list[int], list[int], list[int]]:
        """From the innermost axis: the sizes, the strides in bytes of all axes but that one, and the box's sizes."""
        (rows, cols), itemsize = self.tensor.shape, self.tensor.dtype.itemsize
        across, stride = 128 // itemsize, self.tensor.stride * itemsize
        if self.tiles:
            return [across, rows, cols // across], [stride, 128], [across, self.rows, self.tiles]
        if self.slots:
            return [cols, rows, self.slots[0]], [stride, self.slots[1] * itemsize], [across, self.rows, 1]
        return [cols, rows], [stride], [across, self.rows]


def vector_width(limit: int, width: int, *tensors: Tensor | None) -> int:
    """How many neighbouring columns, up to `limit`, a thread can move at once in all of these tensors."""
    present = [tensor for tensor in tensors if tensor is not None]
    while width % limit or not all(tensor.aligned(min(16, limit * tensor.dtype.itemsize)) for tensor in present):
        limit //= 2
    return limit
