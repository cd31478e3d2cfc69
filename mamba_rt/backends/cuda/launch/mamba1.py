"""Launches for Mamba-1's scan. kernels/mamba1/scan.cuh says how the work is laid out."""

from typing import Any

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Argument, Struct
from mamba_rt.backends.cuda.launch.gemm import TILE
from mamba_rt.backends.cuda.launch.layers import Layers
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.mamba1 import BareGradients, BareInputs, BareScan, Mamba1Scan
from mamba_rt.backends.interface.runtime import Batch, Carry, split
from mamba_rt.utils.sizes import ceil_div, round_up

CHUNK = 16  # tokens from one checkpoint to the next
SLICE = 16  # values of a channel's state that are worked on at a time
STRIP = 64  # channels for each block
RESIDENT = 3  # blocks of the backward pass, or of a step, that fit on a multiprocessor


class Mamba1(Layers):
    def mamba1_scan(self, scan: Mamba1Scan, x: Tensor, z: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        selected = projected = self.linear(x, scan.x_proj, wide=bool(scan.eps))
        if scan.eps:
            selected = self.empty(projected.shape, self.dtype)
            self.launch("mamba1/mamba1_norms", x.shape[0], selected, projected, *_norm_arguments(scan))
        r, b, c = split(selected, *scan.widths)

        if batch.mode == "decode":
            out, strips = self.empty(x.shape, self.dtype), ceil_div(scan.channels, STRIP)
            share = step_share(batch.sequences, strips, self.device.multiprocessors)
            blocks = ceil_div(batch.sequences, share) * strips
            weights = scan.dt_proj.value, scan.dt_bias.value, scan.a_log.value, scan.skip.value
            arguments = out, state.final, state.initial, x, z, r, b, c, *weights
            where = batch.positions, batch.slots, batch.sequences
            constants = _constants(scan.bare, z, x, b, c, state.initial, state.final)  # b is aligned only if r is whole
            self.launch("mamba1/mamba1_step", blocks, *arguments, *where, **constants, RANK=scan.rank, SHARE=share)
            self.declare(writes=[out, state.final])
            return out, None

        out, checkpoints = self.bare_scan(scan.bare, BareInputs(x, z, self.linear(r, scan.dt_proj), b, c), batch, state)
        self.can_remake(out, z)
        return out, (x, z, projected, selected, checkpoints)

    def mamba1_scan_backward(
        self, dx: Tensor, dz: Tensor, d_out: Tensor, scan: Mamba1Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        x, z, projected, selected, checkpoints = saved
        d_selected, d_raw_dt = self.empty(selected.shape, self.dtype), self.empty(x.shape, self.dtype)
        (r, b, c), (dr, d_keys) = split(selected, *scan.widths), split(d_selected, scan.rank, 2 * scan.state)
        d = BareGradients(dx, dz, d_raw_dt, d_keys)
        with self.remaking(z) as out:
            inputs = BareInputs(x, z, self.linear(r, scan.dt_proj), b, c)  # raw_dt is cheaper to make again than keep
            self.bare_scan_backward(d, d_out, scan.bare, inputs, checkpoints, batch, d_state, out)

        if scan.rank % 8:  # Hopper's GEMM stores whole 16 bytes, which would run on into d_keys
            self.convert(dr, self.linear_backward(d_raw_dt, r, scan.dt_proj))
        else:
            self.linear_backward(d_raw_dt, r, scan.dt_proj, dx=dr)
        if scan.eps:
            d_gains = self.empty(projected.shape, self.wide) if scan.gains else None
            self.launch(
                "mamba1/mamba1_norms_backward", x.shape[0], d_selected, d_gains, projected, *_norm_arguments(scan)
            )
            if d_gains:
                self.add_gradients(d_gains, *scan.gains)
        self.gemm(scan.x_proj.grad, d_selected, x, transpose_a=True, accumulate=True)
        self._add_product(dx, d_selected, scan.x_proj.value)

    def bare_scan(self, scan: BareScan, inputs: BareInputs, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        out, checkpoints = self.empty(inputs.x.shape, self.dtype), None
        if batch.backward:
            chunks = batch.sequences * ceil_div(batch.length, CHUNK)
            checkpoints = self.empty((chunks, round_up(scan.channels, STRIP) * round_up(scan.state, SLICE)), self.dtype)
        # Half a strip for each block spreads few sequences more evenly, but takes a little over half the time.
        halves, whole = (batch.sequences * ceil_div(scan.channels, width) for width in (STRIP // 2, STRIP))
        rounds = [ceil_div(blocks, self.device.multiprocessors) for blocks in (halves, whole)]
        blocks, own = (halves, 1) if 0.6 * rounds[0] < rounds[1] else (whole, 2)
        weights = scan.dt_bias.value, scan.a_log.value, scan.skip.value
        arguments = out, checkpoints, state.final, state.initial, *inputs, *weights, batch.positions, batch.slots
        constants = _constants(scan, inputs.z, *inputs, state.initial, state.final)
        self.launch("mamba1/mamba1_scan", blocks, *arguments, batch.length, **constants, OWN=own)
        return out, checkpoints

    def bare_scan_backward(
        self, d: BareGradients, d_out: Tensor, scan: BareScan, inputs: BareInputs, saved: Any, batch: Batch,
        d_state: Carry, out: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Also fills `out` with the forward pass's result."""
        x, z, raw_dt, _, c = inputs
        tokens, strips, slices = x.shape[0], ceil_div(scan.channels, STRIP), ceil_div(scan.state, SLICE)
        constants = _constants(scan, z, *d, d_out, *inputs, d_state.initial, d_state.final)

        # Too few sequences to fill the GPU are cut into segments, after a cheap pass that sums up each one.
        wanted = max(1, RESIDENT * self.device.multiprocessors // (batch.sequences * strips))
        span = round_up(ceil_div(batch.length, wanted), 2 * CHUNK)
        segments, summaries = ceil_div(batch.length, span), None
        rest = scan.dt_bias.value, scan.a_log.value, batch.positions, batch.length, span
        if segments > 1:
            later = batch.sequences * (segments - 1)
            summaries = self.empty((later, scan.channels * (scan.state + 1)), self.wide)
            blocks = later * strips * slices
            self.launch("mamba1/mamba1_segments", blocks, summaries, d_out, z, raw_dt, c, *rest, **constants)

        partials = self.empty((batch.sequences * segments, scan.channels * (scan.state + 2)), self.wide)
        key_partials = self.empty((tokens, strips * slices * 2 * SLICE), self.wide)
        outputs = d.x, d.z, d.raw_dt, key_partials, partials, d_state.initial
        given = d_out, d_state.final, summaries, saved, *inputs, scan.skip.value, *rest
        self.launch("mamba1/mamba1_scan_backward", partials.shape[0] * strips, out, *outputs, *given, **constants)
        self.add_gradients(partials, scan.a_log, scan.dt_bias, scan.skip)
        blocks = ceil_div(tokens * slices * 2 * SLICE // 4, 128)
        self.launch("mamba1/mamba1_add_keys", blocks, d.keys, key_partials, tokens, **constants)

    def _add_product(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        (m, n), aligned = out.shape, all(each.aligned() for each in (out, a, b))
        blocks = ceil_div(m, TILE) * ceil_div(n, TILE)
        self.launch("mamba1/mamba1_add_product", blocks, out, a, b, m, n, a.shape[1], ALIGNED=aligned)
        self.declare(writes=[out])


def step_share(sequences: int, strips: int, multiprocessors: int) -> int:
    """Sequences for each block of a step: the fewest with which all blocks run at once, as each must load dt_proj."""
    return next((size for size in (1, 4, 8) if ceil_div(sequences, size) * strips <= RESIDENT * multiprocessors), 16)


def _norm_arguments(scan: Mamba1Scan) -> tuple[Argument, ...]:
    gains = [gain.value for gain in scan.gains] or [None] * 3
    return Struct(tuple(gains)), scan.rank, scan.state, scan.eps


def _constants(scan: BareScan, z: Tensor | None, *tensors: Tensor | None) -> dict[str, Constant]:
    aligned = all(vector_width(4, width, z, *tensors) == 4 for width in (scan.channels, scan.state))
    return {"CHANNELS": scan.channels, "STATE": scan.state, "ALIGNED": aligned, "HAS_Z": z is not None}
