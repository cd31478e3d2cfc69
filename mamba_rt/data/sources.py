"""Streams the documents of a file of text or records. It knows nothing of tokens."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mamba_rt.data import records, text
from mamba_rt.data.records import Header, Record

BLOCK = 1 << 16  # the most characters in a chunk
FIELDS = ("text", "prompt", "completion")
# Where tokenizers split words anyway, best first: after a lone newline, before a lone space, anywhere.
CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S\n(?=\S)", r".*\S(?= \S)", ".*")]


class TextChunk(NamedTuple):
    text: str
    last: bool  # of its document
    scored: bool = True  # a prompt is not


@dataclass(frozen=True)
class Reader:
    field: str | None = None  # holds a record's text, in place of the usual FIELDS
    csv_as_text: bool = False

    def chunks(self, file: BinaryIO, path: Path) -> Iterator[TextChunk]:
        """The documents of an open file, in pieces of bounded size."""
        blocks = text.blocks(file, path)
        if path.suffix.lower() in records.COLUMNAR_FORMATS:
            found = records.from_columnar(file, path, [self.field] if self.field else FIELDS)
        elif text.suffix(path) in records.JSON_SUFFIXES:
            found = records.from_json(blocks, path)
        else:
            start = next(blocks, "")
            whole = itertools.chain([start], blocks)
            if not (header := self._header(start, path)):
                return _cut(whole)
            found = records.from_csv(whole, path, header)
        return (chunk for record in found for chunk in self._document(record, path))

    def has_text_columns(self, path: Path) -> bool:
        """Whether this is a CSV file that is read as records. Any other CSV file is one document."""
        if text.suffix(path) not in records.CSV_SUFFIXES:
            return False
        with path.open("rb") as file:
            return self._header(next(text.blocks(file, path), ""), path) is not None

    def _header(self, start: str, path: Path) -> Header | None:
        if self.csv_as_text or text.suffix(path) not in records.CSV_SUFFIXES:
            return None
        if field := self.field:
            return records.find_header(start, lambda names: records.column_key(field) in names)
        return records.find_header(start, lambda names: "text" in names or {"prompt", "completion"} <= names)

    def _document(self, record: Record, path: Path) -> Iterator[TextChunk]:
        fields = record.fields if isinstance(record.fields, dict) else {}
        whole, prompt, completion = map(fields.get, FIELDS)
        if self.field:
            prompt, completion = "", fields.get(self.field, fields.get(records.column_key(self.field)))
        elif prompt is None or completion is None or (whole and prompt == completion == ""):
            prompt, completion = "", whole
        if not isinstance(prompt, str) or not isinstance(completion, str):
            raise text.broken(path, record.number, self._what_is_missing(list(fields)), record.unit)
        try:
            (prompt + completion).encode()
        except UnicodeEncodeError:
            raise text.broken(path, record.number, "half of a surrogate pair, which is not text", record.unit) from None
        yield from _cut([prompt], last=not completion, scored=False)
        yield from _cut([completion])

    def _what_is_missing(self, names: list[str]) -> str:
        found = f"; this one has {', '.join(map(repr, names[:8]))}" if names else ""
        if self.field:
            return f"a record needs {self.field!r}, as a string{found}"
        return (
            f"a record needs 'text', or 'prompt' and 'completion', as strings{found}; 'data.text' names another field"
        )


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
