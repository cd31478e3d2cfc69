"""The residual stack, from vectors to vectors: h += mixer(norm(h)) for each block, then a last norm."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn.attention import Attention
from mamba_rt.nn.bidirectional import Bidirectional
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import AddNorm, Mixer, ternary
from mamba_rt.nn.mamba1 import Mamba1
from mamba_rt.nn.mamba2 import Mamba2
from mamba_rt.nn.mamba3 import Mamba3
from mamba_rt.nn.mlp import GatedMlp
from mamba_rt.nn.parameters import Scope
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import round_up

MIXERS: dict[str, Callable[[Backend, ModelConfig, Scope], Mixer]] = {
    "mamba2": Mamba2,
    "mamba3": Mamba3,
    "mamba1": Mamba1,
    "attention": Attention,
}

# What the backward pass runs again instead of keeping its results: nothing, all but the projections, or everything.
Recompute = Literal["none", "mixers", "layers"]


@dataclass(frozen=True)
class ForwardContext:
    """The circumstances of one pass through the stack."""

    batch: Batch
    state: Carry = Carry()
    d_state: Carry = Carry()
    capacity: int = 0  # the longest document that the state has room for, where a mixer's state grows
    seed: Tensor = None  # of dropout, which is off without one
    recompute: Recompute = "none"
    closed: bool = (
        False  # whether the state has no room for Mamba-2's pending tokens, which a packed batch does without
    )

    @property
    def first_batch(self) -> Batch:
        """For a forward pass that may be done again. A lone token would take the decode kernels, so it stays as is."""
        return replace(self.batch, backward=False) if self.recompute != "none" and self.batch.length > 1 else self.batch


class Saved(NamedTuple):
    """What a block leaves for its backward pass, which makes again whatever is None."""

    residual: Tensor
    projected: Tensor = None
    u: Tensor = None
    y: Tensor = None
    saved: Any = None


def open_size(mixer: object) -> int:
    """The last columns of a mixer's state, which only serve decoding."""
    return mixer.scan.state_widths[1] if isinstance(mixer, Mamba2) else 0


class Stack:
    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope, causal: bool = True) -> None:
        """`causal` says that the owner relies on no output seeing a later input."""
        if causal and config.bidirectional:
            raise MambaError("'model.bidirectional' would let a language model see the tokens that it is to predict")
        self.ops, self.dropout_rate, self.bidirectional = ops, config.dropout, config.bidirectional
        self.blocks: list[tuple[AddNorm, Mixer]] = []
        for index, kind in enumerate(config.layer_kinds):
            layer = scope.within(f"layers.{index}")
            main = functools.partial(Bidirectional, MIXERS[kind]) if config.bidirectional else MIXERS[kind]
            parts = [("norm", "mixer", main)] + ([("norm2", "mlp", GatedMlp)] if config.d_intermediate else [])
            for norm, name, mixer in parts:
                self.blocks.append((AddNorm(ops, config, layer.within(norm)), mixer(ops, config, layer.within(name))))
        self.last_norm = AddNorm(ops, config, scope.within("norm_f"))
        self.linears = [linear for _, mixer in self.blocks for linear in (mixer.in_proj, mixer.out_proj)]
        if config.ternary:
            for linear in self.linears:
                linear.ternary = ternary(ops, scope, linear.weight, linear.bias)

    def state_widths(self, capacity: int, closed: bool = False) -> list[int]:
        """Each block's columns of the state, padded to keep the next block's aligned."""
        return [round_up(mixer.state_size(capacity) - closed * open_size(mixer), 32) for _, mixer in self.blocks]

    def forward(self, residual: Tensor, ctx: ForwardContext) -> tuple[Tensor, list[Any]]:
        """`residual` is in the wide type."""
        if self.bidirectional and (ctx.state.initial is not None or ctx.state.final is not None):
            raise MambaError("'model.bidirectional' layers cannot carry a state")
        residual, branch, kept = self._dropout(residual, ctx, -1), None, []
        states = ctx.state.split(*self.state_widths(ctx.capacity, ctx.closed))
        for index, (norm, mixer) in enumerate(self.blocks):
            u, residual = norm.forward(residual, branch)
            projected = mixer.in_proj.forward(u)
            y, saved = mixer.forward(projected, ctx.first_batch, states[index])
            branch = self._dropout(mixer.out_proj.forward(y), ctx, index)
            if ctx.batch.backward and ctx.recompute == "none":
                kept.append(Saved(residual, projected, u, y, saved))
            elif ctx.batch.backward:
                kept.append(Saved(residual, projected if ctx.recompute == "mixers" and not mixer.overwrites else None))
        out, residual = self.last_norm.forward(residual, branch)
        return out, [*kept, residual]

    def backward(self, kept: list[Any], d_out: Tensor, ctx: ForwardContext) -> Tensor:
        """Empties `kept` as it goes, and returns the gradient of the input."""
        widths = self.state_widths(ctx.capacity, ctx.closed)
        states, d_states = Carry(ctx.state.initial).split(*widths), ctx.d_state.split(*widths)
        d_residual, d_branch = self.last_norm.backward(kept.pop(), d_out, None)
        for index, (norm, mixer) in reversed(list(enumerate(self.blocks))):
            residual, projected, u, y, saved = kept.pop()
            if u is None:
                u, _ = norm.forward(residual, None)
                projected = mixer.in_proj.forward(u) if projected is None else projected
                y, saved = mixer.forward(projected, ctx.batch, states[index])
            dy = mixer.out_proj.backward(y, self._dropout(d_branch, ctx, index))
            du = mixer.in_proj.backward(u, mixer.backward(saved, dy, ctx.batch, d_states[index]))
            d_residual, d_branch = norm.backward(residual, du, d_residual)
        return self._dropout(d_residual, ctx, -1)

    def branches(self, residual: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """What each block adds, for finding a fault."""
        branches = [None]
        for norm, mixer in self.blocks:
            u, residual = norm.forward(residual, branches[-1])
            y, _ = mixer.forward(mixer.in_proj.forward(u), batch, Carry())
            branches.append(mixer.out_proj.forward(y))
        return tuple(branches[1:])

    def _dropout(self, x: Tensor, ctx: ForwardContext, block: int) -> Tensor:
        if ctx.seed is None or not self.dropout_rate:
            return x
        return self.ops.dropout(x, self.dropout_rate, ctx.seed, block + 1)
