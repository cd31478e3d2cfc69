"""Launches for Mamba-3."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Argument
from mamba_rt.backends.cuda.launch.gradients import WeightGradients
from mamba_rt.backends.cuda.launch.ssd import CHUNK, DECAYS_BYTES, TILE, Chunks, slice_tiles
from mamba_rt.backends.cuda.runtime import value_of
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.mamba3 import Mamba3Scan
from mamba_rt.backends.interface.runtime import Batch, Carry
from mamba_rt.utils.sizes import ceil_div, power_of_two, round_up

STEPS_BYTES = DECAYS_BYTES + 3 * 4 * CHUNK  # the structure of kernels/mamba3/mamba3.cuh
GATE_HELD = 16  # channels for each lane of the gate. It orders the norm's sums, so the step takes the same
JOB_THREADS = 128  # in a block of the kernels that use channels.cuh
TEAM_BYTES = 48 << 10  # of shared memory for the sums over a team of heads


class Mamba3(WeightGradients):
    def mamba3_scan(
        self, scan: Mamba3Scan, inputs: Tensor, batch: Batch, state: Carry, pending: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        kernels, states = Kernels(self, scan, inputs), state.split(*scan.shape.state_widths)
        if pending and batch.mode == "decode":
            return self._mamba3_step(kernels, batch, states[0].final, states[1].final, pending), None
        if not pending or batch.aligned:
            chunked = ChunkedPass(kernels, batch)
            return chunked.forward(states[0], states[1], pending), chunked

        # A row that starts within a chunk is scanned behind that chunk's pending tokens.
        longer = self._behind_mamba3_pending(scan, inputs, pending, batch)
        every, out = (
            longer.forward(states[0], states[1], pending),
            self.empty((inputs.shape[0], scan.shape.channels), self.dtype),
        )
        positions = (each.positions.reshape(each.positions.size) for each in (batch, longer.batch))
        self.elementwise("mamba3/mamba3_new_rows", out.shape, out, every, *positions, batch.length, longer.batch.length)
        return out, None

    def mamba3_scan_backward(self, d_out: Tensor, scan: Mamba3Scan, saved: Any, batch: Batch, d_state: Carry) -> Tensor:
        return saved.backward(d_out, *d_state.split(*scan.shape.state_widths))

    def mamba3_flush(self, target: Tensor, scan: Mamba3Scan, state: Tensor, pending: Tensor, positions: Tensor) -> None:
        alone = self._behind_mamba3_pending(scan, None, pending, Batch(positions, "prefill"))
        z, last = Carry(state, target).split(*scan.shape.state_widths)
        alone.forward(z, last, None)

    def mamba3_spare_width(self, scan: Mamba3Scan) -> int:
        """The counts and the StepOperands of kernels/mamba3/head.cuh."""
        shape = scan.shape
        strips, pieces = ceil_div(shape.head_dim, TILE), ceil_div(shape.state, TILE)
        tiles = (strips * pieces + pieces + strips) * TILE**2 * self.dtype.itemsize // 4
        return round_up(shape.heads, 32) + shape.heads * (tiles + round_up(shape.angles, 32) + 4 * shape.span)

    def _behind_mamba3_pending(
        self, scan: Mamba3Scan, inputs: Tensor | None, pending: Tensor, batch: Batch
    ) -> "ChunkedPass":
        """A pass over each sequence's pending tokens and then its new ones, if any."""
        length, width = batch.length if inputs else 0, sum(scan.shape.input_widths)
        span = length + scan.shape.span - 1
        rows = batch.sequences * span
        kernels, positions = Kernels(self, scan, self.empty((rows, width), self.dtype)), self.empty((rows,), np.int32)
        arguments = kernels.inputs, positions, inputs, pending, batch.positions, batch.slots, length, span
        kernels.launch("behind_pending", rows, *arguments, VEC=vector_width(8, width, inputs))
        return ChunkedPass(kernels, replace(batch, positions=positions.reshape(batch.sequences, span)))

    def _mamba3_step(self, kernels: "Kernels", batch: Batch, z: Tensor, last: Tensor, pending: Tensor) -> Tensor:
        scan, shape = kernels.scan, kernels.scan.shape
        out = self.empty((batch.sequences, shape.channels), self.dtype)
        weights = [each.value for each in (scan.dt_bias, scan.skip, scan.b_gain, scan.c_gain, scan.b_bias, scan.c_bias)]
        arguments = out, z, last, pending, kernels.inputs, *weights, value_of(scan.mimo_x), *kernels.gate_weights
        # A fourth block hides more latency, but each then has fewer registers and is slower by itself.
        resident = 4 if batch.sequences * shape.heads > 3 * self.device.multiprocessors else 3
        constants = {"SLICE": slice_tiles(self, shape.scan), "ALIGNED": False, "RESIDENT": resident}
        kernels.launch(
            "step",
            batch.sequences * shape.heads,
            *arguments,
            batch.positions,
            batch.slots,
            scan.eps,
            scan.a_floor,
            resident * self.device.multiprocessors,
            **kernels.channels(GATE_HELD),
            **constants,
        )
        return out


