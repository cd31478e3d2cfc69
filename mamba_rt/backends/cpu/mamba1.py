"""Mamba-1's scan. In training, the reference joins it to the projections that select."""

from typing import Any

import numpy as np

from mamba_rt.backends.cpu.runtime import CompiledRuntime, with_own_rows
from mamba_rt.backends.interface.mamba1 import BareGradients, BareInputs, BareScan, Mamba1Scan
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor, split
from mamba_rt.utils.sizes import ceil_div

BLOCK, CHUNK = 32, 64  # as in mamba1.cpp


class Mamba1(CompiledRuntime):
    def mamba1_scan(self, scan: Mamba1Scan, x: Tensor, z: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        self._note_mode(batch)
        if batch.mode == "train":
            return super().mamba1_scan(scan, x, z, batch, state)
        parts = split(self.linear(x, scan.x_proj), *scan.widths)
        if scan.eps:
            gains = scan.gains or [Parameter(np.ones(width, self.wide)) for width in scan.widths]
            parts = [
                self.add_norm(part, None, gain, None, scan.eps)[0] for part, gain in zip(parts, gains, strict=True)
            ]
        r, b, c = parts
        return self.bare_scan(scan.bare, BareInputs(x, z, self.linear(r, scan.dt_proj), b, c), batch, state)

    def bare_scan(self, scan: BareScan, inputs: BareInputs, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        self._note_mode(batch)
        batch, state = with_own_rows(batch, state)
        (x, z, raw_dt, b, c), y, size = inputs, self.empty(inputs.x.shape), scan.channels * scan.state
        checkpoints = self.empty((batch.sequences * ceil_div(batch.length, CHUNK), size)) if batch.backward else None
        common = batch, scan.channels, scan.state, x, raw_dt, b, c, scan.dt_bias, scan.a_log, scan.skip, checkpoints
        tasks = batch.sequences * ceil_div(scan.channels, BLOCK)
        self._launch("mamba1_scan", tasks, *common, y, state.initial, self._or_scratch(state.final, batch, size))
        return y if z is None else self.gate(y, z), (common, y)

    def bare_scan_backward(
        self, d: BareGradients, d_out: Tensor, scan: BareScan, inputs: BareInputs, saved: Any, batch: Batch,
        d_state: Carry,
    ) -> None:  # fmt: skip
        (common, y), dy = saved, d_out
        if inputs.z is not None:
            dy = self.empty(y.shape)
            self.gate_backward(dy, d.z, d_out, y, inputs.z)
        blocks, size = ceil_div(scan.channels, BLOCK), scan.channels * scan.state
        d_keys = self.zeros((len(y), blocks * 2 * scan.state), self.wide)
        d_a_logs, d_skips = (self.zeros((batch.sequences, width), self.wide) for width in (size, scan.channels))
        d.x[...] = d.raw_dt[...] = 0
        gradients = d.x, d.raw_dt, d_keys, d_a_logs, d_skips, dy, self._or_scratch(d_state.initial, batch, size)
        self._launch("mamba1_scan_backward", batch.sequences * blocks, *common, *gradients, d_state.final)
        self._by_rows("add_parts", d.keys.shape, d.keys, d_keys, blocks, 2 * scan.state)
        for parameter, shares in (scan.dt_bias, d.raw_dt), (scan.a_log, d_a_logs), (scan.skip, d_skips):
            self._add_rows(parameter.grad, shares)
