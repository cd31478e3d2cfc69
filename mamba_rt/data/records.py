"""Splits a file into records: JSON Lines, a JSON array, CSV, Parquet or Arrow. It knows nothing of their meaning."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mamba_rt.data import text
from mamba_rt.utils import signatures
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame
from mamba_rt.utils.resources import import_extra

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
CSV_SUFFIXES = ".csv", ".tsv"
COLUMNAR_FORMATS = {".parquet": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a file of one column, where a comma is part of the value
HEADER_LINES = 50  # a CSV file's header is looked for this far down
BATCH_ROWS = 256
SPACE = re.compile(r"\s*")


class Record(NamedTuple):
    fields: Any  # a dict, unless the file is JSON and holds something else
    number: int
    unit: str  # what `number` counts, for messages


class Header(NamedTuple):
    """Where a CSV file names its columns. Any lines above it are a title."""

    names: list[str]
    delimiter: str
    line: int


def from_json(blocks: Iterator[str], path: Path) -> Iterator[Record]:
    """The items of one array, objects that span several lines, or else an object on each line."""
    start = next(blocks, "")
    read = _json_values if re.match(r"\s*(\[|\{\s*\n)", start) else _json_lines
    return read(itertools.chain([start], blocks), path)


def _json_lines(blocks: Iterator[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(text.lines(blocks, path), 1):
        if line.strip():
            try:
                fields = json.loads(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise text.broken(path, number, f"not a JSON object on one line ({_reason(error)})") from None
            yield Record(fields, number, "line")


def _json_values(blocks: Iterator[str], path: Path) -> Iterator[Record]:
    stream, numbers = _JsonStream(blocks, path), itertools.count(1)
    while stream.peek():
        if not stream.skip("["):
            yield Record(stream.value(), next(numbers), "record")
            continue
        while not stream.skip("]"):
            yield Record(stream.value(), next(numbers), "record")
            if not stream.skip(",") and stream.peek() != "]":
                raise stream.refusal(stream.place, "expecting ',' or ']'")


class _JsonStream:
    """Decodes one value at a time, so that an array of any size needs only the memory of its largest item."""

    def __init__(self, blocks: Iterator[str], path: Path) -> None:
        self.blocks, self.path, self.decoder = blocks, path, json.JSONDecoder()
        self.held, self.place = "", 0
        self.line = 1  # on which `held` starts

    def peek(self) -> str:
        """The next character that is not a space, or an empty string at the end."""
        while True:
            self.place = SPACE.match(self.held, self.place).end()  # type: ignore[union-attr]
            if self.place < len(self.held) or not self._read_more():
                return self.held[self.place : self.place + 1]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self.place += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self.place = self.decoder.raw_decode(self.held, self.place)
                return value
            except (ValueError, RecursionError) as error:
                refusal = self.refusal(getattr(error, "pos", self.place), _reason(error))
                if len(self.held) - self.place > text.LONGEST_RECORD or not self._read_more():
                    raise refusal from None

    def refusal(self, place: int, reason: str) -> MambaError:
        return text.broken(self.path, self.line + self.held.count("\n", 0, place), f"not valid JSON ({reason})")

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is not decoded over and over."""
        rest = self.held[self.place :]
        more = "".join(itertools.islice(self.blocks, 1 + len(rest) // text.BLOCK))
        self.line += self.held.count("\n", 0, self.place)
        self.held, self.place = rest + more, 0
        return bool(more)


def _reason(error: Exception) -> str:
    return getattr(error, "msg", "too deep or too long")


def column_key(name: str) -> str:
    """Columns are matched by name, whatever its case and the spaces around it."""
    return name.strip().casefold()


def find_header(start: str, fits: Callable[[set[str]], bool]) -> Header | None:
    """Finds the header and the delimiter together: the line whose names `fits` accepts, split into the most of them."""
    headers = []
    for number, line in enumerate(start.split("\n", HEADER_LINES)[:HEADER_LINES], 1):
        for delimiter in NO_DELIMITER + DELIMITERS:
            with contextlib.suppress(csv.Error):
                names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
                if fits(set(map(column_key, names))):
                    headers.append(Header(names, delimiter, number))
        if headers and headers[-1].delimiter != NO_DELIMITER:
            break
    return max(headers, key=lambda header: len(header.names), default=None)


def csv_rows(blocks: Iterable[str], path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the line that it starts on. Skips empty rows, and repeats of the header."""
    csv.field_size_limit(text.LONGEST_RECORD)
    lines = (line + "\n" for line in itertools.islice(text.lines(blocks, path), header.line - 1, None))
    first = next(lines)
    spaced = f"{header.delimiter} " in first
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    width, number = len(header.names), header.line + 1
    try:
        for cells in reader:
            if len(cells) != width and any(cell.strip() for cell in cells):
                if any(cell.strip() for cell in cells[width:]) or any(header.names[len(cells) :]):
                    raise text.broken(path, number, f"{len(cells)} values, but the header names {width} columns")
                cells = (cells + [""] * width)[:width]  # only a delimiter at the end of a line differs
            if cells != header.names and any(cell.strip() for cell in cells):
                yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise text.broken(path, number, f"not valid CSV, as a quote is out of place ({error})") from None


def from_csv(blocks: Iterable[str], path: Path, header: Header) -> Iterator[Record]:
    """Fields go by their `column_key`."""
    keys = [column_key(name) for name in header.names]
    refuse_repeated_columns(keys, path)
    for number, cells in csv_rows(blocks, path, header):
        yield Record(dict(zip(keys, cells, strict=True)), number, "line")


def refuse_repeated_columns(names: list[str], path: Path) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise MambaError(f"{str(path)!r} has two columns named {name!r}")
        seen.add(name)


def from_columnar(file: BinaryIO, path: Path, wanted: Collection[str] = ()) -> Iterator[Record]:
    """The rows of a Parquet or Arrow file. If it has any of the `wanted` columns, only those are read."""
    numbers = itertools.count(1)
    for batch in columnar_batches(file, path, wanted):
        for first in range(0, len(batch), BATCH_ROWS):
            for row in batch.slice(first, BATCH_ROWS).to_pylist():
                yield Record(row, next(numbers), "row")


def columnar_batches(file: Any, path: Path, wanted: Collection[str] = ()) -> Iterator[Any]:
    """Record batches of pyarrow's. An Arrow file may be in the stream format, as the `datasets` library saves it."""
    purpose, format_name = f"reading {str(path)!r}", COLUMNAR_FORMATS[path.suffix.lower()]
    pyarrow, parquet = (import_extra(module, "tables", purpose) for module in ("pyarrow", "pyarrow.parquet"))
    start = file.peek(signatures.START)
    with blame(path):
        signatures.refuse_lfs_pointer(start)

    def chosen(names: list[str]) -> list[str]:
        return [name for name in names if name in wanted] or names

    try:
        if format_name == "Parquet":
            reader = parquet.ParquetFile(file, buffer_size=text.BLOCK, pre_buffer=False)
            batches = reader.iter_batches(BATCH_ROWS, columns=chosen(reader.schema_arrow.names))
        elif start.startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)
            yield batch.select(chosen(batch.schema.names)) if wanted else batch
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise MambaError(f"{str(path)!r} is not a whole {format_name} file: {str(error).splitlines()[0]}") from None
