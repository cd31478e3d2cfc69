"""Launches for the chunked scan of kernels/ssd. A family brings its own kernels for the decays."""

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Argument
from mamba_rt.backends.cuda.launch.copies import Copies
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.mamba2 import ScanShape
from mamba_rt.backends.interface.runtime import Batch, Carry
from mamba_rt.utils.sizes import ceil_div

CHUNK = TILE = 64
SHORTEST_PART = 2 * CHUNK  # of a forward walk that blocks share
DECAYS_BYTES, DECAY_GRADIENTS_BYTES = 1280, 1824  # the structures of kernels/ssd/decays.cuh


def scan_sizes(shape: ScanShape) -> dict[str, Constant]:
    return {"HEADS": shape.heads, "HEAD_DIM": shape.head_dim, "GROUPS": shape.groups, "STATE": shape.state}


class ChunkedScan:
    """One pass. The caller fills `decays` before `forward`."""

    def __init__(self, ops: Copies, shape: ScanShape, batch: Batch, length: int | None = None) -> None:
        """`length` is the rows of each sequence, where that is not the batch's."""
        self.ops, self.shape, self.batch, self.length = ops, shape, batch, length or batch.length
        self.chunks = batch.sequences * ceil_div(self.length, CHUNK)
        self.strips, self.tiles = shape.heads * ceil_div(shape.head_dim, TILE), ceil_div(shape.state, TILE)
        self.slice = 2 if ops.dtype.itemsize == 2 and self.tiles % 2 == 0 else 1
        self.parts = self.strips // shape.heads * self.tiles // self.slice  # of each head's decay gradients
        self.decays = ops.empty((self.chunks * shape.heads * DECAYS_BYTES,), np.uint8)

    def forward(self, x: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Carry, packed: bool = False) -> Tensor:
        self.inputs, self.skip, self.initial = (x, b, c), skip, state.initial
        keeps_states = self.batch.backward and not self.batch.lean
        self.states = self._empty_states() if keeps_states else None
        y, strips = self.ops.empty(x.shape, self.ops.dtype), self.batch.sequences * self.strips
        share, initial, initial_slots = self._share(), state.initial, self.batch.slots
        parts = max(1, min(self.ops.device.multiprocessors // strips, self.length // SHORTEST_PART))
        if parts > 1 and state.in_place:
            initial, initial_slots = self.ops.copied_rows(initial, initial_slots), None
        arguments: tuple[Argument, ...] = y, self.states, state.final, initial, x, b, c, self.decays, skip
        arguments += self.batch.slots, initial_slots, self.length, parts
        constants = {**self.constants(x, b, c), "SHARE": share, "PACKED": packed}
        for tile in range(0, self.tiles, self.slice):
            self.ops.launch("ssd/ssd_forward", strips // share * parts, *arguments, tile, **constants)
        return y

    def backward(self, dx: Tensor, db: Tensor, dc: Tensor, dy: Tensor, d_state: Carry) -> Tensor:
        """Fills dx, db and dc, and returns the decays' gradients."""
        x, b, c = self.inputs
        states = self.states or self._walk(x, b, self.initial, None, gradient=False)
        d_states = self._walk(dy, c, d_state.final, d_state.initial, gradient=True)
        d_decays = self.ops.empty((self.chunks * self.shape.heads * self.parts * DECAY_GRADIENTS_BYTES,), np.uint8)
        arguments = dx, db, dc, d_decays, dy, x, b, c, states, d_states, self.decays, self.skip
        blocks, constants = self.chunks * self.shape.groups, self.constants(dx, db, dc, dy, *self.inputs)
        for tile in range(0, self.tiles, self.slice):
            self.ops.launch("ssd/ssd_backward", blocks, *arguments, self.length, tile, **constants)
        return d_decays

    def constants(self, *tensors: Tensor) -> dict[str, Constant]:
        shape = self.shape
        aligned = all(tensor.aligned() for tensor in tensors) and shape.head_dim % 8 == shape.state % 8 == 0
        return {"ALIGNED": aligned, **scan_sizes(shape), "SLICE": self.slice}

    def _empty_states(self) -> Tensor:
        return self.ops.empty((self.chunks * self.strips * self.tiles * TILE * TILE,), self.ops.dtype)

    def _share(self) -> int:
        """Strips for each block of the forward walk, where three take about twice as long as one."""
        device, strips = self.ops.device, self.batch.sequences * self.strips
        roomy = device.target.shared_limit > 160 << 10 and self.ops.dtype.itemsize == 2
        sizes = [size for size in ((1, 2, 3) if roomy else (1,)) if self.strips // self.shape.groups % size == 0]
        return min(sizes, key=lambda size: ceil_div(strips // size, device.multiprocessors) * (1 + size))

    def _walk(self, values: Tensor, keys: Tensor, first: Tensor | None, last: Tensor | None, gradient: bool) -> Tensor:
        """The state at each chunk's start, or its gradient at each one's end."""
        states, tiles = self._empty_states(), self.batch.sequences * self.strips * self.tiles
        are_few = tiles <= 3 * self.ops.device.multiprocessors and self.ops.dtype.itemsize == 2
        own, stages = (1, 4) if are_few else (self.slice, 2)
        arguments = states, last, first, values, keys, self.decays, self.length
        constants = {**self.constants(values, keys), "STAGES": stages, "GRADIENT": gradient, "SLICE": own}
        self.ops.launch("ssd/ssd_states", tiles // own, *arguments, **constants)
        return states
