"""Device memory: lasting buffers, each allocated at its first use, and the arena that all programs share."""

import weakref

from mamba_rt.backends.cuda.device import Device
from mamba_rt.backends.cuda.tensor import Buffer
from mamba_rt.utils.errors import MambaError

HEADROOM = 256 << 20  # for kernels and graphs, which the driver allocates


class Allocator:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.lasting: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.arena = self.new(0)
        self.arena_wanted = 0  # by the hungriest program so far
        self.peak_bytes = 0

    @property
    def planned_bytes(self) -> int:
        return sum(buffer.size for buffer in self.lasting if buffer is not self.arena) + self.arena_wanted

    @property
    def available_bytes(self) -> int:
        """What is free, and what this allocator already holds."""
        held = sum(buffer.size for buffer in self.lasting if buffer.address)
        return max(0, self.device.free_bytes() - HEADROOM) + held

    def new(self, size: int) -> Buffer:
        buffer = Buffer(size, temporary=False)
        self.lasting.add(buffer)
        return buffer

    def provide(self, buffer: Buffer, byte: int = 0) -> None:
        if not buffer.address:
            buffer.address = self.device.allocate(max(buffer.size, 1))
            weakref.finalize(buffer, self.device.free, buffer.address).atexit = False
            self.device.fill(buffer.address, byte, buffer.size)

    def reserve(self, advice: str) -> None:
        """Provides everything that is planned, or nothing."""
        needed, free = self.planned_bytes, self.available_bytes
        if needed > free:
            self.arena_wanted = self.arena.size
            raise MambaError(f"this needs {_bytes(needed)} of GPU memory, and {_bytes(free)} are free: {advice}")
        self.peak_bytes = max(self.peak_bytes, needed)
        if self.arena_wanted > self.arena.size:
            self.arena = self.new(self.arena_wanted)  # frees the old one; programs notice, and bind again
        for buffer in list(self.lasting):
            self.provide(buffer)


def _bytes(count: int) -> str:
    return f"{count:,} bytes ({count / 2**30:.1f} GiB)"
