"""Reads the columns of one table. Those of a CSV file are still text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mamba_rt.data import records, text
from mamba_rt.data.records import column_key
from mamba_rt.utils.errors import MambaError

BATCH_ROWS = 4096
NAMES_SHOWN = 12


@dataclass(frozen=True)
class Cells:
    name: str  # for messages
    table: pa.Table
    lines: np.ndarray | None = None  # of a CSV file's rows
    delimiter: str | None = None

    def column(self, name: str) -> pa.Array:
        found = [index for index, own in enumerate(self.table.column_names) if column_key(own) == column_key(name)]
        if not found:
            raise MambaError(_no_column(self.name, name, self.table.column_names))
        if len(found) > 1:
            raise MambaError(f"{self.name} has two columns named {name!r}")
        column = self.table.column(found[0]).combine_chunks()
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    def texts(self, name: str) -> pa.Array:
        """A column as text with no spaces around it. An empty cell is an empty string."""
        column = self.column(name)
        try:
            return pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
        except pa.ArrowException:
            raise MambaError(f"{self.name}: column {name!r} holds {column.type}, and not single values") from None

    def place(self, row: int) -> str:
        return f"{self.name}, row {row + 1}" if self.lines is None else f"{self.name}, line {self.lines[row]}"

    def refusal(self, name: str, bad: np.ndarray, problem: str) -> MambaError:
        """Names the first cell of a column where `bad` holds."""
        row = int(np.argmax(bad))
        return MambaError(f"{self.place(row)}: {self.texts(name)[row].as_py()!r:.60} in column {name!r} {problem}")


def read(path: Path, needed: Sequence[str]) -> Cells:
    """Parquet or Arrow by the file's name, and otherwise CSV, whose header is the line with the `needed` names."""
    with path.open("rb") as file:
        if path.suffix.lower() in records.COLUMNAR_FORMATS:
            batches = list(records.columnar_batches(file, path))
            cells = Cells(repr(str(path)), pa.Table.from_batches(batches) if batches else pa.table({}))
        else:
            cells = _read_csv(file, path, needed)
    if not len(cells.table):
        raise MambaError(f"{cells.name} has no rows")
    return cells


def in_memory(table: Any) -> Cells:
    """A data frame, a pyarrow table or a dict of columns."""
    try:
        cells = Cells("the table", pa.table(table))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise MambaError(f"'table' must be a path, a data frame or a dict of columns ({error!s:.100})") from None
    if not len(cells.table):
        raise MambaError("the table has no rows")
    return cells


def _read_csv(file: Any, path: Path, needed: Sequence[str]) -> Cells:
    blocks, keys = text.blocks(file, path), set(map(column_key, needed))
    start = next(blocks, "") + next(blocks, "")
    # If no line has all of the names, the nearest thing to a header lets the message list the columns that there are.
    for fits in (keys.issubset, lambda names: bool(keys & names), lambda names: len(names) > 1, any):
        if header := records.find_header(start, fits):
            break
    else:
        raise MambaError(f"{str(path)!r} is empty")
    if absent := [name for name in needed if column_key(name) not in map(column_key, header.names)]:
        raise MambaError(_no_column(repr(str(path)), absent[0], header.names))

    rows = records.csv_rows(itertools.chain([start], blocks), path, header)
    lines: list[int] = []
    batches = []
    while batch := list(itertools.islice(rows, BATCH_ROWS)):
        numbers, cells = zip(*batch, strict=True)
        lines += numbers
        columns = [pa.array(column, pa.large_string()) for column in zip(*cells, strict=True)]
        batches.append(pa.record_batch(columns, header.names))
    table = pa.Table.from_batches(batches) if batches else pa.table({})
    return Cells(repr(str(path)), table, np.array(lines), header.delimiter)


def _no_column(table: str, name: str, names: Sequence[str]) -> str:
    shown = ", ".join(f"{each!r:.40}" for each in names[:NAMES_SHOWN]) + (", ..." if len(names) > NAMES_SHOWN else "")
    return f"{table} has no column {name!r}; its columns are {shown}"


def matching(texts: pa.Array, pattern: str) -> np.ndarray:
    """Whether each text matches as a whole."""
    return pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)
