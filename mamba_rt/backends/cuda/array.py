"""The arrays on the GPU that callers get."""

from collections import deque
from typing import Any

import numpy as np

from mamba_rt.backends.cuda import dlpack
from mamba_rt.backends.cuda.device import SharedDevice
from mamba_rt.backends.cuda.dlpack import DEFAULT_STREAM, NO_STREAM, View
from mamba_rt.backends.cuda.pool import Lease
from mamba_rt.backends.interface.eager import Stream, dense_strides
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError


class _Claim:
    """What an array shares with its views and its shallow copies. The memory is spare once the last has gone."""

    __slots__ = "lease", "spare"

    def __init__(self, lease: Lease, spare: deque[Lease]) -> None:
        self.lease, self.spare = lease, spare

    def __del__(self) -> None:
        self.spare.append(self.lease)


class GpuArray:
    """An array on the GPU. `from_dlpack` of any library shares its memory, and `np.asarray` reads it."""

    def __init__(
        self,
        device: SharedDevice,
        lease: Lease,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...],
        offset: int = 0,
        base: object = None,
    ) -> None:
        """The memory stays this array's for as long as `base` lives."""
        self.shape, self.dtype = shape, dtype
        self._device, self._lease, self._strides, self._offset, self._base = device, lease, strides, offset, base

    @classmethod
    def _of(
        cls, device: SharedDevice, spare: deque[Lease], lease: Lease, shape: tuple[int, ...], dtype: np.dtype
    ) -> "GpuArray":
        return cls(device, lease, shape, dtype, dense_strides(shape), 0, _Claim(lease, spare))

    def __repr__(self) -> str:
        return f"<GpuArray of {self.dtype} {self.shape}>"

    def transpose(self, *axes: int) -> "GpuArray":
        """A view with the axes in this order, or else reversed."""
        count = len(self.shape)
        axes = schema.convert(tuple[int, ...], axes or tuple(reversed(range(count))), "axes")
        if sorted(axis + count * (axis < 0) for axis in axes) != list(range(count)):
            raise MambaError(f"'axes' must name each of {count} axes once, not be {axes}")
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self._strides))
        return GpuArray(self._device, self._lease, shape, self.dtype, strides, self._offset, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU cannot be read without a copy")
        if self._lease.lent or self._lease.stream.handle != self._device.stream:
            self._device.drain()
        data = self._device.download(self._lease.buffer.address, self._lease.buffer.size)()
        strides = [stride * self.dtype.itemsize for stride in self._strides]
        return np.asarray(np.ndarray(self.shape, self.dtype, data.data, self._offset, strides), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device.dlpack_device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """Whatever the `max_version`, the capsule is of the first kind, which every consumer takes."""
        if copy or dl_device not in (None, self._device.dlpack_device):
            raise BufferError("this array can only be shared where it lies")
        self._hold_back(stream or DEFAULT_STREAM)
        return dlpack.capsule_of(self._view(), self._device.dlpack_device)

    def _view(self, stream: Stream | None = None) -> View:
        """For our own work on `stream`, which then is the one that later users wait for."""
        if stream:
            self._hold_back(stream.handle)
            self._lease.stream = stream
        return View(self._lease.buffer.address + self._offset, self.shape, self._strides, self.dtype, self)

    def _hold_back(self, stream: int) -> None:
        if stream != self._lease.stream.handle:
            self._lease.lent = True
            if stream != NO_STREAM:
                self._device.hold_back(stream, behind=self._lease.stream.handle)


def borrow(array: Any, device: SharedDevice, stream: Stream) -> View:
    """Makes `stream` wait until the values are there."""
    if isinstance(array, GpuArray) and array._device is device:
        return array._view(stream)
    return dlpack.view_of(array, stream.handle)
