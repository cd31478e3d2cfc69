"""What lies between a model's first layer and its last."""

from mamba_rt.config import ModelConfig
from mamba_rt.models.dragon import Dragon
from mamba_rt.models.stack import Stack
from mamba_rt.ops import Backend
from mamba_rt.parameters import Scope

Trunk = Stack | Dragon


def trunk(ops: Backend, config: ModelConfig, scope: Scope, causal: bool = True) -> Trunk:
    return Dragon(ops, config, scope) if config.is_dragon else Stack(ops, config, scope, causal)
