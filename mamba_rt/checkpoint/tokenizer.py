"""Text to ids and back: bytes, or any `tokenizer.json`."""

import codecs
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mamba_rt.checkpoint.hub import Folder, local_folder, open_folder
from mamba_rt.checkpoint.tokenizer_files import TokenizerFiles, token_text
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, path_text, read_json, write_json
from mamba_rt.utils.resources import import_extra

REPLACEMENT = "\ufffd"  # stands for broken UTF-8, and for an id that the tokenizer lacks
USUAL_ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"  # where no file names the end of text
PIECE = 1 << 16  # characters encoded at a time: the library needs about 200 bytes for each
MARGIN = 1 << 9  # characters on each side of a cut that are taken to decide the tokens there
CUT_TRIES = 64  # neighbouring places tried for a cut
AGREEMENT = 8  # tokens before a cut that must come out the same from the whole piece and from its margin alone
CONTEXT = 4  # tokens of a prompt that a decoder sees first: some tokenizers drop a text's leading space
CHARACTER_TOKENS = 4  # a character takes at most one token for each of its UTF-8 bytes
LONG_WAIT = 64  # tokens of broken text. More are decoded only as their number doubles, or the time would be quadratic


class Tokenizer(Protocol):
    vocab_size: int
    end_of_text: int | None  # separates documents and stops generation
    bos: int | None  # opens a text, if the tokenizer adds such a token
    fingerprint: str  # changes when the tokenizer does
    files: TokenizerFiles

    def encode(self, text: str) -> np.ndarray:
        """Adds no special tokens, but gives their ids where the text spells them."""

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def decoder(self, prompt: Sequence[int] | np.ndarray = ()) -> Callable[[int | None], str]:
        """Takes the ids after `prompt` one at a time, and gives the text that each completes. None gives the rest."""

    def definition(self) -> dict[str, Any]:
        """As a `tokenizer.json`."""

    def save(self, folder: Path) -> None:
        """Writes `tokenizer.json`, and the files that came with it."""


