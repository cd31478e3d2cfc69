"""`.safetensors`: the length of a JSON header, the header, then each tensor's bytes.

The library of that name cannot write one tensor at a time, and does not say which tensor a short file lacks.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.utils import disk
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import parse_json

TYPES = {name.upper(): DTYPES[name] for name in ("f64", "f32", "bf16", "f16")}
TYPES |= {"I32": np.dtype(np.int32), "U8": np.dtype(np.uint8)}  # for quantised weights
TYPES["I64"] = np.dtype(np.int64)  # for the lengths in a saved state
CODES = {dtype: code for code, dtype in TYPES.items()}
LONGEST_HEADER = 100_000_000  # the format's own limit
TORCH = {"format": "pt"}  # the metadata that transformers expects


def read(path: Path) -> dict[str, np.ndarray]:
    """Views of a memory map."""
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    if start > min(len(data), LONGEST_HEADER):
        raise MambaError("cut short within its header, or not a safetensors file")
    header = parse_json(data[8:start].tobytes())
    tensors = {name: _view(data[start:], name, entry) for name, entry in header.items() if name != "__metadata__"}
    try:
        safetensors.safe_open(path, "numpy")  # checks that the tensors fill the file and do not overlap
    except safetensors.SafetensorError as error:
        raise MambaError(f"damaged: {error}") from None
    return tensors


def _view(data: np.ndarray, name: str, entry: Any) -> np.ndarray:
    try:
        code, (begin, end) = entry["dtype"], entry["data_offsets"]
        if code in TYPES and end <= len(data):
            return data[begin:end].view(TYPES[code]).reshape(entry["shape"])
    except (KeyError, TypeError, ValueError):
        raise MambaError(f"the header's entry for tensor {name!r} is damaged") from None
    if code not in TYPES:
        raise MambaError(f"tensor {name!r} is {code!r}, not one of {', '.join(TYPES)}")
    raise MambaError(f"cut short: tensor {name!r} ends {end - len(data)} bytes after the file does")


def write(
    path: Path,
    shapes: Mapping[str, tuple[int, ...]],
    values_of: Callable[[str], np.ndarray],
    metadata: Mapping[str, str] = TORCH,
) -> None:
    """Asks for one tensor at a time. The header is written last, into room that is enough for any types."""
    most = 8 * sum(math.prod(shape) for shape in shapes.values())
    room = len(_header(shapes, dict.fromkeys(shapes, ("BF16", most, most)), metadata))
    room += -room % 8
    places = {}
    with path.open("wb") as file:
        start = file.seek(8 + room)
        for name in shapes:
            values, begin = values_of(name), file.tell() - start
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            places[name] = CODES[values.dtype], begin, begin + values.nbytes
            del values
        file.seek(0)
        file.write(room.to_bytes(8, "little") + _header(shapes, places, metadata).ljust(room))


def save(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """Replaces the file in one step and on disk, or leaves it as it was."""
    widest_first = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # which keeps every tensor aligned
    with disk.replacing(path) as draft:
        write(draft, {name: tensors[name].shape for name in widest_first}, tensors.__getitem__, metadata)


def _header(
    shapes: Mapping[str, tuple[int, ...]], places: Mapping[str, tuple[str, int, int]], metadata: Mapping[str, str]
) -> bytes:
    entries = {
        name: {"dtype": code, "shape": shapes[name], "data_offsets": span} for name, (code, *span) in places.items()
    }
    return json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
