"""What the backend needs from a GPU. `driver.Gpu` is the real one; the tests' emulator is another."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mamba_rt.backends.cuda.compiler import Kernel, Target
from mamba_rt.backends.cuda.tensor import Tensor, TensorMap


@dataclass(frozen=True)
class Struct:
    """Arguments that lie one after another with no padding, as a structure or an array. Zeros fill it up to `size`."""

    fields: tuple["Argument", ...]
    size: int = 0


# A tensor reaches its kernel as a pointer and a row stride, and None as a null one. Numbers have 32 bits;
# wider ones come as their bytes.
Argument = Tensor | TensorMap | Struct | int | float | bytes | None


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    arguments: tuple[Argument, ...]
    writes: tuple[Tensor, ...] | None = None  # None: perhaps any of its tensors
    early_loads: tuple[Tensor, ...] = ()  # the matrices that it loads before the launches ahead of it have ended
    leaves_room: bool = False  # whether it is long, and takes only some of the SMs
    aside: "Launch | None" = None  # such a launch, which starts first and runs at the same time

    @property
    def name(self) -> str:
        return " + ".join(part.kernel.name for part in self.parts())

    def parts(self) -> list["Launch"]:
        return [self, self.aside] if self.aside else [self]

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts() for tensor in _tensors(part.arguments)]

    def written(self) -> Sequence[Tensor]:
        own = _tensors(self.arguments) if self.writes is None else self.writes
        return [*own, *(self.aside.written() if self.aside else ())]


def _tensors(arguments: tuple[Argument, ...]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Struct):
            yield from _tensors(argument.fields)
        elif isinstance(argument, Tensor | TensorMap):
            yield argument.tensor if isinstance(argument, TensorMap) else argument


@dataclass(frozen=True)
class LibraryCall:
    """Work that a library launches. `bind` takes the stream, once the tensors have addresses."""

    name: str
    touched: list[Tensor]
    bind: Callable[[int], Callable[[], None]]

    def tensors(self) -> list[Tensor]:
        return self.touched

    def written(self) -> Sequence[Tensor]:
        return self.touched


Work = Launch | LibraryCall


class Device(Protocol):
    """All work runs in the order in which it is asked for."""

    name: str
    target: Target
    multiprocessors: int

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def fill(self, address: int, byte: int, size: int) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None: ...

    def upload(self, address: int, data: np.ndarray) -> None:
        """`data` is a vector of bytes, and may change as soon as this returns."""

    def download(self, address: int, size: int) -> Callable[[], np.ndarray]: ...

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Compiles the kernels that it does not have yet."""

    def sequence(self, launches: Sequence[Work], graph: bool) -> Callable[[], None]:
        """A function that starts these launches, at the addresses that their tensors have now."""

    def time_each(self, launches: Sequence[Work]) -> list[float]:
        """Runs the launches with no overlap between them, and gives each one's seconds."""


class SharedDevice(Device, Protocol):
    """What it takes to exchange arrays with other libraries. Streams and devices are numbered as DLPack has it."""

    dlpack_device: tuple[int, int]
    stream: int

    def hold_back(self, stream: int, behind: int) -> None:
        """Makes one stream's later work wait for all of another's so far."""

    def sequence_on(self, stream: int, launches: Sequence[Launch]) -> Callable[[], None]:
        """`sequence` on any stream, with no graph. Each launch waits for the end of the one before."""

    def drain(self) -> None:
        """Waits for the work of every stream."""
