"""Text to ids and back."""

import codecs
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from mamba_rt.errors import MambaError


class Tokenizer(Protocol):
    vocab_size: int
    end_of_text: int | None  # separates documents and stops generation
    fingerprint: str  # changes when the tokenizer does

    def encode(self, text: str) -> np.ndarray: ...

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def decoder(self) -> Callable[[int | None], str]:
        """Takes one id at a time and gives the text that it completes; None ends the stream and gives the rest."""

    def save(self, folder: Path) -> None: ...


class ByteTokenizer:
    vocab_size = 256
    end_of_text: int | None = None
    fingerprint = "bytes"

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encode(text) for text in texts]

    def decoder(self) -> Callable[[int | None], str]:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return lambda token: utf8.decode(b"" if token is None else bytes([min(token, 255)]), final=token is None)

    def save(self, folder: Path) -> None:
        (folder / "byte_tokenizer.json").write_text('{"format_version": 1}\n')


def open_tokenizer(name: str) -> Tokenizer:
    if name != "bytes":
        raise MambaError(f"unknown tokenizer {name!r}")
    return ByteTokenizer()
