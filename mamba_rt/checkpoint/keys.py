"""Reads another program's config keys into our fields, so that an error names the key as the file spells it."""

import functools
import typing
from collections.abc import Collection, Mapping
from typing import Any

from mamba_rt.nn.config import ModelConfig
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

Keys = dict[str, Any]


def same_names(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


@functools.cache
def field_type(name: str) -> Any:
    """The annotation of a dotted field of `ModelConfig`."""
    kind: Any = ModelConfig
    for part in name.split("."):
        kind = typing.get_type_hints(kind, include_extras=True)[part]
    return kind


def translate(keys: Keys, names: Mapping[str, str], section: type, prefix: str = "") -> Keys:
    """Those of `names` that the file has, as fields of the dataclass `section`. `names` maps theirs to ours."""
    kinds = typing.get_type_hints(section, include_extras=True)
    given = {key: None if value == "auto" else value for key, value in keys.items() if key in names}
    return {names[key]: schema.convert(kinds[names[key]], value, prefix + key) for key, value in given.items()}


def require(keys: Keys, *names: str, prefix: str = "") -> None:
    for name in names:
        if keys.get(name) is None:
            raise MambaError(f"missing key {prefix + name!r}")


def insist(keys: Keys, supported: Mapping[str, tuple[Any, ...]], prefix: str = "") -> None:
    """Refuses options that change the maths in ways that we do not compute."""
    for key, values in supported.items():
        if key in keys and keys[key] not in values:
            raise MambaError(f"{prefix + key!r} is {keys[key]!r:.60}, but only {values[0]!r} is supported")


def refuse_others(keys: Keys, known: Collection[str], prefix: str = "") -> None:
    for key in keys:
        if key not in known:
            raise MambaError(f"unknown key {prefix + key!r}, which may change the maths")


def section_of(keys: Keys, name: str) -> Keys:
    section = {} if keys.get(name) is None else keys[name]
    if not isinstance(section, dict):
        raise MambaError(f"{name!r} must be a mapping of keys to values, not {section!r:.60}")
    return section
