"""Quantised weight matrices."""

from dataclasses import dataclass
from typing import Literal, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from mamba_rt.backends.interface.runtime import Parameter, Tensor

Format = Literal["int8", "fp8", "int4"]
BITS = {"int8": 8, "fp8": 8, "int4": 4}
GROUP_SIZES = 128, 64, 32
FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Layout:
    """How the columns of a matrix form groups. Within a row, each group has a scale and a zero of its own."""

    format: str
    shape: tuple[int, int]
    columns: np.ndarray  # (groups, one of GROUP_SIZES) in int32: every column once, and -1 to fill a group up

    @classmethod
    def of(cls, format: str, shape: tuple[int, int], labels: np.ndarray) -> "Layout":
        """Groups the columns that have the same label, in the size that takes the fewest bytes."""
        order = np.argsort(labels, kind="stable").astype(np.int32)
        runs = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        size = min(GROUP_SIZES, key=lambda size: sum(-(-len(run) // size) for run in runs) * (size + 8))
        columns = np.full((sum(-(-len(run) // size) for run in runs), size), -1, np.int32)
        group = 0
        for run in runs:
            columns[group:].reshape(-1)[: len(run)] = run
            group += -(-len(run) // size)
        return cls(format, shape, columns)

    @property
    def groups(self) -> int:
        return self.columns.shape[0]

    @property
    def group_bytes(self) -> int:
        return self.columns.shape[1] * BITS[self.format] // 8

    @property
    def in_order(self) -> bool:
        return np.array_equal(self.columns.reshape(-1), np.arange(self.shape[1]))

    def grouped(self, matrix: np.ndarray) -> np.ndarray:
        """Rows as (rows, groups, size), filled up with zeros."""
        if self.in_order:
            return matrix.reshape(len(matrix), *self.columns.shape)
        return np.where(self.columns < 0, matrix.dtype.type(0), matrix[:, self.columns])

    def packed(self, codes: np.ndarray) -> np.ndarray:
        """Grouped codes as bytes. Of 4-bit codes, the second half of a group takes the high nibbles."""
        half = codes.shape[-1] // 2
        return codes[..., :half] | codes[..., half:] * np.uint8(16) if BITS[self.format] == 4 else codes


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix on the host. A weight is scale * (code - zero), or for fp8, scale * the code as an e4m3 number."""

    layout: Layout
    codes: np.ndarray  # (rows, groups, bytes) in uint8
    scales: np.ndarray  # (rows, groups) in f32
    zeros: np.ndarray  # (rows, groups) in uint8

    @classmethod
    def blank(cls, layout: Layout) -> "Quantized":
        shape = layout.shape[0], layout.groups
        codes = np.zeros((*shape, layout.group_bytes), np.uint8)
        return cls(layout, codes, np.zeros(shape, np.float32), np.zeros(shape, np.uint8))

    def grouped(self, rows: slice, dtype: np.dtype) -> np.ndarray:
        """The weights of some rows, as (rows, groups, size)."""
        codes = self.codes[rows]
        if self.layout.format == "int4":
            codes = np.concatenate([codes & 15, codes >> 4], axis=-1)
        if self.layout.format == "fp8":
            weights = FP8_VALUES.astype(dtype).take(codes)
        else:
            weights = codes.astype(dtype)
            weights -= self.zeros[rows, :, None].astype(dtype)
        weights *= self.scales[rows, :, None]
        return weights

    def expanded(self, dtype: DTypeLike = np.float64) -> np.ndarray:
        """The plain matrix. f64 holds it exactly."""
        (rows, width), columns = self.layout.shape, self.layout.columns.reshape(-1)
        return self.grouped(slice(None), np.dtype(dtype)).reshape(rows, -1).take(np.argsort(columns)[-width:], axis=1)


class QuantizedOps(Protocol):
    def quantized(self, layout: Layout) -> Tensor:
        """A lasting place for such a matrix."""

    def write_quantized(self, place: Tensor, matrix: Quantized) -> None: ...

    def read_quantized(self, place: Tensor) -> Quantized: ...

    def dequantize(self, place: Tensor) -> Tensor:
        """The plain matrix, as a temporary."""

    def quantized_linear(self, x: Tensor, place: Tensor, bias: Parameter | None = None, wide: bool = False) -> Tensor:
        """`linear` with such a matrix."""
