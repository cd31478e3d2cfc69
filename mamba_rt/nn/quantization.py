"""Quantises a model's projections. docs/quantization.md describes the formats."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np

from mamba_rt.backends.interface.quantized import BITS, Layout, Quantized
from mamba_rt.nn.parameters import Parameters, Shape
from mamba_rt.utils.errors import MambaError

GROUP_SIZE = 128
BLOCK = 1 << 18  # weights that a thread rounds at a time
LARGEST_FP8 = 448
PROJECTIONS = ".in_proj.weight", ".out_proj.weight", ".fc1.weight", ".fc2.weight"


def layouts_for(shapes: Mapping[str, Shape], format: str) -> dict[str, Layout]:
    return {
        name: Layout.of(format, (shape[0], shape[1]), np.arange(shape[1]) // GROUP_SIZE)
        for name, shape in shapes.items()
        if name.endswith(PROJECTIONS)
    }


def quantize(values: np.ndarray, layout: Layout) -> Quantized:
    """Rounds each weight to the nearest code. A group that is not finite gets a scale that is not."""
    matrix, step = Quantized.blank(layout), -(-BLOCK // layout.shape[1])

    @np.errstate(over="ignore", invalid="ignore")
    def round_rows(first: int) -> None:
        rows = slice(first, first + step)
        groups = layout.grouped(values[rows].astype(np.float32))
        codes, scales, zeros = _to_fp8(groups) if layout.format == "fp8" else _to_integers(groups, BITS[layout.format])
        matrix.codes[rows], matrix.scales[rows], matrix.zeros[rows] = layout.packed(codes), scales, zeros

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(round_rows, range(0, len(values), step)))
    return matrix


def _to_integers(groups: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes span each group from its least weight to its greatest, and one of them is zero."""
    low, high, last = groups.min(axis=-1, initial=0), groups.max(axis=-1, initial=0), 2**bits - 1
    scales = np.maximum((high - low) / last, np.finfo(np.float32).tiny)
    zeros = np.rint(-low / scales)
    groups /= scales[..., None]
    np.rint(groups, out=groups)
    groups += zeros[..., None]
    return groups.clip(0, last, out=groups).astype(np.uint8), scales, zeros


def _to_fp8(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scales = np.maximum(np.abs(groups).max(axis=-1) / LARGEST_FP8, np.finfo(np.float32).tiny)
    groups /= scales[..., None]
    return groups.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), scales, np.zeros_like(scales)


class QuantizedParameters(Parameters):
    """Takes the place of parameters that hold no values yet. Those in `layouts` are read and written as `Quantized`."""

    def __init__(self, plain: Parameters, layouts: Mapping[str, Layout]) -> None:
        others = {name: entry for name, entry in plain.entries.items() if name not in layouts}
        super().__init__(plain.ops, others, training=False)
        self.entries, self.layouts = plain.entries, layouts
        (self.format,) = {layout.format for layout in layouts.values()}
        for name, layout in layouts.items():
            self.entries[name].parameter.value = self.ops.quantized(layout)

    def add_gradients(self) -> None:
        raise MambaError("a quantised model has no gradients: load the original weights, without quantize")

    def write(self, name: str, values: Any) -> None:
        if name in self.layouts:
            self.ops.write_quantized(self.entries[name].parameter.value, values)
        else:
            super().write(name, values)

    def read(self, name: str, merged: bool = True) -> Any:
        if name in self.layouts:
            return self.ops.read_quantized(self.entries[name].parameter.value)
        return super().read(name, merged)
