"""Speculative decoding: one pass draws a token after each drafted one, and the draws stand while the drafts equal them.

A draw depends only on the seed, the position and the logits, so the output is that of plain decoding.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mamba_rt.backends.interface.inputs import Inputs
from mamba_rt.backends.interface.runtime import PAGE, Batch, Tensor
from mamba_rt.engine.decoder import Drawn
from mamba_rt.engine.drafts import Drafter
from mamba_rt.engine.runner import Runner
from mamba_rt.engine.sampler import Sampler
from mamba_rt.engine.scheduler import Running
from mamba_rt.nn.blocks import ForwardContext
from mamba_rt.utils.sizes import power_of_two, round_up

MAX_DRAFTS = 7
MAX_ROWS = 8  # a larger batch has little idle arithmetic to spend on guesses
BACKOFF, MAX_MISSES = 4, 4  # after n wrong guesses in a row, a request makes none for BACKOFF ** n tokens


class Programs(NamedTuple):
    inputs: Inputs  # with a row for each sequence
    draws: Inputs  # and for each token
    verify: Callable[[], Tensor]
    commit: Callable[[], Any]


class Speculator:
    def __init__(self, runner: Runner, sampler: Sampler, drafter: Drafter, drafts: int) -> None:
        self.runner, self.sampler, self.drafter, self.length = runner, sampler, drafter, drafts + 1
        self.ops, self.most_rows = runner.ops, min(MAX_ROWS, runner.room.sequences)
        spans = [each.span for each in runner.cache.layout.pending if each]
        self._span = min(spans, default=0) if self.ops.traits.keeps_pending else 0
        self._programs: dict[int, Programs] = {}
        self.drafted = self.accepted = 0

    def is_promising(self, batch: Sequence[Running]) -> bool:
        """Whether at least half of the requests have a guess."""
        if not 0 < len(batch) <= self.most_rows or not all(map(_is_under_way, batch)):
            return False
        return 2 * sum(_may_guess(each) and self.drafter.has_guess(each) for each in batch) >= len(batch)

    def draft(self, batch: Sequence[Running]) -> list[list[int]]:
        """Nothing may be in flight."""
        return self.drafter.draft(batch, [self._most_drafts(each) for each in batch])

    def verify(self, batch: Sequence[Running], drafts: Sequence[list[int]]) -> list[Drawn]:
        """Waits for the draws, and advances each request by those that stand."""
        inputs, draws, verify, commit = self.programs(power_of_two(len(batch)))
        self._upload(inputs, draws, batch, drafts)
        ids, logprobs = self.ops.read(verify()).reshape(2, -1, self.length)
        drawn = []
        for row, (running, guess) in enumerate(zip(batch, drafts, strict=True)):
            right = next((index for index, token in enumerate(guess) if token != ids[row, index]), len(guess))
            kept = slice(right + 1)
            drawn.append(Drawn(running, ids[row, kept].tolist(), logprobs[row, kept].view(np.float32).tolist()))
            inputs.host["positions"][row, kept.stop :] = -1
            running.position += kept.stop
            self._note(running, len(guess), right)
        inputs.upload(positions=inputs.host["positions"])
        commit()
        return drawn

    def all_programs(self) -> list[Callable[[], Any]]:
        """With padding for their inputs."""
        for count in range(1, self.most_rows + 1):
            self._upload(*self.programs(power_of_two(count))[:2], [], [])
        return [program for each in self._programs.values() for program in (each.verify, each.commit)]

    def programs(self, rows: int) -> Programs:
        if rows not in self._programs:
            self._programs[rows] = self._compile(rows)
            self.ops.reserve("draft fewer tokens")
        return self._programs[rows]

    def _most_drafts(self, running: Running) -> int:
        if not _may_guess(running):
            return 0
        most = min(self.length - 1, running.request.end - running.position - 1)
        if self._span:  # the token that fills a chunk changes the state for good, so it is never a draft
            most = min(most, self._span - 2 - running.position % self._span)
        return max(most, 0)

    def _note(self, running: Running, drafted: int, right: int) -> None:
        self.drafted += drafted
        self.accepted += right
        if right:
            running.misses = 0
        elif drafted:
            running.misses = min(running.misses + 1, MAX_MISSES)
            running.guesses_from = running.position + BACKOFF**running.misses

    def _upload(self, inputs: Inputs, draws: Inputs, batch: Sequence[Running], drafts: Sequence[list[int]]) -> None:
        tokens, positions = inputs.host["tokens"], inputs.host["positions"]
        tokens[...], positions[...] = 0, -1
        for row, (running, guess) in enumerate(zip(batch, drafts, strict=True)):
            tokens[row, : len(guess) + 1] = running.request.output[-1], *guess
            positions[row, : len(guess) + 1] = range(running.position, running.position + len(guess) + 1)
        self.runner.set_places(inputs, [each.slot for each in batch])
        inputs.upload()
        self.sampler.set_rows(draws, [each for each in batch for _ in range(self.length)])
        draws.host["positions"][:], draws.host["slots"][:] = positions.ravel(), inputs.host["slots"].repeat(self.length)
        draws.upload()

    def _compile(self, rows: int) -> Programs:
        ops, model, tokens = self.ops, self.runner.model, rows * self.length
        each_token = dict.fromkeys(["tokens", "positions"], ((rows, self.length), np.int32))
        inputs = Inputs(ops, **each_token, **self.runner.place_fields(rows))
        draws = Inputs(ops, **Sampler.fields(tokens), **dict.fromkeys(["positions", "slots"], ((tokens,), np.int32)))
        drawn = ops.zeros((2, tokens), np.int32)  # the ids, and their log-probabilities
        batch = Batch(inputs["positions"], "verify", slots=inputs["slots"], page_table=inputs["page_table"])
        ctx, sampler = ForwardContext(batch, self.runner.cache.layers), self.sampler

        def verify() -> Tensor:
            batch.commits.clear()
            logits = model.read_out(model.features(inputs["tokens"].reshape(tokens), ctx))
            sampler.draw(drawn[0], drawn[1].view(np.float32), logits, draws)
            return drawn

        def commit() -> None:
            for op in batch.commits:
                op()

        return Programs(inputs, draws, *ops.compile_halves(verify, commit))


def _is_under_way(running: Running) -> bool:
    """Whether it has drawn a token, and has left the chunk in which any saved state ended."""
    return bool(running.request.output) and running.position >= round_up(running.start, PAGE)


def _may_guess(running: Running) -> bool:
    """Penalties rule it out, since a pass draws all its tokens at once."""
    how = running.request.sampling
    has_penalty = how.repetition_penalty != 1 or how.presence_penalty or how.frequency_penalty
    return not has_penalty and running.position >= running.guesses_from
