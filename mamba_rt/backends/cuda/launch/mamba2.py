"""Launches for Mamba-2's scan."""

from typing import Any

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.launch.reductions import Reductions
from mamba_rt.backends.cuda.launch.ssd import CHUNK, ChunkedScan, scan_sizes
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.mamba2 import Mamba2Scan, ScanInputs
from mamba_rt.backends.interface.runtime import Batch, Carry


class Mamba2(Reductions):
    def mamba2_scan(
        self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Carry, pending: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        if pending and batch.mode == "decode":
            return self._mamba2_step(scan, inputs, batch, state.final, pending), None

        # A row that starts within a chunk is scanned behind that chunk's pending tokens.
        (x, b, c, raw_dt), sizes = inputs, scan_sizes(scan.shape)
        earlier = None if batch.aligned else pending
        span = batch.length + (CHUNK - 1 if earlier else 0)
        if earlier:
            x = self._behind_pending(x, earlier, 0, batch, span, sizes)
            b = self._behind_pending(b, earlier, scan.shape.channels, batch, span, sizes)
            c = self._behind_pending(c, None, 0, batch, span, sizes)

        chunks = ChunkedScan(self, scan.shape, batch, span)
        steps = raw_dt, scan.dt_bias.value, scan.a_log.value, batch.positions, batch.length, *scan.dt_limit
        arguments = chunks.decays, *steps, earlier, batch.slots, span, int(pending is not None)
        self.launch("mamba2/mamba2_decays", chunks.chunks * scan.shape.heads, *arguments, **sizes)
        y = chunks.forward(x, b, c, scan.skip.value, state)
        if pending:
            tokens = x, b, chunks.decays, batch.positions, batch.slots, batch.length, span
            self.launch("mamba2/mamba2_keep_pending", batch.sequences * CHUNK, pending, *tokens, **sizes)
        if earlier:
            every, y = y, self.empty(inputs.x.shape, self.dtype)
            self.elementwise(
                "mamba2/mamba2_new_rows", y.shape, y, every, _flat(batch), batch.length, span, most=8, **sizes
            )
        return y, (chunks, steps)

    def mamba2_scan_backward(
        self, d_inputs: ScanInputs, dy: Tensor, scan: Mamba2Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        (chunks, steps), heads = saved, scan.shape.heads
        d_decays = chunks.backward(d_inputs.x, d_inputs.b, d_inputs.c, dy, d_state)
        partials = self.empty((chunks.chunks, 3 * heads), self.wide)
        arguments = d_inputs.raw_dt, partials, d_decays, chunks.decays, *steps, heads, chunks.parts
        self.launch("mamba2/mamba2_decays_backward", chunks.chunks * heads, *arguments)
        self.add_gradients(partials, scan.dt_bias, scan.a_log, scan.skip)

    def mamba2_flush(self, target: Tensor, scan: Mamba2Scan, state: Tensor, pending: Tensor, positions: Tensor) -> None:
        arguments = target, state, pending, scan.a_log.value, positions
        self.elementwise("mamba2/mamba2_flush", target.shape, *arguments, most=1, **scan_sizes(scan.shape))

    def _mamba2_step(
        self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Tensor, pending: Tensor
    ) -> Tensor:
        y, tiles = self.empty(inputs.x.shape, self.dtype), ChunkedScan(self, scan.shape, batch)
        weights = scan.dt_bias.value, scan.a_log.value, scan.skip.value
        arguments = y, state, pending, *inputs, *weights, batch.positions, batch.slots, *scan.dt_limit
        self.launch("mamba2/mamba2_step", batch.sequences * tiles.strips, *arguments, **tiles.constants(state, pending))
        return y

    def _behind_pending(
        self, fresh: Tensor, pending: Tensor | None, first: int, batch: Batch, span: int, sizes: dict[str, Constant]
    ) -> Tensor:
        out = self.empty((batch.sequences * span, fresh.shape[1]), self.dtype)
        arguments = out, fresh, pending, _flat(batch), batch.slots, first, batch.length, span
        self.elementwise("mamba2/mamba2_behind_pending", out.shape, *arguments, most=8, **sizes)
        return out


def _flat(batch: Batch) -> Tensor:
    return batch.positions.reshape(batch.positions.size)
