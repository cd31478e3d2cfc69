"""The threads that share a launch's tasks. They work inside kernels/cpu/pool.cpp, and sleep here."""

import ctypes
import functools
import os
import struct
import threading
from typing import Any

import numpy as np

from mamba_rt.backends.cpu.compiler import library
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter


def allowed_threads() -> int:
    """One for each core that the process may use, or fewer if OMP_NUM_THREADS says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(wanted)) if wanted.isdecimal() and int(wanted) else cores


class Pool:
    _helpers: int
    _asleep: bool  # whether any helper is
    _alarm: threading.Condition

    def __init__(self) -> None:
        self._library = library()
        self._run = self._library.run
        self._run.argtypes, self._run.restype = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64), None
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def run(self, launches: bytes, threads: int) -> None:
        """Returns when all have run. The calling thread counts as one of the `threads`."""
        while self._helpers < threads - 1:
            self._helpers += 1
            threading.Thread(target=self._serve, name="mamba-rt", daemon=True).start()
        if threads > 1 and self._asleep:
            with self._alarm:
                self._asleep = False
                self._alarm.notify_all()
        self._run(launches, len(launches), threads)

    def _serve(self) -> None:
        while True:
            self._library.serve()
            with self._alarm:
                self._asleep = True
                self._alarm.wait()

    def _reset(self) -> None:
        self._library.reset()
        self._helpers, self._asleep, self._alarm = 0, False, threading.Condition()


shared_pool = functools.cache(Pool)


def encode(kernel: str, tasks: int, arguments: tuple[Any, ...]) -> bytes:
    """A launch as pool.cpp reads it. kernel.h has the structs that the arguments become."""
    words = _words(arguments)
    return struct.pack(f"Qqq{len(words)}q", _address(kernel), tasks, 8 * len(words), *words)


def _words(arguments: tuple[Any, ...]) -> list[int]:
    words: list[int] = []
    for each in arguments:
        if isinstance(each, Parameter):
            each = each.value
        if isinstance(each, np.ndarray):
            assert each.strides[-1] == each.itemsize or each.shape[-1] <= 1 or not each.size, "rows must be contiguous"
            words += each.ctypes.data, each.strides[0] // each.itemsize
        elif each is None:
            words += 0, 0
        elif isinstance(each, float):
            words += struct.unpack("q", struct.pack("d", each))
        elif isinstance(each, Batch):
            words += _words((each.positions, each.slots, each.length))
        elif isinstance(each, Carry):
            words += _words((each.initial, each.final))
        elif callable(each):
            words.append(ctypes.cast(each, ctypes.c_void_p).value or 0)
        else:
            words.append(each)
    return words


@functools.cache
def _address(kernel: str) -> int | None:
    return ctypes.cast(library()[kernel], ctypes.c_void_p).value
