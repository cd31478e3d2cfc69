"""Finds the files that `data.path` stands for, and says which ones it leaves out."""

import glob
import os
import re
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mamba_rt.data import records, text
from mamba_rt.utils import signatures
from mamba_rt.utils.errors import MambaError

STDLIB = "stdlib:"  # starts a path inside Python's standard library
DATA_SUFFIXES = (*records.JSON_SUFFIXES, *records.CSV_SUFFIXES, *records.COLUMNAR_FORMATS, ".bin")
TEXT_SUFFIXES = ".txt", ".text", ".md"
MEDIA_SUFFIXES = ".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf", ".mp3", ".wav", ".flac", ".mp4"
DESCRIPTION = re.compile(r"(readme|licen[cs]e|citation)(\.(md|txt|rst|cff))?|dataset_(infos?|dict)\.json|state\.json")
RUN_MARKS = ".lock", "config.yaml"  # a folder with both is a run's
NAMES_SHOWN = 3

# Given the files that a folder or a glob holds, says why each of some should be left out.
Sieve = Callable[[list[Path]], dict[Path, str]]


@dataclass
class Listing:
    patterns: Sequence[str]
    files: list[Path] = field(default_factory=list)
    left_out: dict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))  # by reason

    @property
    def name(self) -> str:
        return some_of(self.patterns)

    def notes(self) -> list[str]:
        return [f"left out {some_of(sorted(paths))}: {reason}" for reason, paths in self.left_out.items()]