@dataclass(frozen=True)
class Kernels:
    """Launches the kernels of kernels/mamba3 for one layer's inputs."""

    ops: WeightGradients
    scan: Mamba3Scan
    inputs: Tensor

    def launch(self, name: str, blocks: int, *arguments: Argument, **constants: Constant) -> None:
        shape = self.scan.shape
        sizes = {"HEADS": shape.heads, "HEAD_DIM": shape.head_dim, "GROUPS": shape.groups, "STATE": shape.state}
        sizes |= {"RANK": shape.rank, "ROWS": shape.scan.rank, "ANGLES": shape.angles}
        options = {"MIMO": shape.mimo, "HEAVY_TAIL": self.scan.heavy_tail}
        self.ops.launch(f"mamba3/mamba3_{name}", blocks, *arguments, **sizes, **options, **constants)

    def launch_jobs(self, name: str, share: int, *arguments: Argument, held: int = 8) -> None:
        """For a kernel in which a few lanes take one head of `share` tokens, about `held` values to a lane."""
        tokens, channels = self.inputs.shape[0], self.channels(held)
        blocks = ceil_div(ceil_div(tokens, share) * self.scan.shape.heads * channels["LANES"], JOB_THREADS)
        self.launch(name, blocks, *arguments, tokens, share, **channels)

    def channels(self, held: int) -> dict[str, int]:
        """The constants of channels.cuh."""
        shape = self.scan.shape
        vector = vector_width(min(8, max(2, held // shape.scan.rank)), shape.head_dim, self.inputs)
        lanes = min(32, max(shape.scan.rank, power_of_two(shape.head_dim // vector)))
        return {"VEC": vector, "LANES": lanes, "NORM": bool(self.scan.gain)}

    @property
    def gate_weights(self) -> list[Tensor | None]:
        return [value_of(each) for each in (self.scan.mimo_z, self.scan.mimo_o, self.scan.gain)]


class ChunkedPass(Chunks[WeightGradients]):
    """One pass through the chunked scan. The kernels' headers describe the tensors."""

    def __init__(self, kernels: Kernels, batch: Batch) -> None:
        ops, shape = kernels.ops, kernels.scan.shape
        super().__init__(ops, shape.scan, batch, batch.length * shape.scan.rank)
        self.kernels, self.scan, self.inputs = kernels, kernels.scan, kernels.inputs
        self.where, self.tokens = (batch.positions, batch.length), kernels.inputs.shape[0]
        self.stepping = self.scan.dt_bias.value, *self.where, self.scan.a_floor  # what a token's step size needs
        self.rows, self.norm_jobs = self.tokens * shape.scan.rank, 2 * shape.rank * shape.groups + 1

        self.team_sums = 2 * shape.rank * shape.state + shape.angles
        most = max(1, min(8, TEAM_BYTES // (4 * self.team_sums)))
        self.team = max(size for size in range(1, most + 1) if shape.heads // shape.groups % size == 0)

        self.normed = self._dense(self.rows, 2 * shape.groups * shape.state)
        self.rates = self._floats(self.tokens, shape.angles)
        self.steps = ops.empty((self.places * STEPS_BYTES,), np.uint8)
        self.phases = self._floats(self.places * shape.angles * 2)
        self.y = self._dense(self.rows, shape.channels)
        self.states = self._empty_states() if self.keeps_states else None

    def forward(self, state: Carry, last: Carry, pending: Tensor | None) -> Tensor:
        scan, launch, heads = self.scan, self.kernels.launch, self.batch.sequences * self.scan.shape.heads
        slots = self.batch.slots
        norms = self.normed, self.rates, self.inputs, scan.b_gain.value, scan.c_gain.value, scan.eps, self.tokens
        launch("norms", ceil_div(self.tokens * self.norm_jobs, 8), *norms)

        sweeps = self._floats(self.phases.size)
        launch("decays", self.places, self.steps, sweeps, self.inputs, self.rates, *self.stepping)
        launch(
            "phases",
            heads,
            self.phases,
            last.final,
            last.initial,
            sweeps,
            self.steps,
            *self.where,
            slots,
            PENDING=bool(pending),
        )
        self._make_turns()

        self.initial = last.initial
        self.initial_z = state.initial
        self._scan(self.y, state.final, PENDING=bool(pending))
        sources = self.inputs, self.normed, self.turns, self.steps, scan.b_bias.value, *self.where
        launch("last", heads, last.final, last.initial, *sources, slots, PENDING=bool(pending))
        if pending:
            tokens = self.inputs, self.normed, self.rates, *self.where, slots
            launch("keep_pending", self.batch.sequences * scan.shape.span, pending, *tokens)
        out = self.ops.empty((self.tokens, scan.shape.channels), self.ops.dtype)
        self.kernels.launch_jobs(
            "gate", self._share(8192 // scan.shape.scan.rank), out, *self._gate_inputs(), held=GATE_HELD
        )
        self.ops.can_remake(out, self.y)
        return out

    def backward(self, d_out: Tensor, d_state: Carry, d_last: Carry) -> Tensor:
        ops, shape = self.ops, self.scan.shape
        if self.initial and not d_last.initial:  # other gradients pass through these
            d_state, d_last = (
                Carry(self._floats(self.batch.sequences, width), given.final)
                for width, given in zip(shape.state_widths, (d_state, d_last), strict=True)
            )
        d_inputs = ops.empty(self.inputs.shape, ops.dtype)
        assert d_inputs.stride == self.inputs.stride
        dy = self._gate_backward(d_inputs, d_out)
        self._make_turns()  # which is quick, and they are as large as y
        if not self.states:
            self.states = self._empty_states()
            self._scan(None, None, PENDING=False)

        dx, mimo_x = d_inputs[:, shape.channels : 2 * shape.channels], self.scan.mimo_x
        partials = self._floats(2 * self.batch.sequences, mimo_x.value.size) if mimo_x else None
        dq, dk = (self._dense(self.rows, self.strips * shape.state) for _ in range(2))
        d_decays = self._empty_decay_gradients()
        d_owns = self._floats(self.places * self.parts * CHUNK)
        state_torques = self._floats(self.chunks * self.strips * 4 * round_up(2 * shape.angles, TILE))
        gradients = dq, dk, dx, partials, d_decays, d_owns, state_torques, d_state.initial, d_state.final, dy
        self._walk("scan_backward", *gradients, self.states, *self._sources(), self.batch.length)
        if partials:
            self.ops.add_gradients(partials, mimo_x)

        self._last_backward(d_inputs, d_state, d_last)
        team_sums, d_dts, later = self._keys_backward(dq, dk, state_torques, d_last)
        self._norms_backward(d_inputs, team_sums, later)
        self._decays_backward(d_inputs, d_last, d_decays, d_owns, d_dts, later)
        return d_inputs

    def _scan(self, y: Tensor | None, final_z: Tensor | None, **constants: Constant) -> None:
        states = self.states, final_z, self.initial_z, self.initial
        sources = *self._sources(), *self.stepping, self.batch.slots
        self._walk("scan", y, *states, *sources, **constants, OUTPUTS=bool(y))

    def _make_turns(self) -> None:
        shape = self.scan.shape
        self.turns = self._dense(self.tokens, shape.heads * round_up(2 * shape.angles, 8))
        arguments = self.turns, self.phases, self.rates, self.steps, self.batch.length
        self.kernels.launch("turns", self.places, *arguments, RATES_STRIDE=self.rates.stride)

    def _walk(self, name: str, *arguments: Argument, **more: Constant) -> None:
        """One launch for each slice of the state's width."""
        aligned = self.scan.shape.head_dim % 8 == self.scan.shape.state % 8 == 0 and self.inputs.aligned()
        constants = {"ALIGNED": aligned, "SLICE": self.slice, "INPUT_STRIDE": self.inputs.stride}
        for tile in range(0, self.tiles, self.slice):
            self.kernels.launch(name, self.batch.sequences * self.strips, *arguments, tile, **constants, **more)

    def _gate_backward(self, d_inputs: Tensor, d_out: Tensor) -> Tensor:
        dy, share = self._dense(*self.y.shape), self._share(1024)
        weights = [each for each in (self.scan.mimo_z, self.scan.mimo_o, self.scan.gain) if each]
        width = sum(each.value.size for each in weights)
        partials = self._floats(ceil_div(self.tokens, share), width) if weights else None
        with self.ops.remaking(self.y) as out:
            self.kernels.launch_jobs("gate_backward", share, out, dy, d_inputs, partials, d_out, *self._gate_inputs())
        if partials:
            self.ops.add_gradients(partials, *weights)
        return dy

    def _last_backward(self, d_inputs: Tensor, d_state: Carry, d_last: Carry) -> None:
        scan, sequences = self.scan, self.batch.sequences
        by_sequence = self._floats(sequences, scan.mimo_x.value.size) if scan.mimo_x and d_last.initial else None
        gradients = d_inputs, by_sequence, d_last.initial, d_last.final, d_state.initial
        sources = self.initial, self.inputs, value_of(scan.mimo_x), *self.stepping
        self.kernels.launch("last_backward", sequences * scan.shape.heads, *gradients, *sources)
        if by_sequence:
            self.ops.add_gradients(by_sequence, scan.mimo_x)

    def _keys_backward(self, dq: Tensor, dk: Tensor, state_torques: Tensor, d_last: Carry) -> tuple[Tensor, ...]:
        scan, heads, launch = self.scan, self.scan.shape.heads, self.kernels.launch
        team_sums = self.ops.empty((self.tokens * heads // self.team, self.team_sums), self.ops.dtype)
        d_dts = self._floats(self.places * CHUNK)
        torques, later = self._floats(self.phases.size // 2), self._floats(self.phases.size // 2)
        walks = ceil_div(self.chunks, scan.shape.scan.rank)
        partials = self._floats(walks, 2 * scan.b_bias.value.size)
        gradients = team_sums, d_dts, torques, partials, d_last.final, dq, dk
        sources = self.normed, self.turns, self.rates, self.steps, scan.b_bias.value, scan.c_bias.value, *self.where
        constants = {"TEAM": self.team, "CARRIED": bool(d_last.final)}
        launch("keys_backward", walks * heads // self.team, *gradients, *sources, self.chunks, **constants)
        self.ops.add_gradients(partials, scan.b_bias, scan.c_bias)
        walk = later, d_last.initial, d_last.final, torques, state_torques, self.phases, self.steps, *self.where
        launch("phases_backward", self.batch.sequences * heads, *walk)
        return team_sums, d_dts, later

    def _norms_backward(self, d_inputs: Tensor, team_sums: Tensor, later: Tensor) -> None:
        scan, shape, share = self.scan, self.scan.shape, self._share(8192)
        parts = ceil_div(self.tokens, share)
        partials = self._floats(parts * shape.rank * shape.groups, 2 * shape.state)
        arguments = d_inputs, partials, team_sums, later, self.inputs, self.steps
        rest = scan.b_gain.value, scan.c_gain.value, scan.eps, self.tokens, self.batch.length, share
        self.kernels.launch("norms_backward", ceil_div(parts * self.norm_jobs, 4), *arguments, *rest, TEAM=self.team)
        self.ops.add_gradients(partials, scan.b_gain, scan.c_gain)

    def _decays_backward(self, d_inputs: Tensor, d_last: Carry, *d_scalars: Tensor) -> None:
        scan, partials = self.scan, self._floats(self.chunks, 2 * self.scan.shape.heads)
        gradients = d_inputs, partials, d_last.initial, d_last.final, *d_scalars
        sources = self.steps, self.inputs, self.rates, *self.stepping
        self.kernels.launch("decays_backward", self.places, *gradients, *sources, self.parts)
        self.ops.add_gradients(partials, scan.dt_bias, scan.skip)

    def _sources(self) -> tuple[Argument, ...]:
        weights = map(value_of, (self.scan.b_bias, self.scan.c_bias, self.scan.mimo_x, self.scan.skip))
        return self.inputs, self.normed, self.turns, self.steps, *weights

    def _gate_inputs(self) -> tuple[Argument, ...]:
        return self.y, self.inputs, *self.kernels.gate_weights, self.scan.eps

    def _share(self, parts: int) -> int:
        """Tokens for each of at most so many parts."""
        return max(2, ceil_div(self.tokens, parts))

    def _dense(self, rows: int, width: int) -> Tensor:
        """With no gaps between rows, as the walks expect."""
        return self.ops.empty((rows * width,), self.ops.dtype).reshape(rows, width)

    def _floats(self, *shape: int) -> Tensor:
        return self.ops.empty(shape, self.ops.wide)
