"""The Dragon (BDH), from vectors to vectors. All layers share their weights and the norm N; each has its own state.

    x = N(input), and then for each layer:
    a = relu(x Wx)      c = N(memory(q = a, v = x))      g = relu(c Wy)      x = N(x + N(dropout(a g) Wd))

a, c and g have a group of columns for each head.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.extras import ExtraOps, extra_ops
from mamba_rt.backends.interface.extras.pointwise_norm import Curve, PointwiseNorm
from mamba_rt.backends.interface.extras.projections import Projection, Relu
from mamba_rt.backends.interface.extras.rho import RhoAttention, Rwkv8, alibi_decay, initial_raw_decay
from mamba_rt.backends.interface.runtime import Batch, Parameter, Tensor
from mamba_rt.nn import init
from mamba_rt.nn.blocks import ForwardContext
from mamba_rt.nn.cache import CacheSpec, LayerCache, PerSequence, StateLayout, initial_only
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.formats import Ternary
from mamba_rt.nn.layers import AddNorm
from mamba_rt.nn.parameters import Entry, Initializer, Role, Scope

FIRST_ALPHA = {"tanh": 0.5, "erf": 0.886}


def first_weights(inputs: int, outputs: int, layers: int = 1) -> Initializer:
    return init.normal(min(0.02, (inputs + outputs) ** -0.5) / layers**0.5)


class RhoMemory:
    def __init__(self, ops: ExtraOps, config: ModelConfig, scope: Scope) -> None:
        own = config.dragon
        decay = alibi_decay(own.heads, own.slopes) if own.position == "alibi" else None
        rotation = None if own.position == "alibi" else own.position
        self.ops, self.rule = ops, RhoAttention(own.heads, own.latent(config.d_model), config.d_model, decay, rotation)

    def cache_spec(self) -> CacheSpec:
        return {"rho": PerSequence(self.rule.state_width)}

    def forward(self, q: Tensor, v: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        return self.ops.rho_attention(self.rule, q, v, batch, cache["rho"])

    def backward(self, saved: Any, dy: Tensor, batch: Batch, d_cache: LayerCache) -> tuple[Tensor, Tensor]:
        return self.ops.rho_attention_backward(dy, self.rule, saved, batch, d_cache["rho"])


class Rwkv8Memory:
    def __init__(self, ops: ExtraOps, config: ModelConfig, scope: Scope) -> None:
        heads, latent = config.dragon.heads, config.dragon.latent(config.d_model)
        decay = scope.declare("raw_decay", (heads * latent,), Role.VECTOR, lambda *_: initial_raw_decay(heads, latent))
        self.ops, self.rule = ops, Rwkv8(heads, latent, config.d_model, decay)

    def cache_spec(self) -> CacheSpec:
        return dict(zip(("rho", "n"), map(PerSequence, self.rule.state_widths), strict=True))

    def forward(self, q: Tensor, v: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        return self.ops.rwkv8(self.rule, q, v, batch, cache["rho"], cache["n"])

    def backward(self, saved: Any, dy: Tensor, batch: Batch, d_cache: LayerCache) -> tuple[Tensor, Tensor]:
        return self.ops.rwkv8_backward(dy, self.rule, saved, batch, d_cache["rho"], d_cache["n"])


class HeadNorm:
    """N, which has the parameters of any other norm."""

    def __init__(self, ops: ExtraOps, config: ModelConfig, scope: Scope) -> None:
        plain = AddNorm(ops, config, scope)
        self.ops, self.settings = ops, (plain.weight, plain.bias, plain.eps)

    def forward(self, x: Tensor, plus: Tensor = None) -> Tensor:
        return self.ops.norm_heads(x, plus, *self.settings)

    def backward(self, d_out: Tensor, x: Tensor, plus: Tensor = None) -> Tensor:
        return self.ops.norm_heads_backward(d_out, x, plus, *self.settings)


class CurveNorm:
    """N as weight * tanh(alpha x) + bias, or as weight * erf(alpha x + shift) + bias."""

    def __init__(self, ops: ExtraOps, curve: Curve, width: int, scope: Scope) -> None:
        def declare(name: str, size: int, first: float) -> Parameter:
            return scope.declare(name, (size,), Role.VECTOR, init.constant(first))

        weight, bias, alpha = (
            declare("weight", width, 1),
            declare("bias", width, 0),
            declare("alpha", 1, FIRST_ALPHA[curve]),
        )
        shift = declare("shift", 1, 0) if curve == "erf" else None
        self.ops, self.norm = ops, PointwiseNorm(curve, weight, bias, alpha, shift)

    def forward(self, x: Tensor, plus: Tensor = None) -> Tensor:
        return self.ops.pointwise_norm(x, plus, self.norm)

    def backward(self, d_out: Tensor, x: Tensor, plus: Tensor = None) -> Tensor:
        return self.ops.pointwise_norm_backward(d_out, x, plus, self.norm)


class Layer(NamedTuple):
    """What one layer computes, from its input to the branch that is added to it. None is yet to be made."""

    x: Tensor
    a: Tensor = None
    g: Tensor = None
    decoded: Tensor = None
    read: Tensor = None
    saved: Any = None
    c: Tensor = None
    u: Tensor = None
    branch: Tensor = None


class Dragon:
    expert_counts: Tensor = None
    norm: HeadNorm | CurveNorm

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        own, width, mixer = config.dragon, config.d_model, scope.within("mixer")

        def projection(name: str, inputs: int, outputs: int, heads: int = 1) -> Entry:
            first = first_weights(inputs, outputs // heads, config.n_layer)
            mixer.declare(f"{name}.weight", (outputs, inputs), Role.MATRIX, first)
            entry = mixer.entry(f"{name}.weight")
            entry.projection = True
            return entry

        self.ops = ops = extra_ops(ops, "'dragon' layers")
        self.dropout_rate, self.relu = config.dropout, Relu(own.threshold)
        norm = scope.within("norm")
        self.norm = HeadNorm(ops, config, norm) if own.norm == "standard" else CurveNorm(ops, own.norm, width, norm)
        encoder_x = projection("encoder_x", width, own.expand * width, own.heads)
        self.memory = (RhoMemory if own.memory == "rho" else Rwkv8Memory)(ops, config, mixer)
        encoder_y = projection("encoder_y", width, own.expand * width, own.heads)
        decoder = projection("decoder", own.expand * width, width)
        self._matrices = encoder_x, encoder_y, decoder
        self.block_names = [f"{scope.prefix}layers.{index}.mixer" for index in range(config.n_layer)]
        self.layout = StateLayout([self.memory.cache_spec()] * config.n_layer)

    def forward(self, residual: Tensor, ctx: ForwardContext) -> tuple[Tensor, list[Any]]:
        x, kept, first = self.norm.forward(residual), [residual], replace(ctx, batch=ctx.first_batch)
        for index, cache in enumerate(ctx.cache):
            layer = self._completed(Layer(x), first, cache, index)
            x = self.norm.forward(x, layer.branch)
            if ctx.batch.backward:
                projections = Layer(layer.x, layer.a, layer.g, layer.decoded)
                kept.append({"mixers": projections, "layers": Layer(layer.x)}.get(ctx.recompute, layer))
        return x, kept

    def backward(self, kept: list[Any], d_out: Tensor, ctx: ForwardContext) -> Tensor:
        """Every layer adds to the gradient of every weight."""
        ops, norm, (encoder_x, encoder_y, decoder) = self.ops, self.norm, self._projections()
        dx = d_out
        for index in reversed(range(len(ctx.cache))):
            layer = kept.pop()
            if layer.branch is None:
                layer = self._completed(layer, ctx, initial_only(ctx.cache[index]), index)
            d_sum = norm.backward(dx, layer.x, layer.branch)
            du = ops.project_backward(norm.backward(d_sum, layer.decoded), layer.u, decoder)
            du = self._dropout(du, ctx, index)
            dc = ops.project_backward(ops.masked_product(du, layer.a, where=layer.g), layer.c, encoder_y)
            dq, dv = self.memory.backward(layer.saved, norm.backward(dc, layer.read), ctx.batch, ctx.d_cache[index])
            dx = ops.project_backward(ops.masked_product(du, layer.g, dq, where=layer.a), layer.x, encoder_x)
            dx = ops.scaled_sum(1, dx, ops.scaled_sum(1, dv, d_sum))
        return norm.backward(dx, kept.pop())

    def branches(self, residual: Tensor, ctx: ForwardContext) -> tuple[Tensor, ...]:
        _, kept = self.forward(residual, replace(ctx, batch=replace(ctx.batch, backward=True)))
        return tuple(layer.branch for layer in kept[1:])

    def _completed(self, known: Layer, ctx: ForwardContext, cache: LayerCache, index: int) -> Layer:
        ops, (x, a, g, decoded) = self.ops, known[:4]
        encoder_x, encoder_y, decoder = self._projections()
        a = ops.project(x, encoder_x, self.relu) if a is None else a
        read, saved = self.memory.forward(a, x, ctx.batch, cache)
        c = self.norm.forward(read)
        g = ops.project(c, encoder_y, self.relu) if g is None else g
        u = self._dropout(ops.masked_product(a, g), ctx, index)
        decoded = ops.project(u, decoder) if decoded is None else decoded
        return Layer(x, a, g, decoded, read, saved, c, u, self.norm.forward(decoded))

    def _projections(self) -> list[Projection]:
        return [
            Projection(entry.parameter, coded=entry.format.coded if isinstance(entry.format, Ternary) else None)
            for entry in self._matrices
        ]

    def _dropout(self, x: Tensor, ctx: ForwardContext, index: int) -> Tensor:
        if ctx.seed is None or not self.dropout_rate:
            return x
        return self.ops.dropout(x, self.dropout_rate, ctx.seed, index)
