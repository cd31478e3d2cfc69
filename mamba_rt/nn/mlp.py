"""The activation between an MLP's two projections: y * silu(gate) of two halves side by side, or a squared ReLU."""

from typing import Any

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Batch, Tensor, split
from mamba_rt.nn.blocks import Projections
from mamba_rt.nn.cache import CacheSpec, LayerCache
from mamba_rt.nn.config import Activation


class Mlp:
    overwrites = False

    def __init__(
        self, ops: Backend, width: int, activation: Activation, bias: bool = False, gate_multiplier: float = 1
    ) -> None:
        self.ops, self.width, self.gated = ops, width, activation == "swiglu"
        parts, multipliers = ((width, width), [1, gate_multiplier]) if self.gated else ((width,), [1])
        self.projections = Projections(parts, width, bias, bias, ("fc1", "fc2"), np.repeat(multipliers, width))

    def cache_spec(self) -> CacheSpec:
        return {}

    def forward(self, projected: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        if self.gated:
            return self.ops.gate(*split(projected, self.width, self.width)), projected
        return self.ops.squared_relu(projected), projected

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_cache: LayerCache) -> Tensor:
        if not self.gated:
            return self.ops.squared_relu_backward(d_out, saved)
        d_projected = self.ops.empty(saved.shape, self.ops.dtype)
        (dy, d_gate), (y, gate) = (split(each, self.width, self.width) for each in (d_projected, saved))
        self.ops.gate_backward(dy, d_gate, d_out, y, gate)
        return d_projected
