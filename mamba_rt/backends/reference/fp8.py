"""fp8's roundings, imitated in NumPy."""

import ml_dtypes
import numpy as np

from mamba_rt.backends.interface.fp8 import BLOCK
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.backends.reference.runtime import CpuRuntime

SMALLEST_EXPONENT = -126  # of a scale


class Fp8(CpuRuntime):
    def fp8_matrix(self, shape: tuple[int, int]) -> np.ndarray:
        return self.zeros(shape, self.wide)

    def cast_fp8(self, matrix: np.ndarray, weight: Tensor) -> None:
        matrix[...] = _rounded(weight, BLOCK)

    def fp8_linear(self, x: Tensor, matrix: np.ndarray, bias: Parameter | None) -> Tensor:
        y = _rounded(x, 1) @ matrix.T
        return y + bias.value if bias else y

    def fp8_linear_backward(
        self, dy: Tensor, x: Tensor, matrix: np.ndarray, weight: Parameter, bias: Parameter | None
    ) -> Tensor:
        if weight.grad is not None:
            weight.grad += _rounded(dy.T, 1) @ _rounded(_rounded(x, 1), BLOCK)
        if bias:
            bias.grad += dy.sum(axis=0)
        return _rounded(dy, 1) @ matrix


def _rounded(x: np.ndarray, height: int) -> np.ndarray:
    """With a scale for each `height` rows by BLOCK columns."""
    rows, cols = x.shape
    padded = np.pad(x, [(0, -rows % height), (0, -cols % BLOCK)])
    blocks = padded.reshape(len(padded) // height, height, -1, BLOCK)
    exponents = np.maximum(np.frexp(np.abs(blocks).max(axis=(1, 3), keepdims=True))[1] - 8, SMALLEST_EXPONENT)
    codes = np.ldexp(blocks, -exponents).astype(ml_dtypes.float8_e4m3fn)
    return np.ldexp(codes.astype(x.dtype), exponents).reshape(padded.shape)[:rows, :cols]
