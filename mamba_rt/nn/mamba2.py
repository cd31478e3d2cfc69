"""The Mamba-2 mixer: project, convolve, scan, gate and norm, project back."""

from typing import Any

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.mamba2 import Mamba2Scan, ScanInputs, ScanShape
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor, split
from mamba_rt.nn import init
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.layers import Conv, Linear
from mamba_rt.nn.parameters import Role, Scope, Shape


def _first_a_log(random: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.log(random.uniform(1, 16, shape)).astype(np.float32)


class Mamba2:
    overwrites = False

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        own, channels = config.mamba2, config.mamba2.expand * config.d_model
        shape = ScanShape(channels // own.headdim, own.headdim, own.ngroups, own.d_state)
        self.ops = ops
        self.xbc_widths = channels, shape.keys, shape.keys
        self.widths = channels, sum(self.xbc_widths), shape.heads  # z, xBC, dt

        self.in_proj = Linear(ops, scope.within("in_proj"), config.d_model, sum(self.widths), own.bias)
        self.conv = Conv(ops, scope.within("conv1d"), sum(self.xbc_widths), own.d_conv, own.conv_bias)
        self.scan = Mamba2Scan(
            shape,
            dt_bias=scope.declare("dt_bias", (shape.heads,), Role.VECTOR, init.dt_bias),
            a_log=scope.declare("A_log", (shape.heads,), Role.VECTOR, _first_a_log),
            skip=scope.declare("D", (shape.heads,), Role.VECTOR, init.constant(1)),
            dt_limit=own.dt_limit,
        )
        gain = scope.declare("norm.weight", (channels,), Role.VECTOR, init.constant(1)) if own.rmsnorm else None
        self.norm = (gain, config.norm_eps, own.ngroups, not own.norm_before_gate) if gain else None
        self.out_proj = Linear(ops, scope.within("out_proj"), channels, config.d_model, own.bias, config.branches)
        self.state_widths = self.conv.state_size, sum(self.scan.state_widths)

    def state_size(self, capacity: int) -> int:
        return sum(self.state_widths)

    def forward(self, projected: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        conv_state, scan_state = state.split(*self.state_widths)
        z, xbc, raw_dt = split(projected, *self.widths)
        x, b, c = split(self.conv.forward(xbc, batch, conv_state), *self.xbc_widths)
        y, scanned = self.ops.mamba2_scan(self.scan, ScanInputs(x, b, c, raw_dt), batch, scan_state)
        gated = self.ops.gated_norm(y, z, *self.norm) if self.norm else self.ops.gate(y, z)
        return gated, (z, xbc, conv_state, scanned, y)

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_state: Carry) -> Tensor:
        ops, (z, xbc, conv_state, scanned, y) = self.ops, saved
        d_conv_state, d_scan_state = d_state.split(*self.state_widths)
        d_projected = ops.empty((d_out.shape[0], sum(self.widths)), ops.dtype)
        d_convolved, dy = ops.empty(xbc.shape, ops.dtype), ops.empty(y.shape, ops.dtype)
        dz, d_xbc, d_raw_dt = split(d_projected, *self.widths)
        dx, db, dc = split(d_convolved, *self.xbc_widths)

        if self.norm:
            ops.gated_norm_backward(dy, dz, d_out, y, z, *self.norm)
        else:
            ops.gate_backward(dy, dz, d_out, y, z)
        ops.mamba2_scan_backward(ScanInputs(dx, db, dc, d_raw_dt), dy, self.scan, scanned, batch, d_scan_state)
        self.conv.backward(d_xbc, d_convolved, xbc, batch, conv_state, d_conv_state)
        return d_projected
