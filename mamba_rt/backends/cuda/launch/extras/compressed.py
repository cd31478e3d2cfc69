"""Sparse weights as the records of kernels/gemm/sparse/record.cuh, and int4 weights over the quantised kernels."""

import math

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.launch.eager import Eager, Strided
from mamba_rt.backends.cuda.launch.gemm import TILE
from mamba_rt.backends.cuda.launch.quantized import QuantizedLinear, Records, as_records
from mamba_rt.backends.cuda.tensor import Tensor, TensorMap
from mamba_rt.backends.interface.eager import Form
from mamba_rt.backends.interface.quantized import Layout, Quantized
from mamba_rt.backends.interface.runtime import DTYPES, Parameter
from mamba_rt.utils.sizes import ceil_div, round_up

OUTPUTS, INPUTS, LINES = 128, 64, 72  # of a record, whose lines have 128 bytes
# Tiles of tokens for a block, the blocks of a cluster, and an estimate of a step's cycles on an H100.
HOPPER_SHAPES = (4, 2, 600), (2, 2, 380), (1, 1, 300)


class Compressed(Eager, QuantizedLinear):
    def sparse_prune(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        n, k = weight.shape
        values, meta = self.unpadded((n, k // 2), self.dtype), self.unpadded((n, k // 8), np.uint16)
        self.launch("gemm/sparse/sparse_prune", ceil_div(meta.size, 256), values, meta, self._on_lines(weight), n, k)
        return values, meta

    def sparse_form(self, shape: tuple[int, int]) -> Form:
        return Form((_records(shape) * self._sparse_parts * LINES, 64), np.dtype(np.uint16))

    def sparse_arrange(self, values: Tensor, meta: Tensor) -> Tensor:
        shape = values.shape[0], 2 * values.shape[1]
        arranged = self.unpadded(*self.sparse_form(shape))
        self.launch("gemm/sparse/sparse_arrange", _records(shape), arranged, values, meta, *shape, **self._sparse_types)
        return arranged

    def sparse_expand(self, arranged: Tensor, shape: tuple[int, int]) -> Tensor:
        weight = self.unpadded(shape, self.dtype)
        self.launch("gemm/sparse/sparse_expand", _records(shape), weight, arranged, *shape, **self._sparse_types)
        return weight

    def sparse_linear(self, x: Tensor, arranged: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
        (m, k), x, bias, types = x.shape, self._on_lines(x), self._wide_bias(bias), self._sparse_types
        steps, bands, processors = ceil_div(k, INPUTS), ceil_div(outputs, OUTPUTS), self.device.multiprocessors
        if self._sparse_parts > 1:
            whole, x = x, self.empty((m, self._sparse_parts * steps * INPUTS), DTYPES["bf16"])
            blocks = ceil_div(m * steps * INPUTS // 8, 256)
            self.launch("gemm/sparse/sparse_split", blocks, x, whole, m, k, steps * INPUTS, **types)
        out = self.unpadded((m, round_up(outputs, 2)), self.dtype)[:, :outputs]  # the kernels write pairs

        def shares(tiles: int, cluster: int = 1) -> int:
            return round_up(bands, cluster) * ceil_div(m, tiles * TILE)

        if self.device.target.hopper:
            tiles, cluster, _ = min(HOPPER_SHAPES, key=lambda each: ceil_div(shares(*each[:2]), processors) * each[2])
            blocks = min(shares(tiles, cluster), processors // cluster * cluster)
            arguments = out, TensorMap(x), TensorMap(arranged, LINES), bias, m, outputs, k
            self.launch(
                "gemm/sparse/sparse_wgmma", blocks, *arguments, **types, COL_TILES=tiles, CLUSTER=cluster, BOXES=2
            )
        else:
            tiles = 2 if m > TILE and shares(2) >= processors else 1
            tensors, sizes = (out, x, arranged, bias), (m, outputs, x.shape[1], steps)
            self.launch(
                "gemm/sparse/sparse_tiled", shares(tiles), *tensors, *sizes, **types, COL_TILES=tiles, ALIGNED=True
            )
        return out

    def int4_arrange(self, matrix: Quantized) -> tuple[np.ndarray, ...]:
        return matrix.layout.columns, as_records(matrix)

    def int4_linear(
        self, x: Tensor, parts: tuple[Strided, ...], outputs: int, in_order: bool, bias: Tensor | None
    ) -> Tensor:
        columns, data = parts
        # The launches depend on the columns' order only through `in_order`, so weights of one size share a routine.
        order = np.arange(math.prod(columns.shape))[:: 1 if in_order else -1].reshape(columns.shape)
        layout = Layout("int4", (outputs, x.shape[1]), order)
        records = Records(layout, data.tensor((1,)), columns.tensor((order.size,)))
        return self.quantized_linear(x, records, Parameter(self._wide_bias(bias)))

    @property
    def _sparse_parts(self) -> int:
        return 3 if self.dtype.itemsize == 4 else 1

    @property
    def _sparse_types(self) -> dict[str, Constant]:
        return {"T": DTYPES["bf16"] if self._sparse_parts > 1 else self.dtype, "Out": self.dtype}

    def _on_lines(self, x: Tensor) -> Tensor:
        """`x`, or a copy whose rows start on 16 bytes."""
        return x if x.aligned() else self.copied(x)

    def _wide_bias(self, bias: Tensor | None) -> Tensor | None:
        return bias if bias is None or bias.dtype == self.wide else self.copied(bias, self.wide)


def _records(shape: tuple[int, int]) -> int:
    return ceil_div(shape[0], OUTPUTS) * ceil_div(shape[1], INPUTS)
