"""The Mamba-2 mixer: convolve, scan, gate and norm."""

import functools
from typing import Any

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.mamba2 import Mamba2Scan, ScanInputs, ScanShape
from mamba_rt.backends.interface.runtime import Batch, Tensor, split
from mamba_rt.nn import init
from mamba_rt.nn.blocks import Projections
from mamba_rt.nn.cache import CacheSpec, LayerCache, Packing, Pending, PerSequence, scan_with_pending
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import Conv
from mamba_rt.nn.parameters import Role, Scope, Shape


def _first_a_log(random: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.log(random.uniform(1, 16, shape)).astype(np.float32)


class Mamba2:
    overwrites = False

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        own, channels = config.mamba2, config.mamba2.channels(config.d_model)
        shape = ScanShape(channels // own.headdim, own.headdim, own.ngroups, own.d_state)
        self.ops = ops
        self.xbc_widths = channels, shape.keys, shape.keys
        self.widths = channels, sum(self.xbc_widths), shape.heads  # z, xBC, dt

        self.conv = Conv(ops, scope.within("conv1d"), sum(self.xbc_widths), own.d_conv, own.conv_bias)
        self.scan = Mamba2Scan(
            shape,
            dt_bias=scope.declare("dt_bias", (shape.heads,), Role.VECTOR, init.dt_bias),
            a_log=scope.declare("A_log", (shape.heads,), Role.VECTOR, _first_a_log),
            skip=scope.declare("D", (shape.heads,), Role.VECTOR, init.constant(1)),
            dt_limit=own.dt_limit,
        )
        gain = scope.declare("norm.weight", (channels,), Role.VECTOR, init.constant(1)) if own.rmsnorm else None
        self.norm = (gain, config.norm_eps, own.norm_groups or own.ngroups, not own.norm_before_gate) if gain else None
        parts = channels, *self.xbc_widths, shape.heads
        multipliers = np.repeat(own.projection_multipliers, parts)
        self.projections = Projections(parts, channels, own.bias, own.bias, multipliers=multipliers)

    def cache_spec(self) -> CacheSpec:
        packing = None
        if widths := self.ops.mamba2_packed_widths(self.scan):
            packing = Packing(dict(zip(("ssm", "pending"), widths, strict=True)), self._pack, self._unpack)
        return {
            "conv": PerSequence(self.conv.state_size),
            "ssm": PerSequence(self.scan.shape.state_size),
            "pending": Pending(self.scan.saved_pending_width, self._flush, packing=packing),
        }

    def forward(self, projected: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        z, xbc, raw_dt = split(projected, *self.widths)
        x, b, c = split(self.conv.forward(xbc, batch, cache["conv"]), *self.xbc_widths)
        scan = functools.partial(self.ops.mamba2_scan, self.scan, ScanInputs(x, b, c, raw_dt))
        y, scanned = scan_with_pending(self.ops.traits, batch, cache, scan)
        gated = self.ops.gated_norm(y, z, *self.norm) if self.norm else self.ops.gate(y, z)
        return gated, (z, xbc, cache["conv"], scanned, y)

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_cache: LayerCache) -> Tensor:
        ops, (z, xbc, conv_state, scanned, y) = self.ops, saved
        d_projected = ops.empty((d_out.shape[0], sum(self.widths)), ops.dtype)
        d_convolved, dy = ops.empty(xbc.shape, ops.dtype), ops.empty(y.shape, ops.dtype)
        dz, d_xbc, d_raw_dt = split(d_projected, *self.widths)
        dx, db, dc = split(d_convolved, *self.xbc_widths)

        if self.norm:
            ops.gated_norm_backward(dy, dz, d_out, y, z, *self.norm)
        else:
            ops.gate_backward(dy, dz, d_out, y, z)
        ops.mamba2_scan_backward(ScanInputs(dx, db, dc, d_raw_dt), dy, self.scan, scanned, batch, d_cache["ssm"])
        self.conv.backward(d_xbc, d_convolved, xbc, batch, conv_state, d_cache["conv"])
        return d_projected

    def _flush(self, target: LayerCache, cache: LayerCache, positions: Tensor) -> None:
        self.ops.mamba2_flush(target["ssm"].final, self.scan, cache["ssm"].final, cache["pending"].final, positions)

    def _pack(self, cache: LayerCache, saved: LayerCache) -> None:
        tokens = saved["pending"].final if saved["pending"].final.shape[1] else None
        self.ops.mamba2_pack(cache["ssm"].final, cache["pending"].final, self.scan, saved["ssm"].final, tokens)

    def _unpack(self, saved: LayerCache, cache: LayerCache) -> None:
        target = saved["ssm"].final, saved["pending"].final
        self.ops.mamba2_unpack(*target, self.scan, cache["ssm"].final, cache["pending"].final)
