"""Several sources in fixed shares. A row's source, and its number there, depend on the row's own number alone."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mamba_rt.data.batches import DataBatch, Source

PERIOD = 100_000  # rows, after about which the sources' turns repeat


class Mixture:
    """The sources take evenly spread turns, and each goes through its own epochs."""

    width = 1

    def __init__(self, sources: Sequence[Source], weights: Sequence[float]) -> None:
        relative = np.divide(weights, max(weights))
        self.sources, self.shares = sources, relative / relative.sum()
        self.length = sum(source.length for source in sources)
        self.digest = hashlib.sha256("".join(source.digest for source in sources).encode()).hexdigest()
        self._counts = np.maximum(1, np.round(self.shares * PERIOD)).astype(np.int64)
        owners = np.repeat(np.arange(len(sources)), self._counts)
        turns = np.concatenate([np.arange(count) for count in self._counts])
        order = np.argsort((turns + 0.5) / self._counts[owners], kind="stable")
        self._owners, self._turns = owners[order], turns[order]

    def draw(self, numbers: np.ndarray, length: int, seed: int) -> DataBatch:
        periods, places = np.divmod(numbers, len(self._owners))
        owners = self._owners[places]
        own = periods * self._counts[owners] + self._turns[places]
        parts = [self.sources[owner].draw(own[owners == owner], length, seed) for owner in np.unique(owners)]
        back = np.argsort(np.argsort(owners, kind="stable"))
        return DataBatch(*(np.concatenate(arrays)[back] for arrays in zip(*parts, strict=True)))

    def validation(self, shape: tuple[int, int], most_tokens: int) -> Iterator[DataBatch]:
        for source, share in zip(self.sources, self.shares, strict=True):
            yield from source.validation(shape, math.ceil(share * most_tokens) or 1)
