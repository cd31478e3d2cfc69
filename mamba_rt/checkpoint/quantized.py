"""Quantised matrices in a folder, each as several tensors: our own format, GPTQ and AWQ."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mamba_rt import schema
from mamba_rt.checkpoint.keys import Keys, insist, refuse_others, require
from mamba_rt.checkpoint.weights import Stored
from mamba_rt.errors import MambaError
from mamba_rt.ops.quantized import GROUP_SIZES, Format, Layout, Quantized

KEY = "quantization_config"
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # where older tools keep that key's value
FORMAT_VERSION = 1
AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # of eight neighbouring outputs


@dataclass(frozen=True)
class Scheme:
    packing: str  # mamba_rt, gptq, gptq_v2, gemm or gemv; the last two are AWQ's
    format: str = "int4"
    group_size: int = -1  # all columns
    reordered: bool = False


@dataclass(frozen=True)
class Packed:
    """A matrix whose tensors have been checked, and not yet read."""

    layout: Layout
    read: Callable[[], Quantized]

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape


def read_scheme(keys: Keys) -> Scheme:
    prefix = f"{KEY}."
    require(keys, "quant_method", prefix=prefix)
    method = schema.convert(Literal["mamba_rt", "gptq", "awq"], keys["quant_method"], f"{prefix}quant_method")
    if method == "mamba_rt":
        require(keys, "format_version", prefix=prefix)
        version = schema.convert(schema.Count, keys["format_version"], f"{prefix}format_version")
        if version > FORMAT_VERSION:
            raise MambaError(
                f"quantised format version {version} is newer than this release reads ({FORMAT_VERSION}): upgrade it"
            )
        refuse_others(keys, own_keys(""), prefix)
        return Scheme(method, schema.convert(Format, keys.get("format"), f"{prefix}format"))

    keys = {"bits": keys.get("w_bit"), "group_size": keys.get("q_group_size")} | keys
    require(keys, "bits", "group_size", prefix=prefix)
    insist(keys, {"bits": (4,), "is_marlin_format": (False,), "dynamic": (None, {})}, prefix)
    insist(keys, {"zero_point": (True,), "backend": ("autoawq", "auto")} if method == "awq" else {}, prefix)
    size = -1 if keys["group_size"] == -1 else schema.convert(schema.Count, keys["group_size"], f"{prefix}group_size")
    if method == "awq":
        awq_version = str(keys.get("version", "gemm")).lower()
        return Scheme(schema.convert(Literal["gemm", "gemv"], awq_version, f"{prefix}version"), group_size=size)
    name = "checkpoint_format" if "checkpoint_format" in keys else "format"
    packing = schema.convert(Literal["gptq", "gptq_v2"], keys.get(name, "gptq"), prefix + name)
    return Scheme(packing, group_size=size, reordered=bool(keys.get("desc_act")))


def own_keys(format: str) -> Keys:
    return {"quant_method": "mamba_rt", "format_version": FORMAT_VERSION, "format": format}


def own_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    each = layout.shape[0], layout.groups
    return {"scales": each, "columns": layout.columns.shape, "zeros": each, "codes": (*each, layout.group_bytes)}


def own_part(matrix: Quantized, part: str) -> np.ndarray:
    return matrix.layout.columns if part == "columns" else getattr(matrix, part)


def join(tensors: dict[str, Stored], scheme: Scheme) -> None:
    """Puts one `Packed` weight in the place of each matrix's tensors."""
    suffix, open_matrix = (".codes", _open_own) if scheme.packing == "mamba_rt" else (".qweight", _open_foreign)
    for name in [name for name in tensors if name.endswith(suffix)]:
        codes, layer = tensors[name], name.removesuffix(suffix)
        if f"{layer}.weight" in tensors:
            raise codes.refusal("is also stored as a plain weight")
        tensors[f"{layer}.weight"] = Stored(codes.path, codes.name, open_matrix(_Parts(tensors, layer, codes), scheme))


