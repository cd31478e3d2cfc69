"""A model's parameters, as views into flat buffers, so that an update takes a few launches whatever the depth."""

import enum
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.extras.projections import Coded, Coding
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.utils.sizes import round_up

Shape = tuple[int, ...]
Initializer = Callable[[np.random.Generator, Shape], np.ndarray]
ALIGNMENT = 64  # elements; every parameter starts on a cache line


class Role(enum.Enum):
    """How a parameter is kept and decayed. The flat buffers hold the roles in this order."""

    VECTOR = enum.auto()  # wide type, no weight decay: biases, norm weights, A_log, D
    FILTER = enum.auto()  # wide type, decayed
    MATRIX = enum.auto()  # the backend's dtype, decayed


@dataclass
class Entry:
    parameter: Parameter
    shape: Shape  # as checkpoints store it; ops see a vector, or a matrix with the later axes joined
    role: Role
    initializer: Initializer
    offset: int = 0
    frozen: bool = False  # then it lies apart from the flat buffers, with no master
    adapter: "Adapter | None" = None
    ternary: Coded | None = None  # the codes that act in its place

    def view(self, flat: Tensor, start: int = 0) -> Tensor:
        size = math.prod(self.shape)
        vector = flat[self.offset - start : self.offset - start + size]
        return vector if len(self.shape) == 1 else vector.reshape(self.shape[0], size // self.shape[0])


@dataclass(frozen=True)
class Adapter:
    """LoRA: a frozen matrix acts, and is read, as itself + scale * up @ down."""

    down: Entry
    up: Entry
    scale: float


@dataclass(frozen=True)
class Scope:
    """Where a layer declares its parameters, under their checkpoint names."""

    entries: dict[str, Entry]
    prefix: str = ""

    def within(self, name: str) -> "Scope":
        return Scope(self.entries, f"{self.prefix}{name}.")

    def declare(self, name: str, shape: Shape, role: Role, initializer: Initializer) -> Parameter:
        entry = self.entries[self.prefix + name] = Entry(Parameter(), shape, role, initializer)
        return entry.parameter


class Parameters:
    """Gives declared parameters their memory. Only training keeps f32 masters of 16-bit matrices."""

    def __init__(self, ops: Backend, entries: dict[str, Entry], training: bool) -> None:
        self.ops, self.entries = ops, entries
        self.adapters: dict[str, Entry] = {}  # model folders hold them merged, so they are not among the `entries`
        for name, entry in entries.items():
            if entry.adapter:
                self.adapters |= {f"{name}.lora_down": entry.adapter.down, f"{name}.lora_up": entry.adapter.up}
        self.learned = {name: entry for name, entry in entries.items() if not entry.frozen} | self.adapters
        self.spans: dict[Role, slice] = {}
        self.size = 0
        for role in Role:
            start = self.size
            for entry in (entry for entry in self.learned.values() if entry.role is role):
                entry.offset = self.size
                self.size += round_up(math.prod(entry.shape), ALIGNMENT)
            self.spans[role] = slice(start, self.size)

        narrow, self._matrices = ops.dtype != ops.wide, self.spans[Role.MATRIX].start
        self.master = ops.zeros((self._matrices if narrow and not training else self.size,), ops.wide)
        self.copy = ops.zeros((self.size - self._matrices,), ops.dtype) if narrow else None
        self.grads: Tensor = None
        for entry in self.learned.values():
            entry.parameter.value = self.homes(entry)[-1]
        for entry in (entry for entry in entries.values() if entry.frozen):
            dtype = ops.dtype if entry.role is Role.MATRIX else ops.wide
            entry.parameter.value = entry.view(ops.zeros((math.prod(entry.shape),), dtype))
        if training:
            self.add_gradients()

    @property
    def count(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries.values())

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: entry.shape for name, entry in self.entries.items()}

    def add_gradients(self) -> None:
        if self.grads is None:
            self.grads = self.ops.zeros((self.size,), self.ops.wide)
            for entry in self.learned.values():
                entry.parameter.grad = entry.view(self.grads)

    def initialize(self, seed: int, adapters_only: bool = False) -> None:
        """Each parameter draws from a stream of its own, so threads do not change the values."""
        entries = self.adapters if adapters_only else self.entries | self.adapters

        def draw(name: str) -> np.ndarray:
            entry = entries[name]
            return entry.initializer(np.random.default_rng([seed, *name.encode()]), entry.shape)

        names = list(entries)
        with ThreadPoolExecutor() as pool:
            for first in range(0, len(names), 64):  # in rounds, to bound host memory
                some = names[first : first + 64]
                for name, values in zip(some, pool.map(draw, some), strict=True):
                    self.write(name, values)

    def write(self, name: str, values: np.ndarray) -> None:
        entry = self.adapters.get(name) or self.entries[name]
        for home in self.homes(entry):
            self.ops.write(home, values)
        if entry.ternary:
            self.ops.compile(lambda: self.recode([entry]))()

    def recode(self, entries: Iterable[Entry]) -> None:
        """An op, which follows any change of their values, so that no pass has to work out ternary codes."""
        for entry in entries:
            if entry.ternary:
                self.ops.bit_codes(entry.ternary, entry.parameter.value, Coding("ternary"))

    def read(self, name: str, merged: bool = True) -> np.ndarray:
        """In the most precise type that is kept, or if it is frozen, in the wide type and with its adapter merged."""
        entry = self.adapters.get(name) or self.entries[name]
        values = self._read(entry).astype(self.ops.wide) if entry.frozen else self._read(entry)
        if entry.adapter and merged:
            values += entry.adapter.scale * self._read(entry.adapter.up) @ self._read(entry.adapter.down)
        return values

    def take_gradients(self) -> dict[str, np.ndarray]:
        """Reads the gradients and clears them."""
        flat = self.ops.read(self.grads)
        self.ops.write(self.grads, np.zeros_like(flat))
        return {name: entry.view(flat).reshape(entry.shape) for name, entry in self.learned.items()}

    def homes(self, entry: Entry) -> list[Tensor]:
        """Where a parameter's values are kept, the most precise first."""
        if entry.frozen:
            return [entry.parameter.value]
        homes = [entry.view(self.master)] if entry.offset < self.master.shape[0] else []
        if self.copy is not None and entry.role is Role.MATRIX:
            homes.append(entry.view(self.copy, self._matrices))
        return homes

    def _read(self, entry: Entry) -> np.ndarray:
        return self.ops.read(self.homes(entry)[0]).reshape(entry.shape)
