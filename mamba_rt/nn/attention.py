"""The attention mixer: project, perhaps convolve and rotate, attend, project back."""

from typing import Any

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.attention import AttentionShape, Rotary
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import Conv, Linear
from mamba_rt.nn.parameters import Scope


class Attention:
    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        own, d_model = config.attention, config.d_model
        heads, key_heads, head_dim = own.sizes(d_model)
        shape = AttentionShape(heads, key_heads, head_dim, float(own.softmax_scale or head_dim**-0.5))
        self.ops, self.shape = ops, shape
        width, pairs = shape.channels + shape.kv_width, own.rotary_emb_dim // 2

        self.in_proj = Linear(ops, scope.within("in_proj"), d_model, width, own.qkv_proj_bias)
        self.conv = Conv(ops, scope.within("conv1d"), width, own.d_conv, bias=True, silu=False) if own.d_conv else None
        self.rotary = Rotary(heads + key_heads, head_dim, pairs, own.rotary_emb_base) if pairs else None
        self.out_proj = Linear(
            ops, scope.within("out_proj"), shape.channels, d_model, own.out_proj_bias, config.branches
        )
        self.overwrites = bool(self.rotary and not self.conv)
        self.conv_size = self.conv.state_size if self.conv else 0

    def state_size(self, capacity: int) -> int:
        return self.conv_size + capacity * self.shape.kv_width

    def forward(self, projected: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        conv_state, cache = self._split(state)
        qkv = self.conv.forward(projected, batch, conv_state) if self.conv else projected
        if self.rotary:
            self.ops.rotate(qkv, self.rotary, batch)
        y, attended = self.ops.attention(self.shape, qkv, batch, cache)
        return y, (projected, conv_state, attended)

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_state: Carry) -> Tensor:
        ops, (projected, conv_state, attended) = self.ops, saved
        d_conv_state, d_cache = self._split(d_state)
        d_projected = d_qkv = ops.attention_backward(d_out, self.shape, attended, batch, d_cache)
        if self.rotary:
            ops.rotate(d_qkv, self.rotary, batch, direction=-1)
        if self.conv:
            d_projected = ops.empty(projected.shape, ops.dtype)
            self.conv.backward(d_projected, d_qkv, projected, batch, conv_state, d_conv_state)
        return d_projected

    def _split(self, state: Carry) -> list[Carry]:
        """The convolution's state, and the cache, which is all the rest."""
        widths = [side.shape[1] for side in (state.initial, state.final) if side is not None]
        return state.split(self.conv_size, max(widths, default=self.conv_size) - self.conv_size)
