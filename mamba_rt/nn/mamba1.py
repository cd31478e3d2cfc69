"""The Mamba-1 mixer: convolve, scan and gate."""

import functools
import math
from typing import Any

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.mamba1 import Mamba1Scan
from mamba_rt.backends.interface.runtime import Batch, Tensor, split
from mamba_rt.nn import init
from mamba_rt.nn.blocks import Projections
from mamba_rt.nn.cache import CacheSpec, LayerCache, PerSequence
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import Conv, Linear
from mamba_rt.nn.parameters import Role, Scope, Shape


def _first_a_log(random: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.tile(np.log(np.arange(1, shape[1] + 1, dtype=np.float32)), (shape[0], 1))


class Mamba1:
    overwrites = False

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        own, channels = config.mamba1, config.mamba1.expand * config.d_model
        rank = own.dt_rank or math.ceil(config.d_model / 16)
        self.ops, self.widths = ops, (channels, channels)  # x, z

        self.conv = Conv(ops, scope.within("conv1d"), channels, own.d_conv, own.conv_bias)
        widths = {"dt_norm.weight": rank, "B_norm.weight": own.d_state, "C_norm.weight": own.d_state}
        gains = widths if own.mixer_rms_weights else {}
        self.scan = Mamba1Scan(
            channels,
            rank,
            own.d_state,
            x_proj=Linear(ops, scope.within("x_proj"), channels, rank + 2 * own.d_state, bias=False).weight,
            dt_proj=Linear(ops, scope.within("dt_proj"), rank, channels, bias=False).weight,
            dt_bias=scope.declare("dt_proj.bias", (channels,), Role.VECTOR, init.dt_bias),
            a_log=scope.declare("A_log", (channels, own.d_state), Role.VECTOR, _first_a_log),
            skip=scope.declare("D", (channels,), Role.VECTOR, init.constant(1)),
            eps=own.mixer_rms_eps,
            gains=tuple(scope.declare(name, (width,), Role.VECTOR, init.constant(1)) for name, width in gains.items()),
        )
        self.projections = Projections((channels, channels), channels, own.bias, own.bias)

    def cache_spec(self) -> CacheSpec:
        return {"conv": PerSequence(self.conv.state_size), "ssm": PerSequence(self.scan.channels * self.scan.state)}

    def forward(self, projected: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        x, z = split(projected, *self.widths)
        convolved = self.conv.forward(x, batch, cache["conv"])
        gated, scanned = batch.updating(cache["ssm"], functools.partial(self.ops.mamba1_scan, self.scan, convolved, z))
        return gated, (x, cache["conv"], scanned)

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_cache: LayerCache) -> Tensor:
        ops, (x, conv_state, scanned) = self.ops, saved
        d_projected = ops.empty((d_out.shape[0], sum(self.widths)), ops.dtype)
        d_convolved = ops.empty(x.shape, ops.dtype)
        dx, dz = split(d_projected, *self.widths)

        ops.mamba1_scan_backward(d_convolved, dz, d_out, self.scan, scanned, batch, d_cache["ssm"])
        self.conv.backward(dx, d_convolved, x, batch, conv_state, d_cache["conv"])
        return d_projected
