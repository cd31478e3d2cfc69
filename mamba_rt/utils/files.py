"""Reading and writing small files, with errors that name the file."""

import contextlib
import json
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mamba_rt.utils import signatures
from mamba_rt.utils.errors import MambaError


def path_text(value: Any, name: str) -> str:
    """Checks that the argument called `name` is a path, and gives it as text."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise MambaError(f"{name!r} must be a path, not {reprlib.repr(value)}")
    return text


@contextlib.contextmanager
def blame(path: Path) -> Iterator[None]:
    """Puts the file's name on what goes wrong while it is read or written."""
    try:
        yield
    except MambaError as error:
        raise MambaError(f"{path}: {error}") from None
    except OSError as error:
        raise MambaError(f"{path}: {error.strerror or error}") from None


def read_json(path: Path) -> dict[str, Any]:
    with blame(path):
        return parse_json(path.read_bytes())


def parse_json(data: bytes) -> dict[str, Any]:
    """One object, in any Unicode encoding."""
    signatures.refuse_lfs_pointer(data)
    try:
        keys = json.loads(data, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        raise MambaError(f"not valid JSON: {error}") from None
    if not isinstance(keys, dict):
        raise MambaError("not a JSON object")
    return keys


def _object(pairs: list[tuple[str, Any]]) -> Any:
    keys: dict[str, Any] = {}
    for key, value in pairs:
        if key in keys and keys[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        keys[key] = value
    return keys


def write_json(path: Path, keys: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(keys, indent=2).encode() + b"\n")
