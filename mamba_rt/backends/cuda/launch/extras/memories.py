"""Launches for memories that are read and written along edges."""

import functools
import math
import weakref
from typing import Any

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Argument
from mamba_rt.backends.cuda.launch.eager import Eager
from mamba_rt.backends.cuda.launch.layers import Layers
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.extras.memories import Edges, Memory
from mamba_rt.utils.sizes import ceil_div

ROWS = 4  # of a slot, for each thread that writes it or multiplies it by a column
SHORTEST_PIECE = 64  # edges; a slot with no more than this is summed in one go


class Memories(Eager, Layers):
    def memory_step(self, memory: Memory) -> tuple[Tensor, Tensor]:
        y = self._read_slots(memory, memory.wiring.read_edges, self.dtype)
        return y, self._write_slots(
            memory._replace(hub_weights=memory.write_weights), memory.wiring.write_edges, memory.v
        )

    def memory_step_backward(self, dy: Tensor, d_state: Tensor, memory: Memory) -> tuple[Any, ...]:
        wiring, after = memory.wiring, memory._replace(state=d_state)
        # Heads that share their values are one head with all their rows.
        by_values = after._replace(heads=memory.v.shape[1] // memory.width, hub_weights=memory.write_weights)
        dq = self._queries_backward(dy, d_state, memory)
        dv = self._read_slots(by_values, wiring.write_edges, self.dtype)
        before = self._write_slots(after, wiring.read_edges, dy)

        d_decay = d_weights = None
        if not isinstance(memory.decay, float):
            d_decay = self.blank(memory.decay.shape, self.wide)
            self.add_rows(d_decay, self._row_dots(d_state, memory.state, memory.decay.size))
        if memory.hub_weights:
            size = memory.heads * memory.width
            hub_dy = dy[:, wiring.hub_read * size : (wiring.hub_read + 1) * size]
            d_weights = self._weight_gradients(memory, wiring.read_edges, hub_dy)
            if wiring.weighted_writes:
                d_weights = self.scaled_sum(
                    1, d_weights, self._weight_gradients(by_values, wiring.write_edges, memory.v)
                )
        return dq, dv, d_decay, before, d_weights

    def _weight_gradients(self, memory: Memory, edges: Edges, x: Tensor) -> Tensor:
        """q^T slot x, for each cell and each hub that it has an edge to."""
        each_hub = self._read_slots(memory, memory.wiring.by_hub(edges), self.wide, weighted=False)
        return self._row_dots(each_hub, x, memory.wiring.hubs)

    def _read_slots(self, memory: Memory, edges: Edges, dtype: np.dtype, weighted: bool = True) -> Tensor:
        rows, reads = memory.q.shape[0], edges.shape[0] // memory.wiring.cells
        y = self.unpadded((rows, reads * memory.heads * memory.width), dtype)
        vector = vector_width(4, memory.width, memory.state)
        across = _power_of_two(memory.width // vector, 1, 32)
        threads = _power_of_two(across * memory.latent // 8, 32, 256)
        blocks = rows * reads * memory.heads * ceil_div(memory.width, across * vector)
        arguments = y, memory.q, memory.state, self._edge_table(edges), *_wired(memory, weighted), reads
        constants = {**_sizes(memory, vector), "Out": dtype, "ACROSS": across, "THREADS": threads}
        self.launch("extras/graph_memory/memory_read", blocks, *arguments, **constants)
        return y

    def _write_slots(self, memory: Memory, edges: Edges, x: Tensor) -> Tensor:
        """The decayed state, plus q x^T along the edges. `x` holds a cell's vectors for its reads side by side."""
        batch, reads = memory.q.shape[0] // memory.wiring.cells, edges.shape[0] // memory.wiring.cells
        vector = vector_width(4, memory.width, memory.state, x)
        constants = {**_sizes(memory, vector), "READS": reads, "X_HEADS": x.shape[1] // reads // memory.width}
        table = self._edge_table(edges.transposed)

        def do(jobs: np.ndarray, state: Tensor | None, pieces: Tensor | None) -> Tensor:
            out = self.unpadded((batch * len(jobs), memory.state.shape[1]), self.wide)
            threads = out.shape[0] * memory.heads * ceil_div(memory.latent, ROWS) * memory.width // vector
            counts = batch, len(jobs), pieces.shape[0] // batch if pieces else 0
            arguments = (
                out,
                state,
                *_decay(memory),
                pieces,
                memory.q,
                x,
                self._integers(jobs),
                table,
                *_wired(memory),
                *counts,
            )
            self.launch("extras/graph_memory/memory_write", ceil_div(threads, 256), *arguments, **constants)
            return out

        piece_jobs, slot_jobs = _jobs(edges.transposed)
        return do(slot_jobs, memory.state, do(piece_jobs, None, None) if len(piece_jobs) else None)

    def _queries_backward(self, dy: Tensor, d_state: Tensor, memory: Memory) -> Tensor:
        wiring, rows, dq = memory.wiring, memory.q.shape[0], self.unpadded(memory.q.shape, self.dtype)
        vector = vector_width(4, memory.width, dy, d_state, memory.state, memory.v)
        across = _power_of_two(memory.width // vector, 1, 8)
        threads = rows * memory.heads * ceil_div(memory.latent, ROWS) * across
        reads = memory.state, dy, self._edge_table(wiring.read_edges)
        writes = d_state, memory.v, self._edge_table(wiring.write_edges), memory.write_weights
        arguments = dq, *reads, *writes, *_wired(memory), rows
        value_heads = memory.v.shape[1] // memory.width
        constants = {**_sizes(memory, vector), "READS": wiring.reads, "VALUE_HEADS": value_heads, "ACROSS": across}
        self.launch("extras/graph_memory/memory_backward_queries", ceil_div(threads, 256), *arguments, **constants)
        return dq

    def _row_dots(self, a: Tensor, b: Tensor, count: int) -> Tensor:
        """Cuts each row of `a` in `count`, and multiplies the parts by those of b's row, or by all of a narrow one."""
        rows, width = a.shape[0], a.shape[1] // count
        dots, vector = self.unpadded((rows, count), self.wide), vector_width(4, width, a, b)
        lanes = 256 if width >= 4096 else 32 if width >= 256 else 8
        arguments = dots, a, b, rows, count, width, width if b.shape == a.shape else 0
        blocks = ceil_div(dots.size * lanes, 256)
        self.launch("extras/graph_memory/row_dots", blocks, *arguments, T=b.dtype, VEC=vector, LANES=lanes)
        return dots

    def _edge_table(self, edges: Edges) -> Tensor:
        """The table of extras/graph_memory/memory.cuh. All routines share it."""
        if edges not in self._edge_tables:
            self._edge_tables[edges] = self._integers(np.concatenate([_table_offsets(edges), edges.ends]))
        return self._edge_tables[edges]

    @functools.cached_property
    def _edge_tables(self) -> weakref.WeakKeyDictionary[Edges, Tensor]:
        return weakref.WeakKeyDictionary()

    def _integers(self, values: np.ndarray) -> Tensor:
        self.write(tensor := self.zeros((values.size,), np.int32), values)
        return tensor


def _table_offsets(edges: Edges) -> np.ndarray:
    return edges.offsets + edges.offsets.size


def _jobs(edges: Edges) -> tuple[np.ndarray, np.ndarray]:
    """The Jobs of memory_write.cu: for the pieces that long lists of edges are cut into, and then for the slots."""
    offsets = _table_offsets(edges)
    first, end = offsets[:-1], offsets[1:]
    length = max(SHORTEST_PIECE, math.isqrt((end - first).max()))
    counts = np.where(end - first > length, -((first - end) // length), 0)
    slots, last_piece = np.arange(counts.size), counts.cumsum()
    owner = slots.repeat(counts)
    start = first[owner] + (np.arange(owner.size) - (last_piece - counts)[owner]) * length
    pieces = owner, start, np.minimum(start + length, end[owner]), 0 * owner, 0 * owner
    whole = slots, first, np.where(counts, first, end), last_piece - counts, last_piece
    return np.stack(pieces, axis=1), np.stack(whole, axis=1)


def _decay(memory: Memory) -> tuple[Argument, ...]:
    """A vector, the number that stands in for an absent one, and how many of a slot's rows share each value."""
    decay = memory.decay
    return (None, decay, 1) if isinstance(decay, float) else (decay, 1.0, memory.q.shape[1] // decay.size)


def _wired(memory: Memory, weighted: bool = True) -> tuple[Argument, ...]:
    wiring = memory.wiring
    return memory.hub_weights, wiring.cells, wiring.slots, wiring.hubs if weighted else 0


def _sizes(memory: Memory, vector: int) -> dict[str, Constant]:
    return {"HEADS": memory.heads, "LATENT": memory.latent, "WIDTH": memory.width, "VEC": vector, "ROWS": ROWS}


def _power_of_two(wanted: int, least: int, most: int) -> int:
    return min(most, 1 << (max(wanted, least) - 1).bit_length())
