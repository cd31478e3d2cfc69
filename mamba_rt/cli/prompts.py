"""Reads the text that `infer.py` is given: whole files, and files with a prompt on each line."""

import codecs
import dataclasses
import difflib
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mamba_rt.api.arguments import KINDS
from mamba_rt.engine.request import SamplingParams
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

SETTINGS = {"max_tokens": "max_new_tokens"} | {name: name for name in KINDS}  # a record's key -> the setting
KEYS = ["prompt", "id", *SETTINGS]
MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
STRAY_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Line:
    number: int
    text: str

    def record(self, is_json: bool) -> dict[str, Any]:
        checked(self.text, "the line")
        if not is_json:
            return {"prompt": self.text}
        try:
            record = json.loads(self.text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise MambaError(f"not valid JSON at column {error.colno}: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise MambaError(str(error)) from None
        return record if isinstance(record, dict) else {"prompt": record}


def read_text(path: str) -> str:
    """Without a byte order mark, and with plain line ends. `-` is standard input. See `checked` for stray bytes."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    encoding = next((name for mark, name in MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        return re.sub("\r\n?", "\n", data.decode(encoding, "surrogateescape"))
    except UnicodeDecodeError:
        raise MambaError(f"{path!r} starts like {encoding.upper()}, and is not") from None


def checked(text: str, name: str) -> str:
    if stray := STRAY_BYTE.search(text):
        raise MambaError(f"{name} is not UTF-8: it has the byte {ord(stray[0]) & 0xFF:#x} at character {stray.end()}")
    return text


def read_lines(path: str) -> tuple[list[Line], bool]:
    """The lines up to the last that is not blank, and whether they are JSON."""
    texts = read_text(path).split("\n")
    while texts and not texts[-1].strip():
        texts.pop()
    if not texts:
        raise MambaError(f"{path!r} holds no prompts")
    suffix, filled = Path(path).suffix.lower(), [text for text in texts if text.strip()]
    if re.match(r'\s*\[\s*[{"\[]', "".join(filled[:2])) and _is_json("\n".join(texts)):
        raise MambaError(f"{path!r} is one JSON array; write each of its items on a line of its own")
    objects = sum(bool(re.match(r'\s*\{\s*"', text)) for text in filled)
    is_json = suffix in (".jsonl", ".ndjson", ".json") or 2 * objects >= len(filled)
    return [Line(number, text) for number, text in enumerate(texts, 1)], is_json


def sampling_of(record: dict[str, Any], defaults: SamplingParams) -> SamplingParams:
    """A null is the same as no key."""
    for key in record:
        if key not in KEYS:
            raise MambaError(f"unknown key {key!r}; the nearest is {difflib.get_close_matches(key, KEYS, 1, 0)[0]!r}")
    if record.get("prompt") is None:
        raise MambaError("missing key 'prompt'")
    given = [key for key in SETTINGS if record.get(key) is not None]
    own = {SETTINGS[key]: schema.convert(KINDS[SETTINGS[key]], record[key], key) for key in given}
    return dataclasses.replace(defaults, **own | {"stop_ids": defaults.stop_ids + own.get("stop_ids", ())})


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} is there twice")
        record[key] = value
    return record
