"""Counts and times the work of one call, for progress bars and speeds."""

import time
from collections.abc import Callable
from typing import Any

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Tensor


class Meter:
    """Seconds leave out compiling kernels and capturing graphs, which a program's first call does."""

    def __init__(self, on_read: Callable[[int], object] = lambda tokens: None) -> None:
        self.on_read = on_read
        self.read_tokens, self.read_seconds = 0, 0.0
        self.new_tokens, self.new_seconds = 0, 0.0
        self._since = time.perf_counter()
        self._called: set[int] = set()

    def resume(self) -> None:
        """The time since the last count was spent on something else."""
        self._since = time.perf_counter()

    def call(self, ops: Backend, program: Callable[[], Any]) -> Any:
        before = time.perf_counter()
        result = program()
        if ops.traits.asynchronous and id(program) not in self._called:
            self._called.add(id(program))
            self._since += time.perf_counter() - before
        return result

    def count_read(self, ops: Backend, tokens: int, small: Tensor) -> None:
        """Waits for the device, by reading a `small` tensor."""
        ops.read(small)
        self.read_tokens += tokens
        self.read_seconds += self._lap()
        self.on_read(tokens)

    def count_new(self, tokens: int) -> None:
        self.new_tokens += tokens
        self.new_seconds += self._lap()

    def _lap(self) -> float:
        before, self._since = self._since, time.perf_counter()
        return self._since - before
