"""A recorded list of launches. Its first run gives the temporaries addresses and captures the graph."""

import weakref
from collections.abc import Callable
from typing import Generic

from mamba_rt.backends.cuda.compiler import Kernel
from mamba_rt.backends.cuda.device import Launch, Work
from mamba_rt.backends.cuda.fusion import fuse
from mamba_rt.backends.cuda.memory import Allocator
from mamba_rt.backends.cuda.planner import plan
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.runtime import Result


class Program(Generic[Result]):
    def __init__(self, memory: Allocator, launches: list[Work], result: Result, graph: bool, isolate: bool) -> None:
        self.memory, self.result, self.graph, self.isolate = memory, result, graph, isolate
        results = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, Tensor)]
        self.launches = fuse(_needed(launches, results), results)
        uses = [*(launch.tensors() for launch in self.launches), results]
        self.offsets, self.arena_size = plan([[each.buffer for each in used if each.buffer.temporary] for used in uses])
        memory.arena_wanted = max(memory.arena_wanted, self.arena_size)
        self._start: Callable[[], None] = lambda: None
        self._bound_to: Callable[[], object] = lambda: None

    def __call__(self) -> Result:
        self._bind()
        self._start()
        return self.result

    def kernels(self) -> list[Kernel]:
        return [part.kernel for launch in self.launches if isinstance(launch, Launch) for part in launch.parts()]

    def profile(self) -> list[tuple[Work, float]]:
        """Runs the program twice, and gives each launch's seconds."""
        self._bind()
        return list(zip(self.launches, self.memory.device.time_each(self.launches), strict=True))

    def _bind(self) -> None:
        memory = self.memory
        if self._bound_to() is memory.arena:
            return
        memory.arena_wanted = max(memory.arena_wanted, self.arena_size)
        memory.reserve("use a smaller batch")
        for buffer, offset in self.offsets.items():
            if self.isolate:
                memory.provide(buffer, byte=0xFF)
            else:
                buffer.address = memory.arena.address + offset
        memory.device.load(self.kernels())
        self._start = memory.device.sequence(self.launches, self.graph)
        self._bound_to = weakref.ref(memory.arena)


def _needed(launches: list[Work], results: list[Tensor]) -> list[Work]:
    """Without those that only write temporaries which nothing reads."""
    read, needed = {each.buffer for each in results}, []
    for launch in reversed(launches):
        written = [each.buffer for each in launch.written()]
        if not written or any(buffer in read or not buffer.temporary for buffer in written):
            needed.append(launch)
            read.update(each.buffer for each in launch.tensors())
    return needed[::-1]
