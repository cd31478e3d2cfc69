"""Cuts a corpus into windows. Which ones a step gets depends on the seed and the step alone."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mamba_rt.data.corpus import Corpus
from mamba_rt.data.token_files import FIRST, FLAG_BITS, UNSCORED

BLOCK = 1 << 15  # values prepared together, so that a small step costs the host next to nothing
HISTORY = 16  # tokens before a carried window that count toward its positions: more than any convolution's taps
ROUNDS = 4
ALL_ROWS = slice(None)


class DataBatch(NamedTuple):
    """Three arrays whose last axes are (sequences, length). Float inputs and targets have one more, of their values."""

    tokens: np.ndarray
    targets: np.ndarray  # -1, or for floats NaN, where there is no loss
    positions: np.ndarray  # 0 starts a document, and -1 is padding

    def part(self, index: object) -> "DataBatch":
        return DataBatch(*(array[index] for array in self))  # type: ignore[call-overload]

    @property
    def scored(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.targets) if self.targets.dtype.kind == "f" else self.targets >= 0))


class Source(Protocol):
    """What a run takes its rows from."""

    @property
    def length(self) -> int:
        """The steps of all the rows of an epoch."""

    @property
    def width(self) -> int:
        """How many values a step of a row has."""

    @property
    def digest(self) -> str: ...

    def draw(self, numbers: np.ndarray, length: int, seed: int) -> DataBatch:
        """The rows with these numbers, which count on through the epochs."""

    def validation(self, shape: tuple[int, int], most_tokens: int, /) -> Iterator[DataBatch]: ...


@dataclass(frozen=True)
class Split:
    """A stretch of a corpus. Reading past its end wraps around to its start, which counts as a new document."""

    corpus: Corpus
    start: int
    length: int
    width = 1

    @property
    def digest(self) -> str:
        return self.corpus.digest

    def draw(self, numbers: np.ndarray, length: int, seed: int) -> DataBatch:
        """Each epoch visits every token, in windows with a new offset and order."""
        return self.windows(shuffled_starts(numbers, self.length, length, seed), length)

    def validation(self, shape: tuple[int, int], most_tokens: int) -> Iterator[DataBatch]:
        """Batches that predict each token once, or an evenly spread part of them if there are over `most_tokens`."""
        sequences, length = shape
        whole = math.ceil((self.length - 1) / length)
        count = min(whole, math.ceil(most_tokens / length))
        for first in range(0, count, sequences):
            starts = np.arange(first, first + sequences) * whole // count * length
            batch = self.windows(starts, length)
            padding = starts[:, None] + np.arange(length) >= self.length - 1
            yield DataBatch(batch.tokens, np.where(padding, -1, batch.targets), np.where(padding, -1, batch.positions))

    def windows(self, starts: np.ndarray, length: int, history: int = 0) -> DataBatch:
        """Positions count from 0 at each window's start, or from `history` tokens before it."""
        places = (starts[..., None] + np.arange(-history, length + 1)) % self.length
        codes = self.corpus.codes(self.start + places)
        codes[places == 0] |= FIRST
        ids, steps = (codes >> FLAG_BITS).astype(np.int32), np.arange(history + length + 1, dtype=np.int32)
        positions = steps - np.maximum.accumulate(np.where(codes & FIRST, steps, 0), axis=-1)
        targets = np.where(codes & (FIRST | UNSCORED), -1, ids)
        tokens = ids.astype(np.min_scalar_type(self.corpus.vocab_size - 1))  # narrow ones sort several times faster
        return DataBatch(tokens[..., history:-1], targets[..., history + 1 :], positions[..., history:-1])


def training(
    source: Source, shape: tuple[int, int, int], seed: int, done: int, carry: bool, rows: slice = ALL_ROWS
) -> Iterator[DataBatch]:
    """The batches of every step after the first `done`, shaped (batches, sequences, length), or some `rows` of them.

    With `carry`, each row continues where its last window ended.
    """
    batches, sequences, length = shape
    steps = max(1, BLOCK // (math.prod(shape) * source.width))
    for first in itertools.count(done, steps):
        numbers = np.arange(first * batches * sequences, (first + steps) * batches * sequences)
        numbers = numbers.reshape(steps, batches, sequences)[..., rows]
        if carry:
            assert isinstance(source, Split)
            offset = np.random.default_rng(seed).integers(source.length)
            starts = offset + numbers % sequences * (source.length // sequences) + numbers // sequences * length
            yield from map(DataBatch, *source.windows(starts, length, HISTORY))
        else:
            drawn = source.draw(numbers.ravel(), length, seed)
            yield from map(DataBatch, *(array.reshape(*numbers.shape, *array.shape[1:]) for array in drawn))


def shuffled_starts(numbers: np.ndarray, tokens: int, length: int, seed: int) -> np.ndarray:
    count = math.ceil(tokens / length)
    epochs, starts = np.divmod(numbers, count)
    for epoch in np.unique(epochs).tolist():
        random, within = np.random.default_rng([seed, epoch]), epochs == epoch
        keys = random.integers(1 << 64, size=ROUNDS, dtype=np.uint64)
        starts[within] = _permuted(starts[within], count, keys) * length + random.integers(tokens)
    return starts


def _permuted(values: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """A permutation of range(count) that needs no table: a Feistel network, applied again where it lands outside."""
    side = math.isqrt(count - 1) + 1
    left, right = np.divmod(values.astype(np.uint64), side)
    for key in keys:
        mixed = (right + key) * 0x9E3779B97F4A7C15
        mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 >> 32
        left, right = right, (left + mixed) % side
    values = (left * side + right).astype(np.int64)
    if (outside := values >= count).any():
        values[outside] = _permuted(values[outside], count, keys)
    return values
