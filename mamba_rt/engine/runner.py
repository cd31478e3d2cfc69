"""A cache and the prefill programs over it. Sequences are read in pieces, so activations do not grow with them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mamba_rt.backends.interface.inputs import Field, Inputs
from mamba_rt.backends.interface.runtime import PAGE, Batch, Mode, Tensor
from mamba_rt.engine.cache import Cache, Slot
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.state import SequenceState
from mamba_rt.nn.blocks import ForwardContext
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.utils.sizes import power_of_two, round_up

MAX_ROWS = 16  # in one pass of prefill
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


class Room(NamedTuple):
    """The size of a runner."""

    sequences: int  # at a time
    capacity: int  # tokens in the longest, or 0 if states do not grow
    pages: int  # for all of them together
    continues: bool  # whether any goes on from a saved state, which then waits in a slot of its own

    @staticmethod
    def full(sequences: int, capacity: int, continues: bool = False) -> "Room":
        """With pages for every sequence to reach the capacity."""
        return Room(sequences, capacity, sequences * capacity // PAGE, continues)

    def holds(self, other: "Room") -> bool:
        return self.capacity == other.capacity and all(own >= its for own, its in zip(self, other, strict=True))


Wanted = Literal["state", "scores", "logits"]  # of a pass


class Runner:
    def __init__(self, model: LanguageModel, room: Room) -> None:
        self.model, self.ops, self.room = model, model.ops, room
        self.table_width = max(1, room.capacity // PAGE)
        slots, pages = room.sequences, room.pages
        if room.continues:
            slots, pages = slots + 1, pages + self.table_width
        self.cache = Cache(self.ops, model.stack.layout, slots, pages)
        self._programs: dict[tuple[int, int, bool, Wanted], tuple[Inputs, Callable[[], Tensor]]] = {}
        self._prefix: tuple[SequenceState, Slot] | None = (
            None  # the last saved state, so that its forks cost one upload
        )

    def open(self, memory: SequenceState | None, end: int) -> Slot:
        """A slot for a sequence of `end` tokens, the first of which are those of `memory`."""
        if memory is None:
            slot = self.cache.allocate()
        else:
            if self._prefix and self._prefix[0] is not memory:
                self.cache.free(self._prefix[1])
                self._prefix = None
            self._prefix = self._prefix or (memory, self.cache.load(memory))
            slot = self.cache.allocate(self._prefix[1], memory.length)
        self.cache.grow(slot, end)
        return slot

    @contextlib.contextmanager
    def holding(self, sequences: Sequence[PrefillSequence]) -> Iterator[list[Slot]]:
        """Slots for the sequences. New ones are cleared, so that an exported state holds nothing stale."""
        with contextlib.ExitStack() as stack:
            slots = []
            for sequence in sequences:
                slots.append(self.open(sequence.memory, sequence.end))
                stack.callback(self.cache.free, slots[-1])
                if sequence.memory is None:
                    self.ops.clear(self.cache.states[slots[-1].index])
            yield slots

    def place_fields(self, rows: int) -> dict[str, Field]:
        """The inputs that say where a batch's sequences lie in the cache."""
        return {"slots": ((rows,), np.int32), "page_table": ((rows, self.table_width), np.int32)}

    def groups(self, sequences: Sequence[PrefillSequence]) -> Iterator[slice]:
        """Cuts sequences, which come longest first, into groups that one `read` takes with little padding."""
        lengths, first = [round_up(len(sequence.ids), PAGE) for sequence in sequences], 0
        while first < len(lengths):
            rows = power_of_two(min(len(lengths) - first, self.room.sequences, MAX_ROWS) + 1) // 2
            while rows * lengths[first] > max(self.ops.traits.cheap_tokens, 1.5 * sum(lengths[first : first + rows])):
                rows //= 2
            yield slice(first, first + rows)
            first += rows

    def read(self, sequences: Sequence[PrefillSequence], slots: Sequence[Slot], meter: Meter | None = None) -> None:
        for _ in self._passes(sequences, slots, meter, "state"):
            pass

    def score(
        self, sequences: Sequence[PrefillSequence], slots: Sequence[Slot], meter: Meter | None = None
    ) -> list[Scores]:
        fetched = [list(map(self.ops.fetch, pair)) for pair in self._passes(sequences, slots, meter, "scores")]
        likeliest, logprobs = (
            np.hstack([piece().reshape(len(slots), -1) for piece in pieces]) for pieces in zip(*fetched, strict=True)
        )
        return [
            Scores(logprobs[row, : len(sequence.ids)], likeliest[row, : len(sequence.ids)] == sequence.targets)
            for row, sequence in enumerate(sequences)
        ]

    def logits(self, sequences: Sequence[PrefillSequence], slots: Sequence[Slot]) -> np.ndarray:
        """For sequences of one length, in one pass."""
        inputs, program = self._program(len(slots), len(sequences[0].ids), False, "logits")
        _upload(inputs, sequences, slots, 0)
        return self.ops.read(program())

    def _passes(
        self, sequences: Sequence[PrefillSequence], slots: Sequence[Slot], meter: Meter | None, wanted: Wanted
    ) -> Iterator[Tensor]:
        ops, rows = self.ops, len(sequences)
        longest, done = max(len(sequence.ids) for sequence in sequences), 0
        aligned = all(sequence.start % PAGE == 0 for sequence in sequences)
        while done < longest:
            length = min(_piece(longest - done), ops.traits.prefill_tokens // rows)
            inputs, program = self._program(rows, length, aligned, wanted, meter)
            _upload(inputs, sequences, slots, done)
            yield meter.call(ops, program) if meter else program()
            if meter:
                meter.count_read(ops, int(np.count_nonzero(inputs.host["positions"] >= 0)), inputs["slots"])
            done += length

    def _program(
        self, rows: int, length: int, aligned: bool, wanted: Wanted, meter: Meter | None = None
    ) -> tuple[Inputs, Callable[[], Tensor]]:
        if (kind := (rows, length, aligned, wanted)) not in self._programs:
            self._programs[kind] = self._compile(*kind)
            if meter:
                meter.resume()
        return self._programs[kind]

    def _compile(self, rows: int, length: int, aligned: bool, wanted: Wanted) -> tuple[Inputs, Callable[[], Tensor]]:
        ops, model, tokens = self.ops, self.model, rows * length
        names = ["tokens", "positions", "targets"] if wanted == "scores" else ["tokens", "positions"]
        inputs = Inputs(ops, **self.place_fields(rows), **dict.fromkeys(names, ((rows, length), np.int32)))
        mode: Mode = "decode" if length == 1 else "prefill"
        batch = Batch(
            inputs["positions"], mode, slots=inputs["slots"], page_table=inputs["page_table"], aligned=aligned
        )

        def function() -> Tensor:
            features = model.features(inputs["tokens"].reshape(tokens), ForwardContext(batch, self.cache.layers))
            if wanted != "scores":
                return model.read_out(features) if wanted == "logits" else None
            likeliest, logprobs = ops.empty((tokens,), np.int32), ops.empty((tokens,), ops.wide)
            for first in range(0, tokens, SCORE_BLOCK):
                block = slice(first, first + SCORE_BLOCK)
                targets = inputs["targets"].reshape(tokens)[block]
                ops.score(likeliest[block], logprobs[block], model.read_out(features[block]), targets)
            return likeliest, logprobs

        program = ops.compile(function)
        ops.reserve(
            "pass fewer tokens at a time"
            if wanted == "logits"
            else "take fewer sequences at a time, or use a 16-bit dtype"
        )
        return inputs, program


def set_place(inputs: Inputs, row: int, slot: Slot) -> None:
    """Sets a row of the `place_fields` on the host."""
    inputs.host["slots"][row] = slot.index
    inputs.host["page_table"][row, : len(slot.pages)] = slot.pages


def _piece(remaining: int) -> int:
    """A power of two, so that few programs serve all lengths, and at most a quarter padding."""
    needed = round_up(remaining, PAGE)
    length = power_of_two(needed)
    return length if 4 * needed >= 3 * length else length // 2


def _upload(inputs: Inputs, sequences: Sequence[PrefillSequence], slots: Sequence[Slot], done: int) -> None:
    """The next piece of each sequence, after `done` of its ids."""
    host, piece = inputs.host, slice(done, done + inputs["tokens"].shape[1])
    host["tokens"][...], host["positions"][...] = 0, -1
    for row, (sequence, slot) in enumerate(zip(sequences, slots, strict=True)):
        set_place(inputs, row, slot)
        ids = sequence.ids[piece]
        host["tokens"][row, : len(ids)] = ids
        host["positions"][row, : len(ids)] = sequence.start + done + np.arange(len(ids))
        if sequence.targets is not None:
            host["targets"][row, : len(ids)] = sequence.targets[piece]
    inputs.upload()
