"""Generating, reading and scoring for one network, with the programs that it keeps from call to call."""

import functools
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.checkpoint.tokenizer import Tokenizer, with_bos
from mamba_rt.engine.fingerprint import Fingerprints, WeightHasher
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.output import NOT_FINITE, OutputStream, Piece
from mamba_rt.engine.request import Request, SamplingParams, token_ids
from mamba_rt.engine.runner import MAX_ROWS, PrefillSequence, Room, Runner, Scores
from mamba_rt.engine.scheduler import Scheduler
from mamba_rt.engine.state import SequenceState, State
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import ceil_div, power_of_two, round_up

BATCH_SIZE = 64  # sequences decoded at a time, unless the caller says otherwise
KEPT_SCHEDULERS, KEPT_SHAPES = 2, 4
LONGEST = 2**31 - 1  # positions are int32


class Engine:
    def __init__(self, network: LanguageModel, tokenizer: Callable[[], Tokenizer | None], hasher: WeightHasher) -> None:
        self.network, self.ops, self.config = network, network.ops, network.config
        self.find_tokenizer, self._hasher = functools.cache(tokenizer), hasher
        self.adds_bos = True
        self._layout = network.stack.layout
        self._schedulers: list[Scheduler] = []  # the idle ones; the newest last
        self._reader: Runner | None = None
        self._forward_runner = functools.lru_cache(KEPT_SHAPES)(lambda room, length: Runner(network, room))

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        return self._hasher.fingerprints(self.config)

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
        self.capacity(request.end)
        return request

    def stream(
        self, requests: Sequence[Request], as_text: Sequence[bool], batch_size: int, meter: Meter | None = None
    ) -> Iterator[Piece]:
        replies = [
            OutputStream(index, request, self.tokenizer if text or request.sampling.stop else None)
            for index, (request, text) in enumerate(zip(requests, as_text, strict=True))
        ]
        return self._pieces(replies, batch_size, meter)

    def _pieces(self, replies: Sequence[OutputStream], batch_size: int, meter: Meter | None) -> Iterator[Piece]:
        requests = [reply.request for reply in replies]
        yield from (reply.take([], []) for reply in replies if not reply.room)
        if not (count := sum(not request.finished for request in requests)):
            return
        rows = min(batch_size, power_of_two(count), round_up(count, 8))
        scheduler = self._take_scheduler(self._room(rows, requests))
        if meter:
            meter.resume()
        try:
            for index, ids, logprobs in scheduler.run(requests, meter):
                piece = replies[index].take(ids, logprobs)
                if meter:
                    meter.count_new(len(piece.ids))
                yield piece
        except GeneratorExit:
            pass
        self._schedulers.append(scheduler)  # not after an error, which may have left NaN in its cache

    def forward(self, sequences: Sequence[PrefillSequence]) -> tuple[np.ndarray, State]:
        """Every token's logits, and the state after them, for sequences of one length."""
        room = self._room(len(sequences), sequences)
        runner = self._forward_runner(Room.full(room.sequences, room.capacity, room.continues), len(sequences[0].ids))
        self.ops.reserve("pass fewer tokens at a time")
        with runner.holding(sequences) as slots:
            logits = runner.logits(sequences, slots)
            memories = [runner.cache.export(slot, each.end) for slot, each in zip(slots, sequences, strict=True)]
        return logits, State(self.fingerprints.current, memories)

    def read(self, sequences: Sequence[PrefillSequence], meter: Meter | None = None) -> State:
        memories: dict[PrefillSequence, SequenceState] = {}
        for reader, group in self._groups(sequences, meter):
            with reader.holding(group) as slots:
                reader.read(group, slots, meter)
                memories |= {each: reader.cache.export(slot, each.end) for each, slot in zip(group, slots, strict=True)}
        return State(self.fingerprints.current, [memories[sequence] for sequence in sequences])

    def score(
        self, sequences: Sequence[np.ndarray], memories: Sequence[SequenceState | None], meter: Meter | None = None
    ) -> list[Scores]:
        """Of each token but a sequence's first."""
        scored = [PrefillSequence(ids[:-1], memory, ids[1:]) for ids, memory in zip(sequences, memories, strict=True)]
        scores = dict.fromkeys(scored, Scores(np.zeros(0, self.ops.wide), np.zeros(0, bool)))
        for reader, group in self._groups([each for each in scored if len(each.ids)], meter):
            with reader.holding(group) as slots:
                scores.update(zip(group, reader.score(group, slots, meter), strict=True))
        if not all(np.isfinite(each.logprobs).all() for each in scores.values()):
            self._reader = None
            raise MambaError(NOT_FINITE)
        return list(scores.values())

    def _room(self, rows: int, sequences: Sequence[Request | PrefillSequence]) -> Room:
        """Enough for any `rows` of the sequences at a time."""
        ends = sorted(sequence.end for sequence in sequences)
        capacity = self.capacity(ends[-1])
        pages = sum(ceil_div(end, PAGE) for end in ends[-rows:]) if capacity else 0
        step = max(1, power_of_two(pages) // 8)  # few sizes, so that a similar call finds enough
        return Room(rows, capacity, round_up(pages, step), any(sequence.memory for sequence in sequences))

    def _take_scheduler(self, room: Room) -> Scheduler:
        """A scheduler leaves the idle ones while it runs, so that streams can be open side by side."""
        fits = [idle.room.sequences == room.sequences and idle.room.holds(room) for idle in self._schedulers]
        if any(fits):
            return self._schedulers.pop(fits.index(True))
        del self._schedulers[: 1 - KEPT_SCHEDULERS]
        if self._schedulers:
            try:
                return Scheduler(self.network, room)
            except MambaError:  # it may fit without the others
                self._schedulers.clear()
        return Scheduler(self.network, room)

    def _groups(
        self, sequences: Sequence[PrefillSequence], meter: Meter | None
    ) -> Iterator[tuple[Runner, Sequence[PrefillSequence]]]:
        if not sequences:
            return
        ordered = sorted(sequences, key=lambda sequence: -len(sequence.ids))
        room = self._room(min(len(ordered), MAX_ROWS), ordered)
        if not (self._reader and self._reader.room.holds(room)):
            self._reader = Runner(self.network, room)
            self.ops.reserve("take fewer or shorter sequences at a time")
        if meter:
            meter.resume()
        for group in self._reader.groups(ordered):
            yield self._reader, ordered[group]
