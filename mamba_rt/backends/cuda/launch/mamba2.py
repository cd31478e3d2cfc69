"""Launches for Mamba-2's scan."""

from typing import Any

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.launch.reductions import Reductions
from mamba_rt.backends.cuda.launch.ssd import CHUNK, ChunkedScan, scan_sizes
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.mamba2 import Mamba2Scan, ScanInputs
from mamba_rt.backends.interface.runtime import Batch, Carry, split


class Mamba2(Reductions):
    def mamba2_scan(self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        closed, opened = state.split(*scan.state_widths)
        serving, sizes = bool(state.initial or state.final) and not batch.packed, scan_sizes(scan.shape)
        if serving and batch.length == 1 and state.in_place:
            return self._mamba2_step(scan, inputs, batch, closed.final, opened.final), None

        x, b, c, raw_dt = inputs
        reopens = serving and bool(state.initial) and not batch.aligned
        span = batch.length + (CHUNK - 1 if reopens else 0)
        if reopens:
            x = self._reopen(x, opened.initial, 0, batch, span, sizes)
            b = self._reopen(b, opened.initial, scan.shape.channels, batch, span, sizes)
            c = self._reopen(c, None, 0, batch, span, sizes)

        chunks = ChunkedScan(self, scan.shape, batch, span)
        steps = raw_dt, scan.dt_bias.value, scan.a_log.value, batch.positions, batch.length, *scan.dt_limit
        arguments = chunks.decays, *steps, opened.initial if reopens else None, span, int(serving)
        self.launch("mamba2/mamba2_decays", chunks.chunks * scan.shape.heads, *arguments, **sizes)
        y = chunks.forward(x, b, c, scan.skip.value, closed)
        if serving and state.final:
            tokens = x, b, chunks.decays, batch.positions, batch.length, span
            self.launch("mamba2/mamba2_keep_pending", batch.sequences * CHUNK, opened.final, *tokens, **sizes)
        if reopens:
            every, y = y, self.empty(inputs.x.shape, self.dtype)
            self.elementwise(
                "mamba2/mamba2_new_rows", y.shape, y, every, _flat(batch), batch.length, span, most=8, **sizes
            )
        return y, (chunks, steps)

    def mamba2_scan_backward(
        self, d_inputs: ScanInputs, dy: Tensor, scan: Mamba2Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        (chunks, steps), heads = saved, scan.shape.heads
        d_decays = chunks.backward(d_inputs.x, d_inputs.b, d_inputs.c, dy, d_state.split(*scan.state_widths)[0])
        partials = self.empty((chunks.chunks, 3 * heads), self.wide)
        arguments = d_inputs.raw_dt, partials, d_decays, chunks.decays, *steps, heads, chunks.parts
        self.launch("mamba2/mamba2_decays_backward", chunks.chunks * heads, *arguments)
        self.add_gradients(partials, scan.dt_bias, scan.a_log, scan.skip)

    def mamba2_close(self, target: Tensor, scan: Mamba2Scan, state: Tensor, positions: Tensor) -> None:
        arguments = target, *split(state, *scan.state_widths), scan.a_log.value, positions
        self.elementwise("mamba2/mamba2_close", target.shape, *arguments, most=1, **scan_sizes(scan.shape))

    def _mamba2_step(
        self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, closed: Tensor, opened: Tensor
    ) -> Tensor:
        y, tiles = self.empty(inputs.x.shape, self.dtype), ChunkedScan(self, scan.shape, batch)
        weights = scan.dt_bias.value, scan.a_log.value, scan.skip.value
        arguments = y, closed, opened, *inputs, *weights, batch.positions, *scan.dt_limit
        self.launch("mamba2/mamba2_step", batch.sequences * tiles.strips, *arguments, **tiles.constants(closed, opened))
        return y

    def _reopen(
        self, fresh: Tensor, opened: Tensor | None, first: int, batch: Batch, span: int, sizes: dict[str, Constant]
    ) -> Tensor:
        out = self.empty((batch.sequences * span, fresh.shape[1]), self.dtype)
        arguments = out, fresh, opened, _flat(batch), first, batch.length, span
        self.elementwise("mamba2/mamba2_reopen", out.shape, *arguments, most=8, **sizes)
        return out


def _flat(batch: Batch) -> Tensor:
    return batch.positions.reshape(batch.positions.size)
