"""The tokens of a run's files, end to end. Text is tokenised once, into a cache."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from mamba_rt.checkpoint.tokenizer import ByteTokenizer, Tokenizer, with_bos
from mamba_rt.data import token_files
from mamba_rt.data.formats import Ready
from mamba_rt.data.listing import Listing
from mamba_rt.data.marking import Marked, Marker
from mamba_rt.data.sources import USUAL_READER, Example, Reader, TextChunk, blame_record
from mamba_rt.data.token_files import FIRST, FLAG_BITS, UNSCORED, Summary, TokenFile
from mamba_rt.utils import disk
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import cache_folder

CACHE_VERSION = 1  # part of each file's name, so a release never reads another format
GROUP = 1 << 20  # characters that go to the tokenizer's threads together
CHUNK_COST = 64  # counted for each chunk of a group beside its characters, since even an empty one takes memory

Chunk = TextChunk | Marked | Ready


class Part(NamedTuple):
    file: TokenFile
    summary: Summary
    digest: bytes


class Corpus:
    def __init__(
        self,
        listing: Listing,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        reader: Reader = USUAL_READER,
        token_bits: int | None = None,
        bos: bool = False,
    ) -> None:
        """With `bos`, each document of text opens with the tokenizer's opening token, if it has one."""
        self.name, self.vocab_size = listing.name, vocab_size
        self._parts: list[Part] = []
        for binary, paths in itertools.groupby(listing.files, token_files.is_binary):
            if binary:
                self._parts += [_binary(path, token_bits, tokenizer) for path in paths]
            else:
                marker = Marker(tokenizer or ByteTokenizer(), tokenizer.bos if tokenizer and bos else None)
                id_limit = tokenizer.vocab_size if tokenizer else vocab_size
                self._parts.append(_cached(list(paths), marker, reader, self.name, id_limit))
        for part in self._parts:
            self._check(part.file, part.summary.largest)
        self.edges = np.cumsum([0, *(part.file.length for part in self._parts)])
        self.length = int(self.edges[-1])
        self.file_count = len(listing.files)
        self.documents = sum(part.summary.documents for part in self._parts)
        self.digest = hashlib.sha256(b"".join(part.digest for part in self._parts)).hexdigest()

    def sampled_digest(self) -> str:
        """The digest of version 0.1, which looked only at the two ends of a `.bin` file."""
        digests = (part.digest if part.file.coded else part.file.sampled_digest() for part in self._parts)
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def codes(self, places: np.ndarray) -> np.ndarray:
        if len(self._parts) == 1:
            return self._read(0, places)
        codes, owners = np.empty(places.shape, np.int64), self.edges.searchsorted(places, "right") - 1
        for index in np.flatnonzero(np.bincount(owners.ravel())).tolist():
            owned = owners == index
            codes[owned] = self._read(index, places[owned] - self.edges[index])
        return codes

    def scan(self) -> Iterator[np.ndarray]:
        """Every code, a block at a time."""
        return (codes for part in self._parts for codes in part.file.scan())

    def _read(self, index: int, places: np.ndarray) -> np.ndarray:
        file = self._parts[index].file
        codes = file.codes(places)
        self._check(file, codes.max() >> FLAG_BITS)  # the file may have changed since the run began
        return codes

    def _check(self, file: TokenFile, largest: int) -> None:
        if largest >= self.vocab_size:
            raise MambaError(f"{file.name} has the token id {largest}, but 'model.vocab_size' is {self.vocab_size}")


def _binary(path: Path, bits: int | None, tokenizer: Tokenizer | None) -> Part:
    file = token_files.open_binary(path, bits, tokenizer.end_of_text if tokenizer else None)
    note = cache_folder() / "summaries" / _hash(os.path.realpath(path), file.dtype.str, file.end_of_text)
    summary = token_files.summary_of(file, note, _state([path]))
    return Part(file, summary, bytes.fromhex(summary.digest))


