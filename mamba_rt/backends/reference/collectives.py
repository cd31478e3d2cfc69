"""Collectives on NumPy arrays, through mpi4py."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

PIECE = 1 << 24  # elements in one message, since MPI counts in 32 bits


class MpiCollectives:
    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi

    def all_reduce(self, vector: np.ndarray) -> None:
        for piece in _pieces(vector):
            self.mpi.COMM_WORLD.Allreduce(self.mpi.IN_PLACE, piece)

    def all_gather(self, parts: Sequence[np.ndarray]) -> None:
        for owner, part in enumerate(parts):
            for piece in _pieces(part):
                self.mpi.COMM_WORLD.Bcast(piece, owner)

    def clear(self, vector: np.ndarray) -> None:
        vector[...] = 0


def _pieces(vector: np.ndarray) -> Iterator[np.ndarray]:
    return (vector[start : start + PIECE] for start in range(0, len(vector), PIECE))
