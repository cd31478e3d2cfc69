"""Puts the rows of some tables in order: series by series, and within each by time."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mamba_rt.checkpoint.table_spec import Step
from mamba_rt.data.records import column_key
from mamba_rt.data.tables import numbers, steps, times
from mamba_rt.data.tables.cells import Cells, matching
from mamba_rt.data.tables.times import Times
from mamba_rt.utils.errors import MambaError

INDEX_COLUMN = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # what pandas calls its row numbers
NO_CLASS = r"(?i:|nan|n/a|#n/a)"
DECIMAL_MARKS = {"point": ".", "comma": ",", None: None}
MAX_FILL = 20  # filling the gaps may make a table this many times as long


@dataclass(frozen=True)
class Columns:
    """Which columns to read, and how they are spelled."""

    inputs: tuple[str, ...]
    targets: tuple[str, ...]
    time: str | None
    series: str | None
    classes: tuple[str, ...] = ()  # of the one target, if it holds classes
    time_format: str | None = None
    decimal: str | None = None


@dataclass(frozen=True)
class Rows:
    tables: Sequence[Cells]
    origins: np.ndarray  # each row's number in the tables laid end to end, or -1 for a row that fills a gap
    times: Times  # a row that fills a gap repeats the time before it
    inputs: np.ndarray  # (rows, columns), with NaN where a value is missing
    targets: np.ndarray  # the same; a class is its number
    series_names: list[str]
    edges: np.ndarray  # series i has the rows from edges[i] up to edges[i + 1]

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def name(self) -> str:
        return self.tables[0].name + (f" and {len(self.tables) - 1} more" if len(self.tables) > 1 else "")

    @property
    def spans(self) -> list[range]:
        return list(map(range, self.edges[:-1], self.edges[1:]))

    @property
    def series_numbers(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.series_names)), np.diff(self.edges))

    @property
    def continues(self) -> np.ndarray:
        """Whether each row but the first is in the series of the row before."""
        return np.diff(self.series_numbers) == 0

    def place(self, row: int) -> str:
        origin = int(self.origins[row])
        for cells in self.tables:
            if origin < len(cells.table):
                break
            origin -= len(cells.table)
        return cells.place(origin)


def other_columns(cells: Cells, taken: Sequence[str]) -> tuple[list[str], list[str]]:
    """The numeric columns that are not `taken`, and the rest."""
    keys = set(map(column_key, taken))
    names = [name for name in cells.table.column_names if column_key(name) not in keys]
    names = [name for name in names if not INDEX_COLUMN.fullmatch(name)]
    numeric = [name for name in names if numbers.is_numeric(cells, name)]
    return numeric, [name for name in names if name not in numeric]


def class_names(tables: Sequence[Cells], name: str) -> tuple[str, ...]:
    found = set()
    for cells in tables:
        distinct = cells.texts(name).unique()
        found |= set(distinct.filter(~matching(distinct, NO_CLASS)).to_pylist())
    return tuple(sorted(found))


def read(tables: Sequence[Cells], columns: Columns) -> Rows:
    """Without a time column, the rows keep their order, and each one's time is its number in its series."""
    values = np.concatenate([_values(cells, columns) for cells in tables])
    names, series = [""], np.zeros(len(values), np.int64)
    if columns.series:
        names, series = _series(tables, columns.series)
    edges = np.append(0, np.cumsum(np.bincount(series)))
    if columns.time:
        moments = _times(tables, columns.time, columns.time_format)
        order = np.lexsort([moments.values, series])
        moments = moments._replace(values=moments.values[order])
    else:
        order = np.argsort(series, kind="stable")
        moments = Times(np.arange(1.0, len(order) + 1) - edges[series[order]], are_dates=False)
    inputs, targets = np.hsplit(values[order], [len(columns.inputs)])
    return Rows(tables, order, moments, inputs, targets, names, edges)


def with_gaps_filled(rows: Rows, step: Step) -> Rows:
    """Gives each series a row for every step. The new rows have every value missing."""
    if rows.times.are_dates == (step.unit == "number"):
        raise MambaError(f"{rows.name} must have {'numbers' if rows.times.are_dates else 'dates'} as its times")
    apart = np.where(rows.continues, steps.between(step, rows.times.values), 1)
    if (apart < 1).any():
        row = int(np.argmax(apart < 1))
        pair = f"{rows.place(row)} and {rows.place(row + 1).removeprefix(rows.name + ', ')}"
        if rows.times.values[row] == rows.times.values[row + 1]:
            raise MambaError(
                f"{pair} have the same time: drop one, or if a column tells series apart, set 'data.series'"
            )
        raise MambaError(f"{pair} are less than a step ({steps.describe(step)}) apart: resample the table to one step")
    if apart.sum() > MAX_FILL * len(rows):
        gap = f"{apart.max():,.0f} steps ({steps.describe(step)} each) after the time before it"
        raise MambaError(f"{rows.place(int(apart.argmax()) + 1)} is {gap}, so the table would be mostly gaps")
    if rows.continues.sum() > 2 and apart[rows.continues].min() > 1:
        raise MambaError(f"the rows of {rows.name} are further apart than the model's step ({steps.describe(step)})")
    places = np.append(0, np.cumsum(apart.astype(np.int64)))

    def spread(values: np.ndarray, filler: float) -> np.ndarray:
        result = np.full((places[-1] + 1, *values.shape[1:]), filler, values.dtype)
        result[places] = values
        return result

    return dataclasses.replace(
        rows,
        origins=spread(rows.origins, -1),
        times=rows.times._replace(values=np.repeat(rows.times.values, np.diff(places, append=places[-1] + 1))),
        inputs=spread(rows.inputs, np.nan),
        targets=spread(rows.targets, np.nan),
        edges=np.append(places[rows.edges[:-1]], places[-1] + 1),
    )


def _values(cells: Cells, columns: Columns) -> np.ndarray:
    """The inputs, then the targets."""
    mark = DECIMAL_MARKS[columns.decimal]
    if not columns.classes:
        return numbers.read(cells, columns.inputs + columns.targets, mark)
    number_of = {name: number for number, name in enumerate(columns.classes)}
    labels = [number_of.get(label, np.nan) for label in cells.texts(columns.targets[0]).to_pylist()]
    return np.column_stack([numbers.read(cells, columns.inputs, mark), labels])


def _series(tables: Sequence[Cells], name: str) -> tuple[list[str], np.ndarray]:
    """The names in alphabetical order, and each row's number among them."""
    labels = []
    for cells in tables:
        if (empty := matching(texts := cells.texts(name), "")).any():
            raise cells.refusal(name, empty, "is empty, but every row needs a series")
        labels += texts.to_pylist()
    number_of = {label: number for number, label in enumerate(sorted(set(labels)))}
    return list(number_of), np.array([number_of[label] for label in labels])


def _times(tables: Sequence[Cells], name: str, stated_format: str | None) -> Times:
    parts = [times.read(cells, name, stated_format) for cells in tables]
    for cells, part in zip(tables, parts, strict=True):
        if (part.are_dates, part.in_utc) != (parts[0].are_dates, parts[0].in_utc):
            raise MambaError(f"{cells.name} has another kind of time in column {name!r} than {tables[0].name}")
    return parts[0]._replace(values=np.concatenate([part.values for part in parts]))
