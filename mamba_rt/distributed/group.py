"""The processes that train one model together. `launcher.py` forms a group of several."""

from typing import TypeVar

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.collectives import Collectives

Value = TypeVar("Value")


class ProcessGroup:
    """A group of one. In a larger one, all ranks must call `all_gather`, `gather` and `connect` in the same order."""

    rank, size = 0, 1

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def shards(self, span: slice, unit: int = 1) -> list[slice]:
        """Each rank's part of a span, in whole units and as even as can be."""
        units = (span.stop - span.start) // unit
        edges = [span.start + units * rank // self.size * unit for rank in range(self.size)]
        return list(map(slice, edges, [*edges[1:], span.stop]))

    def all_gather(self, value: Value) -> list[Value]:
        """Waits for every rank's value."""
        return [value]

    def gather(self, values: np.ndarray) -> list[np.ndarray]:
        """Gives the main rank every rank's flat array, of any size. The others get only their own back."""
        return [values]

    def connect(self, ops: Backend) -> Collectives | None:
        """None if there is nobody to exchange tensors with."""
        return None


ALONE = ProcessGroup()
