"""A mixer that reads each document both ways. The two ways share the projections, and their outputs are added."""

from collections.abc import Callable
from typing import Any

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import Mixer
from mamba_rt.nn.parameters import Scope


class Bidirectional:
    def __init__(
        self, kind: Callable[[Backend, ModelConfig, Scope], Mixer], ops: Backend, config: ModelConfig, scope: Scope
    ) -> None:
        own = scope.within("reverse")
        self.ops, self.onward, self.reverse = ops, kind(ops, config, scope), kind(ops, config, own)
        self.in_proj, self.out_proj = self.onward.in_proj, self.onward.out_proj
        self.overwrites = self.onward.overwrites
        shared = f"{own.prefix}in_proj.", f"{own.prefix}out_proj."
        for name in [name for name in scope.entries if name.startswith(shared)]:
            del scope.entries[name]

    def state_size(self, capacity: int) -> int:
        return 0

    def forward(self, projected: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        turned, reverse_saved = self.reverse.forward(self.ops.reverse(projected, batch), batch, Carry())
        y, saved = self.onward.forward(projected, batch, Carry())
        return self.ops.reverse(turned, batch, plus=y), (saved, reverse_saved)

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_state: Carry) -> Tensor:
        d_turned = self.reverse.backward(saved[1], self.ops.reverse(d_out, batch), batch, Carry())
        return self.ops.reverse(d_turned, batch, plus=self.onward.backward(saved[0], d_out, batch, Carry()))
