"""Streams the documents of a file of text or records. It knows nothing of tokens."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mamba_rt.data import formats, records, text
from mamba_rt.data.formats import Completion, Conversation, Document, Format, Ready
from mamba_rt.data.records import Header, Record
from mamba_rt.utils.errors import MambaError

BLOCK = 1 << 16  # the most characters in a chunk
RECORD_SUFFIXES = *records.JSON_SUFFIXES, *records.CSV_SUFFIXES, *records.COLUMNAR_FORMATS
# Where tokenizers split words anyway, best first: after a lone newline, before a lone space, anywhere.
CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S\n(?=\S)", r".*\S(?= \S)", ".*")]


class TextChunk(NamedTuple):
    text: str
    last: bool  # of its document
    scored: bool = True  # a prompt is not


class Example(NamedTuple):
    """A document that is tokenised as a whole."""

    content: Completion | Conversation | Ready
    origin: Record


@dataclass(frozen=True)
class Reader:
    field: str | None = None  # holds a record's text or conversation, in place of the usual fields
    format: Format = "auto"
    pairs: bool = False  # each record gives its chosen document, and then its rejected one
    as_released: bool = False  # in version 0.1, CSV was plain text, and a prompt was tokenised apart

    def chunks(self, file: BinaryIO, path: Path) -> Iterator[TextChunk | Example]:
        """The documents of an open file. A text comes in pieces of bounded size."""
        found, blocks = self._records(file, path)
        yield from _cut(blocks)
        for record in found:
            for document in self._documents(record, path):
                if isinstance(document, str):
                    yield from _cut([document])
                elif self.as_released and isinstance(document, Completion):
                    yield from _cut([document.prompt], last=not document.completion, scored=False)
                    yield from _cut([document.completion])
                else:
                    yield Example(document, record)

    def has_records(self, path: Path) -> bool:
        """A CSV file without the columns of any format has none, and is one document."""
        if text.suffix(path) not in records.CSV_SUFFIXES:
            return text.suffix(path) in RECORD_SUFFIXES
        with path.open("rb") as file:
            return self._header(next(text.blocks(file, path), ""), path) is not None

    def first_kind(self, path: Path) -> type | None:
        """Which kind of `Document` a file begins with. None if it has no record."""
        if self.as_released or not self.has_records(path):
            return str
        record = self._first(path)
        return type(self._documents(record, path)[0]) if record else None

    def first_formats(self, path: Path) -> list[str]:
        """Those that a file's first record fits, if the choice among them is ours."""
        record = self._first(path) if self == USUAL_READER and self.has_records(path) else None
        return formats.fitting(_fields(record)) if record else []

    def _first(self, path: Path) -> Record | None:
        with path.open("rb") as file:
            return next(self._records(file, path)[0], None)

    def _records(self, file: BinaryIO, path: Path) -> tuple[Iterator[Record], Iterable[str]]:
        """A file's records, or else its text."""
        blocks = text.blocks(file, path)
        if path.suffix.lower() in records.COLUMNAR_FORMATS:
            return records.from_columnar(file, path, [self.field] if self.field else formats.FIELDS), []
        if text.suffix(path) in records.JSON_SUFFIXES:
            return records.from_json(blocks, path), []
        start = next(blocks, "")
        whole = itertools.chain([start], blocks)
        header = self._header(start, path)
        return (records.from_csv(whole, path, header), []) if header else (iter([]), whole)

    def _header(self, start: str, path: Path) -> Header | None:
        if self.as_released or text.suffix(path) not in records.CSV_SUFFIXES:
            return None
        choices = [[records.column_key(self.field)]] if self.field else [*formats.REQUIRED.values(), formats.PAIR]
        return records.find_header(start, lambda names: any(map(names.issuperset, choices)))

    def _documents(self, record: Record, path: Path) -> Sequence[Document]:
        fields = _fields(record)
        with blame_record(path, record):
            if self.pairs:
                return formats.read_pair(fields)
            if self.field:
                key = records.column_key(self.field)
                document = formats.read_field(fields, key if key in fields and self.field not in fields else self.field)
            else:
                document = formats.read(fields, self.format)
            if isinstance(document, str | Completion):
                (document if isinstance(document, str) else document.prompt + document.completion).encode()
            return [document]


@contextlib.contextmanager
def blame_record(path: Path, record: Record) -> Iterator[None]:
    try:
        yield
    except MambaError as error:
        raise text.broken(path, record.number, str(error), record.unit) from None
    except UnicodeEncodeError:
        raise text.broken(path, record.number, "half of a surrogate pair, which is not text", record.unit) from None


def _fields(record: Record) -> formats.Fields:
    return record.fields if isinstance(record.fields, dict) else {}


USUAL_READER = Reader()


def _cut(blocks: Iterable[str], last: bool = True, scored: bool = True) -> Iterator[TextChunk]:
    """Cuts a text into chunks. The cuts do not depend on the sizes of the blocks that it arrives in."""
    held = ""
    for block in blocks:
        held, start = held + block, 0
        while len(held) - start > BLOCK:
            end = next(match.end() for cut in CUTS if (match := cut.match(held, start, start + BLOCK)))
            yield TextChunk(held[start:end], False, scored)
            start = end
        held = held[start:]
    if held:
        yield TextChunk(held, last, scored)
