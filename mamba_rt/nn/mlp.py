"""The gated MLP's activation: y * silu(gate), of two halves side by side."""

from typing import Any

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Batch, Tensor, split
from mamba_rt.nn.blocks import Projections
from mamba_rt.nn.cache import CacheSpec, LayerCache
from mamba_rt.nn.config import ModelConfig


class Mlp:
    overwrites = False

    def __init__(self, ops: Backend, config: ModelConfig) -> None:
        self.ops, self.width = ops, config.mlp_width
        self.projections = Projections(2 * self.width, self.width, names=("fc1", "fc2"))

    def cache_spec(self) -> CacheSpec:
        return {}

    def forward(self, projected: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        halves = split(projected, self.width, self.width)
        return self.ops.gate(*halves), halves

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_cache: LayerCache) -> Tensor:
        d_projected = self.ops.empty((d_out.shape[0], 2 * self.width), self.ops.dtype)
        dy, dz = split(d_projected, self.width, self.width)
        self.ops.gate_backward(dy, dz, d_out, *saved)
        return d_projected
