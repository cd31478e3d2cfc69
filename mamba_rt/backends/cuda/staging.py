"""Copies between host and device through a ring of pinned slabs. The host waits only when the ring is full."""

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from mamba_rt.backends.cuda.calls import check, new_event

SLAB = 1 << 20
SLABS = 32


@dataclass
class _Slab:
    address: int
    memory: np.ndarray
    copied: Any  # the event behind its last copy
    bound_for: np.ndarray | None = None  # where a download that it holds has yet to go

    def settle(self) -> None:
        check(cu.cuEventSynchronize(self.copied))
        if self.bound_for is not None:
            self.bound_for[:] = self.memory[: len(self.bound_for)]
            self.bound_for = None


class Staging:
    def __init__(self, stream: Any) -> None:
        self.stream = stream
        base = int(check(cu.cuMemHostAlloc(SLABS * SLAB, 0)))
        views = np.ctypeslib.as_array((ctypes.c_uint8 * (SLABS * SLAB)).from_address(base)).reshape(SLABS, SLAB)
        self.ring = itertools.cycle([_Slab(base + i * SLAB, view, new_event()) for i, view in enumerate(views)])

    def upload(self, address: int, data: np.ndarray) -> None:
        for start in range(0, len(data), SLAB):
            slab, piece = next(self.ring), data[start : start + SLAB]
            slab.settle()
            slab.memory[: len(piece)] = piece
            check(cu.cuMemcpyHtoDAsync(address + start, slab.address, len(piece), self.stream))
            check(cu.cuEventRecord(slab.copied, self.stream))

    def download(self, address: int, size: int) -> Callable[[], np.ndarray]:
        data, pieces = np.empty(size, np.uint8), []
        for start in range(0, size, SLAB):
            slab, piece = next(self.ring), data[start : start + SLAB]
            slab.settle()
            slab.bound_for = piece
            check(cu.cuMemcpyDtoHAsync(slab.address, address + start, len(piece), self.stream))
            check(cu.cuEventRecord(slab.copied, self.stream))
            pieces.append((slab, piece))

        def finish() -> np.ndarray:
            for slab, piece in pieces:
                if slab.bound_for is piece:
                    slab.settle()
            return data

        return finish
