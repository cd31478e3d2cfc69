"""Launches for Mamba-3. The scan's queries, keys and values are large, so the backward pass makes them again."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mamba_rt.cuda.compiler import Constant
from mamba_rt.cuda.device import Argument
from mamba_rt.cuda.ops.ssd import CHUNK, ChunkedScan
from mamba_rt.cuda.ops.sums import Sums
from mamba_rt.cuda.runtime import ceil_div, value_of
from mamba_rt.cuda.tensor import Tensor, vector_width
from mamba_rt.ops.mamba3 import Mamba3Scan
from mamba_rt.ops.runtime import Batch, Carry

JOB_THREADS = 128  # in a block of the kernels that use channels.cuh
TEAM_BYTES = 48 << 10  # of shared memory for the sums over a team of heads


class Mamba3(Sums):
    def mamba3_scan(self, scan: Mamba3Scan, inputs: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        kernels, states = Kernels(self, scan, inputs), state.split(*scan.shape.state_widths)
        if batch.length == 1 and state.initial and state.final and not batch.backward:
            return _step(kernels, batch, *states), None
        chunked = ChunkedPass(kernels, batch)
        return chunked.forward(*states), chunked

    def mamba3_scan_backward(self, d_out: Tensor, scan: Mamba3Scan, saved: Any, batch: Batch, d_state: Carry) -> Tensor:
        return saved.backward(d_out, *d_state.split(*scan.shape.state_widths))


@dataclass(frozen=True)
class Kernels:
    """Launches the kernels of kernels/mamba3 for one layer's inputs."""

    ops: Sums
    scan: Mamba3Scan
    inputs: Tensor

    def launch(self, name: str, blocks: int, *arguments: Argument, **constants: Constant) -> None:
        shape = self.scan.shape
        sizes = {"HEADS": shape.heads, "HEAD_DIM": shape.head_dim, "GROUPS": shape.groups, "STATE": shape.state}
        sizes |= {"RANK": shape.rank, "ROWS": shape.scan.rank, "ANGLES": shape.angles}
        options = {"MIMO": shape.mimo, "HEAVY_TAIL": self.scan.heavy_tail}
        self.ops.launch(f"mamba3/mamba3_{name}", blocks, *arguments, **sizes, **options, **constants)

    def launch_jobs(self, name: str, share: int, *arguments: Argument) -> None:
        """For a kernel in which a few lanes take one head of `share` tokens."""
        shape, tokens = self.scan.shape, self.inputs.shape[0]
        vector = vector_width(max(2, 8 // shape.scan.rank), shape.head_dim, self.inputs)
        lanes = min(32, max(shape.scan.rank, 1 << (shape.head_dim // vector - 1).bit_length()))
        blocks = ceil_div(ceil_div(tokens, share) * shape.heads * lanes, JOB_THREADS)
        self.launch(name, blocks, *arguments, tokens, share, VEC=vector, LANES=lanes, NORM=bool(self.scan.gain))

    @property
    def gate_weights(self) -> list[Tensor | None]:
        return [value_of(each) for each in (self.scan.mimo_x, self.scan.mimo_z, self.scan.mimo_o, self.scan.gain)]


def _step(kernels: Kernels, batch: Batch, state: Carry, last: Carry) -> Tensor:
    scan, shape = kernels.scan, kernels.scan.shape
    out = kernels.ops.empty((batch.sequences, shape.channels), kernels.ops.dtype)
    weights = [each.value for each in (scan.dt_bias, scan.skip, scan.b_gain, scan.c_gain, scan.b_bias, scan.c_bias)]
    arguments = out, state.final, last.final, state.initial, last.initial, kernels.inputs, *weights
    arguments += *kernels.gate_weights, batch.positions, scan.eps, scan.a_floor
    vector = vector_width(2, shape.head_dim, kernels.inputs)
    kernels.launch("step", batch.sequences * shape.heads, *arguments, VEC=vector, LANES=32, NORM=bool(scan.gain))
    return out


class ChunkedPass:
    """One pass through the chunked scan. The kernels' headers describe the tensors."""

    def __init__(self, kernels: Kernels, batch: Batch) -> None:
        self.kernels, self.ops, self.scan, self.inputs = kernels, kernels.ops, kernels.scan, kernels.inputs
        self.batch, self.where, self.tokens = batch, (batch.positions, batch.length), kernels.inputs.shape[0]
        shape, rows = self.scan.shape, self.scan.shape.scan.rank
        as_rows = Batch(self.ops.empty((batch.sequences, batch.length * rows), np.int32))  # only its shape is read
        self.chunks = ChunkedScan(self.ops, shape.scan, as_rows)
        self.places = self.chunks.chunks * shape.heads
        self.norm_jobs = 2 * shape.rank * shape.groups + 1

        self.team_sums = 2 * shape.rank * shape.state + shape.angles
        most = max(1, min(8, TEAM_BYTES // (4 * self.team_sums)))
        self.team = max(size for size in range(1, most + 1) if shape.heads // shape.groups % size == 0)

        self.normed = self.ops.empty((self.tokens, 2 * shape.rank * shape.groups * shape.state), self.ops.dtype)
        self.rates = self._floats(self.tokens, shape.angles)
        self.mix = self._floats(self.tokens, shape.heads * shape.rank**2)
        self.paces = self._floats(self.places * CHUNK // rows * 2)
        self.phases = self._floats(self.places * shape.angles * 2)
        self.before = self._floats(batch.sequences, shape.state_widths[1])

    def forward(self, state: Carry, last: Carry) -> Tensor:
        scan, launch, decays = self.scan, self.kernels.launch, self.chunks.decays
        arguments: tuple[Argument, ...] = self.normed, self.rates, self.inputs, scan.b_gain.value, scan.c_gain.value
        launch("norms", ceil_div(self.tokens * self.norm_jobs, 8), *arguments, scan.eps, self.tokens)

        sweeps = self._floats(self.phases.size)
        arguments = decays, self.paces, sweeps, last.initial, self.inputs, self.rates, scan.dt_bias.value
        launch("decays", self.places, *arguments, *self.where, scan.a_floor)
        arguments = self.phases, self.before, last.final, last.initial, sweeps, decays
        launch("phases", self.batch.sequences * scan.shape.heads, *arguments, *self.where)

        self.y = self.chunks.forward(*self._scan_inputs(self.mix, last.final), None, state)
        out = self.ops.empty((self.tokens, scan.shape.channels), self.ops.dtype)
        self.kernels.launch_jobs("gate", self._share(8192), out, *self._gate_inputs())
        return out

    def backward(self, d_out: Tensor, d_state: Carry, d_last: Carry) -> Tensor:
        ops, scan, share = self.ops, self.scan, self._share(1024)
        d_inputs, dy = ops.empty(self.inputs.shape, ops.dtype), ops.empty(self.y.shape, ops.dtype)
        gating = [each for each in (scan.mimo_z, scan.mimo_o, scan.gain) if each]
        partials = (
            self._floats(ceil_div(self.tokens, share), sum(each.value.size for each in gating)) if gating else None
        )
        self.kernels.launch_jobs("gate_backward", share, dy, d_inputs, partials, d_out, *self._gate_inputs())
        if partials:
            ops.add_gradients(partials, *gating)

        self.chunks.inputs = self._scan_inputs(None, None)
        dv, dk, dq = (ops.empty(each.shape, ops.dtype) for each in self.chunks.inputs)
        d_decays = self.chunks.backward(dv, dk, dq, dy, d_state)

        d_mix = self._floats(*self.mix.shape)
        partials = self._floats(ceil_div(self.tokens, share), scan.mimo_x.value.size) if scan.mimo_x else None
        arguments = d_inputs, d_mix, partials, d_last.initial, d_last.final, dv, dy, self.mix, self.before, self.inputs
        self.kernels.launch_jobs("values_backward", share, *arguments, value_of(scan.mimo_x), *self.where)
        if partials:
            ops.add_gradients(partials, scan.mimo_x)

        team_sums, d_paces, later = self._keys_backward(dq, dk, d_mix, d_last)
        self._norms_backward(d_inputs, team_sums, later)
        self._decays_backward(d_inputs, d_decays, d_paces, later, d_last)
        return d_inputs

    def _scan_inputs(self, mix: Tensor | None, final: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        shape, rows = self.scan.shape.scan, self.tokens * self.scan.shape.scan.rank
        v, k, q = (self.ops.empty((rows, width), self.ops.dtype) for width in (shape.channels, shape.keys, shape.keys))
        arguments = v, final, self.before, self.inputs, value_of(self.scan.mimo_x), *self.where
        self.kernels.launch_jobs("values", self._share(8192), *arguments)
        sources = self.before, *self._key_inputs(), self.scan.skip.value, *self.where
        self.kernels.launch("keys", self.places // self.team, q, k, mix, final, *sources, TEAM=self.team)
        return v, k, q

    def _keys_backward(self, dq: Tensor, dk: Tensor, d_mix: Tensor, d_last: Carry) -> tuple[Tensor, Tensor, Tensor]:
        scan, heads, launch = self.scan, self.scan.shape.heads, self.kernels.launch
        team_sums = self.ops.empty((self.tokens * heads // self.team, self.team_sums), self.ops.dtype)
        d_paces = self._floats(self.paces.size)
        torques, later = self._floats(self.phases.size // 2), self._floats(self.phases.size // 2)
        partials = self._floats(self.chunks.chunks, 2 * scan.b_bias.value.size + heads)
        arguments = team_sums, d_paces, torques, partials, d_last.initial, d_last.final, dq, dk, d_mix
        launch("keys_backward", self.places // self.team, *arguments, *self._key_inputs(), *self.where, TEAM=self.team)
        self.ops.add_gradients(partials, scan.b_bias, scan.c_bias, scan.skip)
        walk = later, d_last.initial, d_last.final, torques, self.before, self.chunks.decays, *self.where
        launch("phases_backward", self.batch.sequences * heads, *walk)
        return team_sums, d_paces, later

    def _norms_backward(self, d_inputs: Tensor, team_sums: Tensor, later: Tensor) -> None:
        scan, shape, share = self.scan, self.scan.shape, self._share(8192)
        parts = ceil_div(self.tokens, share)
        partials = self._floats(parts * shape.rank * shape.groups, 2 * shape.state)
        arguments = d_inputs, partials, team_sums, later, self.inputs, self.paces, self.chunks.decays
        rest = scan.b_gain.value, scan.c_gain.value, scan.eps, self.tokens, self.batch.length, share
        self.kernels.launch("norms_backward", ceil_div(parts * self.norm_jobs, 4), *arguments, *rest, TEAM=self.team)
        self.ops.add_gradients(partials, scan.b_gain, scan.c_gain)

    def _decays_backward(
        self, d_inputs: Tensor, d_decays: Tensor, d_paces: Tensor, later: Tensor, d_last: Carry
    ) -> None:
        scan, partials = self.scan, self._floats(self.chunks.chunks, self.scan.shape.heads)
        gradients = d_inputs, partials, d_last.initial, d_last.final, d_decays, d_paces, later
        sources = self.chunks.decays, self.inputs, self.rates, scan.dt_bias.value, *self.where
        self.kernels.launch("decays_backward", self.places, *gradients, *sources, self.chunks.parts, scan.a_floor)
        self.ops.add_gradients(partials, scan.dt_bias)

    def _key_inputs(self) -> tuple[Tensor, ...]:
        return self.normed, self.rates, self.paces, self.phases, self.scan.b_bias.value, self.scan.c_bias.value

    def _gate_inputs(self) -> tuple[Argument, ...]:
        return self.y, self.mix, self.inputs, *self.kernels.gate_weights, self.scan.eps

    def _share(self, parts: int) -> int:
        """Tokens for each of at most so many parts."""
        return max(2, ceil_div(self.tokens, parts))

    def _floats(self, *shape: int) -> Tensor:
        return self.ops.empty(shape, self.ops.wide)
