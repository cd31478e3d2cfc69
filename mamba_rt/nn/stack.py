"""The residual stack, from vectors to vectors: h += block(norm(h)) for each block, then a last norm."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.nn.attention import Attention
from mamba_rt.nn.bidirectional import Bidirectional
from mamba_rt.nn.blocks import Block, ForwardContext, Mixer, Parallel, Projected, Scaled
from mamba_rt.nn.cache import StateLayout
from mamba_rt.nn.config import PARALLEL, ModelConfig
from mamba_rt.nn.layers import AddNorm
from mamba_rt.nn.mamba1 import Mamba1
from mamba_rt.nn.mamba2 import Mamba2
from mamba_rt.nn.mamba3 import Mamba3
from mamba_rt.nn.mlp import Mlp
from mamba_rt.nn.moe import Moe
from mamba_rt.nn.parameters import Scope

MIXERS: dict[str, Callable[[Backend, ModelConfig, Scope], Mixer]] = {
    "mamba1": Mamba1,
    "mamba2": Mamba2,
    "mamba3": Mamba3,
    "attention": Attention,
}
NAMES = ("norm", "mixer"), ("norm2", "mlp")  # of a layer's first block and its second, each after its norm's


def make_block(kind: str, ops: Backend, config: ModelConfig, scope: Scope, expert_counts: Iterator[Tensor]) -> Block:
    block: Block
    before, after = 1.0, config.residual_multiplier
    if kind == PARALLEL:
        mamba, attention = (
            make_block(each, ops, config, scope.within(each), expert_counts) for each in ("mamba2", "attention")
        )
        return Parallel(ops, mamba, attention)
    if kind == "moe":
        block = Moe(ops, config, scope, next(expert_counts))
    elif kind == "mlp":
        own, after = config.mlp, after * config.mlp.out_multiplier
        block = Projected(ops, config, scope, Mlp(ops, config.mlp_width, own.activation, own.bias, own.gate_multiplier))
    else:
        mixer = MIXERS[kind](ops, config, scope)
        if config.bidirectional:
            mixer = Bidirectional(ops, mixer, MIXERS[kind](ops, config, scope.within("reverse")))
        block = Projected(ops, config, scope, mixer)
        if kind in ("mamba2", "attention"):
            before, after = getattr(config, kind).in_multiplier, after * getattr(config, kind).out_multiplier
    return block if before == after == 1 else Scaled(ops, block, before, after)


class Stack:
    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        self.ops, self.dropout_rate = ops, config.dropout
        self.blocks: list[tuple[AddNorm, Block]] = []
        self.block_names: list[str] = []
        mixtures = sum(kinds.count("moe") for kinds in config.blocks)
        self.expert_counts: Tensor = None
        if mixtures:
            self.expert_counts = ops.zeros((mixtures, config.moe.experts), np.int32)
        counts = (self.expert_counts[row] for row in range(mixtures))
        for index, kinds in enumerate(config.blocks):
            layer = scope.within(f"layers.{index}")
            for kind, (norm_name, name) in zip(kinds, NAMES, strict=False):
                norm = AddNorm(ops, config, layer.within(norm_name))
                self.blocks.append((norm, make_block(kind, ops, config, layer.within(name), counts)))
                self.block_names.append(layer.prefix + name)
        self.last_norm = AddNorm(ops, config, scope.within("norm_f"))
        self.layout = StateLayout([block.cache_spec() for _, block in self.blocks])

    def forward(self, residual: Tensor, ctx: ForwardContext) -> tuple[Tensor, list[Any]]:
        residual, branch, kept = self._dropout(residual, ctx, -1), None, []
        for index, (norm, block) in enumerate(self.blocks):
            x, residual = norm.forward(residual, branch)
            y, saved = block.forward(x, ctx, ctx.cache[index])
            branch = self._dropout(y, ctx, index)
            if ctx.batch.backward:
                kept.append((residual, x if ctx.keeps_all else None, saved))
        out, residual = self.last_norm.forward(residual, branch)
        return out, [*kept, residual]

    def backward(self, kept: list[Any], d_out: Tensor, ctx: ForwardContext) -> Tensor:
        d_residual, d_branch = self.last_norm.backward(kept.pop(), d_out, None)
        for index, (norm, block) in reversed(list(enumerate(self.blocks))):
            residual, x, saved = kept.pop()
            if x is None:
                x, _ = norm.forward(residual, None)
            dy = self._dropout(d_branch, ctx, index)
            dx = block.backward(saved, x, dy, ctx, ctx.cache[index], ctx.d_cache[index])
            d_residual, d_branch = norm.backward(residual, dx, d_residual)
        return self._dropout(d_residual, ctx, -1)

    def branches(self, residual: Tensor, ctx: ForwardContext) -> tuple[Tensor, ...]:
        branches = [None]
        for (norm, block), cache in zip(self.blocks, ctx.cache, strict=True):
            x, residual = norm.forward(residual, branches[-1])
            branches.append(block.forward(x, ctx, cache)[0])
        return tuple(branches[1:])

    def _dropout(self, x: Tensor, ctx: ForwardContext, block: int) -> Tensor:
        if ctx.seed is None or not self.dropout_rate:
            return x
        return self.ops.dropout(x, self.dropout_rate, ctx.seed, block + 1)
