"""Reads a YAML config and its overrides into plain data. Numbers stay text until the schema knows what they are for."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import shipped

Settings = dict[str, Any]

MAX_BYTES = 1 << 16
MAX_DEPTH = 16  # of nesting, and of `extends`
MAX_VALUES = 10_000  # counting each use of an alias
TAG = "tag:yaml.org,2002:"
WORDS = {"true": True, "false": False, "null": None}


def shipped_configs() -> list[str]:
    return sorted(path.stem for path in shipped("configs").glob("*.yaml"))


def bare_name(name: str) -> str:
    """Both `configs/1.4b.yaml` and `1.4b` give `1.4b`."""
    return name if name in shipped_configs() else Path(name).stem


def read_settings(name: str, overrides: Sequence[str]) -> Settings:
    settings = _read_file(name, Path(), MAX_DEPTH)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise MambaError(f"{override!r} must have the form key=value, such as train.steps=200")
        structured = text.startswith(("[", "{")) and not os.path.exists(text)
        value = parse(text, repr(override)) if structured else WORDS.get(text.lower(), text)
        settings = _overridden(settings, _nested(key.strip(), value))
    return settings


def parse(source: str | bytes, name: str) -> Any:
    """YAML as dicts, lists, booleans, None and text. `name` is for messages."""
    try:
        depth = 0
        for event in yaml.parse(source, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _refusal(event, f"nested more than {MAX_DEPTH} deep")
        root = yaml.compose(source, yaml.SafeLoader)
        return None if root is None else _value(root, iter(range(1, MAX_VALUES + 1)), MAX_DEPTH)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise MambaError(f"{name}, line {line}: {', '.join(filter(None, [error.context, error.problem]))}") from None
    except yaml.reader.ReaderError as error:
        before = source[: error.position]
        line = (before if isinstance(before, str) else before.decode("latin-1")).count("\n") + 1
        raise MambaError(f"{name}, line {line}: not text ({error.reason}); save the file as UTF-8") from None


def _read_file(name: str, beside: Path, depth: int) -> Settings:
    path = beside / os.path.expanduser(name)
    if (not os.path.exists(path) or path.is_dir()) and Path(name).parent in (Path(), Path("configs")):
        path = shipped("configs") / f"{Path(name).name.removesuffix('.yaml')}.yaml"
    if not os.path.exists(path) or path.is_dir():
        raise MambaError(f"no config file at {str(beside / name)!r}; those that ship: {', '.join(shipped_configs())}")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise MambaError(f"{str(path)!r} is larger than a config may be ({MAX_BYTES:,} bytes)")
    written = parse(data, repr(str(path)))
    if not isinstance(written, dict):
        raise MambaError(f"{str(path)!r} must be a mapping of keys to values")
    settings: Settings = functools.reduce(merged, itertools.starmap(_nested, written.items()), {})
    if (base := settings.pop("extends", None)) is None:
        return settings
    if not isinstance(base, str) or not depth:
        raise MambaError(f"'extends' in {str(path)!r} must name one file, and must not lead back to itself")
    return _overridden(_read_file(base, path.parent, depth - 1), settings)


def _overridden(base: Settings, changes: Settings) -> Settings:
    """`train.epochs` overrules `train.steps`, but not one that is given later."""
    match base, changes:
        case {"train": {"epochs": _}}, {"train": {"steps": _}}:
            base = merged(base, {"train": {"epochs": None}})
    return merged(base, changes)


def _value(node: yaml.Node, allowance: Iterator[int], depth: int) -> Any:
    if not next(allowance, 0) or depth < 0:
        raise _refusal(node, f"more than {MAX_VALUES:,} values or {MAX_DEPTH} levels, with its aliases written out")
    kind = node.tag.removeprefix(TAG)
    if isinstance(node, yaml.MappingNode) and kind == "map":
        mapping: Settings = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal(key, "a key must be a word")
            if key.value in mapping:
                raise _refusal(key, f"the key {key.value!r} is repeated")
            mapping[key.value] = _value(item, allowance, depth - 1)
        return mapping
    if isinstance(node, yaml.SequenceNode) and kind == "seq":
        return [_value(item, allowance, depth - 1) for item in node.value]
    if not isinstance(node, yaml.ScalarNode) or kind not in ("str", "int", "float", "timestamp", "bool", "null"):
        raise _refusal(node, f"the tag {node.tag.replace(TAG, '!!')!r} has no meaning in a config")
    if kind == "bool":
        return node.value.lower() in ("true", "yes", "on")
    return None if kind == "null" else node.value.lower().replace(".inf", "inf") if kind == "float" else node.value


def _refusal(where: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


def _nested(key: str, value: Any) -> Settings:
    """`train.steps` and 200 as {"train": {"steps": 200}}."""
    for part in reversed(key.split(".", MAX_DEPTH)):
        value = {part: value}
    return value


def merged(base: Any, changes: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(changes, dict):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}
