"""DLPack, by which libraries share arrays: a capsule that points to a description of the memory.

We never own a capsule's deleter. A borrowed capsule stays unconsumed, so that dropping it tells its producer, and the
capsules that we lend are NumPy's, over memory that NumPy never touches.
"""

import ctypes
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from mamba_rt.cuda.device import SharedDevice
from mamba_rt.cuda.tensor import Buffer
from mamba_rt.errors import MambaError
from mamba_rt.ops.runtime import DTYPES

TYPES = {(2, 32, 1): DTYPES["f32"], (2, 16, 1): DTYPES["f16"], (4, 16, 1): DTYPES["bf16"]}  # code, bits, lanes
DEFAULT_STREAM, NO_STREAM = 1, -1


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


def view_of(array: Any, stream: int) -> View:
    """The producer makes `stream` wait until the values are there."""
    try:
        capsule = array.__dlpack__(stream=stream)
        described = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise MambaError(f"an array cannot be shared through DLPack: {error}") from None
    if (dtype := TYPES.get((described.code, described.bits, described.lanes))) is None:
        raise MambaError(f"an array on the GPU must be float32, bfloat16 or float16, not {getattr(array, 'dtype', '')}")
    shape = tuple(described.shape[: described.ndim])
    strides = tuple(described.strides[: described.ndim]) if described.strides else _dense(shape)
    return View((described.data or 0) + described.byte_offset, shape, strides, dtype, capsule)


@dataclass(eq=False)
class Lease:
    """A buffer that a `GpuArray` uses, and whether another library has seen it."""

    buffer: Buffer
    lent: bool = False


class GpuArray:
    """A result on the GPU, in f32. `from_dlpack` of any library shares its memory, and `np.asarray` reads it."""

    dtype = DTYPES["f32"]

    def __init__(self, device: SharedDevice, lease: Lease, shape: tuple[int, ...]) -> None:
        self._device, self._lease, self.shape = device, lease, shape

    def __repr__(self) -> str:
        return f"<GpuArray of float32 {self.shape}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU cannot be read without a copy")
        data = self._device.download(self._lease.buffer.address, self._lease.buffer.size)()
        return np.asarray(data.view(self.dtype).reshape(self.shape), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device.dlpack_device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """Whatever the `max_version`, the capsule is of the first kind, which every consumer takes."""
        if copy or dl_device not in (None, self._device.dlpack_device):
            raise BufferError("this array can only be shared where it lies")
        self._lease.lent = True
        if stream != NO_STREAM:
            self._device.hold_back(stream or DEFAULT_STREAM)
        layout = {"version": 3, "shape": self.shape, "typestr": "<f4", "data": (self._lease.buffer.address, False)}
        capsule = np.asarray(SimpleNamespace(__array_interface__=layout, owner=self)).__dlpack__()
        _DLTensor.from_address(_pointer_in(capsule, b"dltensor")).device[:] = self._device.dlpack_device
        return capsule

    def _view(self) -> View:
        return View(self._lease.buffer.address, self.shape, _dense(self.shape), self.dtype, self)


def _dense(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
