"""`pytorch_model.bin` without PyTorch: a zip of raw storages, and a pickle that describes tensors as views of them."""

import collections
import io
import pickle
import struct
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mamba_rt.backends.interface.eager import dense_strides
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.utils.errors import MambaError

_STORAGES = {"DoubleStorage": "f64", "FloatStorage": "f32", "BFloat16Storage": "bf16", "HalfStorage": "f16"}
TYPES = {storage: DTYPES[name] for storage, name in _STORAGES.items()}
STORAGES = {dtype: storage for storage, dtype in TYPES.items()}


class _Tensor(NamedTuple):
    storage: Any  # ("storage", its type, its key in the zip, a device, its length)
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorUnpickler(pickle.Unpickler):
    """Imports nothing. The names that a state dict needs stand for inert values, and any other is refused."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _Tensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", storage if storage in TYPES:
                return storage
        raise MambaError(f"names {module + '.' + name!r:.100}, but only floating-point tensors are allowed")

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read(path: Path) -> dict[str, np.ndarray]:
    """Views of a memory map."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
                raise MambaError("compressed, which torch.save never does")
            if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
                raise MambaError("not little-endian")
            tensors = _TensorUnpickler(io.BytesIO(archive.read(members["data.pkl"]))).load()
    except (MambaError, PermissionError):
        raise
    except Exception:  # a damaged zip or pickle can raise nearly anything
        raise MambaError("cut short, damaged, or not the zip that torch.save has written since 1.6") from None
    if not isinstance(tensors, dict):
        raise MambaError("holds no mapping of names to tensors")
    data = np.memmap(path, np.uint8, "r")
    return {name: _view(data, members, name, tensor) for name, tensor in dict.items(tensors)}


def _view(data: np.ndarray, members: dict[str, zipfile.ZipInfo], name: Any, tensor: Any) -> np.ndarray:
    if not isinstance(name, str) or not isinstance(tensor, _Tensor):
        raise MambaError(f"{name!r:.100} is not a tensor")
    try:
        (_, storage, key, _, _), offset, shape, strides = tensor
        dtype, member = TYPES[storage], members[f"data/{key}"]
        # A member's bytes follow its local header, whose 30 bytes end with the lengths of two more fields.
        start = member.header_offset + 30 + sum(struct.unpack_from("<HH", data.data, member.header_offset + 26))
        stored = data[start : start + member.file_size]
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if min(offset, *shape, *strides, 0) == 0 and (last + 1) * dtype.itemsize <= len(stored):
            steps = [stride * dtype.itemsize for stride in strides]
            return np.ndarray(shape, dtype, stored.data, offset * dtype.itemsize, steps)
    except (KeyError, TypeError, ValueError, OverflowError, struct.error):
        raise MambaError(f"tensor {name!r} is damaged, or its storage is missing") from None
    raise MambaError(f"cut short: tensor {name!r} reaches outside its storage")


def write(path: Path, sources: Mapping[str, str], values_of: Callable[[str], np.ndarray]) -> None:
    """Asks for one tensor at a time. Names with the same source share a storage."""
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str) -> IO[bytes]:
            return archive.open(zipfile.ZipInfo(f"archive/{name}"), "w", force_zip64=True)  # dated 1980

        def store(key: str, values: np.ndarray) -> bytes:
            with add(f"data/{key}") as member:
                member.write(values.reshape(-1).view(np.uint8).data)
            return _pickled_tensor(key, values)

        distinct = dict.fromkeys(sources.values())
        tensors = {source: store(str(key), values_of(source)) for key, source in enumerate(distinct)}
        items = b"".join(_pickled(name) + tensors[source] for name, source in sources.items())
        state_dict = pickle.PROTO + b"\x02" + pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS + pickle.STOP
        for name, content in {"data.pkl": state_dict, "byteorder": b"little", "version": b"3\n"}.items():
            with add(name) as member:
                member.write(content)


def _pickled_tensor(key: str, values: np.ndarray) -> bytes:
    """By hand, because `pickle` only writes names that it can import."""
    storage = _pickled(("storage", _named("torch", STORAGES[values.dtype]), key, "cpu", values.size)) + pickle.BINPERSID
    hooks = _named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = storage, 0, values.shape, dense_strides(values.shape), pickle.NEWFALSE, hooks
    return _named("torch._utils", "_rebuild_tensor_v2") + _pickled(arguments) + pickle.REDUCE


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _pickled(value: bytes | str | int | tuple[Any, ...]) -> bytes:
    """Bytes are already pickled."""
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_pickled, value)) + pickle.TUPLE
    if isinstance(value, str):
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    if isinstance(value, int):
        return pickle.LONG1 + struct.pack("<Bq", 8, value)
    return value
