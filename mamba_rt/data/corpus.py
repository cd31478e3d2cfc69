"""Token files: the cache that text is tokenised into, and the `.bin` files of nanoGPT and llm.c."""

import contextlib
import hashlib
import itertools
import os
import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from mamba_rt.checkpoint.tokenizer import Tokenizer
from mamba_rt.data import sources
from mamba_rt.data.sources import TextChunk
from mamba_rt.utils import disk
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import cache_folder

# The cache holds a code for each token: its id, shifted above two flags.
FIRST, UNSCORED, FLAG_BITS = 1, 2, 2
CACHE_VERSION = 1  # part of each file's name, so no release reads another's
HEADER = struct.Struct("<QQ32s")  # tokens, the largest id, the codes' SHA-256
GROUP = 1 << 20  # characters that go to the tokenizer's threads together
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the number that the header starts with
LLMC_HEADER = 1024


@dataclass(frozen=True)
class TokenFile:
    name: str
    source: Path | BinaryIO  # a cache file stays open, since another run may delete it
    dtype: np.dtype
    offset: int
    length: int
    largest: int  # id; of a `.bin` file, in a sample
    digest: bytes
    coded: bool = True
    end_of_text: int | None = None

    def codes(self, places: np.ndarray) -> np.ndarray:
        # The map lasts for one read, so the pages that a long run touches never add up.
        stored = np.asarray(np.memmap(self.source, self.dtype, "r", self.offset, (self.length,)))
        values = stored[places].astype(np.int64)
        if self.coded:
            return values
        first = places == 0
        if self.end_of_text is not None:
            first |= stored[places - 1] == self.end_of_text
        return values << FLAG_BITS | first


class Corpus:
    """The tokens of some files, end to end."""

    def __init__(self, patterns: Sequence[str], tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self.name, self.vocab_size = ", ".join(map(repr, patterns[:3])), vocab_size
        self.files: list[TokenFile] = []
        for binary, paths in itertools.groupby(sources.find(patterns), is_binary):
            if binary:
                self.files += [_binary(path, tokenizer.end_of_text if tokenizer else None) for path in paths]
            else:
                assert tokenizer is not None
                self.files.append(_cached(list(paths), tokenizer, self.name))
        for file in self.files:
            self._check(file, file.largest)
        self.edges = np.cumsum([0, *(file.length for file in self.files)])
        self.length = int(self.edges[-1])
        self.digest = hashlib.sha256(b"".join(file.digest for file in self.files)).hexdigest()

    def codes(self, places: np.ndarray) -> np.ndarray:
        if len(self.files) == 1:
            return self._read(0, places)
        codes, owners = np.empty(places.shape, np.int64), self.edges.searchsorted(places, "right") - 1
        for index in np.flatnonzero(np.bincount(owners.ravel())).tolist():
            owned = owners == index
            codes[owned] = self._read(index, places[owned] - self.edges[index])
        return codes

    def _read(self, index: int, places: np.ndarray) -> np.ndarray:
        file = self.files[index]
        try:
            codes = file.codes(places)
        except ValueError:
            raise MambaError(f"the tokens of {file.name} were cut short during the run") from None
        self._check(file, codes.max() >> FLAG_BITS)
        return codes

    def _check(self, file: TokenFile, largest: int) -> None:
        if largest >= self.vocab_size:
            raise MambaError(f"{file.name} has the token id {largest}, but 'model.vocab_size' is {self.vocab_size}")


def is_binary(path: Path) -> bool:
    return path.suffix.lower() == ".bin"


def _binary(path: Path, end_of_text: int | None) -> TokenFile:
    name, size = repr(str(path)), path.stat().st_size
    with path.open("rb") as file:
        magic, _, promised = struct.unpack("<3I", file.read(12).ljust(12))
        dtype, offset = np.dtype(LLMC_TYPES.get(magic, "<u2")), LLMC_HEADER * (magic in LLMC_TYPES)
        length = promised if offset else size // dtype.itemsize
        if size != offset + length * dtype.itemsize:
            raise MambaError(
                f"{name} is cut short or is not a token file: {length:,} tokens do not make {size:,} bytes"
            )
        sample = b""
        for start in (0, max(0, length - sources.BLOCK)):
            file.seek(offset + start * dtype.itemsize)
            sample += file.read(sources.BLOCK * dtype.itemsize)
    largest, digest = np.frombuffer(sample, dtype).max(initial=0), hashlib.sha256(sample + b"%d" % length).digest()
    return TokenFile(name, path, dtype, offset, length, int(largest), digest, False, end_of_text)


def _cached(paths: list[Path], tokenizer: Tokenizer, name: str) -> TokenFile:
    """The file is named for what it holds, and then for the state that the sources are in."""
    states = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(os.stat, paths)]
    subject = _hash(CACHE_VERSION, tokenizer.fingerprint, [os.path.abspath(path) for path in paths])
    path = cache_folder() / "tokens" / f"{subject}-{_hash(states)}"
    dtype = np.dtype("<u2" if tokenizer.vocab_size << FLAG_BITS <= 1 << 16 else "<u4")
    try:
        if found := _open_cached(path, dtype, name):
            return found
        path.parent.mkdir(parents=True, exist_ok=True)
        with disk.locked(path.with_name(f"{subject}.lock"), wait=True):
            if not _open_cached(path, dtype, name):
                for stale in path.parent.glob(f"{subject}-*"):
                    with contextlib.suppress(PermissionError):  # DataBatch keeps a file that another run has open
                        stale.unlink()
                with disk.replacing(path) as partial, partial.open("wb") as file:
                    _write(file, _tokenised(paths, sum(state[0] for state in states), tokenizer), dtype)
            found = _open_cached(path, dtype, name)
    except OSError as error:
        if error.filename in map(str, paths):
            raise
        advice = "set MAMBA_RT_CACHE to another folder"
        raise MambaError(f"cannot keep tokens in {str(path.parent)!r} ({error.strerror}): {advice}") from None
    assert found
    return found


