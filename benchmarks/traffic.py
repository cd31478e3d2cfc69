"""The mixed load of the serving benchmarks, and what its replies' timings come to."""

import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

TOP_P = 0.95


class Job(NamedTuple):
    prompt: list[int]
    new_tokens: int
    seed: int


@dataclass
class Reply:
    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of its pieces, each of which may have several tokens
    tokens: int = 0

    def note(self, tokens: int) -> None:
        self.arrivals.append(time.perf_counter())
        self.tokens += tokens

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


def mixed_load(count: int, vocabulary: int, seed: int = 0, shrink: int = 1) -> list[Job]:
    """Prompts of 32 to 1,024 random ids, and outputs of 16 to 256. The seed changes the ids, and not the lengths."""
    lengths = np.random.default_rng(0).integers([32, 16], [1025, 257], (count, 2)) // shrink
    random = np.random.default_rng(seed)
    return [
        Job(random.integers(vocabulary, size=prompt).tolist(), new, index)
        for index, (prompt, new) in enumerate(lengths.tolist())
    ]


def throughput(replies: list[Reply]) -> float:
    seconds = max(each.arrivals[-1] for each in replies) - min(each.sent for each in replies)
    return sum(each.tokens for each in replies) / seconds


def summary(replies: list[Reply]) -> str:
    first = 1e3 * np.percentile([each.arrivals[0] - each.sent for each in replies], [50, 99])
    between = 1e3 * np.percentile([gap for each in replies for gap in each.gaps] or [0], [50, 99])
    return (
        f"{throughput(replies):,.0f} new tokens/s; median and 99th percentile in ms: "
        f"to the first token {first[0]:,.1f}, {first[1]:,.1f}; between tokens {between[0]:,.1f}, {between[1]:,.1f}"
    )
