"""What a run on a table starts from: its columns, the part that is held out, and the scaling of the rest."""

import dataclasses
from pathlib import Path

import numpy as np

from mamba_rt.checkpoint.table_spec import TableSpec
from mamba_rt.data import records, text
from mamba_rt.data.arrays import Examples
from mamba_rt.data.listing import some_of
from mamba_rt.data.records import column_key
from mamba_rt.data.tables import cells, rows, scaling, steps, windows
from mamba_rt.data.tables.cells import Cells
from mamba_rt.data.tables.rows import Columns, Rows
from mamba_rt.nn.float_model import HeadConfig
from mamba_rt.training.config import DataConfig, Name, TrainConfig, plain
from mamba_rt.training.config_file import Settings
from mamba_rt.training.head_recipe import HeadRecipe
from mamba_rt.training.text_data import DIGEST_MARK, Data, find_files
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

TABLE_SUFFIXES = (*records.CSV_SUFFIXES, *records.COLUMNAR_FORMATS)
MANY_CLASSES = 100  # more than this, with most of them in one row only, is a column of measurements


class TableRecipe(HeadRecipe):
    """The table gives the head's sizes, so it is read before the config is complete."""

    table: TableSpec

    def _read_data(self, settings: Settings, paths: DataConfig, head: HeadConfig) -> Settings:
        _check_keys(paths, head)
        history = schema.convert(TrainConfig, settings.get("train"), "train").seq_len
        listings = find_files(paths, schema.convert(Name | None, settings.get("out"), "out"), _not_tables)
        named = [name for name in (paths.time, paths.series, *paths.targets, *(paths.inputs or ())) if name]
        own, apart = ([cells.read(path, named) for path in listing.files] for listing in listings)
        self._notes = [note for listing in listings for note in listing.notes()]
        columns = self._columns(paths, head, named, own + apart)
        self._rows = rows.read(own, columns)
        self._val_rows = rows.read(apart, columns) if apart else None

        assert head.task
        spec = TableSpec(head.task, head.per, history, head.horizon or 1, paths.targets, columns.inputs)
        spec = dataclasses.replace(spec, time=paths.time, series=paths.series, classes=columns.classes)
        if head.task == "forecast":
            step = steps.find(self._rows.times, self._rows.continues)
            spec = dataclasses.replace(spec, step=step)
            self._rows = rows.with_gaps_filled(self._rows, step)
            self._val_rows = rows.with_gaps_filled(self._val_rows, step) if self._val_rows else None
        self._ends = scaling.training_ends(self._rows, spec, 0 if apart else paths.val_fraction)
        longest = int((self._ends - self._rows.edges[:-1]).max())
        if head.task == "forecast" and longest <= spec.horizon:
            needed = f"more than 'head.horizon' ({spec.horizon}) and at least {scaling.FEWEST_ROWS}"
            raise MambaError(f"{self._rows.name} is too short: a series needs rows to train on, {needed}")
        self.table = scaling.fitted(spec, self._rows, self._ends)

        for key, size in {"inputs": self.table.input_size, "outputs": self.table.output_size}.items():
            if getattr(head, key) not in (None, size):
                raise MambaError(f"{self._rows.name} needs 'head.{key}' to be {size}, and it is {getattr(head, key)}")
        head = dataclasses.replace(head, inputs=self.table.input_size, outputs=self.table.output_size)
        return settings | {"head": plain(head)}

    def _check_data(self) -> None:
        """The windows are cut to fit the config."""

    def _columns(self, paths: DataConfig, head: HeadConfig, named: list[str], tables: list[Cells]) -> Columns:
        inputs, first = paths.inputs, tables[0]
        if inputs is None:
            numeric, others = rows.other_columns(first, named)
            inputs = tuple(numeric)
            if others:
                self._notes.append(f"left out columns that do not hold numbers: {some_of(others)}")
        if not inputs and head.task != "forecast":
            raise MambaError(f"{first.name} has no column of numbers to use as an input")
        classes = rows.class_names(tables, paths.targets[0]) if head.classifies else ()
        if head.classifies and len(classes) < 2:
            raise MambaError(f"{first.name}: column {paths.targets[0]!r} needs at least two classes")
        if len(classes) > max(MANY_CLASSES, sum(len(each.table) for each in tables) // 2):
            found = f"column {paths.targets[0]!r} has {len(classes):,} different values"
            raise MambaError(f"{first.name}: {found}, which are hardly classes; try head.task=regression")
        return Columns(inputs, paths.targets, paths.time, paths.series, classes, paths.time_format, paths.decimal)

    def open_data(self, mark: str = DIGEST_MARK) -> Data:
        train = windows.for_training(self._rows, self.table, self._ends, self.config.model.bidirectional)
        if not train.count:
            raise MambaError(f"{train.name} has no target to train on")
        val = None
        if self._val_rows:
            val = windows.for_validation(self._val_rows, self.table, self._val_rows.edges[:-1])
        elif self.config.data.val_fraction:
            val = windows.for_validation(self._rows, self.table, self._ends)
        held_out = Examples(val, 0, val.count) if val else None
        data = Data(Examples(train, 0, train.count), held_out, self._description(), mark)
        if val and not any(batch.scored for batch in data.validation(self.config.train)):
            raise MambaError(f"{val.name} has no target to validate on")
        return data

    def _description(self) -> list[str]:
        spec, table = self.table, self._rows
        lengths, trained = np.diff(table.edges), int((self._ends - table.edges[:-1]).sum())
        notes = list(self._notes)
        if not spec.time:
            notes.append("the rows are taken in the order of the file, since 'data.time' names no column")
        if spec.per == "sequence" and spec.task != "forecast" and lengths.max() > spec.history:
            notes.append(
                f"only the last {spec.history} rows ('train.seq_len') are read of series of up to {lengths.max()}"
            )
        lines = [f"note: {note}" for note in notes] + [f"read: {_contents(table, spec)}"]
        lines.append(f"targets: {', '.join(spec.targets)}; other inputs: {', '.join(spec.inputs) or 'none'}")
        if spec.classes:
            lines.append(f"classes: {', '.join(spec.classes)}")
        held = len(self._val_rows) if self._val_rows else len(table) - trained
        return [*lines, f"data: {trained:,} rows to train on, {held:,} held out"]


def _contents(table: Rows, spec: TableSpec) -> str:
    present = table.origins >= 0
    missing = sum(int(np.isnan(values[present]).sum()) for values in (table.inputs, table.targets))
    facts = [
        f"{present.sum():,} rows of {table.name} in {len(table.series_names):,} series",
        f"{missing:,} values missing",
    ]
    if spec.step:
        facts += [f"a step of {steps.describe(spec.step)}", f"{(~present).sum():,} rows missing"]
    return "; ".join(facts)


def _check_keys(paths: DataConfig, head: HeadConfig) -> None:
    if not paths.targets:
        raise MambaError("missing key 'data.targets': name the table's columns to predict, such as data.targets=sales")
    if head.task == "forecast" and not head.horizon:
        raise MambaError("missing key 'head.horizon': say how many steps ahead to predict, such as head.horizon=24")
    if head.classifies and len(paths.targets) > 1:
        raise MambaError("'data.targets' must name one column for classification")
    if head.per == "sequence" and head.task != "forecast" and not paths.series:
        raise MambaError("missing key 'data.series': with head.per=sequence, a column must tell the sequences apart")
    keys = [column_key(name) for name in (paths.time, paths.series, *paths.targets, *(paths.inputs or ())) if name]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise MambaError(f"the column {repeated[0]!r} is named twice among the keys of 'data'")


def _not_tables(files: list[Path]) -> dict[Path, str]:
    return {path: "not a CSV, Parquet or Arrow file" for path in files if text.suffix(path) not in TABLE_SUFFIXES}
