"""Memory for the operators' results. Freeing it makes the host wait, so what they drop is kept for the next."""

import weakref
from collections import deque
from dataclasses import dataclass

from mamba_rt.backends.cuda.device import SharedDevice
from mamba_rt.backends.cuda.tensor import Buffer
from mamba_rt.backends.interface.eager import Stream
from mamba_rt.utils.errors import MambaError

SPARE_SHARE = 8


@dataclass(eq=False)
class Lease:
    buffer: Buffer
    stream: Stream  # on which the latest work on it was started
    lent: bool = False  # whether another stream may still use it
    idle: bool = False  # whether it is spare, and all work on it is known to have ended


class Pool:
    """Keeps up to `limit` spare blocks, of as many bytes as were ever in use at once and a share of the free ones."""

    def __init__(self, device: SharedDevice, limit: int) -> None:
        self.device, self.limit = device, limit
        self.spare: deque[Lease] = deque()
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._peak = 0

    def lease(self, size: int, stream: Stream) -> Lease:
        """Memory that work on `stream` may write at once. Append it to `spare` once that has been started."""
        if buffer := self._reused(size, stream):
            return Lease(buffer, stream)
        self._peak = max(self._peak, sum(each.size for each in self._buffers) - self._spare_bytes() + size)
        self._trim(self._peak + self.device.free_bytes() // SPARE_SHARE)
        try:
            address = self.device.allocate(max(size, 1))
        except MambaError:
            self._trim(0)
            address = self.device.allocate(max(size, 1))
        self._buffers.add(buffer := Buffer(size, temporary=False, address=address))
        weakref.finalize(buffer, self.device.free, address).atexit = False
        return Lease(buffer, stream)

    def drain(self) -> None:
        """Waits for every stream, and so for whatever they were doing with the spare memory."""
        dropped = list(self.spare)
        self.device.drain()
        for lease in dropped:
            lease.idle = True

    def _reused(self, size: int, stream: Stream) -> Buffer | None:
        """The latest first, so that a loop keeps its addresses."""
        for place in range(len(self.spare) - 1, -1, -1):  # a dropped array may append to it at any moment
            lease = self.spare[place]
            if lease.buffer.size == size and (lease.idle or (lease.stream.handle == stream.handle and not lease.lent)):
                del self.spare[place]
                return lease.buffer
        return None

    def _spare_bytes(self) -> int:
        return sum(lease.buffer.size for lease in list(self.spare))

    def _trim(self, room: int) -> None:
        if (surplus := self._spare_bytes() - room) > 0 or len(self.spare) > self.limit:
            self.drain()
            while self.spare and (surplus > 0 or len(self.spare) > self.limit):
                surplus -= self.spare.popleft().buffer.size
