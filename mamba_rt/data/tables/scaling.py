"""Chooses the part of a table that is trained on, and measures the scale of its values."""

import dataclasses

import numpy as np

from mamba_rt.checkpoint.table_spec import Scaling, SeriesScaling, TableSpec
from mamba_rt.data.tables.rows import Rows
from mamba_rt.utils.errors import MambaError

FEWEST_ROWS = 8  # a series with fewer rows to train on has no scale to speak of, so a forecast does not train on it
FLAT = 1e-9  # values that vary by less than this share of their size are constant, but for rounding


def training_ends(rows: Rows, spec: TableSpec, fraction: float) -> np.ndarray:
    """For each series, the row at which its training part ends and its held-out part begins."""
    starts, stops = rows.edges[:-1], rows.edges[1:]
    if not fraction:
        ends = stops
    elif spec.per == "sequence" and spec.task != "forecast":
        ends = _hold_out_series(rows, spec, fraction)
    elif spec.time:
        present = np.sort(rows.times.values[rows.origins >= 0])
        cut = present[-max(1, round(len(present) * fraction))]
        ends = starts + np.add.reduceat(rows.times.values < cut, starts)
    else:
        ends = stops - np.maximum(1, np.round((stops - starts) * fraction)).astype(np.int64)
    return np.where(ends - starts < FEWEST_ROWS, starts, ends) if spec.task == "forecast" else ends


def _hold_out_series(rows: Rows, spec: TableSpec, fraction: float) -> np.ndarray:
    """Holds out the series that end last. Ties fall at random, since tables are often sorted by class."""
    ends, count = rows.edges[1:].copy(), len(rows.series_names)
    last_times = rows.times.values[ends - 1] if spec.time and rows.times.are_dates else np.zeros(count)
    order = np.lexsort([np.random.default_rng(0).permutation(count), last_times])
    held = order[-max(1, round(count * fraction)) :]
    ends[held] = rows.edges[held]
    return ends


def fitted(spec: TableSpec, rows: Rows, ends: np.ndarray) -> TableSpec:
    """`spec` with its scaling, which sees only the training part of each series."""
    trained = np.arange(len(rows)) < ends[rows.series_numbers]
    if not trained.any():
        raise MambaError(f"{rows.name} is too short: it leaves nothing to train on")
    inputs, targets = rows.inputs[trained], rows.targets[trained]
    missing = dict(zip(spec.inputs + spec.targets, np.isnan(np.hstack([inputs, targets])).T, strict=True))
    for name, absent in missing.items():
        if absent.all():
            raise MambaError(f"{rows.name} has no value in column {name!r} before the part that is held out")
    marked = tuple(name for name in spec.columns_read if missing[name].any())
    spec = dataclasses.replace(spec, marked=marked, input_scaling=_standardising(inputs))
    if spec.task == "regression":
        return dataclasses.replace(spec, target_scaling=_standardising(targets))
    if spec.task == "forecast":
        series = [
            SeriesScaling(name, tuple(movement(rows.targets[start:end], spec.history).tolist()))
            for name, start, end in zip(rows.series_names, rows.edges, ends, strict=False)
            if end > start
        ]
        return dataclasses.replace(spec, series_scaling=tuple(series))
    return spec


def movement(values: np.ndarray, history: int) -> np.ndarray:
    """How far each column strays from its mean over the last `history` rows, as a root mean square.

    Unlike the standard deviation, that does not grow with the length of a trend.
    """
    present = ~np.isnan(values)
    totals, counts = (np.cumsum(each, axis=0) for each in (np.nan_to_num(values), present))
    for sums in (totals, counts):
        sums[history:] -= sums[:-history].copy()
    squares = np.nan_to_num(values - totals / np.maximum(counts, 1)) ** 2
    spread = np.sqrt(squares.sum(axis=0) / np.maximum(present.sum(axis=0), 1))
    return _usable(spread, np.abs(np.nan_to_num(values)).max(axis=0, initial=0))


def _standardising(values: np.ndarray) -> Scaling:
    means = np.nanmean(values, axis=0)
    return Scaling(tuple(means.tolist()), tuple(_usable(np.nanstd(values, axis=0), np.abs(means)).tolist()))


def _usable(spread: np.ndarray, size: np.ndarray) -> np.ndarray:
    """A constant column is scaled by its size, or by 1 if it is all zeros."""
    return np.where(spread > FLAT * size, spread, np.where(size > 0, size, 1))
