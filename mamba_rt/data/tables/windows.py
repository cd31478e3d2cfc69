"""Cuts a table into the windows that a model reads, scales them, and turns its outputs back into the table's units.

Each window ends at some row and goes back at most `history` rows, within one series. A forecast sees its targets
relative to their mean over the window so far, and predicts them relative to that too. So it follows a series to
levels that training never saw, and no step sees a later one.
"""

import functools
import hashlib
from typing import NamedTuple

import numpy as np

from mamba_rt.checkpoint.table_spec import TableSpec
from mamba_rt.data.batches import DataBatch
from mamba_rt.data.tables import scaling
from mamba_rt.data.tables.rows import Rows


class Plan(NamedTuple):
    """For each window, its last row and the first row whose output counts."""

    lasts: np.ndarray
    first_answered: np.ndarray


class Windows:
    def __init__(self, rows: Rows, spec: TableSpec, plan: Plan, ends: np.ndarray) -> None:
        """No target is taken from a series' rows at `ends` or later."""
        self.rows, self.spec, self.plan = rows, spec, plan
        self.name, self.count, self.length = rows.name, len(plan.lasts), spec.history
        self.classifies, self.width = spec.task == "classification", spec.input_size + spec.output_size
        series = rows.series_numbers
        self._series, self._starts, self._ends = (
            series[plan.lasts],
            rows.edges[series[plan.lasts]],
            ends[series[plan.lasts]],
        )

        inputs = (_carried_forward(rows.inputs, rows) - spec.input_scaling.means) / spec.input_scaling.scales
        read = np.hstack([rows.inputs, rows.targets])
        marks = np.isnan(read[:, [(spec.inputs + spec.targets).index(name) for name in spec.marked]])
        self._inputs = np.hstack([np.nan_to_num(inputs), marks]).astype(np.float32)
        self.latest_targets = _carried_forward(rows.targets, rows)  # the last known value at each row
        self._scales = self._series_scales() if spec.task == "forecast" else np.zeros(0)

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.spec.inputs, self.spec.targets, self.spec.classes)).encode())
        for values in (self.rows.inputs, self.rows.targets, self.rows.edges, *self.plan):
            digest.update(np.nan_to_num(values, nan=np.inf).tobytes())  # NaN has many bit patterns
        return digest.hexdigest()

    def windows(self, numbers: np.ndarray) -> DataBatch:
        """Those windows, in an array of that shape."""
        x, positions = self.inputs(flat := numbers.ravel())
        targets = self.targets(flat)
        if self.classifies:
            y = np.nan_to_num(targets[..., 0, 0], nan=-1).astype(np.int32)
        else:
            centres, scales = self._units(flat)
            y = ((targets - centres) / scales).astype(np.float32).reshape(*positions.shape, -1)
        return DataBatch(*(part.reshape(*numbers.shape, *part.shape[1:]) for part in (x, y, positions)))

    def inputs(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(windows, history, inputs), and each step's position. A short window is padded at its end, with -1 there."""
        places, inside = self.places(numbers)
        x = self._inputs[places]
        if self.spec.task == "forecast":
            centres, scales = self._units(numbers)
            own = np.nan_to_num((self.latest_targets[places][:, :, None] - centres) / scales)[:, :, 0]
            x = np.concatenate([own.astype(np.float32), x], axis=-1)
        return np.where(inside[..., None], x, 0), np.where(inside, np.arange(self.length, dtype=np.int32), -1)

    def targets(self, numbers: np.ndarray) -> np.ndarray:
        """(windows, history, steps ahead, targets) in the table's units, with NaN where there is none to learn."""
        places, spec = self.places(numbers)[0], self.spec
        if spec.task == "forecast":
            wanted, source = places[..., None] + np.arange(1, spec.horizon + 1), self.rows.targets
        else:
            wanted, source = places[..., None], self.latest_targets if spec.per == "sequence" else self.rows.targets
        counts = self.answered(numbers)[..., None] & (wanted < self._ends[numbers, None, None])
        return np.where(counts[..., None], source[np.minimum(wanted, len(source) - 1)], np.nan)

    def unscaled(self, numbers: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The model's outputs for those windows, in the shape and the units of `targets`."""
        centres, scales = self._units(numbers)
        return outputs.reshape(*outputs.shape[:2], -1, len(self.spec.targets)) * scales + centres

    def places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row at each step of those windows, and whether the step is inside its window or is padding."""
        lasts = self.plan.lasts[numbers, None]
        places = np.maximum(lasts - self.length + 1, self._starts[numbers, None]) + np.arange(self.length)
        return np.minimum(places, lasts), places <= lasts

    def answered(self, numbers: np.ndarray) -> np.ndarray:
        places, inside = self.places(numbers)
        return inside & (places >= self.plan.first_answered[numbers, None])

    def _units(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centres and scales of the targets, which broadcast against `targets`."""
        if self.spec.task != "forecast":
            return np.array(self.spec.target_scaling.means), np.array(self.spec.target_scaling.scales)
        values = self.latest_targets[self.places(numbers)[0]]
        counts = np.cumsum(~np.isnan(values), axis=1)
        centres = np.nancumsum(values, axis=1) / np.where(counts > 0, counts, np.nan)
        return centres[:, :, None], self._scales[self._series[numbers], None, None]

    def _series_scales(self) -> np.ndarray:
        """A series that training did not see is measured on its rows up to the end of its first window."""
        saved = {each.name: each.scales for each in self.spec.series_scaling}
        scales = np.ones((len(self.rows.series_names), len(self.spec.targets)))
        for series, window in zip(*np.unique(self._series, return_index=True), strict=True):
            known = self.rows.targets[self._starts[window] : self.plan.lasts[window] + 1]
            scales[series] = saved.get(self.rows.series_names[series]) or scaling.movement(known, self.length)
        return scales


def for_training(rows: Rows, spec: TableSpec, ends: np.ndarray, bidirectional: bool) -> Windows:
    """A window for every row that has something to learn. Most learn at each of their steps."""
    if spec.per == "sequence" and spec.task != "forecast":
        return Windows(rows, spec, _whole_series(rows, ends > rows.edges[:-1]), ends)
    lasts = np.flatnonzero(_has_target(rows, spec, ends))
    last_step_only = spec.task == "forecast" and (bidirectional or spec.per == "sequence")
    return Windows(rows, spec, Plan(lasts, lasts if last_step_only else np.zeros_like(lasts)), ends)


def for_validation(rows: Rows, spec: TableSpec, firsts: np.ndarray) -> Windows:
    """Windows that answer for each series' rows from `firsts` on. They may read the rows before as history."""
    starts, stops = rows.edges[:-1], rows.edges[1:]
    if spec.task == "forecast":
        firsts = np.where(firsts > starts, firsts, starts + np.minimum(spec.history, (stops - starts + 1) // 2))
        lasts = np.flatnonzero(
            _has_target(rows, spec, stops) & (np.arange(len(rows)) >= firsts[rows.series_numbers] - 1)
        )
        return Windows(rows, spec, Plan(lasts, lasts), stops)
    plan = _whole_series(rows, firsts < stops) if spec.per == "sequence" else _tiles(rows, spec, firsts)
    return Windows(rows, spec, plan, stops)


def for_prediction(rows: Rows, spec: TableSpec) -> Windows:
    """A forecast starts after the last row of each series that has a target's value. Other tasks answer every row."""
    if spec.task != "forecast":
        return for_validation(rows, spec, rows.edges[:-1])
    known = np.where(np.isnan(rows.targets).all(axis=1), -1, np.arange(len(rows)))
    lasts = np.maximum(np.maximum.reduceat(known, rows.edges[:-1]), rows.edges[:-1])
    return Windows(rows, spec, Plan(lasts, lasts), rows.edges[1:])


def _whole_series(rows: Rows, chosen: np.ndarray) -> Plan:
    lasts = rows.edges[1:][chosen] - 1
    return Plan(lasts, lasts)


def _tiles(rows: Rows, spec: TableSpec, firsts: np.ndarray) -> Plan:
    """Windows that overlap by half, so that each row is answered once, after at least half a window of history."""
    stride, stops = max(1, spec.history // 2), rows.edges[1:]
    answered = np.concatenate([np.arange(first, stop, stride) for first, stop in zip(firsts, stops, strict=True)])
    return Plan(np.minimum(answered + stride, stops[rows.series_numbers[answered]]) - 1, answered)


def _has_target(rows: Rows, spec: TableSpec, ends: np.ndarray) -> np.ndarray:
    """Whether each row has a target before its series' end: its own, or for a forecast, one within the horizon."""
    places, present = np.arange(len(rows)), ~np.isnan(rows.targets).all(axis=1)
    row_ends = ends[rows.series_numbers]
    if spec.task != "forecast":
        return present & (places < row_ends)
    before = np.append(0, np.cumsum(present))
    return before[np.minimum(places + 1 + spec.horizon, row_ends)] > before[places + 1]


def _carried_forward(values: np.ndarray, rows: Rows) -> np.ndarray:
    """Each missing value replaced by the last one before it in its series, if there is one."""
    sources = np.where(np.isnan(values), rows.edges[rows.series_numbers, None], np.arange(len(rows))[:, None])
    return np.take_along_axis(values, np.maximum.accumulate(sources, axis=0), axis=0)
