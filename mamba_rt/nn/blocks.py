"""A block is one branch of the residual stream. It owns its projections, and the stack only norms and adds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.moe import Balance
from mamba_rt.backends.interface.runtime import Batch, Tensor
from mamba_rt.nn.cache import CacheSpec, LayerCache, initial_only
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import Linear, times
from mamba_rt.nn.parameters import Scope

# What the backward pass makes again instead of keeping it, from the fastest to the leanest: nothing, the scans' states,
# all but the projections, or everything.
Recompute = Literal["none", "states", "mixers", "layers"]


@dataclass(frozen=True)
class ForwardContext:
    """The circumstances of one pass through the model."""

    batch: Batch
    cache: Sequence[LayerCache]  # one for each block
    d_cache: Sequence[LayerCache] = ()  # its gradients, if a backward pass follows
    seed: Tensor = None  # of dropout, which is off without one
    recompute: Recompute = "none"
    balance: Balance | None = None  # the load-balancing loss of each mixture of experts

    @property
    def keeps_all(self) -> bool:
        """Whether the forward pass keeps the result of every op for the backward pass."""
        return self.batch.backward and self.recompute in ("none", "states")

    @property
    def first_batch(self) -> Batch:
        """The batch for a forward pass that the backward pass may do again."""
        return replace(self.batch, backward=self.keeps_all, lean=self.recompute == "states")


class Block(Protocol):
    def cache_spec(self) -> CacheSpec: ...

    def forward(self, x: Tensor, ctx: ForwardContext, cache: LayerCache) -> tuple[Tensor, Any]:
        """The output, and what `backward` needs, which is less under `ctx.recompute`."""

    def backward(
        self, saved: Any, x: Tensor, dy: Tensor, ctx: ForwardContext, cache: LayerCache, d_cache: LayerCache
    ) -> Tensor:
        """The gradient of `x`. Also fills the initial side of `d_cache`."""


class Projections(NamedTuple):
    """The linear layers on either side of a mixer."""

    into: tuple[int, ...]  # the widths of what the mixer takes, side by side
    out_of: int  # and the width that it gives
    in_bias: bool = False
    out_bias: bool = False
    names: tuple[str, str] = "in_proj", "out_proj"
    multipliers: np.ndarray | None = None  # for each column of the first one's output


class Mixer(Protocol):
    """What lies between a block's two projections. It is built from `(ops, config, scope)`."""

    projections: Projections
    overwrites: bool  # whether `forward` changes `projected`

    def cache_spec(self) -> CacheSpec: ...

    def forward(self, projected: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        """The output, and what `backward` needs."""

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_cache: LayerCache) -> Tensor:
        """The gradient of `projected`. Also fills the initial side of `d_cache`."""


class Saved(NamedTuple):
    """What `Projected` keeps for its backward pass, which computes again whatever is None."""

    projected: Tensor = None
    mixed: Tensor = None
    by_mixer: Any = None


class Projected:
    """The block out_proj(mixer(in_proj(x)))."""

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope, mixer: Mixer) -> None:
        self.ops, self.mixer, own = ops, mixer, mixer.projections
        self.multipliers = None
        if own.multipliers is not None and (own.multipliers != 1).any():
            self.multipliers = ops.constant(own.multipliers.astype(ops.wide))
        first, last = map(scope.within, own.names)
        self.in_proj = Linear(ops, first, config.d_model, sum(own.into), own.in_bias, projection=True)
        self.in_proj.entry.parts = own.into
        self.out_proj = Linear(ops, last, own.out_of, config.d_model, own.out_bias, config.branches, projection=True)

    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec()

    def forward(self, x: Tensor, ctx: ForwardContext, cache: LayerCache) -> tuple[Tensor, Saved]:
        projected = self._scaled(self.in_proj.forward(x))
        mixed, by_mixer = self.mixer.forward(projected, ctx.first_batch, cache)
        y = self.out_proj.forward(mixed)
        if ctx.keeps_all:
            return y, Saved(projected, mixed, by_mixer)
        return y, Saved(projected) if ctx.recompute == "mixers" and not self.mixer.overwrites else Saved()

    def backward(
        self, saved: Saved, x: Tensor, dy: Tensor, ctx: ForwardContext, cache: LayerCache, d_cache: LayerCache
    ) -> Tensor:
        projected, mixed, by_mixer = saved
        if projected is None:
            projected = self._scaled(self.in_proj.forward(x))
        if mixed is None:
            mixed, by_mixer = self.mixer.forward(projected, ctx.batch, initial_only(cache))
        d_mixed = self.out_proj.backward(mixed, dy)
        return self.in_proj.backward(x, self._scaled(self.mixer.backward(by_mixer, d_mixed, ctx.batch, d_cache)))

    def _scaled(self, projected: Tensor) -> Tensor:
        if self.multipliers is not None:
            self.ops.scale_columns(projected, self.multipliers)
        return projected


class Scaled:
    """The block `after` * block(`before` * x)."""

    def __init__(self, ops: Backend, block: Block, before: float, after: float) -> None:
        self.ops, self.block, self.before, self.after = ops, block, before, after

    def cache_spec(self) -> CacheSpec:
        return self.block.cache_spec()

    def forward(self, x: Tensor, ctx: ForwardContext, cache: LayerCache) -> tuple[Tensor, Any]:
        y, saved = self.block.forward(times(self.ops, self.before, x), ctx, cache)
        return times(self.ops, self.after, y), saved

    def backward(
        self, saved: Any, x: Tensor, dy: Tensor, ctx: ForwardContext, cache: LayerCache, d_cache: LayerCache
    ) -> Tensor:
        x, dy = times(self.ops, self.before, x), times(self.ops, self.after, dy)
        return times(self.ops, self.before, self.block.backward(saved, x, dy, ctx, cache, d_cache))


class Parallel:
    """Mamba-2 and attention on one input. Their outputs are added, and their caches' pieces lie side by side."""

    def __init__(self, ops: Backend, mamba: Block, attention: Block) -> None:
        self.ops, self.mamba, self.attention = ops, mamba, attention

    def cache_spec(self) -> CacheSpec:
        return {**self.mamba.cache_spec(), **self.attention.cache_spec()}

    def forward(self, x: Tensor, ctx: ForwardContext, cache: LayerCache) -> tuple[Tensor, Any]:
        y, by_mamba = self.mamba.forward(x, ctx, cache)
        other, by_attention = self.attention.forward(x, ctx, cache)
        return self.ops.scaled_sum(1, y, other), (by_mamba, by_attention)

    def backward(
        self, saved: Any, x: Tensor, dy: Tensor, ctx: ForwardContext, cache: LayerCache, d_cache: LayerCache
    ) -> Tensor:
        dx = self.mamba.backward(saved[0], x, dy, ctx, cache, d_cache)
        return self.ops.scaled_sum(1, dx, self.attention.backward(saved[1], x, dy, ctx, cache, d_cache))
