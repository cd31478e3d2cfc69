"""Text to ids and back: bytes, or any `tokenizer.json`."""

import codecs
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mamba_rt.checkpoint.hub import Folder, import_extra, local_folder, open_folder
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, read_json, write_json

REPLACEMENT = "\ufffd"  # stands for broken UTF-8, and for an id that the tokenizer lacks
USUAL_ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"  # where no file names the end of text
PLAIN_SETTINGS = {"tokenizer_class": "PreTrainedTokenizerFast"}  # has transformers take a tokenizer.json as it is


class Tokenizer(Protocol):
    vocab_size: int
    end_of_text: int | None  # separates documents and stops generation
    fingerprint: str  # changes when the tokenizer does

    def encode(self, text: str) -> np.ndarray:
        """Adds no special tokens, but gives their ids where the text spells them."""

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def decoder(self) -> Callable[[int | None], str]:
        """Takes one id at a time and gives the text that it completes; None ends the stream and gives the rest."""

    def save(self, folder: Path) -> None:
        """Writes `tokenizer.json` and `tokenizer_config.json`."""


class ByteTokenizer:
    vocab_size = 256
    end_of_text: int | None = None
    fingerprint = "bytes"

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(_utf8(text, errors="surrogateescape"), np.uint8)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encode(text) for text in texts]

    def decoder(self) -> Callable[[int | None], str]:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

        def step(token: int | None) -> str:
            if token is not None and 0 <= token < 256:
                return utf8.decode(bytes([token]))
            return utf8.decode(b"", final=True) + ("" if token is None else REPLACEMENT)

        return step

    def save(self, folder: Path) -> None:
        write_json(folder / "tokenizer.json", self.definition())
        write_json(folder / "tokenizer_config.json", PLAIN_SETTINGS)

    @staticmethod
    def definition() -> dict[str, Any]:
        """As a `tokenizer.json`, which other programs can read: byte-level BPE with no merges."""
        # That format spells each byte that is no visible Latin-1 character as the next unused one from U+0100.
        hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
        vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        model = {"type": "BPE", "vocab": vocab, "merges": []}
        return {"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model}


class JsonTokenizer:
    """Runs on the `tokenizers` library. `settings` are the keys of a `tokenizer_config.json`."""

    def __init__(self, definition: dict[str, Any], settings: dict[str, Any]) -> None:
        library = import_extra("tokenizers", "this tokenizer")
        self._definition, self._settings = definition, settings
        try:
            # A file may ask to cut, pad or randomly split its input. We want all of the text, the same way each time.
            model = {key: value for key, value in definition["model"].items() if key != "dropout"}
            text = json.dumps(definition | {"truncation": None, "padding": None, "model": model})
            parsed = library.Tokenizer.from_str(text)
            self._library = parsed.compile() if hasattr(parsed, "compile") else parsed  # a step since release 1.0
            vocab = self._library.get_vocab()
            self.vocab_size: int = max(vocab.values()) + 1
        except Exception as error:  # the library raises plain Exceptions
            raise MambaError(f"not a tokenizer: {' '.join(str(error).split())[:200]}") from None

        declared = settings.get("eos_token")
        declared = declared.get("content") if isinstance(declared, dict) else declared
        self._end = next((end for end in (declared, *USUAL_ENDS) if isinstance(end, str) and end in vocab), None)
        self.end_of_text: int | None = vocab.get(self._end)
        self.fingerprint = hashlib.sha256(json.dumps([definition, self._end], sort_keys=True).encode()).hexdigest()

    def encode(self, text: str) -> np.ndarray:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        for text in texts:
            _utf8(text, errors="strict")
        try:
            encodings = self._library.encode_batch(list(texts), add_special_tokens=False)
        except Exception as error:
            raise MambaError(f"the tokenizer cannot encode this text: {error}") from None
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decoder(self) -> Callable[[int | None], str]:
        # A token's text can depend on the one before, so each is decoded after those that were last given out.
        given: list[int] = []
        waiting: list[int] = []

        def step(token: int | None) -> str:
            known = token is not None and 0 <= token < self.vocab_size and self._library.id_to_token(token) is not None
            if token is not None and known:
                waiting.append(int(token))
            before, after = self._decode(given), self._decode(given + waiting)
            if known and after.endswith(REPLACEMENT):  # perhaps in the middle of a character
                return ""
            text = after[len(before) :] if after.startswith(before) else self._decode(waiting)
            if waiting:
                given[:], waiting[:] = waiting, []
            return text if known or token is None else text + REPLACEMENT

        return step

    def save(self, folder: Path) -> None:
        write_json(folder / "tokenizer.json", self._definition)
        write_json(folder / "tokenizer_config.json", PLAIN_SETTINGS | self._settings | {"eos_token": self._end})

    def _decode(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False) if ids else ""


def open_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """`bytes`, a `tokenizer.json` under any name, a folder or a Hugging Face name."""
    if name == "bytes":
        return ByteTokenizer()
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return _read(path, local_folder(path.parent)("tokenizer_config.json") if path.stem == "tokenizer" else None)
    if tokenizer := tokenizer_in(open_folder(name)):
        return tokenizer
    raise MambaError(f"{os.fspath(name)!r} has no tokenizer.json")


def tokenizer_in(folder: Folder) -> Tokenizer | None:
    path = folder("tokenizer.json")
    return _read(path, folder("tokenizer_config.json")) if path else None


def _read(path: Path, settings_path: Path | None) -> Tokenizer:
    definition, settings = read_json(path), read_json(settings_path) if settings_path else {}
    if definition == ByteTokenizer.definition():
        return ByteTokenizer()
    with blame(path):
        return JsonTokenizer(definition, settings)


def _utf8(text: str, errors: str) -> bytes:
    try:
        return text.encode(errors=errors)
    except UnicodeEncodeError as error:
        raise MambaError(f"the text is not valid Unicode at character {error.start}") from None
