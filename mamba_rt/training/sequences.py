"""Takes sequences of any lengths through a language model and back, packed into batches of a few shapes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mamba_rt.backends.interface.runtime import PAGE, Tensor
from mamba_rt.data import packing
from mamba_rt.data.batches import DataBatch
from mamba_rt.nn.blocks import Recompute
from mamba_rt.nn.formats import adapters_off
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.training.passes import LossProgram
from mamba_rt.utils.sizes import power_of_two, round_up

KEPT_PROGRAMS = 64  # for the shapes used last
SHORTEST_ROW, EXACT_ROWS = 8, 16
PASS_VALUES = 1 << 30  # tokens x width x blocks in a pass, whose activations then take some 30 GiB in bf16
ADVICE = "pass a lower 'batch_tokens', or recompute='layers'"


class Packed(NamedTuple):
    batch: DataBatch
    spans: dict[int, slice]  # by a sequence's index, where it lies in the flat batch


class SequencePasses:
    """The batches depend on the sequences' lengths alone, so the same calls give the same bits in any process."""

    def __init__(
        self,
        network: LanguageModel,
        loss_scale: Tensor,
        recompute: Recompute = "none",
        batch_tokens: int | None = None,
        advice: str = ADVICE,
    ) -> None:
        self.network, self.batch_tokens = network, batch_tokens or _usual_batch_tokens(network)

        def program(shape: tuple[int, int], learning: bool, adapters: bool) -> LossProgram:
            made = LossProgram(
                network, shape, loss_scale if learning else None, recompute=recompute, token_weights=True
            )
            network.ops.reserve(advice)
            return made

        self._program = functools.lru_cache(KEPT_PROGRAMS)(program)

    def logprobs(self, sequences: Sequence[np.ndarray], adapters: bool = True) -> list[np.ndarray]:
        """Of every id of a sequence but its first. Waits for them."""
        started: list[tuple[Callable[[], np.ndarray], dict[int, slice]]] = []
        with contextlib.nullcontext() if adapters else adapters_off(self.network.parameters):
            for batch, spans in self.batches(sequences):
                started.append((self._program(batch.tokens.shape, False, adapters)(*batch), spans))
        found = [np.zeros(0, self.network.ops.wide)] * len(sequences)
        for arrival, spans in started:
            logprobs = -arrival()
            for index, span in spans.items():
                found[index] = logprobs[span]
        return found

    def backward(self, sequences: Sequence[np.ndarray], weights: Sequence[np.ndarray]) -> None:
        """Adds the gradient of -sum(weight * logprob), or nothing if memory is short. Does not wait."""
        batches = list(self.batches(sequences))
        programs = [self._program(batch.tokens.shape, True, True) for batch, _ in batches]
        for program, (batch, spans) in zip(programs, batches, strict=True):
            flat = np.zeros(batch.tokens.size, self.network.ops.wide)
            for index, span in spans.items():
                flat[span] = weights[index]
            program(*batch, flat)

    def batches(self, sequences: Sequence[np.ndarray]) -> Iterator[Packed]:
        """A lone id predicts nothing, and is in no batch."""
        if not (indices := [index for index, ids in enumerate(sequences) if len(ids) > 1]):
            return
        lengths = [len(sequences[index]) - 1 for index in indices]
        packings = {length: packing.pack(lengths, length) for length in self._row_lengths(max(lengths))}
        length = min(packings, key=lambda length: length * len(packings[length]))
        rows = [[indices[member] for member in row] for row in packings[length]]
        most = max(1, self.batch_tokens // length)
        for first in range(0, len(rows), most):
            own = rows[first : first + most]
            count = min(most, round_up(len(own), max(1, power_of_two(len(own)) // EXACT_ROWS)))
            batch, spans = packing.lay_out([[sequences[index] for index in row] for row in own], (count, length))
            yield Packed(batch, dict(zip((index for row in own for index in row), spans, strict=True)))

    def _row_lengths(self, longest: int) -> list[int]:
        """Those to choose from. They are powers of two, and above two chunks also the lengths halfway between."""
        power = max(SHORTEST_ROW, power_of_two(longest))
        lengths = [power * 3 // 4, power, power * 3 // 2] if power > 2 * PAGE else [power]
        shortest, *longer = [length for length in lengths if length >= longest][:2]
        return [shortest, *(length for length in longer if length <= self.batch_tokens)]


def _usual_batch_tokens(network: LanguageModel) -> int:
    config = network.config
    fitting = power_of_two(PASS_VALUES // (config.d_model * sum(map(len, config.blocks))) + 1) // 2
    return max(PAGE, min(fitting, 2 * network.ops.traits.prefill_tokens))
