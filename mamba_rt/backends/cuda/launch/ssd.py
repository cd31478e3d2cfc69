"""Launches for the chunked scan of kernels/ssd. A family brings its own kernels for the decays."""

from typing import Generic, TypeVar

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Argument
from mamba_rt.backends.cuda.launch.copies import Copies
from mamba_rt.backends.cuda.runtime import CudaRuntime
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.mamba2 import ScanShape
from mamba_rt.backends.interface.runtime import Batch, Carry
from mamba_rt.utils.sizes import ceil_div

CHUNK = TILE = 64
SHORTEST_PART = 2 * CHUNK  # of a forward walk that blocks share
DECAYS_BYTES, DECAY_GRADIENTS_BYTES = 1280, 1824  # the structures of kernels/ssd/decays.cuh

Ops = TypeVar("Ops", bound=CudaRuntime)


def scan_sizes(shape: ScanShape) -> dict[str, Constant]:
    return {"HEADS": shape.heads, "HEAD_DIM": shape.head_dim, "GROUPS": shape.groups, "STATE": shape.state}


def slice_tiles(ops: CudaRuntime, shape: ScanShape) -> int:
    """The tiles of the state's width that one walk covers."""
    return 2 if ops.dtype.itemsize == 2 and ceil_div(shape.state, TILE) % 2 == 0 else 1


class Chunks(Generic[Ops]):
    """How a scan is cut up: its rows into chunks, its heads into strips, and the state's width into tiles."""

    def __init__(self, ops: Ops, shape: ScanShape, batch: Batch, length: int) -> None:
        """`length` is the rows of each sequence."""
        self.ops, self.batch, self.chunks = ops, batch, batch.sequences * ceil_div(length, CHUNK)
        self.strips, self.tiles = shape.heads * ceil_div(shape.head_dim, TILE), ceil_div(shape.state, TILE)
        self.slice = slice_tiles(ops, shape)
        self.places = self.chunks * shape.heads
        self.parts = self.strips // shape.heads * self.tiles // self.slice  # of each head's decay gradients
        self.keeps_states = batch.backward and not batch.lean

    def _empty_states(self) -> Tensor:
        return self.ops.empty((self.chunks * self.strips * self.tiles * TILE**2,), self.ops.dtype)

    def _empty_decay_gradients(self) -> Tensor:
        return self.ops.empty((self.places * self.parts * DECAY_GRADIENTS_BYTES,), np.uint8)


class ChunkedScan(Chunks[Copies]):
    """One pass. The caller fills `decays` before `forward`."""

    def __init__(self, ops: Copies, shape: ScanShape, batch: Batch, length: int | None = None) -> None:
        self.shape, self.length = shape, length or batch.length
        super().__init__(ops, shape, batch, self.length)
        self.decays = ops.empty((self.places * DECAYS_BYTES,), np.uint8)

    def forward(self, x: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Carry, packed: bool = False) -> Tensor:
        self.inputs, self.skip, self.initial = (x, b, c), skip, state.initial
        self.states = self._empty_states() if self.keeps_states else None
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
        d_decays = self._empty_decay_gradients()
        arguments = dx, db, dc, d_decays, dy, x, b, c, states, d_states, self.decays, self.skip
        blocks, constants = self.chunks * self.shape.groups, self.constants(dx, db, dc, dy, *self.inputs)
        for tile in range(0, self.tiles, self.slice):
            self.ops.launch("ssd/ssd_backward", blocks, *arguments, self.length, tile, **constants)
        return d_decays

    def constants(self, *tensors: Tensor) -> dict[str, Constant]:
        shape = self.shape
        aligned = all(tensor.aligned() for tensor in tensors) and shape.head_dim % 8 == shape.state % 8 == 0
        return {"ALIGNED": aligned, **scan_sizes(shape), "SLICE": self.slice}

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
