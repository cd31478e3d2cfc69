"""Turns a file into text, for both commands: it decompresses, decodes, and refuses what is not text."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mamba_rt.utils import signatures
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame
from mamba_rt.utils.resources import import_extra

BLOCK = 1 << 16  # characters read at a time
LONGEST_RECORD = 1 << 28  # characters
COMPRESSIONS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "Zstandard"}
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # ahead of UTF-16's mark, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode


def suffix(path: Path) -> str:
    """The suffix that tells the format, in lower case: `.csv` for `A.CSV.gz`."""
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in COMPRESSIONS else name.suffix


def first_bytes(path: Path) -> bytes:
    """The start of what a file holds, after decompression."""
    with path.open("rb") as file, _decompressed(file, path) as stream:
        return stream.read(signatures.START)


def marked_encoding(start: bytes) -> str | None:
    return next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)


def blocks(file: BinaryIO, path: Path) -> Iterator[str]:
    """The text of an open file, in pieces. Stops at the first thing that is not text, and names its line."""
    line = 1
    for block in unchecked_blocks(file, path):
        if found := NOT_TEXT.search(block):
            raise broken(path, line + block.count("\n", 0, found.start()), fault(found[0]))
        yield block
        line += block.count("\n")


def unchecked_blocks(file: BinaryIO, path: Path) -> Iterator[str]:
    """Text with no byte order mark, and \\n for every line end. Bytes that do not decode are left for `fault`."""
    with _decompressed(file, path) as stream:
        start = stream.peek(signatures.START)
        if kind := signatures.binary_kind(start):
            raise MambaError(f"{str(path)!r} is not text: it is {kind}")
        encoding = marked_encoding(start) or "utf-8-sig"
        reader = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        try:
            while block := reader.read(BLOCK):
                yield block
        except UnicodeError:
            raise MambaError(f"{str(path)!r} starts like {encoding.upper()}, but is not; save it as UTF-8") from None
        finally:
            if not reader.closed:
                reader.detach()  # or it would close the caller's file


def fault(text: str) -> str:
    """Why this is not text, or an empty string if it is."""
    if not (found := NOT_TEXT.search(text)):
        return ""
    if found[0] == "\0":
        return "a NUL byte, so not text, or UTF-16 with no byte order mark; save it as UTF-8"
    return f"not UTF-8 text (it has the byte {ord(found[0]) & 0xFF:#x}); save it as UTF-8"


def lines(blocks: Iterable[str], path: Path) -> Iterator[str]:
    """The lines of a text, without their ends."""
    begun, number = io.StringIO(), 1
    for block in blocks:
        first, *later = block.split("\n")
        begun.write(first)
        if begun.tell() > LONGEST_RECORD:
            raise broken(path, number, f"longer than {LONGEST_RECORD:,} characters")
        if later:
            yield from [begun.getvalue(), *later[:-1]]
            begun, number = io.StringIO(), number + len(later)
            begun.write(later[-1])
    yield begun.getvalue()


def broken(path: Path, number: int, problem: str, unit: str = "line") -> MambaError:
    return MambaError(f"{str(path)!r}, {unit} {number}: {problem}")


@contextlib.contextmanager
def _decompressed(file: Any, path: Path) -> Iterator[Any]:
    with blame(path):
        signatures.refuse_lfs_pointer(file.peek(signatures.START))
    compression = path.suffix.lower()
    if compression not in COMPRESSIONS:
        yield file
        return
    if compression == ".zst":
        pyarrow = import_extra("pyarrow", "tables", f"reading {str(path)!r}")
        stream = io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
    else:
        stream = {".gz": gzip, ".bz2": bz2, ".xz": lzma}[compression].open(file)
    try:
        yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise MambaError(f"{str(path)!r} is not a whole {COMPRESSIONS[compression]} file: {error}") from None
