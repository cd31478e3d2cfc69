"""What lies between a model's first layer and its last."""

from mamba_rt.backends.interface import Backend
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.dragon import Dragon
from mamba_rt.nn.parameters import Scope
from mamba_rt.nn.stack import Stack

Trunk = Stack | Dragon


def trunk(ops: Backend, config: ModelConfig, scope: Scope, causal: bool = True) -> Trunk:
    return Dragon(ops, config, scope) if config.is_dragon else Stack(ops, config, scope, causal)
