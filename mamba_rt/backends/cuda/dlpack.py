"""DLPack, by which libraries share arrays: a capsule that points to a description of the memory.

We never own a capsule's deleter. A borrowed capsule stays unconsumed, so that dropping it tells its producer, and the
capsules that we lend are NumPy's, over memory that NumPy never touches.
"""

import ctypes
import functools
import struct
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from mamba_rt.backends.interface.eager import dense_strides
from mamba_rt.utils.errors import MambaError

CODES: dict[np.dtype, int] = {
    **{np.dtype(f"{kind}{size}"): code for code, kind in enumerate("iu") for size in (1, 2, 4, 8)},
    **{np.dtype(f"f{size}"): 2 for size in (2, 4, 8)},
    np.dtype(ml_dtypes.bfloat16): 4,
    np.dtype(bool): 6,
    np.dtype(ml_dtypes.float8_e4m3fn): 10,
    np.dtype(ml_dtypes.float8_e5m2): 12,
}
TYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in CODES.items()}  # code, bits, lanes
DEFAULT_STREAM, NO_STREAM = 1, -1
HOST, CUDA = (1, 3), 2  # kinds of device; the host has plain and pinned memory


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_Described, _FIELDS = ctypes.c_char * ctypes.sizeof(_DLTensor), struct.Struct("Q3iI3Q")  # the same, as plain bytes
_words_at = (ctypes.c_int64 * 64).from_address
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class View:
    """Memory that is valid for as long as `owner` lives. Strides count elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    owner: Any


def view_of(array: Any, stream: int | None, name: str = "an array") -> View:
    """The producer makes `stream` wait until the values are there."""
    try:
        capsule = array.__dlpack__(stream=stream)
        described = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise MambaError(f"{name} cannot be shared through DLPack: {error}") from None
    if (dtype := TYPES.get((described.code, described.bits, described.lanes))) is None:
        raise MambaError(f"{name} of {getattr(array, 'dtype', 'this type')} cannot be read")
    shape = tuple(described.shape[: described.ndim])
    strides = tuple(described.strides[: described.ndim]) if described.strides else dense_strides(shape)
    return View((described.data or 0) + described.byte_offset, shape, strides, dtype, capsule)


def on_host(array: Any) -> np.ndarray:
    """A view of an array in the host's memory. Unlike `np.from_dlpack`, it reads bf16 and fp8."""
    view = view_of(array, None)
    return _bits(view).view(view.dtype)


class Exchange:
    """The C functions that a type of array may offer, which describe one far sooner than a capsule does."""

    def __init__(self, table: int) -> None:
        pointer, number = ctypes.c_void_p, ctypes.c_int32
        describe, stream = (ctypes.c_size_t * 2).from_address(table + 40)
        self._describe = ctypes.PYFUNCTYPE(number, ctypes.py_object, pointer)(describe)
        self._stream = ctypes.PYFUNCTYPE(number, number, number, pointer)(stream)

    def glance(self, array: Any) -> tuple[tuple[int, int], tuple[Any, ...], int]:
        """The device, a value that is equal for equal layouts and types, and the address. Nothing waits for values."""
        self._describe(array, described := _Described())
        data, kind, ordinal, axes, dtype, shape, strides, offset = _FIELDS.unpack(described)
        numbers = _words_at(shape)[:axes] + _words_at(strides)[: axes if strides else 0]
        return (kind, ordinal), (dtype, axes, *numbers), data + offset

    def stream(self, device: tuple[int, int]) -> int:
        """The one on which the library now works."""
        self._stream(*device, ctypes.byref(stream := ctypes.c_void_p()))
        return stream.value or DEFAULT_STREAM


@functools.cache
def exchange_of(kind: type) -> Exchange | None:
    """None unless the class that defines `__dlpack__` also has version 1 of the table, with its optional function."""
    definer = next(each for each in kind.__mro__ if "__dlpack__" in vars(each))
    if (capsule := vars(definer).get("__dlpack_c_exchange_api__")) is None:
        return None
    table = _pointer_in(capsule, b"dlpack_exchange_api")
    usable = ctypes.c_uint32.from_address(table).value == 1 and ctypes.c_void_p.from_address(table + 40).value
    return Exchange(table) if usable else None


def capsule_of(view: View, device: tuple[int, int]) -> Any:
    capsule = _bits(view).__dlpack__()
    described = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
    described.device[:], described.code = device, CODES[view.dtype]
    return capsule


def _bits(view: View) -> np.ndarray:
    """The view's memory as unsigned integers, which only the host's may be read through."""
    itemsize = view.dtype.itemsize
    strides = tuple(stride * itemsize for stride in view.strides)
    layout = {"version": 3, "shape": view.shape, "typestr": f"<u{itemsize}", "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (view.address, False)}, owner=view.owner))