def _open_cached(path: Path, dtype: np.dtype, name: str) -> TokenFile | None:
    """None if the file is missing or cut short."""
    if not path.is_file():
        return None
    file = path.open("rb")
    length, largest, digest = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
    found = TokenFile(name, file, dtype, HEADER.size, length, largest, digest)
    weakref.finalize(found, file.close)
    return found if any(digest) and file.seek(0, os.SEEK_END) == HEADER.size + length * dtype.itemsize else None


def _write(file: BinaryIO, blocks: Iterable[np.ndarray], dtype: np.dtype) -> None:
    length, largest, digest = 0, 0, hashlib.sha256()
    file.seek(HEADER.size)
    for codes in blocks:
        data = codes.astype(dtype).tobytes()
        file.write(data)
        digest.update(data)
        length, largest = length + len(codes), max(largest, int(codes.max(initial=0)) >> FLAG_BITS)
    file.seek(0)
    file.write(HEADER.pack(length, largest, digest.digest()))


def _tokenised(paths: list[Path], size: int, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    ending = np.array([] if tokenizer.end_of_text is None else [tokenizer.end_of_text], np.uint32)
    first = True
    with tqdm(desc="tokenising", total=size, unit="B", unit_scale=True, leave=False, delay=1) as bar:
        for group in _groups(passage for path in paths for passage in sources.passages(path, bar.update)):
            pieces = []
            for passage, ids in zip(group, tokenizer.encode_batch([each.text for each in group]), strict=True):
                codes = (np.append(ids, ending) if passage.last else ids).astype(np.uint32) << FLAG_BITS
                if not passage.scored:
                    codes |= UNSCORED
                if first and len(codes):
                    codes[0] |= FIRST
                first = passage.last or (first and not len(codes))
                pieces.append(codes)
            yield np.concatenate(pieces)


def _groups(passages: Iterable[TextChunk]) -> Iterator[list[TextChunk]]:
    group, size = [], 0
    for passage in passages:
        group.append(passage)
        size += len(passage.text) + 64  # a passage takes memory however short it is
        if size >= GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group


def _hash(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
