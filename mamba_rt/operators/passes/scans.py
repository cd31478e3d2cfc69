"""The convolution and the three scans, each alone."""

import math
from collections.abc import Sequence
from typing import Any

from mamba_rt.backends.interface.eager import Array
from mamba_rt.backends.interface.extras.scans import PlainState
from mamba_rt.backends.interface.mamba1 import BareGradients, BareInputs, BareScan
from mamba_rt.backends.interface.mamba2 import Mamba2Scan, ScanInputs, ScanShape
from mamba_rt.backends.interface.mamba3 import Mamba3Scan, Mamba3Shape
from mamba_rt.backends.interface.runtime import Carry, Parameter, Tensor, split
from mamba_rt.operators.passes.base import SequencePass

MAX_TAPS = MAX_RANK = 8
WIDEST_STATE = 256  # of Mamba-1, whose threads keep their share of it in local memory
WIDEST_KEY = 1024  # of Mamba-3, whose backward pass keeps a token's keys in shared memory
STATE_PARTS = "state", "state.k", "state.x", "state.theta"  # the names of Mamba-3's; the others have only the first


class ConvPass(SequencePass):
    """The op leaves earlier documents in its state, for the next positions to hide. A caller carries no positions."""

    SAVES = False

    def load(self, *settings: Any) -> None:
        (self.channels, taps), (self.silu,) = self.arrays["weight"].shape, settings
        self.width = (taps - 1) * self.channels
        self.inputs = self.rows("x"), self.weights("weight"), self.optional("bias"), self.batch
        self.state = self.carry(self.width)

    def forward(self) -> Sequence[Tensor]:
        out = self.ops.conv(*self.inputs, self.state, self.silu)
        return [out, self._last_document(self.state.final)] if self.returns_state else [out]

    def backward(self, d_out: Array, *d_rest: Array) -> None:
        d = self.d_carry(self.width, *d_rest)
        states = Carry(self.state.initial), Carry(d.initial, self._last_document(d.final) if d_rest else None)
        self.ops.conv_backward(self.d_rows("x"), self.as_rows(d_out), *self.inputs, *states, self.silu)

    def _last_document(self, state: Tensor) -> Tensor:
        return self.ops.last_document(state, self.channels, self.batch)


