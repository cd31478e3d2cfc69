"""Bags in NumPy, with every sum in the order that the kernels take."""

from collections.abc import Iterator

import numpy as np

from mamba_rt.backends.interface.extras.bags import RUN, Bagging
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.backends.reference.eager import Eager


class Bags(Eager):
    def pool_bags(self, table: np.ndarray, bagging: Bagging, winners: bool = False) -> tuple[Tensor, Tensor]:
        live, shape = _live(bagging), (bagging.bags, table.shape[1])
        rows = bagging.indices[live]
        if bagging.offsets is None:
            out = np.zeros(shape, table.dtype)
            out[live] = table[rows]
            return out, None

        out, best, edges = np.zeros(shape, self.dtype), np.full(shape, -1, np.int32), _edges(bagging, live)
        for bags, places in _side_by_side(edges):
            values = table[rows[places]].astype(self.dtype, copy=False)
            if bagging.mode == "max":
                wins = (best[bags] < 0) | (values > out[bags])
                out[bags] = np.where(wins, values, out[bags])
                best[bags] = np.where(wins, rows[places, None], best[bags])
            else:
                out[bags] += values
        if bagging.mode == "mean":
            out /= self._divisors(edges)
        return out, best if winners else None

    def pool_bags_backward(
        self, d_out: np.ndarray, bagging: Bagging, winners: Tensor, into: np.ndarray | None = None
    ) -> Tensor:
        d: Tensor = self.matrix(d_out)
        live, owners = _live(bagging), _owners(bagging)
        if bagging.mode == "mean":
            d = d * (1 / self._divisors(_edges(bagging, live)))
        counted = np.flatnonzero(live & (owners >= 0))
        order = counted[np.argsort(bagging.indices[counted], kind="stable")]
        rows, bags = bagging.indices[order], owners[order]
        fresh = (np.diff(rows, prepend=-1) != 0) | (np.diff(bags, prepend=-1) != 0)  # a row wins a bag only once

        touched, starts, counts = np.unique(rows, return_index=True, return_counts=True)
        heads = np.flatnonzero((np.arange(len(rows)) - starts.repeat(counts)) % RUN == 0)
        run_sums, sums = (np.zeros((len(each), d.shape[1]), self.dtype) for each in (heads, starts))
        for runs, places in _side_by_side(np.append(heads, len(rows))):
            won = winners is None or (winners[bags[places]] == rows[places, None]) & fresh[places, None]
            run_sums[runs] += np.where(won, d[bags[places]], 0)
        for which, runs in _side_by_side(np.append(np.searchsorted(heads, starts), len(heads))):
            sums[which] += run_sums[runs]

        d_table = np.zeros((bagging.rows, d.shape[1]), d_out.dtype) if into is None else into
        d_table[touched] = sums + d_table[touched].astype(self.dtype)
        return d_table if into is None else None

    def _divisors(self, edges: np.ndarray) -> np.ndarray:
        return np.maximum(np.diff(edges), 1).astype(self.dtype)[:, None]


def _live(bagging: Bagging) -> np.ndarray:
    return (bagging.indices >= 0) & (bagging.indices < bagging.rows) & (bagging.indices != bagging.padding)


def _edges(bagging: Bagging, live: np.ndarray) -> np.ndarray:
    """Where each bag starts among the live indices, and where the last one ends."""
    return np.append(0, live.cumsum())[np.append(bagging.offsets.clip(0, live.size), live.size)]


def _owners(bagging: Bagging) -> np.ndarray:
    """Each index's bag, or -1. `searchsorted` would differ from a GPU where the offsets decrease."""
    places = np.arange(bagging.indices.size)
    if bagging.offsets is None:
        return places
    low, high = np.zeros_like(places), np.full_like(places, bagging.bags)
    while (unsettled := low < high).any():
        middle = (low + high) // 2
        started = unsettled & (bagging.offsets.take(middle, mode="clip") <= places)
        low, high = np.where(started, middle + 1, low), np.where(started, high, middle)
    return low - 1


def _side_by_side(edges: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Walks all the ranges between neighbouring edges at once. Yields those with a next place, and these places."""
    ranges, places = np.arange(len(edges) - 1), edges[:-1]
    while (inside := places < edges[ranges + 1]).any():
        ranges, places = ranges[inside], places[inside]
        yield ranges, places
        places = places + 1
