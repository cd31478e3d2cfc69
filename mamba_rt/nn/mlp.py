"""The gated MLP that may follow each mixer."""

from typing import Any

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor, split
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import Linear
from mamba_rt.nn.parameters import Scope
from mamba_rt.utils.sizes import round_up


class GatedMlp:
    overwrites = False

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        self.ops, self.width = ops, round_up(config.d_intermediate, 128)
        self.in_proj = Linear(ops, scope.within("fc1"), config.d_model, 2 * self.width, bias=False)
        self.out_proj = Linear(ops, scope.within("fc2"), self.width, config.d_model, False, config.branches)

    def state_size(self, capacity: int) -> int:
        return 0

    def forward(self, projected: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        halves = split(projected, self.width, self.width)
        return self.ops.gate(*halves), halves

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_state: Carry) -> Tensor:
        d_projected = self.ops.empty((d_out.shape[0], 2 * self.width), self.ops.dtype)
        dy, dz = split(d_projected, self.width, self.width)
        self.ops.gate_backward(dy, dz, d_out, *saved)
        return d_projected