def some_of(names: Sequence[object]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(repr(str(name)) for name in names[:NAMES_SHOWN]) + more


def not_text_data(files: list[Path]) -> dict[Path, str]:
    """The sieve for text: leaves out binary files, and the descriptions that come with a set of records."""
    descriptions = {path for path in files if DESCRIPTION.fullmatch(path.name.lower())}
    has_records = any(text.suffix(path) in DATA_SUFFIXES for path in files if path not in descriptions)
    reasons = dict.fromkeys(descriptions, "it describes the data") if has_records else {}
    for path in files:
        if path.suffix.lower() in MEDIA_SUFFIXES:
            reasons[path] = "an image, a recording or a PDF file, not text"
        elif path not in reasons and text.suffix(path) not in DATA_SUFFIXES:
            start = text.first_bytes(path)
            if kind := signatures.binary_kind(start):
                reasons[path] = kind
            elif b"\0\0\0" in start and text.suffix(path) not in TEXT_SUFFIXES and not text.marked_encoding(start):
                reasons[path] = "a binary file, not text"
    return reasons


def find(patterns: Sequence[str], without: Mapping[str, str] | None = None, sieve: Sieve = not_text_data) -> Listing:
    """The files of each file name, folder or glob, in the order of their names.

    A file that is named outright is always taken. `without` maps the real paths of files and folders to the reason
    why a folder or a glob should not bring them in.
    """
    listing = Listing(patterns)
    for pattern in patterns:
        name = _expanded(pattern)
        if os.path.isfile(name):
            listing.files.append(Path(name))
            continue
        if os.path.islink(name) and not os.path.exists(name):
            raise MambaError(f"no data at {pattern!r}: it is a link to {os.readlink(name)!r}, which does not exist")
        walk = _Walk(without or {}, listing.left_out)
        matches = [name] if os.path.exists(name) else list(walk.matches(name))
        if not matches:
            raise MambaError(f"no data at {pattern!r}: no such file or folder")
        files = walk.files(matches)
        unfit = sieve(files)
        for path in sorted(unfit):
            listing.left_out[unfit[path]].add(path)
        if len(unfit) == len(files):
            raise MambaError("; ".join([f"no data at {pattern!r}: it holds no file to read", *listing.notes()]))
        listing.files += [path for path in files if path not in unfit]
    return listing


def find_both(
    train: Sequence[str], val: Sequence[str], without: Mapping[str, str], sieve: Sieve = not_text_data
) -> tuple[Listing, Listing]:
    """The training and validation files. Where one side's folder holds the other's files, it does without them."""
    both = find(train, without, sieve), find(val, without, sieve)
    train_paths, val_paths = ({os.path.realpath(path) for path in listing.files} for listing in both)
    if not train_paths & val_paths or train_paths == val_paths:
        return both
    if train_paths < val_paths:
        return both[0], find(val, {**without, **dict.fromkeys(train_paths, "it is in 'data.path'")}, sieve)
    return find(train, {**without, **dict.fromkeys(val_paths, "it is in 'data.val_path'")}, sieve), both[1]


def find_everything(patterns: Sequence[str]) -> Listing:
    """The files as version 0.1 found them, with none left out. Its runs need that to resume."""
    listing = Listing(patterns)
    for name in map(_expanded, patterns):
        found: set[str] = set()
        for match in [name] if os.path.exists(name) else glob.glob(name, recursive=True):
            found |= {match, *glob.glob(os.path.join(glob.escape(match), "**"), recursive=True)}
        listing.files += sorted({Path(path) for path in found if os.path.isfile(path)})
    return listing


def _expanded(pattern: str) -> str:
    if pattern.startswith(STDLIB):
        return os.path.join(glob.escape(sysconfig.get_path("stdlib")), pattern.removeprefix(STDLIB))
    return os.path.expanduser(pattern)


class _Walk:
    """Goes through folders and links, and reaches each file once: by its own name if it can, and else by a link."""

    def __init__(self, without: Mapping[str, str], left_out: dict[str, set[Path]]) -> None:
        self.without, self.left_out = without, left_out

    def matches(self, pattern: str) -> Iterator[str]:
        """Like `glob`, whose own `**` would follow a link to a parent folder round and round."""
        parts = Path(pattern).parts
        if "**" not in parts:
            yield from sorted(glob.glob(pattern))
            return
        index = parts.index("**")
        tops, rest = glob.glob(str(Path(*parts[:index]))), parts[index + 1 :]
        if not rest:
            yield from tops
            return
        for folder in filter(os.path.isdir, self._below(tops)):
            yield from self.matches(os.path.join(glob.escape(folder), *rest))

    def files(self, matches: list[str]) -> list[Path]:
        return sorted(Path(path) for path in self._below(matches) if os.path.isfile(path))

    def _below(self, tops: list[str]) -> Iterator[str]:
        """The tops, and every file and folder in them that is not hidden."""
        seen: set[str] = set()
        waiting = [path for path in reversed(tops) if not os.path.islink(path)]
        links = [path for path in tops if os.path.islink(path)]
        while waiting or links:
            path = waiting.pop() if waiting else links.pop(0)
            real = os.path.realpath(path)
            if reason := self._why_not(path, real, seen, is_top=len(tops) == 1 and not seen):
                self.left_out[reason].add(Path(path))
            elif real not in seen:
                seen.add(real)
                yield path
                if os.path.isdir(path):
                    names = sorted(name for name in os.listdir(path) if not name.startswith("."))
                    inside = [os.path.join(path, name) for name in names]
                    links += filter(os.path.islink, inside)
                    waiting += [each for each in reversed(inside) if not os.path.islink(each)]

    def _why_not(self, path: str, real: str, seen: set[str], is_top: bool) -> str | None:
        if not os.path.exists(path):
            return "a link to nothing"
        if is_top and os.path.isdir(path):
            return None
        if real in self.without:
            return self.without[real]
        if os.path.islink(path) and real in seen:
            return "a link to data that is read anyway"
        if os.path.islink(path) and Path(os.path.realpath(os.path.dirname(path))).is_relative_to(real):
            return "a link to a folder above it"
        if os.path.isdir(path) and all(os.path.exists(os.path.join(path, mark)) for mark in RUN_MARKS):
            return "the folder of a run"
        return None
