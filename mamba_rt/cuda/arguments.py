"""Lays a launch's arguments out as its kernel expects them."""

import struct
from collections.abc import Callable

import numpy as np

from mamba_rt.cuda.device import Argument
from mamba_rt.cuda.tensor import Tensor, TensorMap


def pack(argument: Argument, encode_map: Callable[[TensorMap], bytes]) -> bytes:
    if isinstance(argument, Tensor):
        return struct.pack("Qq", argument.address, argument.stride)
    if isinstance(argument, TensorMap):
        return encode_map(argument)
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, float):
        return struct.pack("f", argument if abs(argument) < 3.4e38 else argument * np.inf)
    return bytes(16) if argument is None else struct.pack("i" if argument < 0 else "I", argument)


class Arguments:
    """The packed values, and the array of pointers to them that a launch takes."""

    def __init__(self, values: list[bytes]) -> None:
        self.sizes = [len(value) for value in values]
        self._values = np.frombuffer(b"".join(value.ljust(128, b"\0") for value in values), np.uint8)
        self._pointers = self._values.ctypes.data + 128 * np.arange(len(values), dtype=np.uint64)
        self.address = self._pointers.ctypes.data
