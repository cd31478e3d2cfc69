"""Mamba-2's scan."""

import functools
from typing import Any

from mamba_rt.backends.cpu.runtime import with_own_rows
from mamba_rt.backends.cpu.ssd import Recurrence, Ssd
from mamba_rt.backends.interface.mamba2 import PENDING_TOKENS, Mamba2Scan, ScanInputs
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.backends.reference.mamba2 import _add_pending
from mamba_rt.backends.reference.runtime import through_slots


class Mamba2(Ssd):
    def mamba2_scan(
        self, scan: Mamba2Scan, inputs: ScanInputs, batch: Batch, state: Carry, pending: Tensor = None
    ) -> tuple[Tensor, Any]:
        self._note_mode(batch)
        shape, (batch, state) = scan.shape, with_own_rows(batch, state)
        sizes = shape.heads, shape.head_dim, shape.groups, shape.state
        if pending is not None:
            tokens = pending[:, : scan.saved_tokens_width]
            pending_dt = tokens.reshape(len(tokens), PENDING_TOKENS, -1)[..., shape.channels + shape.keys :]
            add_pending = functools.partial(through_slots(_add_pending), scan, batch, state.final, pending)
            self._if_marked(batch, pending_dt[..., : shape.heads], add_pending)
        dt, decay = self.empty(inputs.raw_dt.shape), self.empty(inputs.raw_dt.shape)
        steps = inputs.raw_dt, scan.dt_bias, scan.a_log, *map(float, scan.dt_limit)
        self._by_rows("mamba2_steps", dt.shape, dt, decay, *steps)
        y, scanned = self._recur(Recurrence(batch, *sizes, 1, *inputs[:3], decay, dt, scan.skip), state)
        return y, (dt, steps, scanned)

    def mamba2_scan_backward(
        self, d_inputs: ScanInputs, dy: Tensor, scan: Mamba2Scan, saved: Any, batch: Batch, d_state: Carry
    ) -> None:
        (dt, steps, scanned), shape = saved, scan.shape
        d = self._recur_backward(d_inputs.x, dy, scanned, d_state)
        for total, by_head in (d_inputs.b, d.k), (d_inputs.c, d.q):
            self._by_rows("add_parts", total.shape, total, by_head, shape.heads // shape.groups, shape.state)
        self._by_rows("mamba2_steps_backward", dt.shape, d_inputs.raw_dt, d.log_decay, d.weight, dt, *steps)
        for parameter, shares in (scan.dt_bias, d_inputs.raw_dt), (scan.a_log, d.log_decay), (scan.skip, d.skip):
            self._add_rows(parameter.grad, shares)
