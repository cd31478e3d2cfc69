"""A cache and the prefill programs over it. Sequences are read in pieces, so activations do not grow with them."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mamba_rt.backends.interface.inputs import Field, Inputs
from mamba_rt.backends.interface.runtime import PAGE, Batch, Mode, Tensor
from mamba_rt.backends.interface.sampling import MAX_TOP
from mamba_rt.engine.cache import Cache, Slot
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.passes import Pass, Planner, Reading, Shape
from mamba_rt.engine.prefixes import PrefixCache
from mamba_rt.engine.state import SequenceState
from mamba_rt.nn.blocks import ForwardContext
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.utils.sizes import ceil_div

SCORE_BLOCK = 1024  # tokens whose logits exist at one time


@dataclass(frozen=True, eq=False)
class PrefillSequence:
    ids: np.ndarray
    memory: SequenceState | None = None  # of what came before

    @property
    def start(self) -> int:
        return self.memory.length if self.memory else 0

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Scores(NamedTuple):
    """A row for each token of a sequence but its first."""

    logprobs: np.ndarray
    likeliest: np.ndarray
    top_ids: np.ndarray  # as many as were asked for
    top_logprobs: np.ndarray

    @staticmethod
    def joined(pieces: Sequence[Callable[[], "Scores"]], dtype: np.dtype) -> "Scores":
        if not pieces:
            return Scores(np.zeros(0, dtype), np.zeros(0, np.int32), np.zeros((0, 0), np.int32), np.zeros((0, 0)))
        return Scores(*map(np.concatenate, zip(*(piece() for piece in pieces), strict=True)))


class Room(NamedTuple):
    """The size of a runner."""

    sequences: int  # at a time
    capacity: int  # tokens in the longest, or 0 if states do not grow
    pages: int  # for all of them together
    prefixes: int = 0  # snapshots in the prefix cache

    @staticmethod
    def full(sequences: int, capacity: int, prefixes: int = 0) -> "Room":
        """With pages for every sequence and snapshot to reach the capacity."""
        return Room(sequences, capacity, (sequences + prefixes) * ceil_div(capacity, PAGE), prefixes)

    @property
    def slots(self) -> int:
        """With several sequences, a batch may have rows of padding, which share one more slot."""
        return self.sequences + self.prefixes + (1 if self.sequences > 1 else 0)

    def holds(self, other: "Room") -> bool:
        return self.capacity == other.capacity and all(own >= its for own, its in zip(self, other, strict=True))


class Runner:
    def __init__(self, model: LanguageModel, room: Room, pass_tokens: int | None = None) -> None:
        """A limit on the tokens of a pass marks a runner that will make all its programs, and so wants few."""
        self.model, self.ops, self.room = model, model.ops, room
        traits = self.ops.traits
        self.table_width = max(1, ceil_div(room.capacity, PAGE))
        self.cache = Cache(self.ops, model.stack.layout, room.slots, room.pages)
        self.prefixes = PrefixCache(self.cache, room.prefixes)
        self.padding_slot = room.slots - 1  # lower ones are handed out first, so this one never is
        overhead, scored_rows = max(PAGE, traits.cheap_tokens // 2), 1 if pass_tokens else room.sequences
        self.planner = Planner(
            pass_tokens or traits.prefill_tokens, room.sequences, scored_rows, overhead, traits.shortest_pass
        )
        self.meter: Meter | None = None
        self.programs: dict[Any, tuple[Inputs, Callable[[], Tensor]]] = {}

    @contextlib.contextmanager
    def holding(self, sequences: Sequence[PrefillSequence]) -> Iterator[list[Slot]]:
        """Slots for the sequences. New ones are cleared, so that an exported state holds nothing stale."""
        with contextlib.ExitStack() as stack:
            slots = []
            for sequence in sequences:
                slots.append(self.prefixes.restore(sequence.memory) if sequence.memory else self.cache.allocate())
                stack.callback(self.cache.free, slots[-1])
                self.prefixes.grow(slots[-1], sequence.end)
                if sequence.memory is None:
                    self.ops.clear(self.cache.states[slots[-1].index])
            yield slots

    def place_fields(self, rows: int) -> dict[str, Field]:
        """The inputs that say where a batch's sequences lie in the cache."""
        return {"slots": ((rows,), np.int32), "page_table": ((rows, self.table_width), np.int32)}

    def set_places(self, inputs: Inputs, slots: Sequence[Slot]) -> None:
        """Sets the `place_fields` on the host. The rows after these are padding."""
        inputs.host["slots"][:] = self.padding_slot
        inputs.host["slots"][: len(slots)] = [slot.index for slot in slots]
        for row, slot in zip(inputs.host["page_table"], slots if self.room.capacity else (), strict=False):
            row[: len(slot.pages)] = slot.pages

    def read(self, readings: Sequence[Reading]) -> list[Scores]:
        """Reads the sequences to their ends. Those that are not scored get empty scores."""
        pieces: dict[Reading, list[Callable[[], Scores]]] = {each: [] for each in readings}
        while unfinished := [each for each in readings if each.unread]:
            for reading, scores in self.run(self.planner.plan(unfinished, self.planner.tokens)).items():
                pieces[reading].append(scores)
        return [Scores.joined(own, self.ops.wide) for own in pieces.values()]

    def run(self, work: Pass) -> dict[Reading, Callable[[], Scores]]:
        """Starts a pass, and advances its sequences. Calling a result waits for that piece's scores."""
        inputs, program = self.program(work.shape)
        self._upload(inputs, work.pieces)
        results = self.meter.call(self.ops, program) if self.meter else program()
        for reading, count in work.pieces:
            reading.position += count
        arrivals = [functools.cache(self.ops.fetch(each)) for each in results] if work.shape.scored else []
        if self.meter:
            self.meter.count_read(self.ops, sum(count for _, count in work.pieces), inputs["slots"])

        def scores(row: int, count: int, top: int) -> Scores:
            first = row * work.shape.length
            logprobs, likeliest, top_ids, top_logprobs = (each()[first : first + count] for each in arrivals)
            return Scores(logprobs, likeliest, top_ids[:, :top].copy(), top_logprobs[:, :top].copy())

        pieces = enumerate(work.pieces if arrivals else ())
        return {reading: functools.partial(scores, row, count, reading.top) for row, (reading, count) in pieces}

    def logits(self, readings: Sequence[Reading]) -> np.ndarray:
        """For sequences of one length, in one pass."""
        length = readings[0].unread
        if (kind := ("logits", len(readings), length)) not in self.programs:
            inputs, features = self._features(Shape(len(readings), length, aligned=False))
            self.programs[kind] = inputs, self.ops.compile(lambda: self.model.read_out(features()))
            self.ops.reserve("pass fewer tokens at a time")
        inputs, program = self.programs[kind]
        self._upload(inputs, [(each, length) for each in readings])
        return self.ops.read(program())

    def warm(self, *users: Any) -> None:
        """Runs its own and its users' programs once, so that no request waits for one or finds memory short."""
        if self.ops.traits.asynchronous:
            programs = [program for part in (self, *users) for program in part.all_programs()]
            self.ops.prepare(programs)
            for program in programs:
                program()
            self.ops.read(self.ops.zeros((1,), np.int32))  # waits for them
            gc.collect()  # or all these new objects would soon set off a full collection, while replies wait

    def all_programs(self) -> list[Callable[[], Any]]:
        """For every pass that the planner may choose, with padding for their inputs."""
        if any(self.cache.layout.packings):
            self.ops.clear(self.cache.saved_row)
        for aligned, scored in itertools.product([True, False], repeat=2):
            for shape in self.planner.shapes(aligned, scored):
                self._upload(self.program(shape)[0], [])
        return [program for _, program in self.programs.values()]

    def program(self, shape: Shape) -> tuple[Inputs, Callable[[], Tensor]]:
        if shape not in self.programs:
            inputs, features = self._features(shape)

            def function() -> Tensor:
                found = features()
                return self._score(inputs, found) if shape.scored else None

            program = self.ops.compile(function)
            self.ops.reserve("take fewer sequences at a time, or use a 16-bit dtype")
            self.programs[shape] = inputs, program
            if self.meter:
                self.meter.resume()
        return self.programs[shape]

    def _features(self, shape: Shape) -> tuple[Inputs, Callable[[], Tensor]]:
        """A pass's inputs, and the ops that take them through the stack."""
        rows, length = shape.rows, shape.length
        names = ["tokens", "positions", "targets", "top"] if shape.scored else ["tokens", "positions"]
        inputs = Inputs(self.ops, **self.place_fields(rows), **dict.fromkeys(names, ((rows, length), np.int32)))
        mode: Mode = "decode" if length == 1 else "prefill"
        places = {"slots": inputs["slots"], "page_table": inputs["page_table"]}
        ctx = ForwardContext(Batch(inputs["positions"], mode, **places, aligned=shape.aligned), self.cache.layers)
        return inputs, functools.partial(self.model.features, inputs["tokens"].reshape(rows * length), ctx)

    def _score(self, inputs: Inputs, features: Tensor) -> Scores:
        ops, tokens = self.ops, features.shape[0]
        logprobs, likeliest = ops.empty((tokens,), ops.wide), ops.empty((tokens,), np.int32)
        top_ids, top_logprobs = ops.empty((tokens, MAX_TOP), np.int32), ops.empty((tokens, MAX_TOP), np.float32)
        targets, top = inputs["targets"].reshape(tokens), inputs["top"].reshape(tokens)
        for first in range(0, tokens, SCORE_BLOCK):
            block = slice(first, first + SCORE_BLOCK)
            logits = self.model.read_out(features[block])
            ops.score(likeliest[block], logprobs[block], logits, targets[block])
            ops.top_logprobs(top_ids[block], top_logprobs[block], logits, top[block], self.model.config.vocab_size)
        return Scores(logprobs, likeliest, top_ids, top_logprobs)

    def _upload(self, inputs: Inputs, pieces: Sequence[tuple[Reading, int]]) -> None:
        host = inputs.host
        host["tokens"][...], host["positions"][...] = 0, -1
        self.set_places(inputs, [reading.slot for reading, _ in pieces])
        for row, (reading, count) in enumerate(pieces):
            first = reading.position - reading.start
            host["tokens"][row, :count] = reading.ids[first : first + count]
            host["positions"][row, :count] = np.arange(reading.position, reading.position + count)
            if reading.scored:
                host["targets"][row, :count] = reading.ids[first + 1 : first + count + 1]
                host["top"][row] = reading.top
        inputs.upload()
