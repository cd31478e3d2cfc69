"""The engine's step: admit requests, read a piece of their prompts, decode, and hand out what has arrived."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.engine.decoder import Decoder, Drawn, Launch, alternatives, row_buckets
from mamba_rt.engine.drafts import Drafter
from mamba_rt.engine.output import CONSTRAINT_FAILED, NOT_FINITE, Output, OutputStream
from mamba_rt.engine.request import Request
from mamba_rt.engine.runner import Room, Runner, Scores
from mamba_rt.engine.scheduler import Running, Scheduler
from mamba_rt.engine.speculation import Speculator
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.utils.sizes import round_up

MAX_WASTE = 1 / 8  # of a launch of several steps, on requests that have reached their length
FULL_PASS = 8  # times a pass's overhead: so many tokens deserve a pass of their own


class Stats(NamedTuple):
    """An engine's counters. docs/engine.md describes each."""

    waiting: int = 0
    running: int = 0
    pages: int = 0
    used_pages: int = 0
    cached_prefixes: int = 0
    finished: int = 0
    failed: int = 0
    aborted: int = 0
    preemptions: int = 0
    cache_hits: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Loop:
    """A GPU is one launch ahead of the outputs, so it does not wait for the host. One thread uses a loop at a time.

    With `prefill_tokens` it is live: it reads only so many tokens between decode steps, shares prefixes, and fits its
    batches to the load. Without, it serves a closed list with the fewest programs, and reads whole prompts at once.
    """

    def __init__(self, model: LanguageModel, room: Room, prefill_tokens: int | None = None) -> None:
        self.ops, self.room, self.is_live = model.ops, room, prefill_tokens is not None
        self.runner = Runner(model, room, prefill_tokens)
        self.decoder = Decoder(self.runner, row_buckets(room.sequences) if self.is_live else ())
        self.scheduler = Scheduler(self.runner.prefixes, room.sequences, shares_prompts=self.is_live)
        self.speculator: Speculator | None = None
        self._counts: Counter[str] = Counter()  # by the names of `Stats`
        self._streams: dict[Request, OutputStream] = {}  # of the requests that have not ended
        self._in_flight: Launch | None = None
        self._outputs: list[Output] = []  # for the next step to return

    @property
    def busy(self) -> bool:
        return bool(self._streams or self._outputs)

    @property
    def stats(self) -> Stats:
        waiting, cache = len(self.scheduler.waiting), self.runner.cache
        return Stats(
            **self._counts,
            pages=cache.pages,
            waiting=waiting,
            running=len(self._streams) - waiting,
            used_pages=cache.pages - cache.free_pages,
            cached_prefixes=len(self.runner.prefixes),
            preemptions=self.scheduler.preemptions,
            drafted_tokens=self.speculator.drafted if self.speculator else 0,
            accepted_tokens=self.speculator.accepted if self.speculator else 0,
        )

    def speculate(self, drafter: Drafter, drafts: int) -> None:
        self.speculator = Speculator(self.runner, self.decoder.sampler, drafter, drafts)

    def warm(self) -> None:
        self.runner.warm(self.decoder, *([self.speculator] if self.speculator else []))
        if self.speculator:
            self.speculator.drafter.warm()

    def add(self, stream: OutputStream) -> None:
        request = stream.request
        self._streams[request] = stream
        if 0 < self.room.capacity < request.end:
            self._give(request, stream.failure(f"there is no memory for its {request.end + 1:,} tokens"))
        elif request.sampling.max_new_tokens or request.wants_scores:
            self.scheduler.add(request)
        else:
            self._give(request, stream.take([], []))

    def abort(self, request: Request) -> None:
        if self._streams.pop(request, None):
            self.scheduler.release(request)
            self._counts["aborted"] += 1

    def clear(self) -> None:
        for request in list(self._streams):
            self.abort(request)
        self._in_flight, self._outputs = None, []

    def forget(self) -> None:
        """Drops all that was computed from the weights. Running requests will be read again."""
        self._collect()
        for running in reversed(list(self.scheduler.running.values())):
            self.scheduler.preempt(running)
        self.runner.prefixes.clear()

    def step(self) -> list[Output]:
        self._admit()
        launch = self._decode(self._read())
        self._collect()
        self._in_flight = launch
        if not self.ops.traits.asynchronous:
            self._collect()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _admit(self) -> None:
        for running in self.scheduler.admit():
            self.decoder.sampler.admit(running)

    def _read(self) -> bool:
        """Starts passes of prefill, and says whether the budget ran out before the prompts did."""
        planner, readings = self.runner.planner, self.scheduler.reading()
        budget = planner.tokens if self.is_live else math.inf
        while readings and budget >= PAGE:
            work = planner.plan(readings, int(min(budget, planner.tokens)))
            scores = self.runner.run(work)
            budget -= planner.cost(work.shape)
            for running in readings:
                self.scheduler.note_read(running)
                if running in scores:
                    running.scores.append(scores[running])
            readings = [each for each in readings if not each.decodes]
            if budget >= PAGE and self._may_wait(readings):
                return False
        return bool(readings)

    def _may_wait(self, readings: Sequence[Running]) -> bool:
        """With requests in the queue, a few short remainders wait to share a pass with the next prompts."""
        if not (self.is_live and self.scheduler.waiting) or len(readings) > MAX_WASTE * len(self.scheduler.running):
            return False
        return sum(each.unread for each in readings) < FULL_PASS * self.runner.planner.overhead

    def _decode(self, is_reading: bool) -> Launch | None:
        batch = self.scheduler.decoding()
        only_scored = [each for each in batch if not each.request.sampling.max_new_tokens]
        for each in only_scored:
            self._deliver(Drawn(each, [], []))
        if only_scored:
            batch = self.scheduler.decoding()

        in_halves = any(each.top or each.request.constraint for each in batch)
        speculator = self.speculator
        may_speculate = speculator is not None and not in_halves and speculator.is_promising(batch)
        if speculator and may_speculate:
            self._collect()
            if self._speculate(speculator):
                return None
            batch = self.scheduler.decoding()

        steps = 1 if in_halves or is_reading or may_speculate else self._steps(batch)
        if not (batch := self.scheduler.grow(batch, steps)):
            return self.decoder.pause() if is_reading else None
        if in_halves:
            self.decoder.start_logits(batch)
            self._collect()  # the constraints take the last tokens, and work while the device does
            launch = self.decoder.start_draw({each: self._mask(each) for each in batch if each.request.constraint})
        else:
            launch = self.decoder.start(batch, steps)
        for each in batch:
            if each.position >= each.request.end:
                self.scheduler.release(each.request)
        return launch

    def _speculate(self, speculator: Speculator) -> bool:
        """Says whether there was anything to verify."""
        batch = self.scheduler.grow(self.scheduler.decoding(), speculator.length)
        drafts = speculator.draft(batch)
        if not any(drafts):
            return False
        for drawn in speculator.verify(batch, drafts):
            self._deliver(drawn)
        return True

    def _steps(self, batch: Sequence[Running]) -> int:
        """For the next launch. A request may run on past its end, within its last page."""
        steps = self.decoder.decode_steps
        if self.is_live and not any(each.request.output or each.ahead for each in batch):
            return 1  # all wait for their first token
        ending = [each for each in batch if each.position + steps > each.request.end]
        wasted = sum(each.position + steps - each.request.end for each in ending)
        fits = all(each.position + steps <= round_up(each.request.end, PAGE) for each in ending)
        return steps if wasted <= MAX_WASTE * steps * len(batch) and (fits or not self.room.capacity) else 1

    def _mask(self, running: Running) -> np.ndarray:
        request, vocabulary = running.request, self.decoder.sampler.vocabulary
        mask = np.full(self.decoder.mask_bytes, 0xFF, np.uint8)
        try:
            if (
                request in self._streams
                and request.constraint
                and (allowed := request.constraint.allowed()) is not None
            ):
                given = np.frombuffer(allowed, np.uint8)[: len(mask)]
                if not np.unpackbits(given, count=vocabulary, bitorder="little").any():
                    raise ValueError("it allows no token")
                mask[: len(given)], mask[len(given) :] = given, 0
        except Exception as error:  # the caller's code, which may fail in any way
            self._give(request, self._streams[request].failure(f"{CONSTRAINT_FAILED}: {error}"))
        return mask

    def _collect(self) -> None:
        """Waits for the launch that is in flight."""
        launch, self._in_flight = self._in_flight, None
        for drawn in launch() if launch else ():
            if not drawn.running.void and drawn.running.request in self._streams:
                self._deliver(drawn)

    def _deliver(self, drawn: Drawn) -> None:
        request = drawn.running.request
        if not request.output:
            self._counts["prompt_tokens"] += len(request.prompt)
            self._counts["cached_tokens"] += request.cached_tokens or 0
            self._counts["cache_hits"] += 1 if request.cached_tokens else 0
        output = self._streams[request].take(drawn.ids, drawn.logprobs, drawn.top)
        if request.wants_scores:
            self._add_scores(output, drawn.running)
        self._give(request, output)

    def _add_scores(self, output: Output, running: Running) -> None:
        scores = Scores.joined(running.scores, self.ops.wide)
        running.request.wants_scores, running.scores = False, []
        output.prompt_logprobs = scores.logprobs.tolist()
        if running.top:
            output.prompt_top_logprobs = list(map(alternatives, scores.top_ids.tolist(), scores.top_logprobs.tolist()))
        if not np.isfinite(scores.logprobs).all():
            output.finish, output.error = "error", NOT_FINITE

    def _give(self, request: Request, output: Output) -> None:
        self._outputs.append(output)
        self._counts["new_tokens"] += len(output.ids)
        if not output.finish:
            return
        del self._streams[request]
        self.scheduler.release(request)
        self._counts["failed" if output.error else "finished"] += 1
