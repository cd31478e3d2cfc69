"""Linear layers whose three products take e4m3 operands, with sums in the wide type.

An operand is cut into blocks of 128 values along K, and each block's scale is the power of two that brings its largest
magnitude into [128, 256). The left operand (x, dy or dy^T) has a scale for each row of a block. The right one (W, W^T
or x^T) has one for each 128 rows. So a token's output depends on no other token. x^T is cast from x's codes.
"""

from typing import Any, Protocol, TypeAlias

from mamba_rt.backends.interface.runtime import Parameter, Tensor

BLOCK = 128
Fp8Matrix: TypeAlias = Any  # a weight's codes and scales, in a backend's own form


class Fp8Ops(Protocol):
    def fp8_matrix(self, shape: tuple[int, int]) -> Fp8Matrix:
        """Room for one. Its sides are multiples of 8."""

    def cast_fp8(self, matrix: Fp8Matrix, weight: Tensor) -> None: ...

    def fp8_linear(self, x: Tensor, matrix: Fp8Matrix, bias: Parameter | None) -> Tensor: ...

    def fp8_linear_backward(
        self, dy: Tensor, x: Tensor, matrix: Fp8Matrix, weight: Parameter, bias: Parameter | None
    ) -> Tensor:
        """As `linear_backward`. The gradients pass through the casts unchanged."""
