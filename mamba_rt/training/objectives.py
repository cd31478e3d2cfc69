"""Losses. Each goes from the trunk's features to a loss for each target and, when learning, back to the features."""

from typing import Protocol

import numpy as np

from mamba_rt.backends.interface.inputs import Field
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.nn.float_model import FloatModel
from mamba_rt.nn.lm import LanguageModel

Network = LanguageModel | FloatModel


class Objective(Protocol):
    def targets(self, network: Network, tokens: int) -> Field: ...

    def losses(
        self, network: Network, features: Tensor, targets: Tensor, weight: Tensor, loss_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Given a `loss_scale`, also the features' gradient, for sum(losses) * weight * loss_scale."""


class CrossEntropy:
    """Over the same wide logits that inference uses. A target of -1 has no loss."""

    def targets(self, network: Network, tokens: int) -> Field:
        return (tokens,), np.int32

    def losses(
        self, network: Network, features: Tensor, targets: Tensor, weight: Tensor, loss_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        return network.cross_entropy(features, targets, weight, loss_scale)


class SquaredError:
    """A target of NaN has no loss."""

    def targets(self, network: Network, tokens: int) -> Field:
        return (tokens, network.outputs), network.ops.wide

    def losses(
        self, network: Network, features: Tensor, targets: Tensor, weight: Tensor, loss_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        ops, learning = network.ops, loss_scale is not None
        losses = ops.empty(targets.shape, ops.wide)
        d_outputs = ops.squared_error(
            losses, network.read_out(features), targets, weight if learning else None, loss_scale
        )
        return losses, network.read_out_backward(features, d_outputs) if learning else None
