"""Sparse and int4 weights in NumPy. A sparse matrix is simply held with its zeros."""

import numpy as np

from mamba_rt.backends.interface.eager import Form
from mamba_rt.backends.interface.quantized import Layout, Quantized
from mamba_rt.backends.interface.runtime import Parameter
from mamba_rt.backends.reference.eager import Eager
from mamba_rt.backends.reference.layers import Layers
from mamba_rt.backends.reference.quantized import QuantizedLinear


class Compressed(Eager, QuantizedLinear, Layers):
    def sparse_prune(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        groups = weight.reshape(len(weight), -1, 4)
        places = np.sort(np.argsort(-np.fmin(np.abs(groups), np.inf), kind="stable")[..., :2])
        meta = (places[..., 0] | places[..., 1] << 2).astype(np.uint8, order="C").view(np.uint16)
        return np.take_along_axis(groups, places, -1).reshape(len(weight), -1), meta

    def sparse_form(self, shape: tuple[int, int]) -> Form:
        return Form(shape, self.dtype)

    def sparse_arrange(self, values: np.ndarray, meta: np.ndarray) -> np.ndarray:
        places = np.ascontiguousarray(meta).view(np.uint8)[..., None]
        groups = np.zeros((*places.shape[:2], 4), self.dtype)
        for which in 1, 0:
            np.put_along_axis(groups, places >> 2 * which & 3, values[:, which::2, None], -1)
        return groups.reshape(len(values), -1)

    def sparse_expand(self, arranged: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        return arranged

    def sparse_linear(self, x: np.ndarray, arranged: np.ndarray, outputs: int, bias: np.ndarray | None) -> np.ndarray:
        return self.linear(x, Parameter(arranged), None if bias is None else Parameter(bias))

    def int4_arrange(self, matrix: Quantized) -> tuple[np.ndarray, ...]:
        return matrix.layout.columns, matrix.codes, matrix.scales, matrix.zeros

    def int4_linear(
        self, x: np.ndarray, parts: tuple[np.ndarray, ...], outputs: int, in_order: bool, bias: np.ndarray | None
    ) -> np.ndarray:
        matrix = Quantized(Layout("int4", (outputs, x.shape[1]), parts[0]), *parts[1:])
        return self.quantized_linear(x, matrix, None if bias is None else Parameter(bias))
