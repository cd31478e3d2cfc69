"""Lays a launch's arguments out as its kernel expects them."""

import itertools
import struct
from collections.abc import Callable

import numpy as np

from mamba_rt.backends.cuda.device import Argument, Struct
from mamba_rt.backends.cuda.tensor import Tensor, TensorMap


def pack(argument: Argument, encode_map: Callable[[TensorMap], bytes]) -> bytes:
    if isinstance(argument, Tensor):
        return struct.pack("Qq", argument.address, argument.stride)
    if isinstance(argument, TensorMap):
        return encode_map(argument)
    if isinstance(argument, Struct):
        return b"".join(pack(field, encode_map) for field in argument.fields).ljust(argument.size, b"\0")
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, float):
        return struct.pack("f", argument if abs(argument) < 3.4e38 else argument * np.inf)
    return bytes(16) if argument is None else struct.pack("i" if argument < 0 else "I", argument)


class Arguments:
    """The packed values, and the array of pointers to them that a launch takes."""

    def __init__(self, values: list[bytes]) -> None:
        self.sizes = [len(value) for value in values]
        slots = [value + bytes(-len(value) % 128) for value in values]
        starts = itertools.accumulate(map(len, slots), initial=0)
        self._values = np.frombuffer(b"".join(slots), np.uint8)
        self._pointers = self._values.ctypes.data + np.fromiter(starts, np.uint64, len(values))
        self.address = self._pointers.ctypes.data
