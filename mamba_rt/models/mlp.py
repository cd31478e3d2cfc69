"""The gated MLP that may follow each mixer."""

from typing import Any

from mamba_rt.config import ModelConfig, round_up
from mamba_rt.models.layers import Linear
from mamba_rt.ops import Backend
from mamba_rt.ops.runtime import Batch, Carry, Tensor, split
from mamba_rt.parameters import Scope


class GatedMlp:
    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        self.ops, self.width = ops, round_up(config.d_intermediate, 128)
        self.fc1 = Linear(ops, scope.within("fc1"), config.d_model, 2 * self.width, bias=False)
        self.fc2 = Linear(ops, scope.within("fc2"), self.width, config.d_model, bias=False, branches=config.branches)

    def state_size(self, capacity: int) -> int:
        return 0

    def forward(self, u: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        y, z = split(self.fc1.forward(u), self.width, self.width)
        gated = self.ops.gate(y, z)
        return self.fc2.forward(gated), (u, y, z, gated)

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_state: Carry) -> Tensor:
        u, y, z, gated = saved
        d_projected = self.ops.empty((u.shape[0], 2 * self.width), self.ops.dtype)
        dy, dz = split(d_projected, self.width, self.width)
        self.ops.gate_backward(dy, dz, self.fc2.backward(gated, d_out), y, z)
        return self.fc1.backward(u, d_projected)
