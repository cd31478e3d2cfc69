"""Launches for Mamba-2's scan."""

from typing import Any

from mamba_rt.cuda.ops.ssd import ChunkedScan
from mamba_rt.cuda.ops.sums import Sums
from mamba_rt.cuda.runtime import ceil_div
from mamba_rt.cuda.tensor import Tensor, vector_width
from mamba_rt.ops.mamba2 import Mamba2Scan, ScanInputs
from mamba_rt.ops.runtime import Batch, Carry

STEP_CHANNELS = 16  # for each block of mamba2_step


class Mamba2(Sums):
    def mamba2_scan(self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        if batch.length == 1 and state.initial and state.final and not batch.backward:
            return self._mamba2_step(scan, inputs, batch, state), None
        chunks, heads = ChunkedScan(self, scan.shape, batch), scan.shape.heads
        steps = inputs.raw_dt, scan.dt_bias.value, scan.a_log.value, batch.positions, batch.length, heads
        self.launch("mamba2/mamba2_decays", chunks.chunks * heads, chunks.decays, *steps, *scan.dt_limit)
        return chunks.forward(inputs.x, inputs.b, inputs.c, scan.skip.value, state), (chunks, steps)

    def mamba2_scan_backward(
        self, d_inputs: ScanInputs, dy: Tensor, scan: Mamba2Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        (chunks, steps), heads = saved, scan.shape.heads
        d_decays = chunks.backward(d_inputs.x, d_inputs.b, d_inputs.c, dy, d_state)
        partials = self.empty((chunks.chunks, 3 * heads), self.wide)
        arguments = d_inputs.raw_dt, partials, d_decays, chunks.decays, *steps, chunks.parts, *scan.dt_limit
        self.launch("mamba2/mamba2_decays_backward", chunks.chunks * heads, *arguments)
        self.add_gradients(partials, scan.dt_bias, scan.a_log, scan.skip)

    def _mamba2_step(self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Carry) -> Tensor:
        y, shape = self.empty(inputs.x.shape, self.dtype), scan.shape
        weights = scan.dt_bias.value, scan.a_log.value, scan.skip.value
        arguments = y, state.final, state.initial, *inputs, *weights, batch.positions, *scan.dt_limit
        sizes = {"HEADS": shape.heads, "HEAD_DIM": shape.head_dim, "GROUPS": shape.groups, "STATE": shape.state}
        vector = vector_width(4, shape.state, state.initial, state.final, inputs.b, inputs.c)
        blocks = batch.sequences * ceil_div(shape.channels, STEP_CHANNELS)
        self.launch("mamba2/mamba2_step", blocks, *arguments, **sizes, VEC=vector)
        return y
