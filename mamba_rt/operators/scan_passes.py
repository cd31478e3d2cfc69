"""The models' convolution and scans, each as one pass over a caller's checked arrays, which it never writes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from mamba_rt.backends.interface.eager import Array
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.scans import PlainState
from mamba_rt.backends.interface.mamba1 import BareGradients, BareInputs, BareScan
from mamba_rt.backends.interface.mamba2 import Mamba2Scan, ScanInputs, ScanShape
from mamba_rt.backends.interface.mamba3 import Mamba3Scan, Mamba3Shape
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor, split

GOING_ON = 8  # the position of a first token that follows a state: far enough for any filter to see all of that
Named = tuple[tuple[str, Array], ...]
Parts = Sequence[Array]  # of a state or its gradient; none if it is absent


class Pass(ABC):
    def __init__(self, ops: ExtraOps, named: Named, state: Parts, resets: Array, backward: bool) -> None:
        self.ops, self.arrays, self.state = ops, dict(named), state
        self.gradients: dict[str, Tensor] = {}  # by their arrays' names
        positions = ops.count_positions(ops.matrix(resets), self.arrays["x"].shape[:2], GOING_ON if state else 0)
        steps = positions.shape[1] == 1 and state and not backward
        self.batch = Batch(positions, "decode" if steps else "train", backward)

    @classmethod
    def outputs(cls, ops: ExtraOps, named: Named, state: Parts, resets: Array, settings: tuple) -> Sequence[Tensor]:
        return cls(ops, named, state, resets, backward=False).forward(*settings)

    @classmethod
    def all_gradients(
        cls, ops: ExtraOps, named: Named, state: Parts, resets: Array, settings: tuple, d_out: Array, d_state: Parts
    ) -> Sequence[Tensor]:
        """Of the arrays that are present, and then of the state."""
        made = cls(ops, named, state, resets, backward=True)
        d_initial = made.backward(ops.as_rows(d_out, len(d_out.shape) - 2), d_state, *settings)
        return [made.gradients[name] for name, array in named if array is not None] + list(d_initial[: len(state)])

    @abstractmethod
    def forward(self, *settings: Any) -> Sequence[Tensor]:
        """The output, and the final state's parts."""

    @abstractmethod
    def backward(self, d_out: Tensor, d_state: Parts, *settings: Any) -> Sequence[Tensor]:
        """Fills `gradients`, and returns those of the initial state's parts, which count only if there is one."""

    def rows(self, name: str) -> Tensor:
        return self.ops.as_rows(self.arrays[name], len(self.arrays[name].shape) - 2)

    def d_rows(self, name: str) -> Tensor:
        shape = self.arrays[name].shape
        self.gradients[name] = self.ops.empty((shape[0] * shape[1], math.prod(shape[2:])), self.ops.dtype)
        return self.gradients[name]

    def weights(self, name: str, zeros: int = 0) -> Parameter:
        """So many zeros stand in for an absent array."""
        ops, array = self.ops, self.arrays[name]
        value = ops.blank((zeros,), ops.wide) if array is None else ops.as_weights(array)
        self.gradients[name] = ops.blank(value.shape, ops.wide) if self.batch.backward else None
        return Parameter(value, self.gradients[name])

    def optional(self, name: str) -> Parameter | None:
        return None if self.arrays[name] is None else self.weights(name)

    def carried(self, parts: Parts) -> Tensor:
        """A state of one part, or None."""
        return self.ops.as_rows(parts[0], len(parts[0].shape) - 1) if parts else None

    def new_state(self, width: int, wanted: Any = True) -> Tensor:
        return self.ops.empty((self.batch.sequences, width), self.ops.wide) if wanted else None


class ConvPass(Pass):
    """The op leaves earlier documents in its state, for the next positions to hide. A caller carries no positions."""

    def forward(self, *settings: Any) -> Sequence[Tensor]:
        (channels, taps), (silu,) = self.arrays["weight"].shape, settings
        state = Carry(self.carried(self.state), self.new_state((taps - 1) * channels))
        out = self.ops.conv(self.rows("x"), self.weights("weight"), self.optional("bias"), self.batch, state, silu)
        return out, self.ops.last_document(state.final, channels, self.batch)

    def backward(self, d_out: Tensor, d_state: Parts, *settings: Any) -> Sequence[Tensor]:
        (channels, taps), (silu,) = self.arrays["weight"].shape, settings
        d_final = self.ops.last_document(self.carried(d_state), channels, self.batch) if d_state else None
        d = Carry(self.new_state((taps - 1) * channels, self.state), d_final)
        inputs = self.rows("x"), self.weights("weight"), self.optional("bias"), self.batch
        self.ops.conv_backward(self.d_rows("x"), d_out, *inputs, Carry(self.carried(self.state)), d, silu)
        return [d.initial]


