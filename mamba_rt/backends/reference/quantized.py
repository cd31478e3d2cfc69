"""Matmuls with quantised weights in NumPy, which unpacks a block of rows at a time."""

import copy

import numpy as np

from mamba_rt.backends.interface.quantized import Layout, Quantized
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.backends.reference.runtime import CpuRuntime

BLOCK = 1 << 18  # weights, so that they stay in the cache


class QuantizedLinear(CpuRuntime):
    def quantized(self, layout: Layout) -> Quantized:
        return Quantized.blank(layout)

    def write_quantized(self, place: Quantized, matrix: Quantized) -> None:
        place.codes[...], place.scales[...], place.zeros[...] = matrix.codes, matrix.scales, matrix.zeros

    def read_quantized(self, place: Quantized) -> Quantized:
        return copy.deepcopy(place)

    def dequantize(self, place: Quantized) -> np.ndarray:
        return place.expanded(self.dtype)

    def quantized_linear(
        self, x: Tensor, place: Quantized, bias: Parameter | None = None, wide: bool = False
    ) -> Tensor:
        x = place.layout.grouped(x).reshape(len(x), -1)
        y, step = np.empty((len(x), place.layout.shape[0]), self.dtype), -(-BLOCK // x.shape[1])
        for first in range(0, y.shape[1], step):
            rows = slice(first, first + step)
            y[:, rows] = x @ place.grouped(rows, self.dtype).reshape(-1, x.shape[1]).T
        return y + bias.value if bias else y
