"""The public engine, which takes requests while it runs. docs/engine.md describes it."""

import itertools
import threading
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from mamba_rt.api import arguments
from mamba_rt.api.model import Model
from mamba_rt.api.turns import in_turn
from mamba_rt.engine import budget
from mamba_rt.engine.draft_model import ModelDrafter
from mamba_rt.engine.drafts import NgramDrafter
from mamba_rt.engine.inference import BATCH_SIZE, LONGEST
from mamba_rt.engine.loop import Loop, Stats
from mamba_rt.engine.output import Output, OutputStream
from mamba_rt.engine.request import Constraint, Request, SamplingParams
from mamba_rt.engine.speculation import MAX_DRAFTS
from mamba_rt.engine.state import State
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

Drafts = Annotated[int, schema.Rule(f"from 0 to {MAX_DRAFTS}", lambda value: 0 <= value <= MAX_DRAFTS)]


class Engine:
    """One thread calls `step`. Any thread may call the rest, and `add` and `abort` do not wait for a step."""

    def __init__(
        self,
        model: Model,
        max_sequences: int = BATCH_SIZE,
        *,
        memory: float | None = None,
        max_length: int | None = None,
        cached_prefixes: int = 16,
        prefill_tokens: int | None = None,
        speculate: int = 0,
        draft: Model | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise MambaError(f"'model' must be a Model from mamba_rt.load, not {type(model).__name__}")
        self._inference, self._lock = model._inference, model._lock
        network = self._inference.network
        sequences = schema.convert(schema.Count, max_sequences, "max_sequences")
        prefixes = schema.convert(schema.Natural, cached_prefixes, "cached_prefixes")
        gib = schema.convert(schema.Positive | None, memory, "memory")
        length = schema.convert(schema.Count | None, max_length, "max_length")
        tokens = schema.convert(budget.PassTokens | None, prefill_tokens, "prefill_tokens")
        drafts = schema.convert(Drafts, speculate, "speculate")
        if drafts and network.config.is_dragon:
            raise MambaError("a Dragon cannot 'speculate': its decoding and its prefill round differently")
        if draft is not None:
            _check_draft(draft, model, drafts)
        self._draft_lock = (draft or model)._lock
        with self._lock, self._draft_lock:
            tokens = tokens or budget.pass_tokens(network)
            drafter = ModelDrafter(draft._network, sequences, length, tokens) if draft else NgramDrafter()
            room = budget.room_for(network, gib, sequences, length, prefixes)  # of what the drafter has left
            self._loop = Loop(network, room, tokens)
            if drafts:
                self._loop.speculate(drafter, drafts)
            self._loop.warm()
            self._inference.loops.add(self._loop)
        self._max_length = length or room.capacity or LONGEST
        self._stats = self._loop.stats

        self._mail = threading.Condition()  # guards the next four
        self._numbers = itertools.count()
        self._open: dict[int, Request] = {}
        self._added: dict[int, OutputStream] = {}  # since the last step
        self._aborted: list[Request] = []

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence: its state, its prompt and its `max_new_tokens` together."""
        return self._max_length

    @property
    def max_sequences(self) -> int:
        """How many requests run at a time. It is less than was asked for if the memory holds no more."""
        return self._loop.room.sequences

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self._open or self._aborted)

    @property
    def stats(self) -> Stats:
        with self._mail:
            return self._stats._replace(waiting=self._stats.waiting + len(self._added))

    def add(
        self,
        prompt: str | Sequence[int] | np.ndarray,
        params: SamplingParams | None = None,
        state: State | None = None,
        *,
        constraint: Constraint | None = None,
        text: bool = False,
    ) -> int:
        """Queues a request, and returns its id. With `text`, the outputs have text even if the prompt is ids."""
        inference, memory = self._inference, None
        if state is not None:
            with self._lock:
                (memory,) = inference.memories(state, 1)
        request = inference.request(prompt, "the prompt", arguments.checked(params), memory)
        if request.end >= self.max_length:
            total = request.end + 1
            raise MambaError(f"the prompt and its new tokens come to {total:,}, and the limit is {self.max_length:,}")
        if constraint is not None and not isinstance(constraint, Constraint):
            raise MambaError("'constraint' must have the methods allowed() and advance(token)")
        request.constraint = constraint
        stream = inference.output_stream(next(self._numbers), request, text or isinstance(prompt, str))
        with self._mail:
            self._open[stream.request_id], self._added[stream.request_id] = request, stream
            self._mail.notify_all()
        return stream.request_id

    def abort(self, request_id: int) -> None:
        """Ends a request, which gets no further output. The id of one that has ended is ignored."""
        with self._mail:
            if request := self._open.pop(request_id, None):
                self._aborted.append(request)

    def wait(self, timeout: float | None = None) -> bool:
        """Sleeps until the engine is `busy`, or for `timeout` seconds, and says whether it is."""
        with self._mail:
            return self._mail.wait_for(lambda: self.busy, timeout)

    @in_turn
    def step(self) -> list[Output]:
        """Reads a piece of the waiting prompts, and decodes. Returns what has become known, which may be nothing."""
        with self._mail:
            for stream in self._added.values():
                self._loop.add(stream)
            for request in self._aborted:
                self._loop.abort(request)
            self._added, self._aborted, self._stats = {}, [], self._loop.stats
        with self._draft_lock:
            found = self._loop.step()
        with self._mail:
            outputs = [output for output in found if output.request_id in self._open]
            for output in outputs:
                if output.finish:
                    del self._open[output.request_id]
            self._stats = self._loop.stats
        return outputs

    @in_turn
    def weights_changed(self) -> None:
        """Drops the cached prefixes, reads running requests again, and refuses the states of the old weights."""
        self._inference.weights_changed()
        self._stats = self._loop.stats


def _check_draft(draft: Model, model: Model, drafts: int) -> None:
    if not isinstance(draft, Model):
        raise MambaError(f"'draft' must be a Model from mamba_rt.load, not {type(draft).__name__}")
    if not drafts:
        raise MambaError("'draft' needs 'speculate', the number of tokens to draft")
    own, its = (each._network.config.vocab_size for each in (model, draft))
    if own != its:
        raise MambaError(f"the 'draft' model must have the same vocabulary: it has {its:,} ids, and the model {own:,}")
