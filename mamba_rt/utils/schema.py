"""Builds dataclasses from plain data, checking every key and value against the annotations."""

import dataclasses
import difflib
import math
import numbers
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from mamba_rt.utils.errors import MambaError

Section = TypeVar("Section")


@dataclasses.dataclass(frozen=True)
class Rule:
    wanted: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Rule("from 1 to 2147483647", lambda value: 1 <= value < 2**31)]
Natural = Annotated[int, Rule("from 0 to 2147483647", lambda value: 0 <= value < 2**31)]
Seed = Annotated[int, Rule("from 0 to 2**64 - 1", lambda value: 0 <= value < 2**64)]
Positive = Annotated[float, Rule("above 0 and finite", lambda value: 0 < value < math.inf)]
NotNegative = Annotated[float, Rule("at least 0 and finite", lambda value: 0 <= value < math.inf)]
Fraction = Annotated[float, Rule("at least 0 and below 1", lambda value: 0 <= value < 1)]
Share = Annotated[float, Rule("above 0 and at most 1", lambda value: 0 < value <= 1)]

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def build(section: type[Section], values: Any, name: str = "") -> Section:
    """The dataclass `section`, filled from a mapping. `name` is its dotted key, for messages."""
    if not isinstance(values, Mapping):
        raise _wrong(name or "the config", "a mapping of keys to values", values)
    prefix = f"{name}." if name else ""
    kinds = typing.get_type_hints(section, include_extras=True)
    for key in values:
        if key not in kinds:
            nearest = difflib.get_close_matches(str(key), list(_dotted_keys(section)), n=1, cutoff=0)[0]
            raise MambaError(f"unknown key {prefix + str(key)!r}; the nearest is {prefix + nearest!r}")
    for field in dataclasses.fields(typing.cast(Any, section)):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise MambaError(f"missing key {prefix + field.name!r}")
    return section(**{key: convert(kinds[key], value, prefix + key) for key, value in values.items()})


def convert(kind: Any, value: Any, name: str) -> Any:
    """`value` as the annotation `kind`. Numbers may come as text, such as `3e-4`, and a list as its one item."""
    if kind is int or kind is float:
        return _number(kind, value, name)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        value = convert(arguments[0], value, name)
        if not arguments[1].holds(value):
            raise _wrong(name, arguments[1].wanted, value)
        return value
    if origin in (types.UnionType, typing.Union):  # only ever `something | None`
        return None if value is None else convert(arguments[0], value, name)
    if origin is Literal:
        if not isinstance(value, str) or value not in arguments:
            raise _wrong(name, f"one of {', '.join(arguments)}", value)
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        kinds = [arguments[0]] * len(items) if arguments[-1] is ... else arguments
        if len(items) != len(kinds):
            raise _wrong(name, f"a list of {len(kinds)} values", value)
        return tuple(convert(each, item, name) for each, item in zip(kinds, items, strict=True))
    if origin is Mapping:
        if not isinstance(value, Mapping):
            raise _wrong(name, "a mapping of keys to values", value)
        return {convert(arguments[0], key, name): convert(arguments[1], each, name) for key, each in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return build(kind, {} if value is None else value, name)
    if not isinstance(value, kind):
        raise _wrong(name, _NOUNS[kind], value)
    return value


def _number(kind: type, value: Any, name: str) -> int | float:
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        try:
            if kind is int and (isinstance(value, numbers.Integral) or str(value).isdecimal()):
                return int(str(value))
            number = float(value)
            if number.is_integer() if kind is int else not math.isnan(number):
                return kind(number)
        except (ValueError, OverflowError):
            pass
    raise _wrong(name, _NOUNS[kind], value)


def _dotted_keys(section: type) -> Iterable[str]:
    for key, kind in typing.get_type_hints(section).items():
        yield key
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from (f"{key}.{inner}" for inner in _dotted_keys(kind))


def _wrong(name: str, wanted: str, value: Any) -> MambaError:
    return MambaError(f"{name!r} must be {wanted}, not {reprlib.repr(value)}")
