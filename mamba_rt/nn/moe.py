"""The mixture of experts: a router, the experts' MLPs, and perhaps a shared MLP that every token takes."""

from typing import Any, NamedTuple

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.moe import Router, Routing
from mamba_rt.backends.interface.runtime import Batch, Tensor
from mamba_rt.nn import init
from mamba_rt.nn.blocks import ForwardContext, Projected
from mamba_rt.nn.cache import CacheSpec, LayerCache
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import Linear
from mamba_rt.nn.mlp import Mlp
from mamba_rt.nn.parameters import Role, Scope


class Routed(NamedTuple):
    """What the experts compute, with a row for each choice."""

    routing: Routing
    rows: Tensor
    projected: Tensor
    hidden: Tensor
    outputs: Tensor


class Moe:
    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope, counts: Tensor) -> None:
        """Training leaves in `counts` how many of the batch's tokens chose each expert."""
        own, d_model, bias = config.moe, config.d_model, None
        self.ops, self.counts, self.mlp = ops, counts, Mlp(ops, own.width or d_model, own.activation)
        self.gate = Linear(ops, scope.within("router"), d_model, own.experts, bias=False)
        if own.router == "sigmoid":
            bias = scope.declare("router.selection_bias", (own.experts,), Role.VECTOR, init.constant(0))
            scope.entry("router.selection_bias").frozen = True
        sigmoid = own.router == "sigmoid"
        self.router = Router(
            own.experts, own.top_k, sigmoid, own.normalize, own.scale, own.groups, own.top_groups, bias
        )

        def experts(name: str, inputs: int, outputs: tuple[int, ...], branches: int = 1) -> Linear:
            parts = outputs * own.experts
            layer = Linear(ops, scope.within(name), inputs, sum(parts), False, branches, projection=True)
            layer.entry.experts, layer.entry.parts = own.experts, parts
            return layer

        self.fc1 = experts("experts.fc1", d_model, self.mlp.projections.into)
        self.fc2 = experts("experts.fc2", self.mlp.width, (d_model,), config.branches)
        self.shared = None
        if own.shared_width:
            self.shared = Projected(ops, config, scope.within("shared"), Mlp(ops, own.shared_width, own.activation))

    def cache_spec(self) -> CacheSpec:
        return {}

    def forward(self, x: Tensor, ctx: ForwardContext, cache: LayerCache) -> tuple[Tensor, Any]:
        routed = self._experts(x, ctx.batch)
        shared, by_shared = self.shared.forward(x, ctx, cache) if self.shared else (None, None)
        return self.ops.combine(routed.outputs, routed.routing, shared), (routed if ctx.keeps_all else None, by_shared)

    def backward(
        self, saved: Any, x: Tensor, dy: Tensor, ctx: ForwardContext, cache: LayerCache, d_cache: LayerCache
    ) -> Tensor:
        ops, (routed, by_shared) = self.ops, saved
        routing, rows, projected, hidden, outputs = routed or self._experts(x, ctx.batch)
        d_outputs, d_weights = ops.combine_backward(dy, outputs, routing)
        d_hidden = self.fc2.entry.format.routed_backward(hidden, d_outputs, routing)
        d_rows = self.fc1.entry.format.routed_backward(
            rows, self.mlp.backward(projected, d_hidden, ctx.batch, {}), routing
        )
        dx = self.gate.backward(x, ops.route_backward(d_weights, routing, ctx.balance))
        if self.shared:
            dx = ops.scaled_sum(1, self.shared.backward(by_shared, x, dy, ctx, cache, d_cache), dx)
        return ops.dispatch_backward(d_rows, routing, dx)

    def _experts(self, x: Tensor, batch: Batch) -> Routed:
        ops, logits = self.ops, self.ops.linear(x, self.gate.weight, wide=True)
        counts = self.counts if batch.backward else ops.empty(self.counts.shape, np.int32)
        routing = ops.route(counts, self.router, logits, batch, [self.fc1.weight, self.fc2.weight])
        rows = ops.dispatch(x, routing)
        projected = self.fc1.entry.format.routed(rows, routing)
        hidden, _ = self.mlp.forward(projected, batch, {})
        return Routed(routing, rows, projected, hidden, self.fc2.entry.format.routed(hidden, routing))
