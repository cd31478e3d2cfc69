"""Generating, reading and scoring for one network, with the programs that it keeps from call to call."""

import contextlib
import functools
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.checkpoint.tokenizer import Tokenizer, with_bos
from mamba_rt.engine.cache import Slot
from mamba_rt.engine.fingerprint import Fingerprints, WeightHasher
from mamba_rt.engine.loop import Loop
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.output import NOT_FINITE, Output, OutputStream
from mamba_rt.engine.passes import Reading
from mamba_rt.engine.request import Request, SamplingParams, token_ids
from mamba_rt.engine.runner import PrefillSequence, Room, Runner, Scores
from mamba_rt.engine.state import SequenceState, State
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import ceil_div, power_of_two, round_up

BATCH_SIZE = 64  # sequences decoded at a time, unless the caller says otherwise
READ_TOGETHER = 16  # sequences, by `read` and `score`
KEPT_LOOPS, KEPT_SHAPES = 2, 4
LONGEST = 2**31 - 1  # positions are int32


class Inference:
    def __init__(self, network: LanguageModel, tokenizer: Callable[[], Tokenizer | None], hasher: WeightHasher) -> None:
        self.network, self.ops, self.config = network, network.ops, network.config
        self.find_tokenizer, self._hasher = functools.cache(tokenizer), hasher
        self.adds_bos = True
        self._layout = network.stack.layout
        self.loops: weakref.WeakSet[Loop] = weakref.WeakSet()  # all that run on these weights
        self.idle_loops: list[Loop] = []  # of earlier calls; the newest last
        self._reader: Runner | None = None
        self._forward_runner = functools.lru_cache(KEPT_SHAPES)(lambda room, length: Runner(network, room))

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        return self._hasher.fingerprints(self.config)

    def weights_changed(self) -> None:
        self._hasher.forget()
        vars(self).pop("fingerprints", None)
        for loop in self.loops:
            loop.forget()

    @property
    def tokenizer(self) -> Tokenizer:
        if (found := self.find_tokenizer()) is None:
            raise MambaError("the model has no tokenizer, so it takes no text: name one, such as 'bytes'")
        return found

    def capacity(self, tokens: int) -> int:
        """Room for that many tokens, in few enough sizes that programs are reused."""
        if tokens > LONGEST:
            raise MambaError(f"a sequence can have up to {LONGEST:,} tokens, not {tokens:,}")
        return max(PAGE, power_of_two(tokens)) if self._layout.grows else 0

    @property
    def bos(self) -> int | None:
        """The id that is put before a text, if any."""
        return self.tokenizer.bos if self.adds_bos else None

    def ids(self, sequence: Any, name: str, opens: bool = False) -> np.ndarray:
        """Of a text or a list of ids. A text that `opens` a sequence gets the BOS, and ids never do."""
        ids = sequence
        if isinstance(sequence, str):
            ids = with_bos(self.tokenizer.encode(sequence), self.bos if opens else None)
        return token_ids(ids, name, 1, self.config.padded_vocab_size)

    def memories(self, state: State | None, count: int) -> Sequence[SequenceState | None]:
        if state is None:
            return [None] * count
        if not isinstance(state, State):
            raise MambaError(f"'state' must be a State, not {type(state).__name__}")
        if state._fingerprint not in self.fingerprints:
            raise MambaError("the state comes from another model")
        if len(state) != count:
            raise MambaError(f"the state holds {len(state)} sequences, and {count} were given; fork it or index it")
        for memory in set(state._memories):
            widths = self._layout.widths(max(0, memory.length), compact=True)
            fits = (block.ndim == 1 and len(block) >= width for block, width in zip(memory.blocks, widths, strict=True))
            if memory.length < 0 or len(memory.blocks) != len(widths) or not all(fits):
                raise MambaError("the state is damaged: its sizes are not this model's")
        return state._memories

    def request(self, prompt: Any, name: str, sampling: SamplingParams, memory: SequenceState | None) -> Request:
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        request = Request(self.ids(prompt, name, opens=memory is None), sampling, seed, memory)
        if sampling.stop_ids:
            token_ids(sampling.stop_ids, "'stop_ids'", 1, self.config.padded_vocab_size)
        if sampling.logit_bias:
            token_ids(list(sampling.logit_bias), "'logit_bias'", 1, self.config.vocab_size)
        self.capacity(request.end)
        return request

    def output_stream(self, request_id: int, request: Request, as_text: bool) -> OutputStream:
        return OutputStream(request_id, request, self.tokenizer if as_text or request.sampling.stop else None)

    def stream(
        self, requests: Sequence[Request], as_text: Sequence[bool], batch_size: int, meter: Meter | None = None
    ) -> Iterator[Output]:
        """A request's id is its index."""
        streams = list(map(self.output_stream, range(len(requests)), requests, as_text))
        return self._outputs(streams, batch_size, meter)

    def _outputs(self, streams: Sequence[OutputStream], batch_size: int, meter: Meter | None) -> Iterator[Output]:
        yield from (each.take([], []) for each in streams if not each.request.sampling.max_new_tokens)
        if not (streams := [each for each in streams if each.request.sampling.max_new_tokens]):
            return
        rows = min(batch_size, power_of_two(len(streams)), round_up(len(streams), 8))
        loop = self._take_loop(rows, [each.request for each in streams])
        loop.runner.meter = meter
        for each in streams:
            loop.add(each)
        if meter:
            meter.resume()
        with contextlib.suppress(GeneratorExit):
            while loop.busy:
                for output in loop.step():
                    if meter:
                        meter.count_new(len(output.ids))
                    yield output
        loop.clear()
        self.idle_loops.append(loop)  # not after an exception, which may have come in the middle of a step

    def forward(self, sequences: Sequence[PrefillSequence]) -> tuple[np.ndarray, State]:
        """Every token's logits, and the state after them, for sequences of one length."""
        room = self._room(len(sequences), sequences)
        runner = self._forward_runner(Room.full(room.sequences, room.capacity, room.prefixes), len(sequences[0].ids))
        self.ops.reserve("pass fewer tokens at a time")
        with runner.holding(sequences) as slots:
            logits = runner.logits(list(map(_whole, sequences, slots)))
            memories = [runner.cache.export(slot, each.end) for slot, each in zip(slots, sequences, strict=True)]
        return logits, State(self.fingerprints.current, memories)

    def read(self, sequences: Sequence[PrefillSequence], meter: Meter | None = None) -> State:
        memories: dict[PrefillSequence, SequenceState] = {}
        for reader, group in self._groups(sequences, meter):
            with reader.holding(group) as slots:
                reader.read(list(map(_whole, group, slots)))
                memories |= {each: reader.cache.export(slot, each.end) for each, slot in zip(group, slots, strict=True)}
        return State(self.fingerprints.current, [memories[sequence] for sequence in sequences])

    def score(
        self, sequences: Sequence[np.ndarray], memories: Sequence[SequenceState | None], meter: Meter | None = None
    ) -> list[Scores]:
        """Of each token but a sequence's first."""
        ids = {PrefillSequence(each[:-1], memory): each for each, memory in zip(sequences, memories, strict=True)}
        scores: dict[PrefillSequence, Scores] = {}
        for reader, group in self._groups(list(ids), meter):
            with reader.holding(group) as slots:
                pairs = zip(group, slots, strict=True)
                readings = [Reading(ids[each], each.start, slot, each.start, scored=True) for each, slot in pairs]
                scores.update(zip(group, reader.read(readings), strict=True))
        if not all(np.isfinite(each.logprobs).all() for each in scores.values()):
            raise MambaError(NOT_FINITE)
        return [scores[each] for each in ids]

    def _room(self, rows: int, sequences: Sequence[Request | PrefillSequence]) -> Room:
        """Enough for any `rows` of the sequences at a time, and for one of their saved states."""
        ends = sorted(sequence.end for sequence in sequences)
        saved = max((sequence.start for sequence in sequences), default=0)
        capacity = self.capacity(ends[-1])
        pages = sum(ceil_div(end, PAGE) for end in [saved, *ends[-rows:]]) if capacity else 0
        step = max(1, power_of_two(pages) // 8)  # few sizes, so that a similar call finds enough
        return Room(rows, capacity, round_up(pages, step), prefixes=1 if saved else 0)

    def _take_loop(self, rows: int, requests: Sequence[Request]) -> Loop:
        """A loop leaves the idle ones while it runs, so that streams can be open side by side."""
        room = self._room(rows, requests)
        for idle in self.idle_loops:
            if idle.room.sequences == rows and idle.room.holds(room):
                self.idle_loops.remove(idle)
                return idle
        del self.idle_loops[: 1 - KEPT_LOOPS]
        shortest = min(request.end for request in requests)
        while True:
            try:
                return self._new_loop(room)
            except (MambaError, MemoryError):
                if not self.idle_loops and room.pages // 2 * PAGE < shortest:
                    raise
            if self.idle_loops:
                self.idle_loops.clear()
            else:  # with fewer pages, requests take turns, and any that needs more than all of them fails alone
                room = room._replace(pages=room.pages // 2, capacity=min(room.capacity, room.pages // 2 * PAGE))

    def _new_loop(self, room: Room) -> Loop:
        loop = Loop(self.network, room)
        loop.decoder.step()  # claims the memory
        self.loops.add(loop)
        return loop

    def _groups(
        self, sequences: Sequence[PrefillSequence], meter: Meter | None
    ) -> Iterator[tuple[Runner, Sequence[PrefillSequence]]]:
        if not sequences:
            return
        ordered = sorted(sequences, key=lambda sequence: -len(sequence.ids))
        room = self._room(min(len(ordered), READ_TOGETHER), ordered)
        if not (self._reader and self._reader.room.holds(room)):
            self._reader = None
            reader = Runner(self.network, room)
            self.ops.reserve("take fewer or shorter sequences at a time")
            self._reader = reader
        self._reader.meter = meter
        if meter:
            meter.resume()
        for first in range(0, len(ordered), READ_TOGETHER):
            yield self._reader, ordered[first : first + READ_TOGETHER]


def _whole(sequence: PrefillSequence, slot: Slot) -> Reading:
    """For reading every id. One more stands at the end, since a reading leaves out its last."""
    return Reading(np.append(sequence.ids, 0), sequence.start, slot, sequence.start)
