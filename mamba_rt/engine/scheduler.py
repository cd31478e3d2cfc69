"""Continuous batching: any number of requests share a fixed set of slots. It sees token ids, never text."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.backends.interface.sampling import Settings
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.request import Request
from mamba_rt.engine.runner import PrefillSequence, Reader
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.nn.stack import ForwardContext

SHALLOW = 32  # a stack of up to so many blocks steps so fast that it takes longer bursts
SETTINGS = len(Settings._fields)


class Scheduler:
    """Decodes `slots` sequences at a time, each of up to `capacity` tokens. `decode` runs `decode_steps` steps."""

    def __init__(self, model: LanguageModel, slots: int, capacity: int) -> None:
        self.model, self.ops, self.slots, self.capacity = model, model.ops, slots, capacity
        ops = model.ops
        self.decode_steps = 1 if not ops.asynchronous else 8 if len(model.stack.blocks) <= SHALLOW else 4
        self.reader = Reader(model, slots, capacity)
        self.state = ops.zeros((slots, self.reader.state.shape[1]), ops.wide)
        self.seen = ops.zeros((slots, model.config.vocab_size), np.uint8)
        # A row for each step: the slots' tokens, then their log-probabilities. A program ends on the last row.
        self.drawn = ops.zeros((self.decode_steps, 2 * slots), np.int32)
        # All that the host can work out for itself lies in one buffer, so that it takes one copy.
        self.controls = ops.zeros(((3 + SETTINGS) * slots,), np.int32)
        self.decode = ops.compile(functools.partial(self._decode, self.decode_steps))
        self.step = ops.compile(functools.partial(self._decode, 1))
        ops.reserve("generate fewer sequences at a time, or use a 16-bit dtype")

    def run(
        self, requests: Sequence[Request], meter: Meter | None = None
    ) -> Iterator[tuple[int, list[int], list[float]]]:
        """Yields a request's index, its next few ids and their log-probabilities, until all have finished.

        A GPU is always one launch ahead of what is yielded, so it does not wait for the host.
        """
        waiting = deque(index for index, request in enumerate(requests) if request.sampling.max_new_tokens)
        owners: dict[int, int] = {}  # slot -> request
        in_flight: deque[tuple[Callable[[], np.ndarray], int, dict[int, int]]] = deque()
        controls = np.zeros(self.controls.shape, np.int32)
        positions, ends = self._parts(controls)[2], np.zeros(self.slots, np.int64)
        positions[:] = -1
        changed = True
        while waiting or owners or in_flight:
            if waiting and len(owners) < self.slots:
                free = [slot for slot in range(self.slots) if slot not in owners][: len(waiting)]
                newcomers = sorted((waiting.popleft() for _ in free), key=lambda index: -len(requests[index].prompt))
                self._admit(free, [requests[index] for index in newcomers], controls, meter)
                owners |= dict(zip(free, newcomers, strict=True))
                ends[free] = [requests[index].end for index in newcomers]
            if owners:
                if changed:
                    self.ops.write(self.controls, controls)
                running = positions >= 0
                steps = self.decode_steps if (ends - positions)[running].min() >= self.decode_steps else 1
                program = self.decode if steps > 1 else self.step
                meter.call(self.ops, program) if meter else program()
                positions[running] += steps
                in_flight.append((self.ops.fetch(self.drawn), steps, dict(owners)))
            if len(in_flight) > self.ops.asynchronous or not owners:
                yield from self._deliver(*in_flight.popleft(), requests)
            over = (positions == ends).tolist()
            leaving = [slot for slot, index in owners.items() if over[slot] or requests[index].finished]
            for slot in leaving:
                del owners[slot]
                positions[slot] = -1
            changed = bool(leaving)

    def _parts(self, controls: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Seeds, settings and positions."""
        seeds, settings = controls[: 2 * self.slots], controls[2 * self.slots : -self.slots]
        return seeds.view(np.uint64), settings.view(np.float32).reshape(self.slots, SETTINGS), controls[-self.slots :]

    def _decode(self, steps: int) -> None:
        (seeds, settings, positions), slots = self._parts(self.controls), self.slots
        tokens = self.drawn[-1][:slots]
        for row in range(-steps, 0):
            batch = Batch(positions.reshape(slots, 1), decode_steps=(steps + row, steps))
            logits = self.model.logits(
                tokens, ForwardContext(batch, Carry(self.state, self.state), capacity=self.capacity)
            )
            tokens, logprobs = self.drawn[row][:slots], self.drawn[row][slots:].view(np.float32)
            self.ops.sample(tokens, logprobs, positions, self.seen, logits, settings, seeds)

    def _admit(self, slots: list[int], requests: list[Request], controls: np.ndarray, meter: Meter | None) -> None:
        """Reads all but the last token of each prompt. The longest comes first."""
        ops, reader = self.ops, self.reader
        passages = [PrefillSequence(request.prompt[:-1], request.memory) for request in requests]
        for group in reader.groups(passages):
            if any(passage.end for passage in passages[group]):
                reader.read(passages[group], meter)
                for source, target in _runs(slots[group]):
                    ops.copy(self.state[target], reader.state[source])
        last_tokens = np.array([request.prompt[-1] for request in requests])
        for source, target in _runs(slots):
            ops.write(self.drawn[-1][target], last_tokens[source])

        seeds, settings, positions = self._parts(controls)
        seeds[slots] = np.array([request.seed for request in requests], np.uint64)
        positions[slots] = [request.first_position for request in requests]
        wanted = np.array(
            [[getattr(request.sampling, name) for name in Settings._fields] for request in requests], float
        )
        settings[slots] = np.where(wanted > 0, wanted.clip(1e-30, 1e30), 0)  # all stay finite in f32
        for slot, request in zip(slots, requests, strict=True):
            if request.sampling.repetition_penalty != 1:
                seen = np.zeros(self.seen.shape[1], np.uint8)
                seen[request.prompt[request.prompt < len(seen)]] = 1
                ops.write(self.seen[slot], seen)

    def _deliver(
        self, arrived: Callable[[], np.ndarray], steps: int, owners: dict[int, int], requests: Sequence[Request]
    ) -> Iterator[tuple[int, list[int], list[float]]]:
        drawn = arrived()[-steps:].T
        tokens, logprobs = drawn[: self.slots].tolist(), drawn[self.slots :].view(np.float32).tolist()
        for slot, index in owners.items():
            if not requests[index].finished:
                yield index, tokens[slot], logprobs[slot]


def _runs(slots: list[int]) -> Iterator[tuple[slice, slice]]:
    """Each stretch of neighbouring slots: where it lies in the list, and the slots themselves."""
    for offset, stretch in itertools.groupby(range(len(slots)), key=lambda place: slots[place] - place):
        places = list(stretch)
        yield slice(places[0], places[-1] + 1), slice(places[0] + offset, places[-1] + offset + 1)
