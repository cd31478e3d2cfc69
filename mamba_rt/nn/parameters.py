"""A model's parameters, as views into flat buffers, so that an update takes a few launches whatever the depth."""

import enum
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.moe import Routing
from mamba_rt.backends.interface.quantized import Layout, Quantized
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.nn import quantization
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import round_up

Shape = tuple[int, ...]
Initializer = Callable[[np.random.Generator, Shape], np.ndarray]
ALIGNMENT = 64  # elements; every parameter starts on a cache line


class Role(enum.Enum):
    """How a parameter is kept and decayed. The flat buffers hold the roles in this order."""

    VECTOR = enum.auto()  # wide type, no weight decay: biases, norm weights, A_log, D
    FILTER = enum.auto()  # wide type, decayed
    MATRIX = enum.auto()  # the backend's dtype, decayed


class WeightFormat:
    """How a matrix is kept and multiplied; formats.py has the kinds. Other parameters have this plain one."""

    layout: Layout | None = None  # if it is kept quantised, apart from the flat buffers
    factors: Mapping[str, "Entry"] = {}  # further parameters, which learn in its place
    derived = False  # whether it acts through tensors that `refresh` computes from it

    def forward(self, x: Tensor, bias: Parameter | None) -> Tensor:
        raise NotImplementedError

    def backward(self, x: Tensor, dy: Tensor, bias: Parameter | None) -> Tensor:
        raise NotImplementedError

    def routed(self, rows: Tensor, routing: Routing) -> Tensor:
        """`forward` for the experts' matrices, which lie one above the other."""
        raise NotImplementedError

    def routed_backward(self, rows: Tensor, dy: Tensor, routing: Routing) -> Tensor:
        raise NotImplementedError

    def refresh(self) -> None:
        """An op, which follows every change of the values."""

    def merged(self, values: np.ndarray, read: Callable[["Entry"], np.ndarray]) -> np.ndarray:
        """The matrix with its `factors` worked in."""
        return values


@dataclass
class Entry:
    parameter: Parameter
    shape: Shape  # as checkpoints store it; ops see a vector, or a matrix with the later axes joined
    role: Role
    initializer: Initializer
    offset: int = 0
    frozen: bool = False  # then it lies apart from the flat buffers, with no master
    projection: bool = False  # whether it is one of the blocks' matrices, which may take another format
    experts: int = 0  # if it holds the matrices of so many
    parts: tuple[int, ...] = ()  # the rows of each matrix, if it is several, such as those for q, k and v
    format: WeightFormat = field(default_factory=WeightFormat)

    def view(self, flat: Tensor, start: int = 0) -> Tensor:
        size = math.prod(self.shape)
        vector = flat[self.offset - start : self.offset - start + size]
        return vector if len(self.shape) == 1 else vector.reshape(self.shape[0], size // self.shape[0])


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

    def entry(self, name: str) -> Entry:
        return self.entries[self.prefix + name]


class Parameters:
    """Gives declared parameters their memory. Only training keeps f32 masters of 16-bit matrices."""

    def __init__(self, ops: Backend, entries: dict[str, Entry], training: bool) -> None:
        self.ops, self.entries = ops, entries
        self.layouts = {name: entry.format.layout for name, entry in entries.items() if entry.format.layout}
        # Model folders hold the adapters merged or apart, so they are not among the `entries`.
        self.adapters = {
            f"{name}.{part}": factor for name, entry in entries.items() for part, factor in entry.format.factors.items()
        }
        plain = {name: entry for name, entry in entries.items() if name not in self.layouts}
        self.learned = {name: entry for name, entry in plain.items() if not entry.frozen} | self.adapters
        self.spans: dict[Role, slice] = {}
        self.size = 0
        for role in Role:
            start = self.size
            for entry in (entry for entry in self.learned.values() if entry.role is role):
                entry.offset = self.size
                self.size += round_up(math.prod(entry.shape), ALIGNMENT)
            self.spans[role] = slice(start, self.size)

        narrow, self._matrices = ops.matrix_dtype != ops.wide, self.spans[Role.MATRIX].start
        self.master = ops.zeros((self._matrices if narrow and not training else self.size,), ops.wide)
        self.copy = ops.zeros((self.size - self._matrices,), ops.matrix_dtype) if narrow else None
        self.grads: Tensor = None
        for entry in self.learned.values():
            entry.parameter.value = self.homes(entry)[-1]
        for entry in (entry for entry in plain.values() if entry.frozen):
            dtype = ops.matrix_dtype if entry.role is Role.MATRIX else ops.wide
            entry.parameter.value = entry.view(ops.zeros((math.prod(entry.shape),), dtype))
        for name, layout in self.layouts.items():
            entries[name].parameter.value = ops.quantized(layout)
        if training:
            self.add_gradients()

    @property
    def count(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries.values())

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: entry.shape for name, entry in self.entries.items()}

    def add_gradients(self) -> None:
        if any(not self.entries[name].frozen for name in self.layouts):
            raise MambaError("a quantised model has no gradients: use the original, or set 'finetune.lora_rank'")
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

    def write(self, name: str, values: Any) -> None:
        """An array, or a `Quantized` for a name among the `layouts`."""
        if name in self.layouts:
            values = values if isinstance(values, Quantized) else quantization.quantize(values, self.layouts[name])
            return self.ops.write_quantized(self.entries[name].parameter.value, values)
        self.write_blocks(name, [values.reshape((self.adapters.get(name) or self.entries[name]).shape)])

    def write_blocks(self, name: str, blocks: Iterable[np.ndarray]) -> None:
        """Takes the rows in order, some at a time, so that the host never holds them all."""
        entry, first = self.adapters.get(name) or self.entries[name], 0
        for block in blocks:
            for home in self.homes(entry):
                self.ops.write(home[first : first + len(block)], block)
            first += len(block)
        if entry.format.derived:
            self.ops.compile(entry.format.refresh)()

    def dtype_of(self, name: str) -> np.dtype:
        """The type in which `read` gives a plain parameter."""
        entry = self.entries[name]
        return np.dtype(self.ops.wide if entry.frozen else self.homes(entry)[0].dtype)

    def read(self, name: str, merged: bool = True) -> Any:
        """In the most precise form that is kept. A frozen parameter comes in the wide type."""
        entry = self.adapters.get(name) or self.entries[name]
        if name in self.layouts:
            return self.ops.read_quantized(entry.parameter.value)
        values = self._read(entry).astype(self.ops.wide) if entry.frozen else self._read(entry)
        return entry.format.merged(values, self._read) if merged else values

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
