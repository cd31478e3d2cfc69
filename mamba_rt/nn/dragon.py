"""The Dragon (BDH), from vectors to vectors. All layers share their weights and the norm N; each has its own state.

    x = N(input), and then for each layer:
    a = relu(x Wx)      c = N(memory(q = a, v = x))      g = relu(c Wy)      x = N(x + N(dropout(a g) Wd))

a, c and g have a group of columns for each head.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.extras.projections import Projection, Relu
from mamba_rt.backends.interface.extras.rho import RhoAttention, Rwkv8, alibi_decay, initial_raw_decay
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn import init
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import AddNorm, Linear, ternary
from mamba_rt.nn.parameters import Initializer, Role, Scope
from mamba_rt.nn.stack import ForwardContext
from mamba_rt.utils.sizes import round_up


def first_weights(inputs: int, outputs: int, layers: int = 1) -> Initializer:
    return init.normal(min(0.02, (inputs + outputs) ** -0.5) / layers**0.5)


class RhoMemory:
    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        own = config.dragon
        decay = alibi_decay(own.heads, own.slopes) if own.position == "alibi" else None
        rotation = None if own.position == "alibi" else own.position
        self.ops, self.rule = ops, RhoAttention(own.heads, own.latent(config.d_model), config.d_model, decay, rotation)

    def state_size(self, capacity: int) -> int:
        return self.rule.state_width

    def forward(self, q: Tensor, v: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        return self.ops.rho_attention(self.rule, q, v, batch, *state.split(self.rule.state_width))

    def backward(self, saved: Any, dy: Tensor, batch: Batch, d_state: Carry) -> tuple[Tensor, Tensor]:
        return self.ops.rho_attention_backward(dy, self.rule, saved, batch, *d_state.split(self.rule.state_width))


class Rwkv8Memory:
    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        heads, latent = config.dragon.heads, config.dragon.latent(config.d_model)
        decay = scope.declare("raw_decay", (heads * latent,), Role.VECTOR, lambda *_: initial_raw_decay(heads, latent))
        self.ops, self.rule = ops, Rwkv8(heads, latent, config.d_model, decay)

    def state_size(self, capacity: int) -> int:
        return sum(self.rule.state_widths)

    def forward(self, q: Tensor, v: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        return self.ops.rwkv8(self.rule, q, v, batch, *state.split(*self.rule.state_widths))

    def backward(self, saved: Any, dy: Tensor, batch: Batch, d_state: Carry) -> tuple[Tensor, Tensor]:
        return self.ops.rwkv8_backward(dy, self.rule, saved, batch, *d_state.split(*self.rule.state_widths))


class HeadNorm:
    """N, which has the parameters of any other norm."""

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        plain = AddNorm(ops, config, scope)
        self.ops, self.settings = ops, (plain.weight, plain.bias, plain.eps)

    def forward(self, x: Tensor, plus: Tensor = None) -> Tensor:
        return self.ops.norm_heads(x, plus, *self.settings)

    def backward(self, d_out: Tensor, x: Tensor, plus: Tensor = None) -> Tensor:
        return self.ops.norm_heads_backward(d_out, x, plus, *self.settings)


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
    """Takes the place of a `Stack`."""

    linears: tuple[Linear, ...] = ()  # that LoRA could adapt

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        own, width, mixer = config.dragon, config.d_model, scope.within("mixer")

        def projection(name: str, inputs: int, outputs: int, heads: int = 1) -> Projection:
            first = first_weights(inputs, outputs // heads, config.n_layer)
            weight = mixer.declare(f"{name}.weight", (outputs, inputs), Role.MATRIX, first)
            return ternary(ops, scope, weight) if config.ternary else Projection(weight)

        self.ops, self.dropout_rate, self.relu = ops, config.dropout, Relu(own.threshold)
        self.norm = HeadNorm(ops, config, scope.within("norm"))
        self.encoder_x = projection("encoder_x", width, own.expand * width, own.heads)
        self.memory = (RhoMemory if own.memory == "rho" else Rwkv8Memory)(ops, config, mixer)
        self.encoder_y = projection("encoder_y", width, own.expand * width, own.heads)
        self.decoder = projection("decoder", own.expand * width, width)
        self.blocks = [(self.norm, self.memory)] * config.n_layer

    def state_widths(self, capacity: int, closed: bool = False) -> list[int]:
        return [round_up(self.memory.state_size(capacity), 32)] * len(self.blocks)

    def forward(self, embedded: Tensor, ctx: ForwardContext) -> tuple[Tensor, list[Any]]:
        """`embedded` is in the wide type."""
        x, kept, first = self.norm.forward(embedded), [embedded], replace(ctx, batch=ctx.first_batch)
        for index, state in enumerate(ctx.state.split(*self.state_widths(ctx.capacity))):
            layer = self._completed(Layer(x), first, state, index)
            x = self.norm.forward(x, layer.branch)
            if ctx.batch.backward:
                projections = Layer(layer.x, layer.a, layer.g, layer.decoded)
                kept.append({"none": layer, "mixers": projections, "layers": Layer(layer.x)}[ctx.recompute])
        return x, kept

    def backward(self, kept: list[Any], dx: Tensor, ctx: ForwardContext) -> Tensor:
        """Empties `kept` as it goes, and returns the gradient of the input. Every layer adds to every weight's."""
        ops, norm, widths = self.ops, self.norm, self.state_widths(ctx.capacity)
        states, d_states = Carry(ctx.state.initial).split(*widths), ctx.d_state.split(*widths)
        for index in reversed(range(len(self.blocks))):
            layer = kept.pop()
            if layer.branch is None:
                layer = self._completed(layer, ctx, states[index], index)
            d_sum = norm.backward(dx, layer.x, layer.branch)
            du = ops.project_backward(norm.backward(d_sum, layer.decoded), layer.u, self.decoder)
            du = self._dropout(du, ctx, index)
            dc = ops.project_backward(ops.masked_product(du, layer.a, where=layer.g), layer.c, self.encoder_y)
            dq, dv = self.memory.backward(layer.saved, norm.backward(dc, layer.read), ctx.batch, d_states[index])
            dx = ops.project_backward(ops.masked_product(du, layer.g, dq, where=layer.a), layer.x, self.encoder_x)
            dx = ops.scaled_sum(1, dx, ops.scaled_sum(1, dv, d_sum))
        return norm.backward(dx, kept.pop())

    def branches(self, embedded: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        _, kept = self.forward(embedded, ForwardContext(replace(batch, backward=True)))
        return tuple(layer.branch for layer in kept[1:])

    def _completed(self, known: Layer, ctx: ForwardContext, state: Carry, index: int) -> Layer:
        ops, (x, a, g, decoded) = self.ops, known[:4]
        a = ops.project(x, self.encoder_x, self.relu) if a is None else a
        read, saved = self.memory.forward(a, x, ctx.batch, state)
        c = self.norm.forward(read)
        g = ops.project(c, self.encoder_y, self.relu) if g is None else g
        u = self._dropout(ops.masked_product(a, g), ctx, index)
        decoded = ops.project(u, self.decoder) if decoded is None else decoded
        return Layer(x, a, g, decoded, read, saved, c, u, self.norm.forward(decoded))

    def _dropout(self, x: Tensor, ctx: ForwardContext, index: int) -> Tensor:
        if ctx.seed is None or not self.dropout_rate:
            return x
        return self.ops.dropout(x, self.dropout_rate, ctx.seed, index)
