"""What lies between a model's first layer and its last: the residual stack, or the Dragon."""

from typing import Any, Protocol

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.nn.blocks import ForwardContext
from mamba_rt.nn.cache import StateLayout
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.dragon import Dragon
from mamba_rt.nn.parameters import Scope
from mamba_rt.nn.stack import Stack


class Trunk(Protocol):
    layout: StateLayout
    block_names: list[str]
    expert_counts: Tensor  # for each mixture of experts, how many tokens of the last training batch chose each; or None

    def forward(self, residual: Tensor, ctx: ForwardContext) -> tuple[Tensor, list[Any]]:
        """From inputs in the wide type to the features, and what `backward` needs."""

    def backward(self, kept: list[Any], d_out: Tensor, ctx: ForwardContext) -> Tensor:
        """The gradient of the inputs. Empties `kept` as it goes."""

    def branches(self, residual: Tensor, ctx: ForwardContext) -> tuple[Tensor, ...]:
        """What each block adds, for finding a fault."""


def trunk(ops: Backend, config: ModelConfig, scope: Scope) -> Trunk:
    return Dragon(ops, config, scope) if config.is_dragon else Stack(ops, config, scope)