def _cached(paths: list[Path], marker: Marker, reader: Reader, name: str, id_limit: int) -> Part:
    """A cache file's name has two hashes: of what was tokenised and how, and of the state that those files were in."""
    tokenizer = marker.tokenizer
    facts: list[object] = [CACHE_VERSION, tokenizer.fingerprint, [os.path.abspath(path) for path in paths]]
    if not reader.as_released and any(map(reader.has_records, paths)):
        facts += [reader, tokenizer.files, id_limit]
    if marker.bos is not None:
        facts += ["bos", marker.bos]
    subject = _hash(*facts)
    path = cache_folder() / "tokens" / f"{subject}-{_state(paths)}"
    dtype = np.dtype("<u2" if id_limit << FLAG_BITS <= 1 << 16 else "<u4")
    try:
        if not (found := token_files.open_cached(path, dtype, name)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with disk.locked(path.with_name(f"{subject}.lock"), wait=True) as alone:
                if not token_files.open_cached(path, dtype, name):  # another process may have written it meanwhile
                    _delete_stale(path, subject, alone)
                    with disk.replacing(path, alone) as partial, partial.open("wb") as file:
                        token_files.write_cached(
                            file, _tokenised(_chunks(paths, reader, marker, id_limit), marker), dtype
                        )
                found = token_files.open_cached(path, dtype, name)
    except OSError as error:
        if error.filename in map(str, paths):
            raise
        advice = "set MAMBA_RT_CACHE to another folder"
        raise MambaError(f"cannot keep tokens in {str(path.parent)!r} ({error.strerror}): {advice}") from None
    assert found
    tokens, digest = found
    return Part(tokens, token_files.summary_of(tokens, cache_folder() / "summaries" / subject, digest.hex()), digest)


def _delete_stale(path: Path, subject: str, alone: bool) -> None:
    """Without the lock, another process may be writing the current entry, so that is left alone."""
    for stale in path.parent.glob(f"{subject}-*"):
        if alone or not stale.name.startswith(path.name):
            with contextlib.suppress(PermissionError):  # Windows keeps a file that another run has open
                stale.unlink(missing_ok=True)


def _tokenised(chunks: Iterable[Chunk], marker: Marker) -> Iterator[np.ndarray]:
    tokenizer, first = marker.tokenizer, True
    ending = np.array([] if tokenizer.end_of_text is None else [tokenizer.end_of_text], np.uint32)
    for group in _groups(chunks):
        texts = iter(tokenizer.encode_batch([each.text for each in group if isinstance(each, TextChunk)]))
        examples = iter(marker.encode([each for each in group if isinstance(each, Marked)]))
        pieces = []
        scored: bool | np.ndarray
        for chunk in group:
            if isinstance(chunk, TextChunk):
                ids, scored, last = with_bos(next(texts), marker.bos if first else None), chunk.scored, chunk.last
                ids = np.append(ids, ending) if last else ids
            else:
                (ids, scored), last = chunk if isinstance(chunk, Ready) else next(examples), True
            codes = ids.astype(np.uint32) << FLAG_BITS
            codes[np.logical_not(scored)] |= UNSCORED
            if first and len(codes):
                codes[0] |= FIRST
            first = last or (first and not len(codes))
            pieces.append(codes)
        yield np.concatenate(pieces)


def _chunks(paths: list[Path], reader: Reader, marker: Marker, id_limit: int) -> Iterator[Chunk]:
    total = sum(path.stat().st_size for path in paths)
    with tqdm(desc="tokenising", total=total, unit="B", unit_scale=True, leave=False, delay=1) as bar:
        for path in paths:
            with path.open("rb") as file:
                done = 0
                for chunk in reader.chunks(file, path):
                    yield chunk if isinstance(chunk, TextChunk) else _checked(chunk, path, marker, id_limit, reader)
                    if (now := file.tell()) > done:
                        bar.update(now - done)
                        done = now


def _checked(example: Example, path: Path, marker: Marker, id_limit: int, reader: Reader) -> Marked | Ready:
    with blame_record(path, example.origin):
        if isinstance(content := example.content, Ready):
            if len(outside := content.ids[(content.ids < 0) | (content.ids >= id_limit)]):
                raise MambaError(f"'input_ids' has {outside[0]}, which is outside the vocabulary of {id_limit:,}")
            return content
        marked = marker.mark(content)
        if not marked.text.encode() and reader.pairs:
            raise MambaError("'chosen' or 'rejected' is empty, and so is the prompt")
        return marked


def _groups(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    group, size = [], 0
    for chunk in chunks:
        group.append(chunk)
        copies = 1 + len(chunk.spans) if isinstance(chunk, Marked) else 1  # about how often its text is encoded
        size += copies * len(chunk[0]) + CHUNK_COST
        if size >= GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group


def _state(paths: list[Path]) -> str:
    """Changes whenever one of the files is written to."""
    return _hash([(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(os.stat, paths)])


def _hash(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
