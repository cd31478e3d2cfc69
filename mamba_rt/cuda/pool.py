"""Memory for the arrays that callers get. Freeing it makes the host wait, so what they drop is kept for the next."""

import weakref
from collections import deque
from dataclasses import dataclass

from mamba_rt.cuda.device import SharedDevice
from mamba_rt.cuda.tensor import Buffer
from mamba_rt.errors import MambaError
from mamba_rt.ops.eager import Stream


@dataclass(eq=False)
class Lease:
    buffer: Buffer
    stream: Stream  # on which the latest work on it was started
    lent: bool = False  # whether another stream may still use it


class Pool:
    def __init__(self, device: SharedDevice, limit: int) -> None:
        self.device, self.limit = device, limit
        self.spare: deque[Lease] = deque()

    def lease(self, size: int, stream: Stream) -> Lease:
        """Memory that work on `stream` may write at once. Append it to `spare` once that has been started."""
        for lease in list(self.spare):
            if lease.buffer.size == size and lease.stream == stream and not lease.lent:
                self.spare.remove(lease)
                return lease
        self._trim(self.limit)
        try:
            address = self.device.allocate(max(size, 1))
        except MambaError:
            self._trim(0)
            address = self.device.allocate(max(size, 1))
        buffer = Buffer(size, temporary=False, address=address)
        weakref.finalize(buffer, self.device.free, address).atexit = False
        return Lease(buffer, stream)

    def drain(self) -> None:
        """Waits for every stream, and so for whatever they were doing with the spare memory."""
        dropped = list(self.spare)
        self.device.drain()
        for lease in dropped:
            lease.lent = False

    def _trim(self, limit: int) -> None:
        if (surplus := len(self.spare) - limit) > 0:
            self.drain()
            for _ in range(surplus):
                self.spare.popleft()
