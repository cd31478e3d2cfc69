"""Generating, reading and scoring for one network, with the programs that it keeps from call to call."""

import functools
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mamba_rt.checkpoint.tokenizer import Tokenizer
from mamba_rt.engine.fingerprint import WeightHasher
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.output import NOT_FINITE, OutputStream, Piece
from mamba_rt.engine.request import Request, SamplingParams, token_ids
from mamba_rt.engine.runner import CHUNK, MAX_ROWS, PrefillSequence, Reader, Scores
from mamba_rt.engine.scheduler import Scheduler
from mamba_rt.engine.state import SequenceState, State
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import power_of_two, round_up

BATCH_SIZE = 64  # sequences decoded at a time, unless the caller says otherwise
KEPT_ENGINES = 2
LONGEST = 2**31 - 1  # positions are int32


class Engine:
    def __init__(self, network: LanguageModel, tokenizer: Callable[[], Tokenizer | None], hasher: WeightHasher) -> None:
        self.network, self.ops, self.config = network, network.ops, network.config
        self.find_tokenizer, self._hasher = functools.cache(tokenizer), hasher
        self._grows = network.stack.state_widths(CHUNK) != network.stack.state_widths(2 * CHUNK)
        self._engines: dict[tuple[int, int], Scheduler] = {}  # the idle ones, by slots and capacity; the newest last
        self._reader: Reader | None = None

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._hasher.fingerprint(self.config)

    @property
    def tokenizer(self) -> Tokenizer:
        if (found := self.find_tokenizer()) is None:
            raise MambaError("the model has no tokenizer, so it takes no text: name one, such as 'bytes'")
        return found

    def capacity(self, tokens: int) -> int:
        """Room for that many tokens, in few enough sizes that programs are reused."""
        if tokens > LONGEST:
            raise MambaError(f"a sequence can have up to {LONGEST:,} tokens, not {tokens:,}")
        return max(CHUNK, power_of_two(tokens)) if self._grows else 0

    def ids(self, sequence: Any, name: str) -> np.ndarray:
        """Of a text or a list of ids."""
        ids = self.tokenizer.encode(sequence) if isinstance(sequence, str) else sequence
        return token_ids(ids, name, 1, self.config.padded_vocab_size)

    def memories(self, state: State | None, count: int) -> Sequence[SequenceState | None]:
        if state is None:
            return [None] * count
        if not isinstance(state, State):
            raise MambaError(f"'state' must be a State, not {type(state).__name__}")
        if state._fingerprint != self.fingerprint:
            raise MambaError("the state comes from another model")
        if len(state) != count:
            raise MambaError(f"the state holds {len(state)} sequences, and {count} were given; fork it or index it")
        for memory in set(state._memories):
            widths = self.network.stack.state_widths(self.capacity(memory.length))
            fits = (block.ndim == 1 and len(block) >= width for block, width in zip(memory.blocks, widths, strict=True))
            if memory.length < 0 or len(memory.blocks) != len(widths) or not all(fits):
                raise MambaError("the state is damaged: its sizes are not this model's")
        return state._memories

    def request(self, prompt: Any, name: str, sampling: SamplingParams, memory: SequenceState | None) -> Request:
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        request = Request(self.ids(prompt, name), sampling, seed, memory)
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
        slots = min(batch_size, power_of_two(count), round_up(count, 8))
        shape = slots, self.capacity(max(request.end for request in requests))
        engine = self._take_engine(*shape)
        if meter:
            meter.resume()
        try:
            for index, ids, logprobs in engine.run(requests, meter):
                piece = replies[index].take(ids, logprobs)
                if meter:
                    meter.count_new(len(piece.ids))
                yield piece
        except GeneratorExit:
            pass
        self._engines[shape] = engine  # not after an error, which may have left NaN in its state

    def read(self, passages: Sequence[PrefillSequence], meter: Meter | None = None) -> State:
        memories = {}
        for reader, group in self._groups(passages, meter):
            used = reader.state[: len(group)]
            self.ops.write(used, np.zeros(used.shape, used.dtype))  # or columns that no token fills would be stale
            reader.read(group, meter)
            for passage, row in zip(group, self.ops.read(used), strict=True):
                memories[passage] = SequenceState.from_row(passage.end, row, reader.widths)
        return State(self.fingerprint, [memories[passage] for passage in passages])

    def score(
        self, sequences: Sequence[np.ndarray], memories: Sequence[SequenceState | None], meter: Meter | None = None
    ) -> list[Scores]:
        """Of each token but a sequence's first."""
        passages = [PrefillSequence(ids[:-1], memory, ids[1:]) for ids, memory in zip(sequences, memories, strict=True)]
        scores = dict.fromkeys(passages, Scores(np.zeros(0, self.ops.wide), np.zeros(0, bool)))
        for reader, group in self._groups([passage for passage in passages if len(passage.ids)], meter):
            scores.update(zip(group, reader.score(group, meter), strict=True))
        if not all(np.isfinite(each.logprobs).all() for each in scores.values()):
            self._reader = None
            raise MambaError(NOT_FINITE)
        return list(scores.values())

    def _take_engine(self, slots: int, capacity: int) -> Scheduler:
        """An engine leaves the idle ones while it runs, so that streams can be open side by side."""
        if engine := self._engines.pop((slots, capacity), None):
            return engine
        while len(self._engines) >= KEPT_ENGINES:
            del self._engines[next(iter(self._engines))]
        if self._engines:
            try:
                return Scheduler(self.network, slots, capacity)
            except MambaError:  # it may fit without the others
                self._engines.clear()
        return Scheduler(self.network, slots, capacity)

    def _groups(
        self, passages: Sequence[PrefillSequence], meter: Meter | None
    ) -> Iterator[tuple[Reader, Sequence[PrefillSequence]]]:
        if not passages:
            return
        ordered = sorted(passages, key=lambda passage: -len(passage.ids))
        rows, capacity = min(len(ordered), MAX_ROWS), self.capacity(max(passage.end for passage in ordered))
        if not self._reader or self._reader.state.shape[0] < rows or self._reader.capacity != capacity:
            self._reader = Reader(self.network, rows, capacity)
            self.ops.reserve("take fewer or shorter sequences at a time")
        if meter:
            meter.resume()
        for group in self._reader.groups(ordered):
            yield self._reader, ordered[group]
