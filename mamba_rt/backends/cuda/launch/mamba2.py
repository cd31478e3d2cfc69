"""Launches for Mamba-2's scan."""

from typing import Any

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Argument
from mamba_rt.backends.cuda.launch.reductions import Reductions
from mamba_rt.backends.cuda.launch.ssd import CHUNK, TILE, ChunkedScan, scan_sizes
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.mamba2 import Mamba2Scan, ScanInputs, ScanShape
from mamba_rt.backends.interface.runtime import Batch, Carry
from mamba_rt.utils.sizes import ceil_div

BAND, REST_WORDS = 16, {"bfloat16": 17, "float16": 32, "float32": 0}  # as in kernels/ssd/packed.cuh


class Mamba2(Reductions):
    def mamba2_scan(
        self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Carry, pending: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        if pending and batch.mode in ("decode", "verify"):
            return self._mamba2_step(scan, inputs, batch, state.final, pending), None

        # A row that starts within a chunk is scanned behind that chunk's pending tokens.
        (x, b, c, raw_dt), sizes = inputs, scan_sizes(scan.shape)
        tiles = _tile_constants(scan.shape)
        earlier = None if batch.aligned else pending
        span = batch.length + (CHUNK - 1 if earlier else 0)
        if earlier:
            x = self._behind_pending(x, earlier, batch, span, tiles, is_keys=False)
            b = self._behind_pending(b, earlier, batch, span, tiles, is_keys=True)
            c = self._behind_pending(c, None, batch, span, tiles, is_keys=True)

        chunks = ChunkedScan(self, scan.shape, batch, span)
        steps = raw_dt, scan.dt_bias.value, scan.a_log.value, batch.positions, batch.length, *scan.dt_limit
        arguments = chunks.decays, *steps, earlier, batch.slots, span, int(pending is not None)
        self.launch("mamba2/mamba2_decays", chunks.places, *arguments, **sizes)
        y = chunks.forward(x, b, c, scan.skip.value, state, packed=pending is not None)
        if pending:
            tokens = x, b, chunks.decays, batch.positions, batch.slots, batch.length, span
            self._each_tile("keep_pending", scan.shape, batch.sequences, pending, *tokens)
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
        self.launch("mamba2/mamba2_decays_backward", chunks.places, *arguments)
        self.add_gradients(partials, scan.dt_bias, scan.a_log, scan.skip)

    def mamba2_flush(self, target: Tensor, scan: Mamba2Scan, state: Tensor, pending: Tensor, positions: Tensor) -> None:
        saved = self.empty(target.shape, self.wide), self.empty((target.shape[0], scan.saved_tokens_width), self.wide)
        self.mamba2_unpack(*saved, scan, state, pending)
        arguments = target, *saved, scan.a_log.value, positions
        self.elementwise("mamba2/mamba2_flush", target.shape, *arguments, most=1, **scan_sizes(scan.shape))

    def mamba2_packed_widths(self, scan: Mamba2Scan) -> tuple[int, int] | None:
        """As kernels/ssd/packed.cuh and kernels/mamba2/pending_tiles.cuh lay them out."""
        shape, band = scan.shape, BAND * TILE * self.dtype.itemsize // self.wide.itemsize
        bands, tiles = shape.heads * ceil_div(shape.head_dim, BAND), ceil_div(shape.state, TILE)
        state = bands * tiles * (band + 32 * REST_WORDS[self.dtype.name])
        return state, shape.heads * CHUNK + (bands + shape.groups * tiles * TILE // BAND) * band

    def mamba2_pack(
        self, state: Tensor, pending: Tensor, scan: Mamba2Scan, saved_state: Tensor, saved_pending: Tensor | None
    ) -> None:
        self._each_tile("pack", scan.shape, state.shape[0], state, pending, saved_state, saved_pending)

    def mamba2_unpack(
        self, saved_state: Tensor, saved_pending: Tensor, scan: Mamba2Scan, state: Tensor, pending: Tensor
    ) -> None:
        self._each_tile("unpack", scan.shape, state.shape[0], saved_state, saved_pending, state, pending)

    def _each_tile(self, name: str, shape: ScanShape, sequences: int, *arguments: Argument) -> None:
        """For a kernel with a block for each strip and each tile of b."""
        tiles = shape.heads * ceil_div(shape.head_dim, TILE) + shape.groups * ceil_div(shape.state, TILE)
        self.launch(f"mamba2/mamba2_{name}", sequences * tiles, *arguments, **_tile_constants(shape))

    def _mamba2_step(
        self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Tensor, pending: Tensor
    ) -> Tensor:
        y, tiles = self.empty(inputs.x.shape, self.dtype), ChunkedScan(self, scan.shape, batch)
        weights = scan.dt_bias.value, scan.a_log.value, scan.skip.value
        arguments = y, state, pending, *inputs, *weights, batch.positions, batch.slots, *scan.dt_limit
        constants = {**tiles.constants(), "LENGTH": batch.length}
        self.launch("mamba2/mamba2_step", y.shape[0] * tiles.strips, *arguments, **constants)
        return y

    def _behind_pending(
        self, fresh: Tensor, pending: Tensor | None, batch: Batch, span: int, sizes: dict[str, Constant], is_keys: bool
    ) -> Tensor:
        out = self.empty((batch.sequences * span, fresh.shape[1]), self.dtype)
        arguments = out, fresh, pending, _flat(batch), batch.slots, int(is_keys), batch.length, span
        self.elementwise("mamba2/mamba2_behind_pending", out.shape, *arguments, most=8, **sizes)
        return out


def _tile_constants(shape: ScanShape) -> dict[str, Constant]:
    return {**scan_sizes(shape), "ALIGNED": False}


def _flat(batch: Batch) -> Tensor:
    return batch.positions.reshape(batch.positions.size)
