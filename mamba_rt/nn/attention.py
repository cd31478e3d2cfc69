"""The attention mixer: perhaps convolve and rotate, then attend."""

from typing import Any

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.attention import AttentionShape, Rotary
from mamba_rt.backends.interface.runtime import Batch, Tensor
from mamba_rt.nn.blocks import Projections
from mamba_rt.nn.cache import CacheSpec, LayerCache, PerSequence, PerToken
from mamba_rt.nn.config import AttentionConfig, ModelConfig
from mamba_rt.nn.layers import Conv
from mamba_rt.nn.parameters import Scope


def rotary_frequencies(config: AttentionConfig) -> tuple[float, ...]:
    pairs = config.rotary_emb_dim // 2
    plain = config.rotary_emb_base ** -(np.arange(pairs) / pairs)
    kept = np.zeros(pairs)  # the share of each that is not divided by the factor
    if config.rotary_scaling == "llama3":
        turns = plain * config.rotary_original_length / (2 * np.pi)
        kept = np.interp(turns, [config.rotary_low_freq_factor, config.rotary_high_freq_factor], [0, 1])
    return tuple((plain * (kept + (1 - kept) / config.rotary_factor)).tolist())


class Attention:
    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        own, d_model = config.attention, config.d_model
        heads, key_heads, head_dim = own.sizes(d_model)
        shape = AttentionShape(heads, key_heads, head_dim, float(own.softmax_scale or head_dim**-0.5))
        self.ops, self.shape = ops, shape
        qkv = shape.channels, key_heads * head_dim, key_heads * head_dim
        width, pairs = sum(qkv), own.rotary_emb_dim // 2

        self.conv = Conv(ops, scope.within("conv1d"), width, own.d_conv, bias=True, silu=False) if own.d_conv else None
        self.rotary = Rotary(heads + key_heads, head_dim, rotary_frequencies(own)) if pairs else None
        self.projections = Projections(qkv, shape.channels, own.qkv_proj_bias, own.out_proj_bias)
        self.overwrites = bool(self.rotary and not self.conv)

    def cache_spec(self) -> CacheSpec:
        return {"qkv_conv": PerSequence(self.conv.state_size if self.conv else 0), "kv": PerToken(self.shape.kv_width)}

    def forward(self, projected: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        qkv = self.conv.forward(projected, batch, cache["qkv_conv"]) if self.conv else projected
        if self.rotary:
            self.ops.rotate(qkv, self.rotary, batch)
        if batch.mode != "train":
            return self.ops.paged_attention(self.shape, qkv, batch, cache["kv"].final), None
        y, attended = self.ops.attention(self.shape, qkv, batch, cache["kv"])
        return y, (projected, cache["qkv_conv"], attended)

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_cache: LayerCache) -> Tensor:
        ops, (projected, conv_state, attended) = self.ops, saved
        d_projected = d_qkv = ops.attention_backward(d_out, self.shape, attended, batch, d_cache["kv"])
        if self.rotary:
            ops.rotate(d_qkv, self.rotary, batch, direction=-1)
        if self.conv:
            d_projected = ops.empty(projected.shape, ops.dtype)
            self.conv.backward(d_projected, d_qkv, projected, batch, conv_state, d_cache["qkv_conv"])
        return d_projected
