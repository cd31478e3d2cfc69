"""Runs a backbone on a table: its predictions in the table's own names and units, and their errors."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mamba_rt.checkpoint.table_spec import TableSpec
from mamba_rt.data.tables import cells, rows, steps, times, windows
from mamba_rt.data.tables.rows import Columns, Rows
from mamba_rt.data.tables.windows import Windows
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import path_text

BATCH_STEPS = 1 << 14  # that the backbone reads at a time
BATCH_VALUES = 1 << 22  # and the most that it reads and writes
STEP_COLUMN = "step"  # takes the place of the time column in a forecast of a table that has none

Forward = Callable[..., tuple[Any, Any]]  # `Backbone.forward`


@dataclass(frozen=True)
class Prediction:
    columns: dict[str, np.ndarray]  # the time, the series and the targets, as far as the table has them
    history: Rows


def predict(forward: Forward, spec: TableSpec, table: Any, time_format: str | None, decimal: str | None) -> Prediction:
    history = _read(spec, table, time_format, decimal)
    cut = windows.for_prediction(history, spec)
    places, values = (
        np.concatenate(parts) for parts in zip(*_answers(forward, cut, np.arange(cut.count)), strict=True)
    )
    if spec.step:
        _check_has_history(cut)
        moments = np.concatenate([steps.after(spec.step, last, spec.horizon) for last in history.times.values[places]])
        places, values = places.repeat(spec.horizon), values.reshape(-1, len(spec.targets))
    else:
        order = np.argsort(history.origins[places])  # back into the order of the file
        places, values = places[order], values[order, 0]
        moments = history.times.values[places]
    if not np.isfinite(values).all():
        raise MambaError(
            f"the predictions are not finite: {history.name} lies far outside what the model was trained on"
        )

    columns = {}
    if spec.time or spec.step:
        columns[spec.time or STEP_COLUMN] = times.as_array(history.times._replace(values=moments))
    if spec.series:
        columns[spec.series] = np.array(history.series_names)[history.series_numbers[places]]
    if spec.classes:
        columns[spec.targets[0]] = np.array(spec.classes)[values.argmax(axis=1)]
    else:
        columns |= dict(zip(spec.targets, values.T, strict=True))
    return Prediction(columns, history)


def errors(forward: Forward, cut: Windows, numbers: np.ndarray, season: int | None) -> dict[str, dict[str, Any]]:
    """For each target, the mean absolute and root mean square errors of the model and of the simple guesses."""
    counts = np.zeros(len(cut.spec.targets))
    sums: dict[str, np.ndarray] = {}
    for batch in _batches(cut, numbers):
        [(places, predicted)] = _answers(forward, cut, batch)
        actual = cut.targets(batch)[cut.answered(batch)]
        guesses = {"model": predicted, **_simple_guesses(cut, places, season)}
        counted = ~np.isnan(actual + sum(guesses.values()))
        counts += counted.sum(axis=(0, 1))
        for name, guess in guesses.items():
            error = np.where(counted, guess - actual, 0)
            sums[name] = sums.get(name, 0) + np.stack([np.abs(error), error**2]).sum(axis=(1, 2))
    return {
        target: {
            name: {"mae": total[0, index] / counts[index], "rmse": np.sqrt(total[1, index] / counts[index])}
            for name, total in sums.items()
        }
        for index, target in enumerate(cut.spec.targets)
        if counts[index]
    }


def _simple_guesses(cut: Windows, places: np.ndarray, season: int | None) -> dict[str, np.ndarray]:
    """What one would predict with no model. Where a series is younger than a season, its last value stands in."""
    if cut.spec.task != "forecast":
        return {"training mean": np.array(cut.spec.target_scaling.means)}
    last = cut.latest_targets[places, None]
    if not season:
        return {"last value": last}
    earlier = places[:, None] + 1 - season + np.arange(cut.spec.horizon) % season
    starts = cut.rows.edges[cut.rows.edges.searchsorted(places, "right") - 1]
    seasonal = cut.latest_targets[np.where(earlier >= starts[:, None], earlier, places[:, None])]
    return {"last value": last, "last season": np.where(np.isnan(seasonal), last, seasonal)}


def _answers(forward: Forward, cut: Windows, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each batch, the rows that it answers at and the answers: (rows, steps ahead, targets or classes)."""
    for batch in _batches(cut, numbers):
        x, positions = cut.inputs(batch)
        outputs = np.asarray(forward(x, resets=positions <= 0)[0], np.float64)  # the resets keep the padding apart
        answered = cut.answered(batch)
        answers = outputs[:, :, None] if cut.classifies else cut.unscaled(batch, outputs)
        yield cut.places(batch)[0][answered], answers[answered]


def _batches(cut: Windows, numbers: np.ndarray) -> list[np.ndarray]:
    size = max(1, min(BATCH_STEPS, BATCH_VALUES // cut.width) // cut.length)
    return [numbers[first : first + size] for first in range(0, len(numbers), size)]


def _read(spec: TableSpec, table: Any, time_format: str | None, decimal: str | None) -> Rows:
    """Only a forecast reads the targets."""
    if isinstance(table, str | os.PathLike):
        needed = [name for name in (spec.time, spec.series, *spec.columns_read) if name]
        path = Path(path_text(table, "table")).expanduser()
        try:
            found = cells.read(path, needed)
        except OSError as error:
            raise MambaError(f"cannot read {str(path)!r}: {error.strerror}") from None
    else:
        found = cells.in_memory(table)
    targets = spec.targets if spec.step else ()
    history = rows.read([found], Columns(spec.inputs, targets, spec.time, spec.series, (), time_format, decimal))
    return rows.with_gaps_filled(history, spec.step) if spec.step else history


def _check_has_history(cut: Windows) -> None:
    for series, target in np.argwhere(np.isnan(cut.latest_targets[cut.plan.lasts]))[:1]:
        owner = f" for the series {cut.rows.series_names[series]!r}" if cut.spec.series else ""
        raise MambaError(f"{cut.name} has no value of {cut.spec.targets[target]!r}{owner} to forecast from")