@dataclass(frozen=True)
class _Parts:
    tensors: dict[str, Stored]
    layer: str
    codes: Stored

    def has(self, part: str) -> bool:
        return f"{self.layer}.{part}" in self.tensors

    def take(self, part: str, dtype: type | None, *shape: int | None) -> np.ndarray:
        """No `dtype` means floats that f32 holds, and a size of None any size."""
        if not self.has(part):
            raise self.codes.refusal(f"comes without its {part!r}")
        stored = self.tensors.pop(f"{self.layer}.{part}")
        values = stored.values
        if values.dtype.name not in ([np.dtype(dtype).name] if dtype else ["float16", "bfloat16", "float32"]):
            raise stored.refusal(f"is {values.dtype}, not {np.dtype(dtype or np.float16)}")
        fits = values.ndim == len(shape) and all(size in (None, values.shape[i]) for i, size in enumerate(shape))
        if not (fits and values.size):
            raise stored.refusal(f"has the shape {values.shape}, not {str(shape).replace('None', 'any')}")
        return np.asarray(values)


def _open_own(parts: _Parts, scheme: Scheme) -> Packed:
    columns = np.array(parts.take("columns", np.int32, None, None))
    scales = parts.take("scales", np.float32, None, len(columns))
    used = np.sort(columns[columns != -1])
    if columns.shape[1] not in GROUP_SIZES or not np.array_equal(used, np.arange(len(used))):
        raise parts.codes.refusal("has 'columns' that do not list each column once, in groups of 32, 64 or 128")
    layout = Layout(scheme.format, (len(scales), len(used)), columns)
    zeros, codes = (parts.take(part, np.uint8, *own_shapes(layout)[part]) for part in ("zeros", "codes"))
    if scheme.format == "int4" and zeros.max() > 16:
        raise parts.codes.refusal("has 'zeros' above 16")
    return Packed(layout, functools.partial(Quantized, layout, codes, scales, zeros))


def _open_foreign(parts: _Parts, scheme: Scheme) -> Packed:
    """Every tensor is turned so that its rows are the outputs. Eight codes fill an int32."""
    words, gptq = parts.take("qweight", np.int32, None, None), scheme.packing.startswith("gptq")
    a, b = words.shape
    rows, width = (b, 8 * a) if gptq else (8 * b, a) if scheme.packing == "gemm" else (a, 8 * b)
    size = width if scheme.group_size == -1 else min(width, scheme.group_size)
    labels, groups = np.arange(width) // size, -(-width // size)
    if scheme.packing == "gemv":
        zero_words = parts.take("qzeros", np.int32, rows, None)
        groups = 8 * zero_words.shape[1]  # with padding
        scales = parts.take("scales", None, rows, groups)
    else:
        zero_words = parts.take("qzeros", np.int32, groups, -(-rows // 8))
        scales = parts.take("scales", None, groups, rows).T
    if gptq and (scheme.reordered or parts.has("g_idx")):
        labels = parts.take("g_idx", np.int32, width)
    if labels.min() < 0 or labels.max() >= groups:
        raise parts.codes.refusal("has columns whose group has no scale or zero")
    layout = Layout.of("int4", (rows, width), labels)

    def read() -> Quantized:
        if gptq:
            codes, zeros = _nibbles(words.T), _nibbles(zero_words).T[:rows] + np.uint8(scheme.packing == "gptq")
        elif scheme.packing == "gemm":
            codes, zeros = (np.ascontiguousarray(_nibbles(each, AWQ_NIBBLES).T) for each in (words, zero_words))
        else:
            codes, zeros = _nibbles(words), _nibbles(zero_words)
        sources = labels[layout.columns[:, 0]]
        codes = layout.packed(layout.grouped(codes))
        return Quantized(layout, codes, scales.take(sources, axis=1).astype(np.float32), zeros.take(sources, axis=1))

    return Packed(layout, read)


def _nibbles(words: np.ndarray, order: tuple[int, ...] = tuple(range(8))) -> np.ndarray:
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)
    nibbles = np.empty((*words.shape, 8), np.uint8)
    for place, nibble in enumerate(order):
        nibbles[..., place] = (octets[..., nibble // 2] >> 4 * (nibble % 2)) & 15
    return nibbles.reshape(len(words), -1)
