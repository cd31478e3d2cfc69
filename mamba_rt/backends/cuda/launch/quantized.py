"""Matmuls with quantised weights, and the order that kernels/gemm/quantized/record.cuh wants them in."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.runtime import CudaRuntime, value_of
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.quantized import BITS, Layout, Quantized
from mamba_rt.backends.interface.runtime import Parameter
from mamba_rt.utils.sizes import ceil_div

PANEL = 32
GEMV_WARPS = 8
# Enough for a block's int4 weights of the 2.8b model to wait in shared memory before the token exists.
WIDENING_ROOM, NARROWING_ROOM = 150 << 10, 104 << 10
GEMM_ROOM = 80 << 10


@dataclass(frozen=True)
class Records:
    layout: Layout
    data: Tensor
    columns: Tensor  # the layout's


def record_type(layout: Layout) -> np.dtype:
    slabs = layout.group_bytes // 16, 8, 4, 4, 2, 2
    return np.dtype([("codes", np.uint8, slabs), ("scales", np.float32, (8, 4)), ("zeros", np.uint8, (8, 4))])


def in_matrix_order(panel: np.ndarray) -> list[np.ndarray]:
    """Views of a panel's records, whose axes run as those of a `Quantized`'s codes, scales and zeros."""
    by_row = [panel[name].transpose(2, 1, 0) for name in ("scales", "zeros")]
    return [panel["codes"].transpose(4, 2, 0, 1, 6, 3, 5), *by_row]


def as_records(matrix: Quantized) -> np.ndarray:
    """As bytes, with a row for each panel."""
    layout = matrix.layout
    panels = np.empty((ceil_div(layout.shape[0], PANEL), layout.groups), record_type(layout))

    def arrange(index: int) -> None:
        rows = np.arange(index * PANEL, (index + 1) * PANEL)
        parts = matrix.codes, matrix.scales, matrix.zeros
        for target, part in zip(in_matrix_order(panels[index]), parts, strict=True):
            target[...] = part.take(rows, axis=0, mode="clip").reshape(target.shape)

    with ThreadPoolExecutor() as pool:
        list(pool.map(arrange, range(len(panels))))
    return panels.view(np.uint8)


class QuantizedLinear(CudaRuntime):
    def quantized(self, layout: Layout) -> Records:
        size = ceil_div(layout.shape[0], PANEL) * layout.groups * record_type(layout).itemsize
        return Records(layout, self.zeros((size,), np.uint8), self.zeros((layout.columns.size,), np.int32))

    def write_quantized(self, place: Records, matrix: Quantized) -> None:
        self.write(place.data, as_records(matrix))
        self.write(place.columns, place.layout.columns)

    def read_quantized(self, place: Records) -> Quantized:
        matrix = Quantized.blank(place.layout)
        panels = self.read(place.data).view(record_type(place.layout)).reshape(-1, place.layout.groups)
        for index, panel in enumerate(panels):
            for part, source in zip((matrix.codes, matrix.scales, matrix.zeros), in_matrix_order(panel), strict=True):
                target = part[index * PANEL : (index + 1) * PANEL]
                target[...] = source.reshape(PANEL, *part.shape[1:])[: len(target)]
        return matrix

    def dequantize(self, place: Records) -> Tensor:
        layout, out = place.layout, self.empty(place.layout.shape, self.dtype)
        blocks = ceil_div(layout.shape[0] * layout.columns.size, 256)
        arguments = out, place.data, place.columns, layout.shape[0], layout.groups
        self.launch("gemm/quantized/dequantize", blocks, *arguments, **_format(out, layout))
        self.declare(writes=[out])
        return out

    def quantized_linear(self, x: Tensor, place: Records, bias: Parameter | None = None, wide: bool = False) -> Tensor:
        (m, _), (n, _), x = x.shape, place.layout.shape, self._in_groups(x, place)
        out = self.empty((m, n), self.wide if wide else self.dtype)
        if m == 1 and self.dtype.itemsize == 2 and (shape := self._gemv_shape(place.layout)):
            blocks, arguments = ceil_div(n, shape["PANELS"] * PANEL), (out, x, place.data, value_of(bias), n)
            self.launch("gemm/quantized/quantized_gemv", blocks, *arguments, **_format(out, place.layout), **shape)
        else:
            self._quantized_gemm(out, x, place, value_of(bias), self.quantized_tile(m))
        self.declare(writes=[out], early_loads=[place.data])
        return out

    def quantized_tile(self, rows: int) -> int:
        """The rows of x that a block takes."""
        return min(next((size for size in (8, 16, 32) if size >= rows), 64), 128 // self.dtype.itemsize)

    def _in_groups(self, x: Tensor, place: Records) -> Tensor:
        """x with its columns in the order of the groups."""
        if place.layout.in_order and x.aligned():
            return x
        ordered = self.empty((x.shape[0], place.layout.columns.size), self.dtype)
        self.launch(
            "gemm/quantized/gather_columns", ceil_div(ordered.size, 256), ordered, x, place.columns, *ordered.shape
        )
        return ordered

    def _quantized_gemm(
        self,
        out: Tensor,
        x: Tensor,
        place: Records,
        bias: Tensor | None,
        tokens: int,
        expert_of_tile: Tensor | None = None,
    ) -> None:
        (m, n), layout = out.shape, place.layout
        spanned = ceil_div(n + (PANEL - 1 if expert_of_tile and n % PANEL else 0), PANEL)  # panels
        warps = spanned * ceil_div(m, tokens)
        panels = next((size for size in (4, 2) if warps >= size * self.device.multiprocessors), 1)
        stage = panels * record_type(layout).itemsize + tokens * (layout.columns.shape[1] + 8) * self.dtype.itemsize
        shape = {"TOKENS": tokens, "PANELS": panels, "STAGES": min(8, GEMM_ROOM // stage)}
        across = ceil_div(spanned, panels)
        arguments = out, x, place.data, bias, expert_of_tile, m, n, layout.groups, across
        self.launch(
            "gemm/quantized/quantized_gemm", across * ceil_div(m, tokens), *arguments, **_format(out, layout), **shape
        )

    def _gemv_shape(self, layout: Layout) -> dict[str, int] | None:
        """At most a block for each SM. None if the token and its shares leave too little room for the weights."""
        panels = min(GEMV_WARPS, ceil_div(layout.shape[0], PANEL * self.device.multiprocessors))
        room = WIDENING_ROOM if layout.shape[0] > layout.shape[1] else NARROWING_ROOM
        room = min(room, self.device.target.shared_limit - 1024)  # the rest is for a fused norm
        room -= 2 * layout.columns.size + 4 * PANEL * panels * layout.groups
        stages = min(ceil_div(panels * layout.groups, GEMV_WARPS), room // (GEMV_WARPS * record_type(layout).itemsize))
        return {"GROUPS": layout.groups, "PANELS": panels, "STAGES": stages} if stages > 0 else None


def _format(out: Tensor, layout: Layout) -> dict[str, Constant]:
    return {
        "Out": out.dtype,
        "GROUP": layout.columns.shape[1],
        "BITS": BITS[layout.format],
        "FLOATING": layout.format == "fp8",
    }
