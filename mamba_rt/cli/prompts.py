"""Reads what `infer.py` is given: a whole text, documents to score, or many prompts with their settings."""

import dataclasses
import difflib
import io
import json
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from mamba_rt.api.arguments import KINDS
from mamba_rt.cli.terminal import say
from mamba_rt.data import records, text
from mamba_rt.data.formats import Document
from mamba_rt.data.sources import USUAL_READER, Example
from mamba_rt.engine.request import SamplingParams
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

ENGINE_ONLY = "top_logprobs", "prompt_logprobs"  # results have no place for these
SETTINGS = {"max_tokens": "max_new_tokens"} | {name: name for name in KINDS if name not in ENGINE_ONLY}  # by key
NOT_SHORTENED = "presence_penalty", "frequency_penalty", "logit_bias"  # their first words are usual names of fields
KEYS = ["prompt", "messages", "tools", "id", *SETTINGS]
NEAR_MISS = 0.8  # a field this similar to a setting is taken for a typing error
MAX_DEPTH = 64  # of the lists and objects in a record
MAX_TOKENS = 1 << 24  # that a record may ask for, unless --max-tokens is higher: later results wait for it
CSV_WORDS = {"": None, "true": True, "false": False}


@dataclass(frozen=True)
class Line:
    """A line of text, or a record that its file's reader has already split into fields."""

    number: int
    content: str | dict[str, Any]

    @property
    def is_blank(self) -> bool:
        return isinstance(self.content, str) and not self.content.strip()

    def record(self, is_json: bool) -> dict[str, Any]:
        if isinstance(self.content, dict):
            record = self.content
        elif is_json:
            record = _as_record(_parsed(checked(self.content, "the line")))
        else:
            record = {"prompt": checked(self.content, "the line")}
        if _is_deeper(record, MAX_DEPTH):
            raise MambaError(f"the record is nested more than {MAX_DEPTH} deep")
        return record


def read_text(name: str) -> str:
    """A file's text, or for `-` that of standard input. It is not yet `checked`."""
    with _opened(name) as file:
        return "".join(text.unchecked_blocks(file, Path(name)))


def checked(content: str, name: str) -> str:
    if fault := text.fault(content):
        raise MambaError(f"{name}: {fault}")
    return content


def read_documents(name: str) -> list[Document]:
    """The documents that training would find in a file."""
    documents: list[Document] = []
    pieces: list[str] = []
    with _opened(name) as file:
        try:
            for chunk in USUAL_READER.chunks(file, Path(name)):
                if isinstance(chunk, Example):
                    documents.append(chunk.content)
                    continue
                pieces.append(chunk.text)
                if chunk.last:
                    documents.append("".join(pieces))
                    pieces = []
        except MambaError:
            if documents or text.suffix(Path(name)) not in records.JSON_SUFFIXES:
                raise
            documents = [checked(read_text(name), repr(name))]
            say(f"note: {name!r} does not start with a record of text, so it is scored as plain text")
    if not documents:
        raise MambaError(f"{name!r} is empty")
    return documents


def read_lines(name: str) -> tuple[list[Line], bool]:
    """The prompts of a file, and whether they are records rather than plain lines."""
    path = Path(name)
    if path.suffix.lower() in records.COLUMNAR_FORMATS:
        with _opened(name) as file:
            return _lines_of(records.from_columnar(file, path), name), True
    whole = read_text(name)
    texts = whole.split("\n")
    while texts and not texts[-1].strip():
        texts.pop()
    if not (filled := [line for line in texts if line.strip()]):
        raise MambaError(f"{name!r} holds no prompts")
    if 2 * sum("\0" in line for line in filled) >= len(filled):  # the whole file is at fault, and not a line of it
        checked("\0", repr(name))

    is_csv = text.suffix(path) in records.CSV_SUFFIXES
    if is_csv and (header := records.find_header(whole, lambda names: "prompt" in names)):
        rows = records.from_csv([checked(whole, repr(name))], path, header)
        return _lines_of((row._replace(fields=_typed_cells(row.fields)) for row in rows), name), True
    is_json = text.suffix(path) in records.JSON_SUFFIXES
    if _is_one_value(whole, is_json):
        return _lines_of(records.from_json(iter([checked(whole, repr(name))]), path), name), True
    objects = sum(bool(re.match(r'\s*\{\s*"', line)) for line in filled)
    return [Line(number, line) for number, line in enumerate(texts, 1)], is_json or 2 * objects >= len(filled)


def sampling_of(record: dict[str, Any], defaults: SamplingParams) -> SamplingParams:
    """A record's settings, over the defaults. A null is the same as no key."""
    for key in record:
        if key not in KEYS and (nearest := _near_miss(key)):
            raise MambaError(f"unknown key {key!r}; the nearest is {nearest!r}")
    if record.get("prompt") is None and record.get("messages") is None:
        raise MambaError("missing key 'prompt' (or 'messages')")
    given = [key for key in SETTINGS if record.get(key) is not None]
    own = {SETTINGS[key]: schema.convert(KINDS[SETTINGS[key]], record[key], key) for key in given}
    if own.get("max_new_tokens", 0) > (most := max(MAX_TOKENS, defaults.max_new_tokens)):
        raise MambaError(f"'max_tokens' must be at most {most:,}, unless --max-tokens is higher")
    return dataclasses.replace(defaults, **own | {"stop_ids": defaults.stop_ids + own.get("stop_ids", ())})


def _opened(name: str) -> BinaryIO:
    if name == "-":
        return io.BufferedReader(io.BytesIO(sys.stdin.buffer.read()))
    return open(name, "rb")


def _lines_of(found: Iterable[records.Record], name: str) -> list[Line]:
    if not (lines := [Line(record.number, _as_record(record.fields)) for record in found]):
        raise MambaError(f"{name!r} holds no prompts")
    return lines


def _typed_cells(cells: dict[str, str]) -> dict[str, Any]:
    """CSV has only text. An empty cell gives no setting, and `logprobs` is true or false."""
    settings = {key: CSV_WORDS.get(cell.lower(), cell) for key, cell in cells.items() if key in SETTINGS}
    return {key: cell for key, cell in cells.items() if key} | settings


def _is_one_value(whole: str, named_json: bool) -> bool:
    """Whether the file is one JSON array of prompts, or an indented object, rather than lines."""
    if named_json and re.match(r"\s*(\[\s*\{|[\[{]\s*\n)", whole):
        return True
    if not re.match(r'\s*\[\s*[{"\[]', whole):
        return False
    try:
        json.loads(whole)
    except (ValueError, RecursionError):
        return False
    return True


def _parsed(line: str) -> Any:
    try:
        return json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise MambaError(f"not valid JSON at column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise MambaError(f"the record is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise MambaError(str(error)) from None


def _as_record(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"prompt": value}


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)


def _near_miss(key: str) -> str | None:
    """The setting that a key misspells or shortens, such as `temperature` for `Temprature` or `temp`."""
    names = [name for name in SETTINGS if name not in NOT_SHORTENED]
    shortened = [name for name in names if len(key) >= 4 and name.startswith(key.lower())]
    return next(iter(difflib.get_close_matches(key.lower(), SETTINGS, 1, NEAR_MISS) + shortened), None)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} is there twice")
        record[key] = value
    return record
