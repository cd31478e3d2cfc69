"""What drawing a token needs on the device: each request's settings, and what it has drawn so far."""

from collections.abc import Sequence

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.inputs import Field, Inputs
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.backends.interface.sampling import DRAWN, SEEN, Settings, Steering
from mamba_rt.engine.request import Request
from mamba_rt.engine.scheduler import Running

BYTES_PER_ID = 5  # of a slot's tables


class Sampler:
    """Its tables have a row for each slot of the cache."""

    def __init__(self, ops: Backend, vocabulary: int, slots: int) -> None:
        self.ops, self.vocabulary = ops, vocabulary
        self._seen, self._offsets = ops.zeros((slots, vocabulary), np.uint8), ops.zeros((slots, vocabulary), np.float32)
        self._settings, self._seeds = np.zeros((slots, len(Settings._fields)), np.float32), np.zeros(slots, np.uint64)

    @staticmethod
    def fields(rows: int) -> dict[str, Field]:
        return {"seeds": ((rows,), np.uint64), "settings": ((rows, len(Settings._fields)), np.float32)}

    def admit(self, running: Running) -> None:
        request, slot = running.request, running.slot.index
        settings = _settings(request)
        self._settings[slot], self._seeds[slot] = settings, request.seed
        if settings.repetition_penalty != 1 or settings.has_offsets:
            seen = np.zeros(self.vocabulary, np.uint8)
            seen[request.prompt[request.prompt < self.vocabulary]] = SEEN
            seen[request.output] = DRAWN
            self.ops.write(self._seen[slot], seen)
        if settings.has_offsets:
            self.ops.write(self._offsets[slot], self._offsets_of(request))

    def set_rows(self, inputs: Inputs, batch: Sequence[Running]) -> None:
        """Sets the `fields` on the host."""
        slots = [each.slot.index for each in batch]
        inputs.host["settings"][: len(batch)] = self._settings[slots]
        inputs.host["seeds"][: len(batch)] = self._seeds[slots]

    def draw(self, tokens: Tensor, logprobs: Tensor, logits: Tensor, inputs: Inputs, masks: Tensor = None) -> None:
        """The op, for as many of the inputs' rows as there are tokens."""
        positions, settings, seeds, slots = (
            inputs[name][: tokens.shape[0]] for name in ("positions", "settings", "seeds", "slots")
        )
        steering = Steering(slots, self._offsets, masks)
        self.ops.sample(tokens, logprobs, positions, self._seen, logits, settings, seeds, steering)

    def _offsets_of(self, request: Request) -> np.ndarray:
        """Repeats the op's own steps in f32, so that a preempted request goes on with the same bits."""
        how, offsets = request.sampling, np.zeros(self.vocabulary, np.float32)
        for token, bias in (how.logit_bias or {}).items():
            offsets[token] = bias
        offsets[list(set(request.output))] -= np.float32(how.presence_penalty)
        np.subtract.at(offsets, request.output, np.float32(how.frequency_penalty))
        return offsets


def _settings(request: Request) -> Settings:
    how = request.sampling
    scales = how.temperature, how.top_k, how.top_p, how.min_p, how.repetition_penalty
    temperature, top_k, top_p, min_p, penalty = (
        min(max(each, 1e-30), 1e30) if each else 0 for each in scales
    )  # in f32
    return Settings(
        temperature,
        top_k,
        top_p,
        min_p,
        penalty,
        how.logprobs,
        how.presence_penalty,
        how.frequency_penalty,
        has_offsets=bool(how.presence_penalty or how.frequency_penalty or how.logit_bias),
        has_mask=request.constraint is not None,
    )
