"""Launches for the chunked scan of kernels/ssd. A family brings its own kernels for the decays."""

import numpy as np

from mamba_rt.cuda.compiler import Constant
from mamba_rt.cuda.runtime import CudaRuntime, ceil_div
from mamba_rt.cuda.tensor import Tensor
from mamba_rt.ops.mamba2 import ScanShape
from mamba_rt.ops.runtime import Batch, Carry

CHUNK = TILE = 64
DECAYS_BYTES, DECAY_GRADIENTS_BYTES = 1280, 1824  # the structures of kernels/ssd/decays.cuh


class ChunkedScan:
    """One pass. The caller fills `decays` before `forward`."""

    def __init__(self, ops: CudaRuntime, shape: ScanShape, batch: Batch) -> None:
        self.ops, self.shape, self.batch = ops, shape, batch
        self.chunks = batch.sequences * ceil_div(batch.length, CHUNK)
        self.strips, self.tiles = shape.heads * ceil_div(shape.head_dim, TILE), ceil_div(shape.state, TILE)
        self.slice = 2 if ops.dtype.itemsize == 2 and self.tiles % 2 == 0 else 1
        self.parts = self.strips // shape.heads * self.tiles // self.slice  # of each head's decay gradients
        self.decays = ops.empty((self.chunks * shape.heads * DECAYS_BYTES,), np.uint8)

    def forward(self, x: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, state: Carry) -> Tensor:
        self.inputs, self.skip = (x, b, c), skip
        self.states = self._walk(state.final, state.initial, x, b, reverse=False)
        y = self.ops.empty(x.shape, self.ops.dtype)
        # A block shares its scores among as many strips as still leaves enough blocks.
        group, most = (
            self.strips // self.shape.groups,
            self.chunks * self.strips // (12 * self.ops.device.multiprocessors),
        )
        share = max(size for size in range(1, max(1, most) + 1) if group % size == 0)
        blocks, constants = self.chunks * self.strips // share, self._constants(x, b, c)
        for tile in range(0, self.tiles, self.slice):
            arguments = y, x, b, c, self.states, self.decays, skip, self.batch.length, share, tile
            self.ops.launch("ssd/ssd_outputs", blocks, *arguments, **constants)
        return y

    def backward(self, dx: Tensor, db: Tensor, dc: Tensor, dy: Tensor, d_state: Carry) -> Tensor:
        """Fills dx, db and dc, and returns the decays' gradients."""
        d_states = self._walk(d_state.initial, d_state.final, dy, self.inputs[2], reverse=True)
        d_decays = self.ops.empty((self.chunks * self.shape.heads * self.parts * DECAY_GRADIENTS_BYTES,), np.uint8)
        arguments = dx, db, dc, d_decays, dy, *self.inputs, self.states, d_states, self.decays, self.skip
        blocks, constants = self.chunks * self.shape.groups, self._constants(dx, db, dc, dy, *self.inputs)
        for tile in range(0, self.tiles, self.slice):
            self.ops.launch("ssd/ssd_backward", blocks, *arguments, self.batch.length, tile, **constants)
        return d_decays

    def _walk(self, last: Tensor | None, first: Tensor | None, x: Tensor, b: Tensor, reverse: bool) -> Tensor:
        states = self.ops.empty((self.chunks * self.strips * self.tiles * TILE * TILE,), self.ops.dtype)
        blocks = self.batch.sequences * self.strips * self.tiles
        stages = 4 if blocks <= 3 * self.ops.device.multiprocessors and self.ops.dtype.itemsize == 2 else 2
        arguments = states, last, first, x, b, self.decays, self.batch.length
        self.ops.launch("ssd/ssd_states", blocks, *arguments, **self._constants(x, b), REVERSE=reverse, STAGES=stages)
        return states

    def _constants(self, *tensors: Tensor) -> dict[str, Constant]:
        shape = self.shape
        aligned = all(tensor.aligned() for tensor in tensors) and shape.head_dim % 8 == shape.state % 8 == 0
        sizes = {"HEADS": shape.heads, "HEAD_DIM": shape.head_dim, "GROUPS": shape.groups, "STATE": shape.state}
        return {"ALIGNED": aligned, **sizes, "RANK": shape.rank, "SLICE": self.slice}