class Mamba1Pass(Pass):
    def forward(self, *settings: Any) -> Sequence[Tensor]:
        channels, size = self.arrays["A_log"].shape
        weights = self.weights("dt_bias", channels), self.weights("A_log"), self.weights("D", channels)
        self.scan, z = BareScan(channels, size, *weights), None if self.arrays["z"] is None else self.rows("z")
        self.inputs = BareInputs(self.rows("x"), z, *map(self.rows, ("dt", "B", "C")))
        state = Carry(self.carried(self.state), self.new_state(channels * size))
        out, self.saved = self.ops.bare_scan(self.scan, self.inputs, self.batch, state)
        return out, state.final

    def backward(self, d_out: Tensor, d_state: Parts, *settings: Any) -> Sequence[Tensor]:
        self.forward()
        ops, size = self.ops, self.scan.state
        dz, d_keys = (
            None if self.inputs.z is None else self.d_rows("z"),
            ops.empty((d_out.shape[0], 2 * size), ops.dtype),
        )
        self.gradients["B"], self.gradients["C"] = split(d_keys, size, size)
        d_inputs = BareGradients(self.d_rows("x"), dz, self.d_rows("dt"), d_keys)
        d = Carry(self.new_state(self.scan.channels * size, self.state), self.carried(d_state))
        ops.bare_scan_backward(d_inputs, d_out, self.scan, self.inputs, self.saved, self.batch, d)
        return [d.initial]


class Mamba2Pass(Pass):
    INPUTS = "x", "B", "C", "dt"

    def forward(self, *settings: Any) -> Sequence[Tensor]:
        y, final = self._scan(*settings)
        return y if self.arrays["z"] is None else self.ops.gate(y, self.rows("z")), final

    def backward(self, d_out: Tensor, d_state: Parts, *settings: Any) -> Sequence[Tensor]:
        ops, (y, _), dy = self.ops, self._scan(*settings), d_out
        if self.arrays["z"] is not None:
            ops.gate_backward(dy := ops.empty(y.shape, ops.dtype), self.d_rows("z"), d_out, y, self.rows("z"))
        d = Carry(self.new_state(self.scan.shape.state_size, self.state), self.carried(d_state))
        ops.mamba2_scan_backward(ScanInputs(*map(self.d_rows, self.INPUTS)), dy, self.scan, self.saved, self.batch, d)
        return [d.initial]

    def _scan(self, shape: ScanShape, dt_limit: tuple[float, float]) -> tuple[Tensor, Tensor]:
        weights = self.weights("dt_bias", shape.heads), self.weights("A_log"), self.weights("D", shape.heads)
        self.scan = Mamba2Scan(shape, *weights, dt_limit)
        state = Carry(self.carried(self.state), self.new_state(self.scan.shape.state_size))
        y, self.saved = self.ops.mamba2_scan(self.scan, ScanInputs(*map(self.rows, self.INPUTS)), self.batch, state)
        return y, state.final


class Mamba3Pass(Pass):
    """The op takes its inputs side by side in one matrix, so they are copied there."""

    INPUTS = "z", "x", "B", "C", "dt", "A", "trap", "angles"

    def forward(self, *settings: Any) -> Sequence[Tensor]:
        out, state = self._scan(*settings)
        return out, *self.ops.mamba3_plain(self.scan, state.final)

    def backward(self, d_out: Tensor, d_state: Parts, *settings: Any) -> Sequence[Tensor]:
        ops, (_, state) = self.ops, self._scan(*settings)
        d_final = ops.mamba3_plain_backward(self._plain(d_state), self.scan, state.final) if d_state else None
        d = Carry(self.new_state(sum(self.scan.shape.state_widths), self.state), d_final)
        d_inputs = ops.mamba3_scan_backward(d_out, self.scan, self.saved, self.batch, d)
        self.gradients.update(zip(self.INPUTS, split(d_inputs, *self.scan.shape.input_widths), strict=True))
        return ops.mamba3_carry_backward(d.initial, self.scan, state.initial) if self.state else []

    def _scan(self, shape: Mamba3Shape, eps: float, a_floor: float, heavy_tail: bool) -> tuple[Tensor, Carry]:
        ops = self.ops
        weights = [self.weights(name, shape.heads) for name in ("dt_bias", "D", "B_norm", "C_norm", "B_bias", "C_bias")]
        extras = [self.optional(name) for name in ("norm", "mimo_x", "mimo_z", "mimo_o")]
        self.scan = Mamba3Scan(shape, eps, a_floor, heavy_tail, *weights, *extras)

        inputs = ops.empty((self.batch.positions.size, sum(shape.input_widths)), ops.dtype)
        for name, part in zip(self.INPUTS, split(inputs, *shape.input_widths), strict=True):
            ops.convert(part, ops.matrix(self.arrays[name], len(self.arrays[name].shape) - 2))
        initial = ops.mamba3_carry(self.scan, self._plain(self.state)) if self.state else None
        state = Carry(initial, self.new_state(sum(shape.state_widths)))
        out, self.saved = ops.mamba3_scan(self.scan, inputs, self.batch, state)
        return out, state

    def _plain(self, parts: Parts) -> PlainState:
        return PlainState(*map(self.ops.vector, parts))
