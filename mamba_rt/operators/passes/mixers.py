"""All of Mamba-1 and of Mamba-2 between their two projections. `x` is the first projection's result.

The convolution is part of `load`: running it again costs little, and its output is as large as the scan's.
"""

from collections.abc import Sequence
from typing import Any

from mamba_rt.backends.interface.eager import Array
from mamba_rt.backends.interface.mamba1 import Mamba1Scan
from mamba_rt.backends.interface.mamba2 import Mamba2Scan, ScanInputs, ScanShape
from mamba_rt.backends.interface.runtime import Carry, Tensor, split
from mamba_rt.operators.passes.base import SequencePass


class Mamba1MixerPass(SequencePass):
    def load(self, *settings: Any) -> None:
        (channels, size), rank = self.arrays["A_log"].shape, self.arrays["dt_proj"].shape[1]
        projections = self.projection("x_proj"), self.projection("dt_proj")
        weights = self.weights("dt_bias", channels), self.weights("A_log"), self.weights("D", channels)
        self.scan = Mamba1Scan(channels, rank, size, *projections, *weights, eps=None)
        self.state = self.carry(channels * size)

        x, self.z = split(self.rows("x"), channels, channels)
        self.conv = x, self.weights("conv_weight"), self.optional("conv_bias"), self.batch, Carry()
        self.convolved = self.ops.conv(*self.conv)

    def forward(self) -> Sequence[Tensor]:
        out, self.saved = self.ops.mamba1_scan(self.scan, self.convolved, self.z, self.batch, self.state)
        return self.with_state(out, self.state)

    def backward(self, d_out: Array, *d_rest: Array) -> None:
        ops, scan = self.ops, self.scan
        dx, dz = split(self.d_rows("x"), scan.channels, scan.channels)
        d_convolved, d_state = ops.empty(dx.shape, ops.dtype), self.d_carry(scan.channels * scan.state, *d_rest)
        ops.mamba1_scan_backward(d_convolved, dz, self.as_rows(d_out), scan, self.saved, self.batch, d_state)
        ops.conv_backward(dx, d_convolved, *self.conv, Carry())


class Mamba2MixerPass(SequencePass):
    def load(self, *settings: Any) -> None:
        *sizes, silu, dt_min, dt_max, eps, gate_first = settings
        shape, gain = ScanShape(*sizes), self.optional("norm")
        weights = self.weights("dt_bias", shape.heads), self.weights("A_log"), self.weights("D", shape.heads)
        self.scan, self.silu = Mamba2Scan(shape, *weights, (dt_min, dt_max)), silu
        self.norm = (gain, eps, shape.groups, gate_first) if gain else None
        self.xbc_widths = shape.channels, shape.keys, shape.keys
        self.widths = shape.channels, sum(self.xbc_widths), shape.heads  # z, xBC, dt
        self.state = self.carry(shape.state_size)

        self.z, xbc, raw_dt = split(self.rows("x"), *self.widths)
        self.conv = xbc, self.weights("conv_weight"), self.optional("conv_bias"), self.batch, Carry()
        x, b, c = split(self.ops.conv(*self.conv, silu), *self.xbc_widths)
        self.inputs = ScanInputs(x, b, c, raw_dt)

    def forward(self) -> Sequence[Tensor]:
        ops = self.ops
        self.y, self.saved = ops.mamba2_scan(self.scan, self.inputs, self.batch, self.state)
        out = ops.gated_norm(self.y, self.z, *self.norm) if self.norm else ops.gate(self.y, self.z)
        return self.with_state(out, self.state)

    def backward(self, d_out: Array, *d_rest: Array) -> None:
        ops = self.ops
        dz, d_xbc, d_raw_dt = split(self.d_rows("x"), *self.widths)
        d_convolved = ops.empty(d_xbc.shape, ops.dtype)
        dy = d_xbc[:, : self.y.shape[1]]  # free until the convolution's backward pass, and this is the peak of memory
        dx, db, dc = split(d_convolved, *self.xbc_widths)

        if self.norm:
            ops.gated_norm_backward(dy, dz, self.as_rows(d_out), self.y, self.z, *self.norm)
        else:
            ops.gate_backward(dy, dz, self.as_rows(d_out), self.y, self.z)
        d_state = self.d_carry(self.scan.shape.state_size, *d_rest)
        ops.mamba2_scan_backward(ScanInputs(dx, db, dc, d_raw_dt), dy, self.scan, self.saved, self.batch, d_state)
        ops.conv_backward(d_xbc, d_convolved, *self.conv, Carry(), self.silu)