class Mamba1Pass(SequencePass):
    """B and C may have an axis of groups. Each group of channels is then a scan of its own."""

    def load(self, *settings: Any) -> None:
        self.channels, self.size = self.arrays["A_log"].shape
        self.groups = math.prod(self.arrays["B"].shape[2:-1])
        self.scan = self.weights("dt_bias", self.channels), self.weights("A_log"), self.weights("D", self.channels)
        inputs = (self._grouped(self.rows(name)) for name in ("x", "z", "dt", "B", "C"))
        self.inputs = [BareInputs(*group) for group in zip(*inputs, strict=True)]
        self.state = self.carry(self.channels * self.size)

    def forward(self) -> Sequence[Tensor]:
        ops, groups = self.ops, zip(self._scans(), self.inputs, self._states(self.state), strict=True)
        results = [ops.bare_scan(scan, inputs, self.batch, state) for scan, inputs, state in groups]
        self.saved = [saved for _, saved in results]
        out = results[0][0]
        if self.groups > 1:
            out = ops.unpadded((out.shape[0], self.channels), ops.dtype)
            for target, (part, _) in zip(self._grouped(out), results, strict=True):
                ops.convert(target, part)
        return self.with_state(out, self.state)

    def backward(self, d_out: Array, *d_rest: Array) -> None:
        ops, d_outs = self.ops, self._grouped(self.as_rows(d_out))
        dx, dz, d_dt, db, dc = (self._grouped(self.d_rows(name)) for name in ("x", "z", "dt", "B", "C"))
        d_states = self._states(self.d_carry(self.channels * self.size, *d_rest))
        for group, (scan, inputs) in enumerate(zip(self._scans(), self.inputs, strict=True)):
            d_keys = ops.empty((inputs.x.shape[0], 2 * self.size), ops.dtype)
            d = BareGradients(dx[group], dz[group], d_dt[group], d_keys)
            ops.bare_scan_backward(d, d_outs[group], scan, inputs, self.saved[group], self.batch, d_states[group])
            ops.convert(db[group], d_keys[:, : self.size])
            ops.convert(dc[group], d_keys[:, self.size :])

    def _grouped(self, matrix: Tensor) -> list[Tensor]:
        if matrix is None:
            return [None] * self.groups
        return split(matrix, *[matrix.shape[1] // self.groups] * self.groups)

    def _states(self, state: Carry) -> list[Carry]:
        return state.split(*[self.channels // self.groups * self.size] * self.groups)

    def _scans(self) -> list[BareScan]:
        width = self.channels // self.groups

        def part(whole: Parameter, start: int) -> Parameter:
            rows = slice(start, start + width)
            return Parameter(whole.value[rows], None if whole.grad is None else whole.grad[rows])

        starts = range(0, self.channels, width)
        return [BareScan(width, self.size, *(part(each, start) for each in self.scan)) for start in starts]


class Mamba2Pass(SequencePass):
    """Its settings are the limits of dt."""

    INPUTS = "x", "B", "C", "dt"

    def load(self, *settings: Any) -> None:
        shape = ScanShape(*self.arrays["x"].shape[2:], *self.arrays["B"].shape[2:])
        weights = self.weights("dt_bias", shape.heads), self.weights("A_log"), self.weights("D", shape.heads)
        self.scan, self.width = Mamba2Scan(shape, *weights, settings), shape.state_size
        self.inputs, self.z = ScanInputs(*map(self.rows, self.INPUTS)), self.rows("z")
        self.state = self.carry(self.width)

    def forward(self) -> Sequence[Tensor]:
        self.y, self.saved = self.ops.mamba2_scan(self.scan, self.inputs, self.batch, self.state)
        return self.with_state(self.y if self.z is None else self.ops.gate(self.y, self.z), self.state)

    def backward(self, d_out: Array, *d_rest: Array) -> None:
        ops, dy = self.ops, self.as_rows(d_out)
        if self.z is not None:
            d_gated, dy = dy, ops.empty(self.y.shape, ops.dtype)
            ops.gate_backward(dy, self.d_rows("z"), d_gated, self.y, self.z)
        d_inputs, d_state = ScanInputs(*map(self.d_rows, self.INPUTS)), self.d_carry(self.width, *d_rest)
        ops.mamba2_scan_backward(d_inputs, dy, self.scan, self.saved, self.batch, d_state)


class Mamba3Pass(SequencePass):
    """The op takes its inputs side by side in one matrix, so they are copied there. They may also come so, as `x`."""

    INPUTS = "z", "x", "B", "C", "dt", "A", "trap", "angles"

    def load(self, *settings: Any) -> None:
        ops, (*sizes, eps, a_floor, heavy_tail) = self.ops, settings
        shape = Mamba3Shape(*sizes)
        weights = [self.weights(name, shape.heads) for name in ("dt_bias", "D", "B_norm", "C_norm", "B_bias", "C_bias")]
        extras = [self.optional(name) for name in ("norm", "mimo_x", "mimo_z", "mimo_o")]
        self.scan = Mamba3Scan(shape, eps, a_floor, heavy_tail, *weights, *extras)

        self.inputs = ops.empty((self.batch.positions.size, sum(shape.input_widths)), ops.dtype)
        for name, part in self._parts(self.inputs).items():
            ops.convert(part, ops.matrix(self.arrays[name], len(self.arrays[name].shape) - 2))
        initial = None
        if self.goes_on:
            initial = ops.mamba3_carry(self.scan, self._plain([self.arrays[name] for name in STATE_PARTS]))
        self.state = Carry(initial, self.new_state(sum(shape.state_widths), self.returns_state))

    def forward(self) -> Sequence[Tensor]:
        out, self.saved = self.ops.mamba3_scan(self.scan, self.inputs, self.batch, self.state)
        return [out, *self.ops.mamba3_plain(self.scan, self.state.final)] if self.returns_state else [out]

    def backward(self, d_out: Array, *d_rest: Array) -> None:
        ops, scan = self.ops, self.scan
        d_final = ops.mamba3_plain_backward(self._plain(d_rest), scan, self.state.final) if d_rest else None
        d = Carry(self.new_state(sum(scan.shape.state_widths), self.goes_on), d_final)
        self.gradients |= self._parts(ops.mamba3_scan_backward(self.as_rows(d_out), scan, self.saved, self.batch, d))
        if self.goes_on:
            d_plain = ops.mamba3_carry_backward(d.initial, scan, self.state.initial)
            self.gradients.update(zip(STATE_PARTS, d_plain, strict=True))

    def _parts(self, inputs: Tensor) -> dict[str, Tensor]:
        if "z" not in self.arrays:
            return {"x": inputs}
        return dict(zip(self.INPUTS, split(inputs, *self.scan.shape.input_widths), strict=True))

    def _plain(self, parts: Sequence[Array]) -> PlainState:
        return PlainState(*map(self.ops.vector, parts))
