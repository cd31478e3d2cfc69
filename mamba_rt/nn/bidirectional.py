"""A mixer that reads each document both ways. The two ways share the projections, and their outputs are added."""

from typing import Any

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn.blocks import Mixer
from mamba_rt.nn.cache import CacheSpec, LayerCache


class Bidirectional:
    def __init__(self, ops: Backend, onward: Mixer, reverse: Mixer) -> None:
        self.ops, self.onward, self.reverse = ops, onward, reverse
        self.projections, self.overwrites = onward.projections, onward.overwrites
        self._no_state = dict.fromkeys(onward.cache_spec(), Carry())

    def cache_spec(self) -> CacheSpec:
        return {}

    def forward(self, projected: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        turned, reverse_saved = self.reverse.forward(self.ops.reverse(projected, batch), batch, self._no_state)
        y, saved = self.onward.forward(projected, batch, self._no_state)
        return self.ops.reverse(turned, batch, plus=y), (saved, reverse_saved)

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_cache: LayerCache) -> Tensor:
        d_turned = self.reverse.backward(saved[1], self.ops.reverse(d_out, batch), batch, self._no_state)
        return self.ops.reverse(d_turned, batch, plus=self.onward.backward(saved[0], d_out, batch, self._no_state))
