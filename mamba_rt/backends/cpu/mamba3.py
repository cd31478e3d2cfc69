"""Mamba-3 between its two projections."""

import functools
from typing import Any

from mamba_rt.backends.cpu.runtime import with_own_rows
from mamba_rt.backends.cpu.ssd import Recurrence, Ssd
from mamba_rt.backends.interface.mamba3 import Mamba3Scan
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor, split
from mamba_rt.backends.reference.runtime import through_slots


class Mamba3(Ssd):
    def mamba3_scan(
        self, scan: Mamba3Scan, inputs: Tensor, batch: Batch, state: Carry, pending: Tensor = None
    ) -> tuple[Tensor, Any]:
        self._note_mode(batch)
        batch, state = with_own_rows(batch, state)
        shape, (scan_state, last) = scan.shape, state.split(*scan.shape.state_widths)
        if pending is not None:
            add_pending = functools.partial(through_slots(self._add_pending), scan, batch, state, pending)
            self._if_marked(batch, split(pending, *shape.pending_widths)[1][:, None], add_pending)

        def by_head(*widths: int) -> list[Tensor]:
            return [self.empty((len(inputs), shape.heads * width)) for width in widths]

        keys, queries, earlier_keys = by_head(*[shape.rank * shape.state] * 3)
        values, earlier_values = by_head(*[shape.rank * shape.head_dim] * 2)
        turns, decay, weight, out = by_head(2 * shape.angles, 1, 1, shape.head_dim)
        common = (  # the struct of mamba3.h
            *(batch, shape.heads, shape.head_dim, shape.groups, shape.state, shape.rank, shape.angles, shape.mimo),
            *(scan.heavy_tail, float(scan.eps), float(scan.a_floor), *split(inputs, *shape.input_widths)),
            *(scan.dt_bias, scan.skip, scan.b_gain, scan.c_gain, scan.b_bias, scan.c_bias, scan.gain),
            *(scan.mimo_x, scan.mimo_z, scan.mimo_o),
            *(keys, queries, values, earlier_keys, earlier_values, turns, decay, weight),
        )
        tasks, final = batch.sequences * shape.heads, self._or_scratch(last.final, batch, shape.state_widths[1])
        self._launch("mamba3_prepare", tasks, *common, last.initial, final)
        sizes = shape.heads, shape.head_dim, shape.heads, shape.state, shape.rank
        recurrence = Recurrence(batch, *sizes, earlier_values, earlier_keys, queries, decay, weight, None)
        y, scanned = self._recur(recurrence, scan_state)
        self._launch("mamba3_finish", tasks, *common, out, y)
        return out, (common, y, scanned, last.initial)

    def mamba3_scan_backward(self, d_out: Tensor, scan: Mamba3Scan, saved: Any, batch: Batch, d_state: Carry) -> Tensor:
        (common, y, scanned, initial), shape, tokens = saved, scan.shape, len(d_out)
        d_scan_state, d_last = d_state.split(*shape.state_widths)
        d_inputs = self.zeros((tokens, sum(shape.input_widths)), self.wide)
        dz, dx, db, dc, d_raw_dt, d_a, d_trap, d_angle = split(d_inputs, *shape.input_widths)
        shares: list[tuple[Parameter, Tensor]] = []

        def share(parameter: Parameter | None, copies: int = 1) -> Tensor:
            """Room for each sequence's share of a parameter's gradient, or for so many shares of each."""
            if parameter is None:
                return None
            shares.append((parameter, self.zeros((batch.sequences, copies * parameter.value.size), self.wide)))
            return shares[-1][1]

        tasks, dy, dv = batch.sequences * shape.heads, self.zeros(y.shape, self.wide), self.empty(y.shape)
        d_gate = share(scan.gain), share(scan.mimo_z), share(scan.mimo_o)
        self._launch("mamba3_finish_backward", tasks, *common, dy, dz, *d_gate, d_out, y)
        d = self._recur_backward(dv, dy, scanned, d_scan_state)

        widths = shape.rank * shape.state, shape.rank * shape.state, shape.angles
        db_by_head, dc_by_head, d_angle_by_head = (
            self.zeros((tokens, shape.heads * each), self.wide) for each in widths
        )
        self._launch(
            "mamba3_prepare_backward",
            tasks,
            *common,
            *(dx, db_by_head, dc_by_head, d_raw_dt, d_a, d_trap, d_angle_by_head),
            *(share(scan.skip), share(scan.b_gain, shape.heads), share(scan.c_gain, shape.heads)),
            *(share(scan.b_bias), share(scan.c_bias), share(scan.mimo_x)),
            *(dy, dv, d.k, d.q, d.log_decay, d.weight, initial),
            *(self._or_scratch(d_last.initial, batch, shape.state_widths[1]), d_last.final),
        )
        for total, by_head in (db, db_by_head), (dc, dc_by_head):
            self._by_rows("add_parts", total.shape, total, by_head, shape.heads // shape.groups, shape.state)
        if shape.angles:
            self._by_rows("add_parts", d_angle.shape, d_angle, d_angle_by_head, shape.heads, shape.angles)
        self._add_rows(scan.dt_bias.grad, d_raw_dt)
        for parameter, rows in shares:
            self._add_rows(parameter.grad, rows.reshape(-1, parameter.value.size))
        return d_inputs
