"""Reads sequences of any lengths, a few at a time and in pieces, so that memory does not depend on their lengths."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.state import SequenceState
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.nn.stack import ForwardContext
from mamba_rt.utils.sizes import power_of_two, round_up

CHUNK = 64  # pieces are whole chunks of the scan, so how a sequence is cut changes no bit
MAX_ROWS = 16
GPU_TOKENS, CPU_TOKENS = 16384, 1024  # in one pass
SMALL_PASS = 1024  # tokens that cost a GPU little more than one does
SCORE_BLOCK = 1024  # tokens whose logits exist at one time


@dataclass(frozen=True, eq=False)
class PrefillSequence:
    ids: np.ndarray
    memory: SequenceState | None = None  # of what came before
    targets: np.ndarray | None = None  # one for each id, to be scored

    @property
    def start(self) -> int:
        return self.memory.length if self.memory else 0

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Scores(NamedTuple):
    logprobs: np.ndarray
    greedy: np.ndarray  # whether each target is the likeliest token


class Reader:
    """Reading leaves each passage's state in its row of `state`."""

    def __init__(self, model: LanguageModel, rows: int, capacity: int) -> None:
        self.model, self.ops, self.capacity = model, model.ops, capacity
        self.widths = model.stack.state_widths(capacity)
        self.state = self.ops.zeros((min(rows, MAX_ROWS), sum(self.widths)), self.ops.wide)
        self._programs: dict[tuple[int, int, bool, bool], tuple[Tensor, Callable[[], Tensor]]] = {}
        self._kept: tuple[SequenceState | None, Tensor] = (
            None,
            None,
        )  # the last memory, so that its forks cost one upload

    def groups(self, passages: Sequence[PrefillSequence]) -> Iterator[slice]:
        """Cuts passages, which come longest first, into groups that one `read` takes with little padding."""
        lengths, first = [round_up(len(passage.ids), CHUNK) for passage in passages], 0
        cheap = SMALL_PASS if self.ops.asynchronous else 0
        while first < len(lengths):
            rows = power_of_two(min(len(lengths) - first, self.state.shape[0]) + 1) // 2
            while rows * lengths[first] > max(cheap, 1.5 * sum(lengths[first : first + rows])):
                rows //= 2
            yield slice(first, first + rows)
            first += rows

    def read(self, passages: Sequence[PrefillSequence], meter: Meter | None = None) -> None:
        for _ in self._passes(passages, meter, scoring=False):
            pass

    def score(self, passages: Sequence[PrefillSequence], meter: Meter | None = None) -> list[Scores]:
        fetched = [list(map(self.ops.fetch, pair)) for pair in self._passes(passages, meter, scoring=True)]
        likeliest, logprobs = (
            np.hstack([piece().reshape(len(passages), -1) for piece in pieces]) for pieces in zip(*fetched, strict=True)
        )
        return [
            Scores(logprobs[row, : len(passage.ids)], likeliest[row, : len(passage.ids)] == passage.targets)
            for row, passage in enumerate(passages)
        ]

    def _passes(self, passages: Sequence[PrefillSequence], meter: Meter | None, scoring: bool) -> Iterator[Tensor]:
        ops, rows = self.ops, len(passages)
        for row, passage in enumerate(passages):
            if passage.memory:
                self._recall(row, passage.memory)
        longest, done = max(len(passage.ids) for passage in passages), 0
        aligned = all(passage.start % CHUNK == 0 for passage in passages)
        while done < longest:
            length = min(_piece(longest - done), (GPU_TOKENS if ops.asynchronous else CPU_TOKENS) // rows)
            if (kind := (rows, length, aligned, scoring)) not in self._programs:
                self._programs[kind] = self._compile(*kind)
                if meter:
                    meter.resume()
            inputs, program = self._programs[kind]
            packed = _pack(passages, done, length, scoring)
            ops.write(inputs, packed)
            yield meter.call(ops, program) if meter else program()
            if meter:
                meter.count_read(ops, int(np.count_nonzero(packed[1] >= 0)), self.state[0][:1])
            done += length

    def _recall(self, row: int, memory: SequenceState) -> None:
        last, kept = self._kept
        if kept is None:
            kept = self.ops.zeros(self.state.shape[1:], self.ops.wide)
            self.ops.reserve("take fewer sequences at a time")
        if memory is not last:
            self.ops.write(kept, memory.row(self.widths))
        self._kept = memory, kept
        self.ops.copy(self.state[row], kept)

    def _compile(self, rows: int, length: int, aligned: bool, scoring: bool) -> tuple[Tensor, Callable[[], Tensor]]:
        ops, model, state = self.ops, self.model, self.state[:rows]
        inputs = ops.zeros((2 + scoring, rows * length), np.int32)
        batch = Batch(inputs[1].reshape(rows, length), aligned=aligned)
        run = ForwardContext(batch, Carry(state, state), capacity=self.capacity)

        def function() -> Tensor:
            features = model.features(inputs[0], run)
            if not scoring:
                return None
            likeliest, logprobs = ops.empty((rows * length,), np.int32), ops.empty((rows * length,), ops.wide)
            for first in range(0, rows * length, SCORE_BLOCK):
                block = slice(first, first + SCORE_BLOCK)
                logits = ops.linear(features[block], model.head, wide=True)
                ops.score(likeliest[block], logprobs[block], logits, inputs[2][block])
            return likeliest, logprobs

        program = ops.compile(function)
        ops.reserve("take fewer sequences at a time, or use a 16-bit dtype")
        return inputs, program


def _piece(remaining: int) -> int:
    """A power of two, so that few programs serve all lengths, and at most a quarter padding."""
    needed = round_up(remaining, CHUNK)
    length = power_of_two(needed)
    return length if 4 * needed >= 3 * length else length // 2


def _pack(passages: Sequence[PrefillSequence], done: int, length: int, scoring: bool) -> np.ndarray:
    """The tokens, the positions and maybe the targets of one pass."""
    packed = np.zeros((2 + scoring, len(passages), length), np.int32)
    packed[1] = -1
    for row, passage in enumerate(passages):
        ids = passage.ids[done : done + length]
        packed[0, row, : len(ids)] = ids
        packed[1, row, : len(ids)] = passage.start + done + np.arange(len(ids))
        if passage.targets is not None:
            packed[2, row, : len(ids)] = passage.targets[done : done + length]
    return packed
