"""Rows of whole examples. An example is a document of a corpus or, for DPO, a pair of them."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.data import packing
from mamba_rt.data.batches import DataBatch
from mamba_rt.data.corpus import Corpus
from mamba_rt.data.token_files import FIRST, FLAG_BITS, UNSCORED
from mamba_rt.utils.sizes import round_up


@dataclass(frozen=True)
class Index:
    """Each array has a row for each example, and a column for each of its documents."""

    starts: np.ndarray
    lengths: np.ndarray
    scored: np.ndarray  # how many of the tokens

    @classmethod
    def of(cls, corpus: Corpus, documents: int = 1) -> "Index":
        starts, counts, place, total = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0, 0
        for codes in corpus.scan():
            firsts, running = np.flatnonzero(codes & FIRST), total + np.cumsum((codes & (FIRST | UNSCORED)) == 0)
            starts.append(place + firsts)
            counts.append(running[firsts])
            place, total = place + len(codes), running[-1]
        begins = np.concatenate(starts)
        columns = begins, np.diff(begins, append=place), np.diff(np.concatenate(counts), append=total)
        return cls(*(column.reshape(-1, documents) for column in columns))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Index":
        return Index(self.starts[chosen], self.lengths[chosen], self.scored[chosen])

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The room that each example takes in a row. A document's last token is only a target."""
        inputs = self.lengths - 1
        return round_up(inputs[:, :-1], PAGE).sum(axis=1) + inputs[:, -1]


class WholeExamples:
    """Each epoch visits every example once, in new company and a new order."""

    width = 1

    def __init__(self, corpus: Corpus, index: Index, row_length: int) -> None:
        self.corpus, self.index, self.row_length = corpus, index, row_length
        # Sizes that fit into the same gaps are made equal, so that shuffling decides which examples share a row.
        self._sizes = np.minimum(round_up(index.sizes, PAGE), index.sizes + (row_length - index.sizes) % PAGE)
        self._rows = packing.pack(self._sizes.tolist(), row_length)
        self._epoch = functools.lru_cache(2)(self._shuffled_rows)
        self.length, self.digest = len(self._rows) * row_length, corpus.digest

    def draw(self, numbers: np.ndarray, length: int, seed: int) -> DataBatch:
        places = (divmod(number, len(self._rows)) for number in numbers.tolist())
        return self._batch([self._epoch(seed, epoch)[place] for epoch, place in places], len(numbers))

    def validation(self, shape: tuple[int, int], most_tokens: int) -> Iterator[DataBatch]:
        """Batches with each row once, or with an evenly spread part of them if they have over `most_tokens`."""
        count = min(len(self._rows), math.ceil(most_tokens / self.row_length))
        rows = [self._rows[number * len(self._rows) // count] for number in range(count)]
        return (self._batch(rows[first : first + shape[0]], shape[0]) for first in range(0, count, shape[0]))

    def documents(self, example: int) -> list[np.ndarray]:
        """As the corpus's codes."""
        spans = zip(self.index.starts[example], self.index.lengths[example], strict=True)
        return [self.corpus.codes(start + np.arange(length)) for start, length in spans]

    def _shuffled_rows(self, seed: int, epoch: int) -> list[list[int]]:
        random = np.random.default_rng([seed, epoch])
        stand_ins = np.empty(len(self._sizes), np.int64)  # for each example, one of the same size
        shuffled = np.lexsort((random.permutation(len(stand_ins)), self._sizes))
        stand_ins[np.argsort(self._sizes, kind="stable")] = shuffled
        return [stand_ins[self._rows[number]].tolist() for number in random.permutation(len(self._rows))]

    def _batch(self, rows: list[list[int]], count: int) -> DataBatch:
        sequences = [[codes for example in row for codes in self.documents(example)] for row in rows]
        (inputs, nexts, positions), _ = packing.lay_out(sequences, (count, self.row_length))
        tokens = (inputs >> FLAG_BITS).astype(np.min_scalar_type(self.corpus.vocab_size - 1))
        return DataBatch(tokens, np.where((nexts < 0) | (nexts & UNSCORED != 0), -1, nexts >> FLAG_BITS), positions)
