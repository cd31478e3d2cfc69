"""Continuous batching: any number of requests share a fixed set of slots. It sees token ids, never text."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from mamba_rt.models.lm import LanguageModel
from mamba_rt.models.stack import Pass
from mamba_rt.ops.runtime import Batch, Carry
from mamba_rt.schema import Natural, NotNegative, Positive, Rule, Seed, Share

CHUNK = 64  # prompts are read in whole chunks of the scan, so how they are cut changes no bit
PREFILL_TOKENS = 8192  # in one pass
PREFILL_ROWS = 16


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: Natural = 16
    temperature: NotNegative = 1.0  # 0 is greedy
    top_k: Natural = 0  # 0 is off
    top_p: Share = 1.0
    min_p: Annotated[float, Rule("from 0 to 1", lambda value: 0 <= value <= 1)] = 0.0
    repetition_penalty: Positive = 1.0
    seed: Seed = 0
    stop_ids: tuple[Natural, ...] = ()  # end the request, and are not part of its output


@dataclass(eq=False)
class Request:
    prompt: np.ndarray  # at least one id
    sampling: Sampling
    produced: int = 0
    finished: bool = False  # the caller may set this too


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class Engine:
    """Decodes `slots` sequences at a time, each of up to `capacity` tokens, counting the steps that overshoot."""

    def __init__(self, model: LanguageModel, slots: int, capacity: int) -> None:
        self.model, self.ops, self.slots, self.capacity = model, model.ops, slots, capacity
        ops, width = model.ops, sum(model.stack.state_widths(capacity))
        self.burst, self.lead = pace(model)
        self.state = ops.zeros((slots, width), ops.wide)
        self.tokens = ops.zeros((self.burst, slots), np.int32)  # each step reads the row before its own, in a ring
        self.positions = ops.zeros((slots,), np.int32)
        self.seen = ops.zeros((slots, model.config.vocab_size), np.uint8)
        self.settings = ops.zeros((slots, 5), np.float32)
        self.seeds = ops.zeros((slots,), np.uint64)
        self.prompt_state = ops.zeros((min(slots, PREFILL_ROWS), width), ops.wide)
        self.busy = False
        self.decode = ops.compile(self._decode)
        self._reader = functools.cache(self._make_reader)
        ops.reserve("generate fewer sequences at a time, or use a 16-bit dtype")

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, int]]:
        """Yields (a request's index, its next token) until every request has finished."""
        self.busy = True
        try:
            yield from self._run(requests)
        finally:
            self.busy = False

    def _run(self, requests: Sequence[Request]) -> Iterator[tuple[int, int]]:
        waiting = deque(index for index, request in enumerate(requests) if request.sampling.max_new_tokens)
        owners: dict[int, int] = {}  # slot -> request
        wanted: dict[int, int] = {}  # slot -> steps still to launch
        in_flight: deque[tuple[Callable[[], np.ndarray], dict[int, int]]] = deque()
        self.ops.write(self.positions, np.full(self.slots, -1))
        while waiting or owners or in_flight:
            free = [slot for slot in range(self.slots) if slot not in owners][: len(waiting)]
            for slot in free:
                owners[slot] = waiting.popleft()
                wanted[slot] = requests[owners[slot]].sampling.max_new_tokens
            self._admit([(slot, requests[owners[slot]]) for slot in free])
            if owners:
                self.decode()
                in_flight.append((self.ops.fetch(self.tokens), dict(owners)))
            if len(in_flight) > self.lead or not owners:
                arrived, then = in_flight.popleft()
                yield from _deliver(arrived().tolist(), then, requests)
            for slot in list(owners):
                wanted[slot] -= self.burst
                if wanted[slot] <= 0 or requests[owners[slot]].finished:
                    del owners[slot]
                    self.ops.write(self.positions[slot : slot + 1], np.array([-1]))

    def _decode(self) -> None:
        run = Pass(Batch(self.positions.reshape(self.slots, 1)), Carry(self.state, self.state), capacity=self.capacity)
        for step in range(self.burst):
            logits = self.model.logits(self.tokens[step - 1], run)[:, : self.model.config.vocab_size]
            self.ops.sample(self.tokens[step], self.positions, self.seen, logits, self.settings, self.seeds)

    def _admit(self, newcomers: list[tuple[int, Request]]) -> None:
        """Reads all but the last token of each prompt; that one is the first decode step's input."""
        longer = sorted((pair for pair in newcomers if len(pair[1].prompt) > 1), key=lambda pair: len(pair[1].prompt))
        for first in range(0, len(longer), PREFILL_ROWS):
            group = longer[first : first + PREFILL_ROWS]
            self._prefill([request.prompt[:-1] for _, request in group])
            for row, (slot, _) in enumerate(group):
                self.ops.copy(self.state[slot], self.prompt_state[row])
        for slot, request in newcomers:
            own, how = slice(slot, slot + 1), request.sampling
            self.ops.write(self.tokens[-1][own], request.prompt[-1:])
            self.ops.write(self.positions[own], np.array([len(request.prompt) - 1]))
            self.ops.write(self.seeds[own], np.array([how.seed], np.uint64))
            self.ops.write(
                self.settings[own], np.array([how.temperature, how.top_k, how.top_p, how.min_p, how.repetition_penalty])
            )
            if how.repetition_penalty != 1:
                self.ops.write(self.seen[own], np.bincount(request.prompt, minlength=self.seen.shape[1]) > 0)

    def _prefill(self, prompts: list[np.ndarray]) -> None:
        rows, longest, done = min(power_of_two(len(prompts)), self.slots), max(map(len, prompts)), 0
        while done < longest:
            length = min(max(CHUNK, power_of_two(longest - done)), power_of_two(PREFILL_TOKENS // rows))
            tokens, positions = np.zeros((rows, length), np.int32), np.full((rows, length), -1, np.int32)
            for row, prompt in enumerate(prompts):
                piece = prompt[done : done + length]
                tokens[row, : len(piece)], positions[row, : len(piece)] = piece, done + np.arange(len(piece))
            self._reader(rows, length)(np.stack([tokens, positions]))
            done += length

    def _make_reader(self, rows: int, length: int) -> Callable[[np.ndarray], None]:
        inputs, state = self.ops.zeros((2, rows * length), np.int32), self.prompt_state[:rows]
        run = Pass(Batch(inputs[1].reshape(rows, length)), Carry(state, state), capacity=self.capacity)
        program = self.ops.compile(lambda: self.model.features(inputs[0], run))

        def read(tokens_and_positions: np.ndarray) -> None:
            self.ops.write(inputs, tokens_and_positions)
            program()

        return read


def pace(model: LanguageModel) -> tuple[int, int]:
    """Steps for each visit to the host, and the visits that the device may be ahead by."""
    return (4, 1) if model.ops.asynchronous else (1, 0)


def _deliver(steps: list[list[int]], owners: dict[int, int], requests: Sequence[Request]) -> Iterator[tuple[int, int]]:
    for tokens in steps:
        for slot, index in owners.items():
            request = requests[index]
            request.finished |= tokens[slot] in request.sampling.stop_ids
            if not request.finished:
                request.produced += 1
                request.finished = request.produced == request.sampling.max_new_tokens
                yield index, tokens[slot]
