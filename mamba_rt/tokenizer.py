"""Text to ids and back."""

import codecs
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np


class Tokenizer(Protocol):
    vocab_size: int
    end_of_text: int | None  # separates documents and stops generation

    def encode(self, text: str) -> np.ndarray: ...

    def decoder(self) -> Callable[[int | None], str]:
        """Takes one id at a time and gives the text that it completes; None ends the stream and gives the rest."""

    def save(self, folder: Path) -> None: ...


class ByteTokenizer:
    vocab_size = 256
    end_of_text: int | None = None

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)

    def decoder(self) -> Callable[[int | None], str]:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return lambda token: utf8.decode(b"", final=True) if token is None else utf8.decode(bytes([token]))

    def save(self, folder: Path) -> None:
        (folder / "byte_tokenizer.json").write_text('{"format_version": 1}\n')


def open_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer()
