"""Memories that are read and written along edges."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mamba_rt.backends.interface.extras.memories import Edges, Memory
from mamba_rt.backends.reference.eager import Eager

AT_ONCE = 1 << 22  # elements of the slots that one batch of edges leads to


class Memories(Eager):
    def memory_step(self, memory: Memory) -> tuple[np.ndarray, np.ndarray]:
        step, wiring = _Step(memory), memory.wiring
        y = step.read(wiring.read_edges, step.state, step.q[..., None, :], np.matmul, step.read_weights)
        state = step.decay * step.state + step.write(wiring.write_edges, step.v, step.write_weights)
        return y.reshape(len(memory.q), -1), state.reshape(memory.state.shape)

    def memory_step_backward(self, dy: np.ndarray, d_state: np.ndarray, memory: Memory) -> tuple[Any, ...]:
        step, wiring = _Step(memory), memory.wiring
        batch, cells, heads, latent = step.q.shape
        dy, after = dy.reshape(batch, cells * wiring.reads, heads, -1), d_state.reshape(step.state.shape)

        def times_column(column: np.ndarray, slot: np.ndarray) -> np.ndarray:
            return slot @ column

        dq = step.read(wiring.read_edges, step.state, dy[..., None], times_column, step.read_weights)
        dq = dq.reshape(batch, cells, -1, heads, latent, 1).sum(axis=2)
        dq += step.read(wiring.write_edges, after, step.v[..., None], times_column, step.write_weights)
        dv = step.read(wiring.write_edges, after, step.q[..., None, :], np.matmul, step.write_weights)
        dv = dv.reshape(len(memory.v), -1, memory.v.shape[1]).sum(axis=1)
        before = step.decay * after + step.write(wiring.read_edges, dy, step.read_weights)

        d_decay = d_weights = None
        if not isinstance(memory.decay, float):
            d_decay = (after * step.state).reshape(len(d_state), memory.decay.size, -1).sum(axis=(0, 2))
        if memory.hub_weights is not None:
            hub_dy = dy[:, wiring.hub_read :: wiring.reads]
            d_weights = step.weight_gradients(wiring.by_hub(wiring.read_edges), step.state, hub_dy)
            if wiring.weighted_writes:
                d_weights += step.weight_gradients(wiring.by_hub(wiring.write_edges), after, step.v)
        return dq.reshape(memory.q.shape), dv, d_decay, before.reshape(d_state.shape), d_weights


class _Step:
    """The inputs with their axes: batch, cell or slot, head, and features."""

    def __init__(self, memory: Memory) -> None:
        wiring, dtype = memory.wiring, memory.state.dtype
        self.q = memory.q.reshape(-1, wiring.cells, memory.heads, memory.latent)
        self.v = memory.v.reshape(len(self.q), wiring.cells, -1, memory.width)
        self.state = memory.state.reshape(-1, wiring.slots, memory.heads, memory.latent, memory.width)
        decay = np.asarray(memory.decay, dtype)
        self.decay = decay.repeat(memory.q.shape[1] // decay.size).reshape(memory.heads, memory.latent, 1)

        self.plain_slots = wiring.slots - wiring.hubs

        def weights(given: np.ndarray | None) -> np.ndarray:
            """A cell's weight for a plain slot, and then for each hub."""
            table = np.ones((len(self.q) * wiring.cells, 1 + wiring.hubs), dtype)
            table[:, 1:] = 1 / max(1, wiring.hubs) if given is None else given
            return table.reshape(len(self.q), wiring.cells, -1)

        self.read_weights, self.write_weights = weights(memory.hub_weights), weights(memory.write_weights)

    def weight_gradients(self, by_hub: Edges, state: np.ndarray, x: np.ndarray) -> np.ndarray:
        """q^T slot x, for each cell and each hub that it has an edge to."""
        products = self.read(by_hub, state, self.q[..., None, :], np.matmul, np.ones_like(self.read_weights))
        products = products.reshape(*x.shape[:2], -1, *self.state.shape[2::2])
        return (products * x[:, :, None]).sum(axis=(3, 4)).reshape(-1, products.shape[2])

    def read(self, edges: Edges, state: np.ndarray, x: np.ndarray, product: Callable, weights: np.ndarray) -> Any:
        """The sum of product(x, slot) for each start. `x` has an entry for each start, or for each cell."""

        def terms(starts: np.ndarray, slots: np.ndarray) -> np.ndarray:
            own = x[:, starts // (edges.shape[0] // x.shape[1])]
            return self._weights(weights, edges, starts, slots) * product(own, state[:, slots])

        return self._sum_along(edges, terms)

    def write(self, edges: Edges, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The sum of q x^T for each slot. `x` has an entry for each start."""

        def terms(slots: np.ndarray, starts: np.ndarray) -> np.ndarray:
            q = self.q[:, self._cells(edges, starts), :, :, None]
            return self._weights(weights, edges, starts, slots) * q * x[:, starts, :, None]

        return self._sum_along(edges.transposed, terms)

    def _cells(self, edges: Edges, starts: np.ndarray) -> np.ndarray:
        return starts // (edges.shape[0] // self.q.shape[1])

    def _weights(self, weights: np.ndarray, edges: Edges, starts: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return weights[:, self._cells(edges, starts), np.maximum(slots - self.plain_slots + 1, 0), None, None, None]

    def _sum_along(self, edges: Edges, terms: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """For each start, the sum of its edges' terms. The order does not depend on the batch."""
        nothing = terms(edges.starts[:0], edges.ends[:0])
        sums = np.zeros((len(self.q), edges.shape[0], *nothing.shape[2:]), nothing.dtype)
        count = max(1, AT_ONCE // self.state[0, 0].size)
        for first in range(0, edges.ends.size, count):
            starts, ends = edges.starts[first : first + count], edges.ends[first : first + count]
            distinct, offsets = np.unique(starts, return_index=True)
            sums[:, distinct] += np.add.reduceat(terms(starts, ends), offsets, axis=1)
        return sums
