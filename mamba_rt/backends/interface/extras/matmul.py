"""Matrix products on a caller's arrays: out = round(activation(alpha a b + beta c + bias)).

a is (..., M, K) and b (..., K, N), and their leading axes broadcast. c and out are (..., M, N), and bias is (N,).
Whole numbers are summed in int32, saturating, and floats in f32, or in f64 if they are f64. The rest is done in that
float type, from left to right, with each product and each sum rounded on its own. Results of 8 and 4 bits are rounded
to the nearest, ties to even, and clamped; an int32 result is the sums as they are.

Packed operands are bytes with 2 or 8 values each, the first in the lowest bits. a is packed along K, and b along K or
N. In a binary product, multiplying is exclusive or. A c or an out of bytes is then packed too, along N.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import ml_dtypes
import numpy as np

from mamba_rt.backends.interface.eager import Array
from mamba_rt.backends.interface.runtime import Tensor

Activation = Literal["relu", "gelu", "silu"]
Packing = Literal["int4", "uint4", "binary"]
Storage = Literal[Packing, "ternary"]  # products do not take the last

I8, U8, I32 = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int32)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
PER_BYTE = {None: 1, "int4": 2, "uint4": 2, "ternary": 4, "binary": 8}
UNPACKED = {"int4": I8, "uint4": U8, "ternary": I8, "binary": U8}


@dataclass(frozen=True)
class MatmulOptions:
    """What the products of one call share."""

    dtype: np.dtype  # of the results
    alpha: float = 1.0
    beta: float = 1.0
    activation: Activation | None = None
    packing: Packing | None = None
    tf32: bool = False  # whether f32 operands are rounded to 11 bits, ties away from zero

    @property
    def nibbles(self) -> bool:
        """Whether the results are packed."""
        return bool(self.packing) and self.dtype == U8


class Matmul(NamedTuple):
    """`out` may be `c`. Its columns are neighbours, and it overlaps nothing else."""

    a: Array
    b: Array
    c: Array = None
    bias: Array = None
    out: Array = None

    @property
    def packed_along_n(self) -> bool:
        return self.b.shape[-2] != self.a.shape[-1]

    def sizes(self, options: MatmulOptions) -> tuple[int, int, int]:
        """M, N and K, in values."""
        per_byte = PER_BYTE[options.packing]
        return (
            self.a.shape[-2],
            self.b.shape[-1] * (per_byte if self.packed_along_n else 1),
            self.a.shape[-1] * per_byte,
        )

    def result_shape(self, options: MatmulOptions) -> tuple[int, ...]:
        (m, n, _), ours, theirs = self.sizes(options), self.a.shape[:-2], self.b.shape[:-2]
        return *(ours if ours == theirs else np.broadcast_shapes(ours, theirs)), m, n // 2 if options.nibbles else n


class MatmulOps(Protocol):
    def matmuls(self, group: Sequence[Matmul], options: MatmulOptions) -> list[Tensor]:
        """Fills each `out`, and returns the elements of the results that have none. The group shares its types.

        Matrices of the backend's own may stand for arrays.
        """

    def matmuls_backward(
        self, d_outs: Sequence[Array], group: Sequence[Matmul], options: MatmulOptions
    ) -> list[Tensor]:
        """For floats of 16 bits or more: product by product, the gradients of a, b, c and bias, where it has them."""

    def pack_values(self, values: Tensor, packing: Storage) -> Tensor:
        """Bytes from a matrix of bytes. A value is clamped to its range, and a ternary one stored as itself + 1."""

    def unpack_values(self, packed: Tensor, packing: Storage) -> Tensor: ...

    def footprint(self, array: Array) -> tuple[int, tuple[int, ...]]:
        """The address of an array's first element, and its strides in bytes. It may be called at any time."""

    def placeholder(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> Array:
        """What a caller's array on 16 bytes would look like, with no memory behind it. So may this."""
