"""Encodes tensor maps for TMA."""

import ctypes
import functools
from typing import Any

from cuda.bindings import driver as cu

from mamba_rt.backends.cuda.calls import check
from mamba_rt.backends.cuda.tensor import TensorMap

SIZE, ALIGNMENT = 128, 64
ELEMENTS = {
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
}
LAYOUT = (
    cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
    cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
    cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
)


@functools.cache
def _encoder() -> Any:
    """The driver's function itself, because the bindings' CUtensorMap is not always aligned as the driver demands."""
    address, _ = check(cu.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0))
    pointer, number = ctypes.c_void_p, ctypes.c_int
    return ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(int(address))


def encode_map(view: TensorMap) -> bytes:
    tensor, itemsize = view.tensor, view.tensor.dtype.itemsize
    room = ctypes.create_string_buffer(SIZE + ALIGNMENT)
    place = -(-ctypes.addressof(room) // ALIGNMENT) * ALIGNMENT
    sizes, strides, box = view.geometry()
    wide, narrow = ctypes.c_uint64 * 3, ctypes.c_uint32 * 3
    geometry = wide(*sizes), wide(*strides), narrow(*box), narrow(1, 1, 1)
    status = _encoder()(place, ELEMENTS[itemsize], len(sizes), tensor.address, *geometry, *LAYOUT)
    check((cu.CUresult(status),))
    return ctypes.string_at(place, SIZE)
