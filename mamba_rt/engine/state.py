"""What a model remembers, as a value on the host and as a file."""

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from mamba_rt.checkpoint import safetensors_file
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import path_text

FORMAT, VERSION = "mamba-rt state", 2


@dataclass(frozen=True, eq=False)
class SequenceState:
    """One sequence's row of the model's `StateLayout`, cut into its blocks, after `length` tokens."""

    length: int
    blocks: list[np.ndarray]

    @staticmethod
    def from_row(length: int, row: np.ndarray, widths: Sequence[int]) -> "SequenceState":
        return SequenceState(length, np.split(row, np.cumsum(widths)[:-1]))

    def row(self, widths: Sequence[int]) -> np.ndarray:
        """For any capacity that holds `length` tokens: blocks grow and shrink at their ends."""
        row = np.zeros(sum(widths), np.result_type(*self.blocks))
        for place, block in zip(np.split(row, np.cumsum(widths)[:-1]), self.blocks, strict=True):
            place[: len(block)] = block[: len(place)]
        return row


class State:
    """What a model remembers of some sequences. It never changes, so it can be continued any number of times."""

    def __init__(self, fingerprint: str, memories: Sequence[SequenceState]) -> None:
        self._fingerprint, self._memories = fingerprint, tuple(memories)

    def __len__(self) -> int:
        return len(self._memories)

    def __getitem__(self, rows: int | slice | Sequence[int]) -> "State":
        """The state of some of the sequences."""
        chosen = np.arange(len(self))[rows if isinstance(rows, slice) else np.asarray(rows)]
        return State(self._fingerprint, [self._memories[row] for row in np.ravel(chosen)])

    def __repr__(self) -> str:
        return f"<State of {len(self)} sequences, after up to {max(self.lengths, default=0)} tokens>"

    @property
    def lengths(self) -> list[int]:
        """The tokens that each sequence has read."""
        return [memory.length for memory in self._memories]

    def fork(self, copies: int) -> "State":
        """Each sequence `copies` times in a row. The copies take no memory."""
        return self[np.arange(len(self)).repeat(schema.convert(schema.Count, copies, "copies")).tolist()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces the file in one step, or leaves it as it was."""
        numbers = {memory: number for number, memory in enumerate(dict.fromkeys(self._memories))}
        tensors = {
            "rows": np.array([numbers[memory] for memory in self._memories], np.int64),
            "lengths": np.array([memory.length for memory in numbers], np.int64),
        }
        for memory, number in numbers.items():
            tensors |= {f"{number}.{index}": block for index, block in enumerate(memory.blocks)}
        metadata = {"format": FORMAT, "format_version": str(VERSION), "model": self._fingerprint}
        try:
            safetensors_file.save(Path(path_text(path, "path")).expanduser(), tensors, metadata)
        except OSError as error:
            raise MambaError(f"cannot save the state to {os.fspath(path)!r}: {error.strerror}") from None

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "State":
        name, path = repr(path_text(path, "path")), Path(path).expanduser()
        if not path.is_file():
            raise MambaError(f"there is no state file {name}")
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise MambaError(f"{name} is not a saved state")
                if (version := int(metadata["format_version"])) > VERSION:
                    raise MambaError(f"{name} has format version {version}, and this mamba-rt reads up to {VERSION}")
                lengths = file.get_tensor("lengths").tolist()
                blocks = range((len(file.keys()) - 2) // max(len(lengths), 1))
                memories = [
                    SequenceState(operator.index(length), [file.get_tensor(f"{number}.{index}") for index in blocks])
                    for number, length in enumerate(lengths)
                ]
                return State(metadata["model"], [memories[row] for row in file.get_tensor("rows").tolist()])
        except MambaError:
            raise
        except (SafetensorError, LookupError, TypeError, ValueError):
            raise MambaError(f"{name} is damaged, or is not a saved state") from None
