"""Finds data files and streams their text. It knows nothing of tokens."""

import codecs
import glob
import gzip
import importlib
import io
import json
import os
import re
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mamba_rt.utils.errors import MambaError

STDLIB = "stdlib:"  # starts a path inside Python's standard library
BLOCK = 1 << 16  # bytes read at a time, and roughly the characters in a passage
LONGEST_RECORD = 1 << 28  # characters
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
FIELDS = ("text", "prompt", "completion")
MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# Where tokenizers split words anyway, best first: after a lone newline, before a lone space, anywhere.
CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S\n(?=\S)", r".*\S(?= \S)", ".*")]


class TextChunk(NamedTuple):
    text: str
    last: bool  # of its document
    scored: bool = True  # a prompt is not


def find(patterns: Iterable[str]) -> list[Path]:
    """The files that each file name, folder or glob stands for, in the order of their names."""
    files = []
    for pattern in patterns:
        name = os.path.expanduser(pattern)
        if pattern.startswith(STDLIB):
            name = os.path.join(glob.escape(sysconfig.get_path("stdlib")), pattern.removeprefix(STDLIB))
        matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
        if not matches:
            raise MambaError(f"no data at {pattern!r}: no such file or folder")
        found = {Path(file) for match in matches for file in _inside(match) if os.path.isfile(file)}
        if not found:
            raise MambaError(f"no data at {pattern!r}: it holds no regular file")
        files += sorted(found)
    return files


def _inside(name: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(name), "**"), recursive=True) if os.path.isdir(name) else [name]


def passages(path: Path, advance: Callable[[int], object]) -> Iterator[TextChunk]:
    """A file's documents, in pieces of bounded size. Calls `advance` with the bytes that it gets through."""
    name, done = path.name.lower(), 0
    with path.open("rb") as file:
        if name.endswith(".parquet"):
            found = _parquet(file, path)
        else:
            blocks = _decoded(gzip.GzipFile(fileobj=file) if name.endswith(".gz") else file, path)
            found = _json_lines(blocks, path) if name.removesuffix(".gz").endswith(RECORD_SUFFIXES) else _text(blocks)
        try:
            for passage in found:
                yield passage
                if (now := file.tell()) > done:
                    advance(now - done)
                    done = now
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise MambaError(f"{str(path)!r} is not a whole gzip file: {error}") from None


def _decoded(file: io.BufferedIOBase, path: Path) -> Iterator[str]:
    """Blocks of text, without a byte order mark and with every line ending as \\n."""
    data, line = file.read(BLOCK), 1
    encoding = next((name for mark, name in MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding != "utf-8":  # with its byte order spelled out, any part of the file decodes alone
        encoding += "-le" if data.startswith(codecs.BOM_UTF16_LE) else "-be"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    data, more = data.removeprefix("\ufeff".encode(encoding)), True
    while more:
        more = bool(data)
        try:
            text = decoder.decode(data, final=not more)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            raise _broken(path, line, f"not {encoding.upper()} text; save the file as UTF-8") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise _broken(path, line, "a NUL byte, so not text; save the file as UTF-8")
        yield text
        data, line = file.read(BLOCK), line + text.count("\n")


def _text(blocks: Iterable[str], last: bool = True, scored: bool = True) -> Iterator[TextChunk]:
    """Cuts in the same places however the text arrives."""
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


def _json_lines(blocks: Iterable[str], path: Path) -> Iterator[TextChunk]:
    for number, line in enumerate(_lines(blocks, path), 1):
        if line.strip():
            try:
                record = json.loads(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "too deep or too long")
                raise _broken(path, number, f"not a JSON object on one line ({reason})") from None
            yield from _record(record, path, number, "line")


def _lines(blocks: Iterable[str], path: Path) -> Iterator[str]:
    begun, number = io.StringIO(), 1
    for block in blocks:
        first, *later = block.split("\n")
        begun.write(first)
        if begun.tell() > LONGEST_RECORD:
            raise _broken(path, number, f"longer than {LONGEST_RECORD:,} characters")
        if later:
            yield from [begun.getvalue(), *later[:-1]]
            begun, number = io.StringIO(), number + len(later)
            begun.write(later[-1])
    yield begun.getvalue()


def _parquet(file: BinaryIO, path: Path) -> Iterator[TextChunk]:
    try:
        pyarrow, parquet = map(importlib.import_module, ["pyarrow", "pyarrow.parquet"])
    except ImportError:
        raise MambaError(f"reading {str(path)!r} needs pyarrow: pip install 'mamba-rt[parquet]'") from None
    try:
        table = parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
        columns = [name for name in table.schema_arrow.names if name in FIELDS] or None
        rows = (row for batch in table.iter_batches(256, columns=columns) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield from _record(row, path, number, "row")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise MambaError(f"{str(path)!r} is not a whole Parquet file: {str(error).splitlines()[0]}") from None


def _record(record: Any, path: Path, number: int, unit: str) -> Iterator[TextChunk]:
    text, prompt, completion = (record.get(field) if isinstance(record, dict) else None for field in FIELDS)
    if prompt is None or completion is None:
        prompt, completion = "", text
    if not isinstance(prompt, str) or not isinstance(completion, str):
        raise _broken(path, number, "a record needs 'text', or 'prompt' and 'completion', as strings", unit)
    try:
        (prompt + completion).encode()
    except UnicodeEncodeError:
        raise _broken(path, number, "half of a surrogate pair, which is not text", unit) from None
    yield from _text([prompt], last=not completion, scored=False)
    yield from _text([completion])


def _broken(path: Path, number: int, problem: str, unit: str = "line") -> MambaError:
    return MambaError(f"{str(path)!r}, {unit} {number}: {problem}")