class ByteTokenizer:
    vocab_size = 256
    end_of_text: int | None = None
    bos: int | None = None
    fingerprint = "bytes"

    def __init__(self, files: TokenizerFiles | None = None) -> None:
        self.files = files or TokenizerFiles()

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(_utf8(text, errors="surrogateescape"), np.uint8)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encode(text) for text in texts]

    def decoder(self, prompt: Sequence[int] | np.ndarray = ()) -> Callable[[int | None], str]:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

        def step(token: int | None) -> str:
            if token is not None and 0 <= token < 256:
                return utf8.decode(bytes([token]))
            return utf8.decode(b"", final=True) + ("" if token is None else REPLACEMENT)

        for token in prompt[-CHARACTER_TOKENS:]:
            step(int(token))
        return step

    def save(self, folder: Path) -> None:
        write_json(folder / "tokenizer.json", self.definition())
        self.files.save(folder)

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
    """Runs on the `tokenizers` library."""

    def __init__(self, definition: dict[str, Any], files: TokenizerFiles | None = None) -> None:
        library = import_extra("tokenizers", "hub", "this tokenizer")
        self._definition, self.files = definition, files or TokenizerFiles()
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

        declared = token_text(self.files.settings.get("eos_token"))
        self._end = next((end for end in (declared, *USUAL_ENDS) if end in vocab), None)
        self.bos = _bos_of(definition.get("post_processor"))
        self.end_of_text: int | None = vocab.get(self._end)
        self.fingerprint = hashlib.sha256(json.dumps([definition, self._end], sort_keys=True).encode()).hexdigest()

    def encode(self, text: str) -> np.ndarray:
        """Encodes a long text in pieces, and gives the ids that encoding it whole would.

        Each piece is encoded after the end of the one before, and those extra ids are dropped. That keeps a tokenizer
        from treating the piece as the start of a text. Where no cut is safe, the piece grows.
        """
        pieces: list[np.ndarray] = []
        start, size = 0, PIECE
        context, context_ids = "", np.zeros(0, np.int32)
        while start + size + CUT_TRIES + MARGIN < len(text):
            if cut := self._safe_cut(text, start + size):
                end, ending_ids = cut
                ids = self._encode_whole(context + text[start:end])
                if np.array_equal(ids[-AGREEMENT:], ending_ids[-AGREEMENT:]):
                    pieces.append(ids[len(context_ids) :])
                    context, context_ids = text[end - MARGIN : end], ending_ids
                    start, size = end, PIECE
                    continue
            size *= 2
        return np.concatenate([*pieces, self._encode_whole(context + text[start:])[len(context_ids) :]])

    def _safe_cut(self, text: str, first: int) -> tuple[int, np.ndarray] | None:
        """A place from `first` on where what follows changes no earlier token, and the ids of the margin before it."""
        for end in range(first, first + CUT_TRIES):
            before, around = self.encode_batch([text[end - MARGIN : end], text[end - MARGIN : end + MARGIN]])
            if len(before) and np.array_equal(before, around[: len(before)]):
                return end, before
        return None

    def _encode_whole(self, text: str) -> np.ndarray:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        for text in texts:
            _utf8(text, errors="strict")
        try:
            encodings = self._library.encode_batch(list(texts), add_special_tokens=False)
        except Exception as error:
            raise MambaError(f"the tokenizer cannot encode this text: {error}") from None
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decoder(self, prompt: Sequence[int] | np.ndarray = ()) -> Callable[[int | None], str]:
        # A token's text can depend on the one before, so each is decoded after those that were last given out.
        given, waiting = self._ending([int(token) for token in prompt[-CONTEXT - 2 * CHARACTER_TOKENS :]])

        def step(token: int | None) -> str:
            known = token is not None and 0 <= token < self.vocab_size and self._library.id_to_token(token) is not None
            if token is not None and known:
                waiting.append(int(token))
            if known and len(waiting) > LONG_WAIT and len(waiting).bit_count() > 1:
                return ""
            before, after = self._decode(given), self._decode(given + waiting)
            if known and after.endswith(REPLACEMENT):  # perhaps in the middle of a character
                return ""
            text = after[len(before) :] if after.startswith(before) else self._decode(waiting)
            if waiting:
                given[:], waiting[:] = waiting, []
            return text if known or token is None else text + REPLACEMENT

        return step

    def definition(self) -> dict[str, Any]:
        return self._definition

    def save(self, folder: Path) -> None:
        write_json(folder / "tokenizer.json", self._definition)
        self.files.save(folder, eos_token=self._end)

    def _ending(self, prompt: list[int]) -> tuple[list[int], list[int]]:
        """A prompt's last whole characters, and the ids of a character that it leaves unfinished.

        The first part must begin with a whole character: byte fallback decodes a run of bytes as all or nothing.
        """
        for end in range(len(prompt), max(0, len(prompt) - CHARACTER_TOKENS), -1):
            for length in range(CONTEXT, CONTEXT + CHARACTER_TOKENS):
                if self._is_whole(ids := prompt[max(0, end - length) : end]):
                    return ids, prompt[end:]
        return ([], prompt) if len(prompt) < CHARACTER_TOKENS else (prompt[-CONTEXT:], [])

    def _is_whole(self, ids: list[int]) -> bool:
        """Whether the ids begin and end between characters. A U+FFFD that they really spell encodes back to them."""
        text = self._decode(ids)
        if not text.startswith(REPLACEMENT) and not text.endswith(REPLACEMENT):
            return True
        return self._encode_whole(text)[-len(ids) :].tolist() == ids

    def _decode(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False) if ids else ""


def with_bos(ids: np.ndarray, bos: int | None) -> np.ndarray:
    """A text's ids, opened with `bos` unless they already are."""
    if bos is None or (len(ids) and ids[0] == bos):
        return ids
    return np.concatenate([[bos], ids], dtype=np.int32)


def open_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """`bytes`, a `tokenizer.json` under any name, a folder or a Hugging Face name."""
    name = path_text(name, "tokenizer")
    if name == "bytes":
        return ByteTokenizer()
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return _read(path, local_folder(path.parent) if path.stem == "tokenizer" else None)
    if tokenizer := tokenizer_in(open_folder(name)):
        return tokenizer
    raise MambaError(f"{name!r} has no tokenizer.json")


def tokenizer_in(folder: Folder) -> Tokenizer | None:
    path = folder("tokenizer.json")
    return _read(path, folder) if path else None


def _read(path: Path, folder: Folder | None) -> Tokenizer:
    definition, files = read_json(path), TokenizerFiles.read(folder) if folder else None
    if definition == ByteTokenizer.definition():
        return ByteTokenizer(files)
    with blame(path):
        return JsonTokenizer(definition, files)


def _bos_of(post_processor: Any) -> int | None:
    """The id that it puts before a text. transformers goes by this alone, whatever `add_bos_token` says."""
    match post_processor:
        case {"single": [{"SpecialToken": {"id": name}}, *_], "special_tokens": tokens} if name in tokens:
            return next(iter(tokens[name]["ids"]), None)
        case {"cls": [_, token]}:
            return token
        case {"processors": processors}:
            return next((token for token in map(_bos_of, processors) if token is not None), None)
    return None


def _utf8(text: str, errors: str) -> bytes:
    try:
        return text.encode(errors=errors)
    except UnicodeEncodeError as error:
        raise MambaError(f"the text is not valid Unicode at character {error.start}") from None
