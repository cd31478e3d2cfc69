"""Sequences of floats with their targets, from `.npy` and `.npz` files."""

import hashlib
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mamba_rt.data.batches import DataBatch, shuffled_starts
from mamba_rt.nn.float_model import HeadConfig
from mamba_rt.utils.errors import MambaError

NAMES = "x", "y", "lengths"
BLOCK = 1 << 22  # values that are checked at a time
MAX_CLASSES = 1 << 20


class Arrays:
    """x (sequences, length, inputs), y and perhaps the sequences' lengths. Opening them checks every value."""

    def __init__(self, paths: Sequence[str], head: HeadConfig) -> None:
        self.name, self.head = ", ".join(map(repr, paths[:3])), head
        self.classifies = head.classifies
        self.x, y, *lengths = self._opened(paths)
        if self.x.ndim != 3 or not self.x.size:
            raise self._refusal(f"x must have the shape (sequences, length, inputs), not {self.x.shape}")
        self.count, self.length, self.inputs = self.x.shape
        self.lengths = self._checked_lengths(lengths[0]) if lengths else np.full(self.count, self.length)
        self.y = self._shaped_targets(y)

        digest, largest = hashlib.sha256(repr((self.x.shape, self.y.shape)).encode()), 0
        scored = False
        rows = max(1, BLOCK // self.x[0].size)
        for first in range(0, self.count, rows):
            numbers = np.arange(first, min(first + rows, self.count))
            x, y, positions = self._stored(numbers)
            self._check(first, np.isfinite(x), "x is not finite in f32")
            if head.classifies:
                good = (y >= -1) & (y < MAX_CLASSES) & (y == np.floor(y))
                self._check(first, good, f"y is not a class from 0 to {MAX_CLASSES - 1:,}, or -1 for none,")
                largest = max(largest, int(y.max()))
            else:
                self._check(first, ~np.isinf(y), "y is infinite in f32")
            scored = scored or bool(np.any(y >= 0 if head.classifies else ~np.isnan(y)))
            for part in (x, y, positions):
                digest.update(part.tobytes())
        if not scored:
            raise self._refusal("y has no target, only marks for none")
        self.digest, self.outputs = digest.hexdigest(), largest + 1 if head.classifies else self.y.shape[-1]
        self.width = self.inputs + self.outputs

    def windows(self, numbers: np.ndarray) -> DataBatch:
        """Those sequences, in an array of that shape."""
        x, y, positions = self._stored(numbers.ravel())
        parts = x, y.astype(np.int32) if self.head.classifies else y, positions
        return DataBatch(*(part.reshape(*numbers.shape, *part.shape[1:]) for part in parts))

    def _stored(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """In f32, with a target or a mark for none at every step, and with clean padding."""
        steps, lengths = np.arange(self.length, dtype=np.int32), self.lengths[numbers, None]
        inside = steps < lengths
        answered = inside if self.head.per == "step" else steps == lengths - 1
        with np.errstate(over="ignore"):
            x, y = (each[numbers].astype(np.float32) for each in (self.x, self.y))
        y = np.where(answered, y, -1) if self.head.classifies else np.where(answered[..., None], y, np.nan)
        return np.where(inside[..., None], x, 0), y, np.where(inside, steps, -1)

    def _opened(self, paths: Sequence[str]) -> list[np.ndarray]:
        files = [_load(path) for path in paths[:4]]
        if len(files) == 1 and isinstance(named := files[0], dict):
            if missing := [name for name in NAMES[:2] if name not in named]:
                raise self._refusal(f"no array named {missing[0]!r}; write it with numpy.savez(file, x=..., y=...)")
            arrays = [named[name] for name in NAMES if name in named]
        else:
            arrays = [file for file in files if isinstance(file, np.ndarray)]
            if len(arrays) != len(files) or len(files) not in (2, 3):
                raise self._refusal("a head needs one .npz file, or the list [x.npy, y.npy] with perhaps lengths.npy")
        for name, array in zip(NAMES, arrays, strict=False):
            if array.dtype.kind not in "biuf":
                raise self._refusal(f"{name} must hold real numbers, not {array.dtype}")
        return arrays

    def _checked_lengths(self, lengths: np.ndarray) -> np.ndarray:
        if lengths.shape != (self.count,):
            raise self._refusal(f"lengths must have the shape {(self.count,)}, not {lengths.shape}")
        self._check(0, np.isin(lengths, np.arange(self.length) + 1), f"the length is not from 1 to {self.length}")
        return lengths.astype(np.int64)

    def _shaped_targets(self, y: np.ndarray) -> np.ndarray:
        """As (sequences, length or 1), with a last axis of values for regression."""
        head = self.head
        lead = (self.count, self.length) if head.per == "step" else (self.count,)
        values = y.shape[len(lead) :] or (1,)
        if y.shape[: len(lead)] != lead or len(values) > 1 or not y.size or (head.classifies and values != (1,)):
            wanted = f"{lead}" if head.classifies else f"{lead} or ({', '.join(map(str, lead))}, outputs)"
            raise self._refusal(f"with head.per={head.per}, y must have the shape {wanted}, not {y.shape}")
        return y.reshape(self.count, math.prod(lead[1:]), *(() if head.classifies else values))

    def _check(self, first: int, good: np.ndarray, fault: str) -> None:
        if not good.all():
            raise self._refusal(f"{fault} in sequence {first + np.argwhere(~good)[0, 0]}")

    def _refusal(self, fault: str) -> MambaError:
        return MambaError(f"{self.name}: {fault}")


class Sequences(Protocol):
    """Numbered sequences of one length: `Arrays`, or the windows of a table."""

    name: str
    length: int
    width: int
    classifies: bool

    @property
    def digest(self) -> str: ...

    def windows(self, numbers: np.ndarray) -> DataBatch: ...


@dataclass(frozen=True)
class Examples:
    """A range of sequences, as a `Source` whose rows are whole sequences."""

    corpus: Sequences
    first: int
    count: int

    @property
    def length(self) -> int:
        return self.count * self.corpus.length

    @property
    def width(self) -> int:
        return self.corpus.width

    @property
    def digest(self) -> str:
        return self.corpus.digest

    def draw(self, numbers: np.ndarray, length: int, seed: int) -> DataBatch:
        return self.windows(shuffled_starts(numbers, self.length, length, seed), length)

    def sample(self, most_steps: int) -> np.ndarray:
        """The sequences' numbers, or an evenly spread part of them if they have over `most_steps`."""
        count = min(self.count, math.ceil(most_steps / self.corpus.length))
        return np.arange(count) * self.count // max(count, 1)

    def windows(self, starts: np.ndarray, length: int) -> DataBatch:
        return self.corpus.windows(self.first + starts // length % self.count)

    def validation(self, shape: tuple[int, int], most_steps: int) -> Iterator[DataBatch]:
        """Batches with each sequence of the `sample` once."""
        sequences, length = shape
        count = len(self.sample(most_steps))
        for first in range(0, count, sequences):
            numbers = np.arange(first, first + sequences)
            batch = self.windows(numbers * self.count // count * length, length)
            batch.targets[numbers >= count] = -1 if self.corpus.classifies else np.nan
            yield batch


def inputs_of(path: str) -> tuple[np.ndarray, np.ndarray]:
    """The x of a file that may have no targets, and its sequences' lengths."""
    loaded = _load(path)
    named = loaded if isinstance(loaded, dict) else {"x": loaded}
    x = named.get("x")
    if x is None or x.ndim != 3 or not x.size or x.dtype.kind not in "biuf":
        raise MambaError(f"{path!r} needs an array x of real numbers, with the shape (sequences, length, inputs)")
    lengths = named.get("lengths", np.full(len(x), x.shape[1]))
    if lengths.shape != (len(x),) or not np.isin(lengths, np.arange(x.shape[1]) + 1).all():
        raise MambaError(f"{path!r} needs a length from 1 to {x.shape[1]} for each sequence")
    return x, lengths


def _load(path: str) -> np.ndarray | dict[str, np.ndarray]:
    """An `.npy` file is mapped, and an `.npz` file is read. Neither may hold pickled objects."""
    name = os.path.expanduser(path)
    if not os.path.isfile(name):
        raise MambaError(f"no data at {path!r}: no such file")
    with open(name, "rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
        file.seek(0)
        try:
            if start == np.lib.format.MAGIC_PREFIX:
                return np.asarray(np.load(name, mmap_mode="r", allow_pickle=False))
            if start.startswith(b"PK"):
                with np.load(file, allow_pickle=False) as archive:
                    return {key: np.asarray(archive[key]) for key in NAMES if key in archive}
        except (ValueError, EOFError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
            raise MambaError(f"{path!r} is damaged, or holds more than numbers ({error!s:.100})") from None
    raise MambaError(f"{path!r} is not a .npy or .npz file; if it is a table, set 'data.targets' to train on it")
