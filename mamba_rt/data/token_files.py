"""Files of tokens: the `.bin` files of nanoGPT and llm.c, and the cache that text is tokenised into."""

import contextlib
import hashlib
import json
import os
import struct
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from mamba_rt.utils import disk, signatures
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, read_json

# The cache holds a code for each token: its id, shifted above two flags.
FIRST, UNSCORED, FLAG_BITS = 1, 2, 2
HEADER = struct.Struct("<QQ32s")  # tokens, the largest id, the codes' SHA-256
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the number that the header starts with
LLMC_HEADER = 1024
BLOCK = 1 << 20  # tokens scanned at a time
SAMPLE = 1 << 16  # tokens at each end of a `.bin` file that version 0.1 hashed


@dataclass(frozen=True)
class TokenFile:
    name: str
    source: Path | BinaryIO  # a cache file stays open, since another run may delete it
    dtype: np.dtype
    offset: int
    length: int
    coded: bool = True  # or else plain ids
    end_of_text: int | None = None  # the plain id that ends a document

    def codes(self, places: np.ndarray) -> np.ndarray:
        """Reads each run of neighbouring places in one call. A memory map would count whole pages around them too."""
        flat = places.ravel()
        edges = np.concatenate([[0], np.flatnonzero(np.diff(flat) != 1) + 1, [len(flat)]])
        with self._opened() as file:
            return self._runs(file, flat[edges[:-1]], np.diff(edges)).reshape(places.shape)

    def scan(self) -> Iterator[np.ndarray]:
        """Every code, a block at a time."""
        bar = tqdm(desc="checking", total=self.length, unit=" tokens", unit_scale=True, leave=False, delay=1)
        with self._opened() as file, bar:
            for first in range(0, self.length, BLOCK):
                codes = self._runs(file, np.array([first]), np.array([min(BLOCK, self.length - first)]))
                bar.update(len(codes))
                yield codes

    def sampled_digest(self) -> bytes:
        """What version 0.1 recorded of a `.bin` file."""
        count = min(SAMPLE, self.length)
        with self._opened() as file:
            ends = self._stored(file, np.array([0, self.length - count]), np.array([count, count]))
        return hashlib.sha256(ends.tobytes() + b"%d" % self.length).digest()

    def _opened(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return (
            self.source.open("rb", buffering=0)
            if isinstance(self.source, Path)
            else contextlib.nullcontext(self.source)
        )

    def _runs(self, file: BinaryIO, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The codes of some runs of tokens, end to end."""
        if self.coded:
            return self._stored(file, firsts, counts).astype(np.int64)
        before = np.minimum(firsts, 1)  # the token before a run is read too, since it may end a document
        sizes = counts + before
        ids, starts = self._stored(file, firsts - before, sizes).astype(np.int64), np.cumsum(sizes) - sizes
        codes = ids << FLAG_BITS
        codes[starts[firsts == 0]] |= FIRST
        if self.end_of_text is not None:
            codes[1:][ids[:-1] == self.end_of_text] |= FIRST
        return np.delete(codes, starts[firsts > 0])

    def _stored(self, file: BinaryIO, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        parts, width = [], self.dtype.itemsize
        for place, size in zip((self.offset + firsts * width).tolist(), (counts * width).tolist(), strict=True):
            file.seek(place)
            parts.append(file.read(size))
        data = b"".join(parts)
        if len(data) < counts.sum() * width:
            raise MambaError(f"the tokens of {self.name} were cut short during the run")
        return np.frombuffer(data, self.dtype)


@dataclass(frozen=True)
class Summary:
    documents: int
    largest: int  # id
    digest: str


def is_binary(path: Path) -> bool:
    return path.suffix.lower() == ".bin"


def open_binary(path: Path, bits: int | None, end_of_text: int | None) -> TokenFile:
    """`bits` is the width of the ids in a file with no header."""
    name, size = repr(str(path)), path.stat().st_size
    with path.open("rb") as file, blame(path):
        start = file.read(SAMPLE)
        signatures.refuse_lfs_pointer(start)
    magic, _, promised = struct.unpack("<3I", start[:12].ljust(12))
    if magic in LLMC_TYPES:
        dtype, offset, length = np.dtype(LLMC_TYPES[magic]), LLMC_HEADER, promised
    else:
        if bits is None:
            _check_16_bits(name, start, size)
        dtype = np.dtype(f"<u{(bits or 16) // 8}")
        offset, length = 0, size // dtype.itemsize
    if size != offset + length * dtype.itemsize:
        raise MambaError(f"{name} is cut short or is not a token file: {length:,} tokens do not make {size:,} bytes")
    return TokenFile(name, path, dtype, offset, length, coded=False, end_of_text=end_of_text)


def _check_16_bits(name: str, start: bytes, size: int) -> None:
    """Wider ids give themselves away: read as 16-bit ones, every second value is zero or next to it."""
    if kind := signatures.binary_kind(start):
        raise MambaError(f"{name} is not a token file: it is {kind}")
    if size % 4 or size < 16:
        return
    low, high = np.frombuffer(start, "<u2").reshape(-1, 2).T
    if low.any() and (not high.any() or high.max() < 16 < 256 < low.max()):
        bits = 64 if size % 8 == 0 and not low[1::2].any() else 32
        advice = f"set data.token_bits={bits}, or data.token_bits=16 if they really have 16"
        raise MambaError(f"{name} seems to hold ids of {bits} bits: {advice}")


def open_cached(path: Path, dtype: np.dtype, name: str) -> tuple[TokenFile, bytes] | None:
    """The file and the digest in its header, or None if it is missing or cut short."""
    if not path.is_file():
        return None
    file = path.open("rb", buffering=0)
    length, _, digest = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
    found = TokenFile(name, file, dtype, HEADER.size, length)
    weakref.finalize(found, file.close)
    whole = any(digest) and file.seek(0, os.SEEK_END) == HEADER.size + length * dtype.itemsize
    return (found, digest) if whole else None


def write_cached(file: BinaryIO, blocks: Iterable[np.ndarray], dtype: np.dtype) -> None:
    length, largest, digest = 0, 0, hashlib.sha256()
    file.seek(HEADER.size)
    for codes in blocks:
        data = codes.astype(dtype).tobytes()
        file.write(data)
        digest.update(data)
        length, largest = length + len(codes), max(largest, int(codes.max(initial=0)) >> FLAG_BITS)
    file.seek(0)
    file.write(HEADER.pack(length, largest, digest.digest()))


def summary_of(file: TokenFile, note: Path, state: str) -> Summary:
    """Reads the whole file once. The result is kept at `note`, and holds for as long as `state` is the same."""
    with contextlib.suppress(MambaError, KeyError, TypeError):
        return Summary(**read_json(note)[state])
    documents, largest, digest = 0, 0, hashlib.sha256()
    for codes in file.scan():
        ids = (codes >> FLAG_BITS).astype(file.dtype)
        documents += int(np.count_nonzero(codes & FIRST))
        largest = max(largest, int(ids.max()))
        digest.update(ids.tobytes())
    summary = Summary(documents, largest, digest.hexdigest())
    with contextlib.suppress(OSError):  # without a cache, the next run reads the file again
        note.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(note, alone=False) as partial:
            partial.write_text(json.dumps({state: vars(summary)}))
    return summary
