"""Drafts from a small model. It draws with the request's own seed and settings, so the two models tend to agree."""

from collections.abc import Sequence

import numpy as np

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.engine.decoder import Decoder, row_buckets
from mamba_rt.engine.passes import Reading
from mamba_rt.engine.request import Request
from mamba_rt.engine.runner import Room, Runner
from mamba_rt.engine.scheduler import Running
from mamba_rt.engine.speculation import MAX_DRAFTS, MAX_ROWS
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.utils.sizes import round_up

MAX_CONTEXT = 8192  # tokens of a sequence, if the small model has attention
PASSES = 3  # that a step may spend on catching up, so a long prompt is read over several steps


class ModelDrafter:
    """A request's slot holds only tokens that stand. Drafts are decoded in a copy of it, which is then thrown away."""

    def __init__(self, model: LanguageModel, sequences: int, length: int | None, pass_tokens: int) -> None:
        rows = min(sequences, MAX_ROWS)
        capacity = (
            round_up(min(length or MAX_CONTEXT, MAX_CONTEXT) + MAX_DRAFTS, PAGE) if model.stack.layout.grows else 0
        )
        pages = rows * (capacity // PAGE + 1) if capacity else 0  # a copy shares all pages but the last
        self.runner = Runner(model, Room(rows, capacity, pages, prefixes=rows), pass_tokens)
        self.decoder = Decoder(self.runner, row_buckets(rows))
        self._readings: dict[Request, Reading] = {}
        model.ops.reserve("use a smaller model for 'draft'")

    def warm(self) -> None:
        self.runner.warm(self.decoder)

    def has_guess(self, running: Running) -> bool:
        """The small model has not read what a saved state holds."""
        capacity = self.runner.room.capacity
        return not running.start and not 0 < capacity < running.position + MAX_DRAFTS

    def draft(self, batch: Sequence[Running], counts: Sequence[int]) -> list[list[int]]:
        for request in self._readings.keys() - {each.request for each in batch}:
            self.runner.cache.free(self._readings.pop(request).slot)
        wanted = [each for each, count in zip(batch, counts, strict=True) if count and self.has_guess(each)]
        self._catch_up(wanted)
        ready = [each for each in wanted if not self._readings[each.request].unread]
        drafts = self._decode(ready, max(counts)) if ready else {}
        return [drafts.get(each.request, [])[:count] for each, count in zip(batch, counts, strict=True)]

    def _catch_up(self, batch: Sequence[Running]) -> None:
        runner, cache, readings = self.runner, self.runner.cache, []
        for running in batch:
            ids = np.minimum(running.request.ids(), runner.model.config.vocab_size - 1)  # the padding may differ
            if running.request not in self._readings:
                self._readings[running.request] = Reading(ids, 0, cache.allocate(), 0)
            readings.append(reading := self._readings[running.request])
            reading.ids = ids
            cache.grow(reading.slot, running.position)
        for _ in range(PASSES):
            if behind := [each for each in readings if each.unread]:
                runner.run(runner.planner.plan(behind, runner.planner.tokens))

    def _decode(self, batch: Sequence[Running], steps: int) -> dict[Request, list[int]]:
        cache, copies = self.runner.cache, []
        for running in batch:
            reading = self._readings[running.request]
            slot = cache.allocate(reading.slot, reading.position)
            cache.grow(slot, reading.position + steps)
            copies.append(Running(reading.ids, 0, slot, reading.position, request=running.request, keys=()))
            self.decoder.sampler.admit(copies[-1])
        drafts: dict[Request, list[int]] = {each.request: [] for each in batch}
        for launch in [self.decoder.start(copies, 1) for _ in range(steps)]:
            for drawn in launch():
                drafts[drawn.running.request] += drawn.ids
        for each in copies:
            cache.free(each.slot)
        return drafts
