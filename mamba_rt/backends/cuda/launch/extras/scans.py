"""The scans on a caller's arrays. An array is copied only if the models' kernels could not read it where it lies."""

import math
import struct
from typing import cast

import numpy as np

from mamba_rt.backends.cuda.device import Argument, Struct
from mamba_rt.backends.cuda.launch.eager import Eager, Strided
from mamba_rt.backends.cuda.launch.reductions import Reductions
from mamba_rt.backends.cuda.runtime import value_of
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.extras.scans import PlainState, StateUpdate
from mamba_rt.backends.interface.mamba3 import Mamba3Scan
from mamba_rt.backends.interface.runtime import Batch
from mamba_rt.utils.sizes import ceil_div, power_of_two

FURTHEST_ROWS = 2**32  # bytes apart, for Mamba-1's kernels
TILE = 64  # of transpose.cu
# For each float array of a `StateUpdate`, which of state_update.cu's axes it has: sequence, head, channel and column.
UPDATE_AXES = "shpn", "shp", "shp", "hpn", "shn", "shn", "hp", "shp", "hp"


class Scans(Eager, Reductions):
    def as_rows(self, array: Strided, axes: int) -> Tensor:
        rows = cast(Tensor, self.matrix(array, axes))
        return rows if rows.aligned() and rows.stride * rows.dtype.itemsize < FURTHEST_ROWS else self.copied(rows)

    def as_weights(self, array: Strided) -> Tensor:
        values = cast(Tensor, self.vector(array))
        if values.dtype != self.wide or not values.aligned():
            values = self.copied(values, self.wide)
        return values if len(array.shape) == 1 else values.reshape(array.shape[0], values.size // array.shape[0])

    def transposed(self, array: Strided) -> Tensor:
        (batch, rows, cols), size = array.shape, array.dtype.itemsize
        out, vector = self.empty((math.prod(array.shape),), array.dtype), 16 // size
        steps = rows, cols, *array.strides[:2], array.offset // size
        while vector > 1 and (array.strides[2] != 1 or any(step % vector for step in steps)):
            vector //= 2
        blocks = batch * ceil_div(rows, TILE) * ceil_div(cols, TILE)
        arguments = out, array.tensor((1,)), struct.pack("3q", *array.strides), rows, cols
        self.launch("extras/scan_state/transpose", blocks, *arguments, T=np.dtype(f"u{size}"), VEC=vector)
        return out

    def state_update(self, arrays: StateUpdate, softplus: bool) -> Tensor:
        def described(array: Strided | None, axes: str) -> Struct:
            strides = dict(zip(axes, array.strides if array else (), strict=False))
            steps = struct.pack("4q", *(strides.get(axis, 0) for axis in "shpn"))
            return Struct((array.tensor((1,)) if array else None, steps))

        slot_count, size = arrays.state.shape[0], arrays.state.shape[-1]
        out, lanes = self.empty((math.prod(arrays.x.shape),), self.dtype), min(32, power_of_two(size))
        arguments = out, *map(described, arrays, UPDATE_AXES), self.vector(arrays.slots)
        sizes = slot_count, *arrays.x.shape, arrays.b.shape[1]
        typed = {"State": arrays.state, "Dt": arrays.dt, "Rate": arrays.a, "Skip": arrays.skip, "Bias": arrays.dt_bias}
        constants = {name: array.dtype if array else self.wide for name, array in typed.items()}
        constants |= {"STATE": size, "LANES": lanes, "SOFTPLUS": softplus}
        self.launch("extras/scan_state/state_update", ceil_div(out.size * lanes, 128), *arguments, *sizes, **constants)
        return out

    def count_positions(self, resets: Tensor | None, shape: tuple[int, int], first: int) -> Tensor:
        positions = self.unpadded(shape, np.int32)
        self.launch(
            "extras/scan_state/count_positions", shape[0], positions, resets, shape[1], first, T=positions.dtype
        )
        return positions

    def last_document(self, state: Tensor, channels: int, batch: Batch) -> Tensor:
        out = self.empty(state.shape, self.wide)
        arguments = out, state, batch.positions, batch.length, channels, *state.shape
        self.launch("extras/scan_state/last_document", ceil_div(out.size, 256), *arguments, T=out.dtype)
        return out

    def mamba3_carry(self, scan: Mamba3Scan, plain: PlainState) -> Tensor:
        return self._to_carried(scan, plain, None, None)

    def mamba3_carry_backward(self, d_state: Tensor, scan: Mamba3Scan, state: Tensor) -> PlainState:
        return self._to_plain(scan, d_state, state)

    def mamba3_plain(self, scan: Mamba3Scan, state: Tensor) -> PlainState:
        return self._to_plain(scan, state, None)

    def mamba3_plain_backward(self, d_plain: PlainState, scan: Mamba3Scan, state: Tensor) -> Tensor:
        partials = self.empty((state.shape[0], scan.mimo_x.value.size), self.wide) if scan.mimo_x else None
        d_state = self._to_carried(scan, d_plain, state, partials)
        if partials:
            self.add_gradients(partials, scan.mimo_x)
        return d_state

    def _to_carried(self, scan: Mamba3Scan, plain: PlainState, final: Tensor | None, partials: Tensor | None) -> Tensor:
        out = self.empty((plain.x.size // scan.shape.channels, sum(scan.shape.state_widths)), self.wide)
        self._by_heads("mamba3_carry", scan, out.shape[0], out, partials, *plain, final)
        return out

    def _to_plain(self, scan: Mamba3Scan, state: Tensor, initial: Tensor | None) -> PlainState:
        shape, sequences = scan.shape, state.shape[0]
        sizes = shape.head_dim * shape.state, shape.rank * shape.state, shape.head_dim, shape.angles
        plain = PlainState(*(self.empty((sequences * shape.heads * size,), self.wide) for size in sizes))
        self._by_heads("mamba3_plain", scan, sequences, *plain, state, initial)
        return plain

    def _by_heads(self, name: str, scan: Mamba3Scan, sequences: int, *arguments: Argument) -> None:
        """For a kernel of scan_state/plain.cuh. Its header wants some constants that make no difference to it."""
        shape = scan.shape
        sizes = {"HEADS": shape.heads, "HEAD_DIM": shape.head_dim, "STATE": shape.state, "RANK": shape.rank}
        constants = {**sizes, "ANGLES": shape.angles, "MIMO": shape.mimo, "GROUPS": 1, "ROWS": 1, "HEAVY_TAIL": False}
        self.launch(
            f"extras/scan_state/{name}",
            sequences * shape.heads,
            *arguments,
            value_of(scan.mimo_x),
            T=self.wide,
            **constants,
        )
