"""Direct preference optimisation, as a choice of weights for tokens. docs/post-training.md has the objective."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mamba_rt.checkpoint import Checkpoint
from mamba_rt.data.batches import DataBatch
from mamba_rt.nn.formats import adapters_off
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.training.objectives import Objective
from mamba_rt.training.passes import LossProgram
from mamba_rt.training.step import Pending, TrainStep, layouts_of


class DpoStep(TrainStep):
    """In its batches, each chosen document is followed by its rejected one. The loss is a mean over those pairs.

    The reference is `init`: this model without its LoRA if nothing else learns, and otherwise a second one.
    """

    has_accuracy = True

    def _compile(self, objective: Objective, init: Checkpoint | None) -> None:
        assert init and isinstance(self.network, LanguageModel)
        parameters, self._reference = self.network.parameters, self.network
        only_lora_learns = parameters.learned.keys() == parameters.adapters.keys()
        self._as_reference: Callable[[], Any] = functools.partial(adapters_off, parameters)
        if not only_lora_learns or init.adapter_ranks({name: parameters.shapes[name] for name in parameters.layouts}):
            layouts, ranks = layouts_of(init, self.config.finetune), init.adapter_ranks
            self._reference = LanguageModel(self.ops, self.config.model, choose_layouts=layouts, adapter_ranks=ranks)
            self._as_reference = contextlib.nullcontext

        learn = functools.partial(
            LossProgram, self.network, self.shape, self.optimizer.loss_scale, False, self.recompute, token_weights=True
        )
        self._weighted = learn()
        last = learn(then=self.optimizer.all_reduce_gradients) if self.optimizer.collectives else self._weighted
        self._backward = functools.partial(self._learn, self._weighted)
        self._last_backward = functools.partial(self._learn, last)
        self._policy_losses = LossProgram(self.network, self.shape)
        with self._as_reference():
            self._reference_losses = LossProgram(self._reference, self.shape)
        self._score = lambda *batch: functools.partial(np.logaddexp, 0, -self._margins(DataBatch(*batch)))

    def load_reference(self, init: Checkpoint) -> None:
        if self._reference is not self.network:
            init.load_into(self._reference.parameters)

    def count(self, batch: DataBatch) -> int:
        return int(np.count_nonzero(batch.positions == 0)) // 2

    def _launches(self) -> list[tuple[Any, int]]:
        passes = self._reference_losses, self._policy_losses, self._weighted
        return [(each, self.config.train.accumulate) for each in passes]

    def _hits(self, x: np.ndarray, targets: np.ndarray, positions: np.ndarray) -> Pending:
        return functools.partial(np.greater, self._margins(DataBatch(x, targets, positions)), 0)

    def _learn(
        self, program: LossProgram, x: np.ndarray, targets: np.ndarray, positions: np.ndarray, weight: float, seed: int
    ) -> Pending:
        margins = self._margins(DataBatch(x, targets, positions))
        slopes = weight * self.config.dpo.beta * (1 - np.tanh(margins / 2)) / 2  # beta * sigmoid(-margin)
        program(x, targets, positions, np.outer(slopes, [1, -1]).ravel()[_documents(positions)])
        return functools.partial(np.logaddexp, 0, -margins)

    def _margins(self, batch: DataBatch) -> np.ndarray:
        """For each pair, beta times how much more the chosen document has gained on the reference. Waits."""
        with self._as_reference():
            reference = self._reference_losses(*batch)
        policy, scored = self._policy_losses(*batch), batch.targets.ravel() >= 0
        gains = (reference().astype(np.float64) - policy())[scored]
        sums = np.bincount(_documents(batch.positions)[scored], gains, 2 * self.count(batch))
        return self.config.dpo.beta * (sums[0::2] - sums[1::2])


def _documents(positions: np.ndarray) -> np.ndarray:
    """The number of each token's document in the flat batch."""
    return np.cumsum(positions == 0) - 1
