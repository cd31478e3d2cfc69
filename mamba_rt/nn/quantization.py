"""Quantises a model's projections. docs/quantization.md describes the formats."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from mamba_rt.backends.interface.quantized import BITS, Layout, Quantized

GROUP_SIZE = 128
BLOCK = 1 << 18  # weights that a thread rounds at a time
LARGEST_FP8 = 448


def layouts_for(shapes: Mapping[str, tuple[int, ...]], format: str) -> dict[str, Layout]:
    return {
        name: Layout.of(format, (rows, cols), np.arange(cols) // GROUP_SIZE) for name, (rows, cols) in shapes.items()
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
