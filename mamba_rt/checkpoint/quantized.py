"""Quantised matrices in a folder, each as several tensors: our own format, GPTQ and AWQ.

The operator library also reads these tensors, and Marlin's, from arrays.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mamba_rt.backends.interface.quantized import GROUP_SIZES, Format, Layout, Quantized
from mamba_rt.checkpoint.keys import Keys, insist, refuse_others, require
from mamba_rt.checkpoint.weights import Stored
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

KEY = "quantization_config"
# Where some tools keep that key's value, and the method that each file implies.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
FORMAT_VERSION = 1
PART_NAMES = "codes", "columns", "zeros", "scales", "qweight", "qzeros", "g_idx"
AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # of eight neighbouring outputs


@dataclass(frozen=True)
class Scheme:
    packing: str  # mamba_rt, gptq, gptq_v2, marlin, gemm or gemv; the last two are AWQ's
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
    main, open_matrix = ("codes", _open_own) if scheme.packing == "mamba_rt" else ("qweight", open_foreign)

    def join_one(prefix: str) -> None:
        stored = {part: tensors.pop(prefix + part) for part in PART_NAMES if prefix + part in tensors}
        if f"{prefix}weight" in tensors:
            raise stored[main].refusal("is also stored as a plain weight")
        arrays = {part: each.values for part, each in stored.items()}
        matrix = open_matrix(Parts(arrays, main, lambda part, fault: stored[part].refusal(fault)), scheme)
        tensors.update({prefix + part: stored[part] for part in arrays})  # those that the scheme has no use for
        tensors[f"{prefix}weight"] = replace(stored[main], values=matrix)

    for name in [name for name in tensors if name.endswith(f".{main}")]:
        join_one(name.removesuffix(main))


@dataclass(frozen=True)
class Parts:
    """The tensors of one matrix, which leave `arrays` as they are taken. Faults of the whole are laid to `main`."""

    arrays: dict[str, np.ndarray]
    main: str
    blame: Callable[[str, str], MambaError]  # from a part's name and its fault

    def refusal(self, fault: str) -> MambaError:
        return self.blame(self.main, fault)

    def take(self, part: str, dtype: type | None, *shape: int | None) -> np.ndarray:
        """No `dtype` means floats that f32 holds, and a size of None any size."""
        if part not in self.arrays:
            raise self.refusal(f"comes without its {part!r}")
        values = self.arrays.pop(part)
        if values.dtype.name not in ([np.dtype(dtype).name] if dtype else ["float16", "bfloat16", "float32"]):
            raise self.blame(part, f"is {values.dtype}, not {np.dtype(dtype or np.float16)}")
        fits = values.ndim == len(shape) and all(size in (None, values.shape[i]) for i, size in enumerate(shape))
        if not (fits and values.size):
            raise self.blame(part, f"has the shape {values.shape}, not {str(shape).replace('None', 'any')}")
        return np.asarray(values)


def _open_own(parts: Parts, scheme: Scheme) -> Packed:
    columns = np.array(parts.take("columns", np.int32, None, None))
    scales = parts.take("scales", np.float32, None, len(columns))
    used = np.sort(columns[columns != -1])
    if columns.shape[1] not in GROUP_SIZES or not np.array_equal(used, np.arange(len(used))):
        raise parts.refusal("has 'columns' that do not list each column once, in groups of 32, 64 or 128")
    layout = Layout(scheme.format, (len(scales), len(used)), columns)
    zeros, codes = (parts.take(part, np.uint8, *own_shapes(layout)[part]) for part in ("zeros", "codes"))
    if scheme.format == "int4" and zeros.max() > 16:
        raise parts.refusal("has 'zeros' above 16")
    return Packed(layout, functools.partial(Quantized, layout, codes, scales, zeros))


def open_foreign(parts: Parts, scheme: Scheme) -> Packed:
    """Every tensor is turned so that its rows are the outputs. Eight codes fill an int32."""
    words, gptq = parts.take("qweight", np.int32, None, None), scheme.packing.startswith("gptq")
    a, b = words.shape
    shapes = {"gemm": (8 * b, a), "gemv": (a, 8 * b), "marlin": (b // 2, 16 * a)}
    rows, width = (b, 8 * a) if gptq else shapes[scheme.packing]
    size = width if scheme.group_size == -1 else min(width, scheme.group_size)
    labels, groups = np.arange(width) // size, -(-width // size)
    if scheme.packing == "gemv":
        zero_words = parts.take("qzeros", np.int32, rows, None)
        groups = 8 * zero_words.shape[1]  # with padding
        scales = parts.take("scales", None, rows, groups)
    elif scheme.packing == "marlin":
        if b % 128:
            raise parts.refusal(f"must have a multiple of 128 columns, not {b}")
        shuffled = (8, 8, 1) if groups > 1 else (4, 4, 2)
        scales = parts.take("scales", None, groups, rows).reshape(-1, *shuffled).swapaxes(1, 2).reshape(groups, rows).T
    else:
        zero_words = parts.take("qzeros", np.int32, groups, -(-rows // 8))
        scales = parts.take("scales", None, groups, rows).T
    if gptq and (scheme.reordered or "g_idx" in parts.arrays):
        labels = parts.take("g_idx", np.int32, width)
    if labels.min() < 0 or labels.max() >= groups:
        raise parts.refusal("has columns whose group has no scale or zero")
    layout = Layout.of("int4", (rows, width), labels)

    def read() -> Quantized:
        if gptq:
            codes, zeros = _nibbles(words.T), _nibbles(zero_words).T[:rows] + np.uint8(scheme.packing == "gptq")
        elif scheme.packing == "gemm":
            codes, zeros = (np.ascontiguousarray(_nibbles(each, AWQ_NIBBLES).T) for each in (words, zero_words))
        elif scheme.packing == "marlin":
            # Tiles of 16 inputs by 64 outputs. A lane of mma.sync has a word for each 16 outputs.
            tiles = _nibbles(words, AWQ_NIBBLES).reshape(a, -1, 8, 4, 4, 2, 2, 2)
            codes = tiles.transpose(1, 4, 5, 2, 0, 6, 3, 7).reshape(rows, width)
            zeros = np.full(scales.shape, 8, np.uint8)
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
