"""Continuous batching: any number of requests share a fixed number of rows. It sees no text and no tensors."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mamba_rt.engine.cache import Slot
from mamba_rt.engine.decoder import Decoder, Drawn
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.request import Request
from mamba_rt.engine.runner import PrefillSequence, Room, Runner
from mamba_rt.nn.lm import LanguageModel


class Scheduler:
    def __init__(self, model: LanguageModel, room: Room) -> None:
        self.room, self.runner = room, Runner(model, room)
        self.decoder = Decoder(self.runner)
        self._slots: dict[int, Slot] = {}  # by row

    def run(
        self, requests: Sequence[Request], meter: Meter | None = None
    ) -> Iterator[tuple[int, list[int], list[float]]]:
        """Yields a request's index, its next few ids and their log-probabilities, until all have finished.

        A GPU is always one launch ahead of what is yielded, so it does not wait for the host.
        """
        for row in list(self._slots):  # of a run that was left early
            self._release(row)
        rows, positions = self.room.sequences, self.decoder.positions
        launches_ahead = 1 if self.runner.ops.traits.asynchronous else 0
        waiting = deque(index for index, request in enumerate(requests) if request.sampling.max_new_tokens)
        running: dict[int, int] = {}  # row -> request
        in_flight: deque[tuple[Callable[[], Drawn], dict[int, int]]] = deque()
        ends = np.zeros(rows, np.int64)
        while waiting or running or in_flight:
            if waiting and len(running) < rows:
                free = [row for row in range(rows) if row not in running][: len(waiting)]
                newcomers = sorted((waiting.popleft() for _ in free), key=lambda index: -len(requests[index].prompt))
                self._admit(free, [requests[index] for index in newcomers], meter)
                running |= dict(zip(free, newcomers, strict=True))
                ends[free] = [requests[index].end for index in newcomers]
            if running:
                in_flight.append((self.decoder.start((ends - positions)[positions >= 0].min(), meter), dict(running)))
            if len(in_flight) > launches_ahead or not running:
                wait, owners = in_flight.popleft()
                tokens, logprobs = wait()
                for row, index in owners.items():
                    if not requests[index].finished:
                        yield index, tokens[row], logprobs[row]
            over = (positions == ends).tolist()
            for row in [row for row, index in running.items() if over[row] or requests[index].finished]:
                del running[row]
                self._release(row)

    def _admit(self, rows: list[int], requests: list[Request], meter: Meter | None) -> None:
        """Reads all but the last token of each prompt. The longest comes first."""
        slots = [self.runner.open(request.memory, request.end) for request in requests]
        self._slots.update(zip(rows, slots, strict=True))
        prompts = [PrefillSequence(request.prompt[:-1], request.memory) for request in requests]
        for group in self.runner.groups(prompts):
            self.runner.read(prompts[group], slots[group], meter)
        self.decoder.admit(rows, requests, slots)

    def _release(self, row: int) -> None:
        self.runner.cache.free(self._slots.pop(row))
        self.decoder.release(row)
