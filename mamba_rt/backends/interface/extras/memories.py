"""One step of a memory whose cells read and write slots along edges. A slot holds an (L, E) matrix for each head.

    y[c, k] = sum over the slots r of c's k-th read of w[c, r] q[c]^T state[r]
    state'[r] = decay state[r] + sum over the cells c that write r of w[c, r] q[c] v[c]^T

w is 1, except at the hubs, where it is 1 / hubs. A cell's hub weights replace that in its reads, and in its writes too
if the wiring has `weighted_writes`.
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from mamba_rt.backends.interface.runtime import Tensor


class Edges:
    """From `shape[0]` things to `shape[1]` others. Those from i lie, in the order given, from offsets[i] on."""

    def __init__(self, shape: tuple[int, int], starts: np.ndarray, ends: np.ndarray) -> None:
        order = np.argsort(starts, kind="stable")
        self.shape, self.starts, self.ends = shape, starts[order], ends[order]
        self.offsets = np.searchsorted(self.starts, np.arange(shape[0] + 1))

    @functools.cached_property
    def transposed(self) -> "Edges":
        return Edges(self.shape[::-1], self.ends, self.starts)


@dataclass(frozen=True, eq=False)
class Wiring:
    """Which slots of a memory each cell reads and writes."""

    cells: int
    slots: int
    read_edges: Edges = field(repr=False)  # from cell * reads + k
    write_edges: Edges = field(repr=False)
    reads: int = 1  # of each cell
    hubs: int = 0  # they are the last slots
    hub_read: int = field(default=0, repr=False)  # which of a cell's reads goes to them
    weighted_writes: bool = field(default=False, repr=False)

    def by_hub(self, edges: Edges) -> Edges:
        """Those of the read or write edges that end at hubs, now from cell * hubs + hub."""
        hub = edges.ends - (self.slots - self.hubs)
        starts = edges.starts // (edges.shape[0] // self.cells) * self.hubs + hub
        return Edges((self.cells * self.hubs, self.slots), starts[hub >= 0], edges.ends[hub >= 0])


class Memory(NamedTuple):
    """A step's inputs. Matrices have a row for each cell, or each slot, of each batch item."""

    wiring: Wiring
    heads: int
    q: Tensor
    v: Tensor  # with all heads, or one that they share
    decay: Tensor | float  # a vector has a value for all, for each head, or for each head and l
    state: Tensor
    hub_weights: Tensor | None

    @property
    def write_weights(self) -> Tensor | None:
        return self.hub_weights if self.wiring.weighted_writes else None

    @property
    def latent(self) -> int:
        return self.q.shape[1] // self.heads

    @property
    def width(self) -> int:
        return self.state.shape[1] // self.q.shape[1]


class MemoriesOps(Protocol):
    def memory_step(self, memory: Memory) -> tuple[Tensor, Tensor]:
        """y, with a cell's reads side by side, and the new state."""

    def memory_step_backward(self, dy: Tensor, d_state: Tensor, memory: Memory) -> tuple[Tensor, ...]:
        """The gradients of q, v, the decay, the state and the hub weights. What is no tensor gets None."""
