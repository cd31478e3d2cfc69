"""Checks what callers pass, and says in one line what is wrong with it."""

import typing
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mamba_rt.engine.request import SamplingParams
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

KINDS = typing.get_type_hints(SamplingParams, include_extras=True)
DEFAULTS = SamplingParams()
LISTS = "stop", "stop_ids"  # the settings whose one value is a list


def listed(values: Any, name: str) -> Sequence[Any]:
    if isinstance(values, str | bytes | Mapping) or not np.iterable(values):
        raise MambaError(f"{name} must be a list, with a text or a list of token ids for each sequence")
    return list(values)


def samplings(settings: Mapping[str, Any], count: int) -> list[SamplingParams]:
    """Each setting is one value for all `count` prompts, or a list with a value for each."""
    shared, own = {}, {}
    for name, value in settings.items():
        value = _plain(value)
        if isinstance(value, list) and (name not in LISTS or any(isinstance(each, list) for each in value)):
            if len(value) != count:
                raise MambaError(f"{name!r} must be one value, or one for each of {count} prompts, not {len(value)}")
            own[name] = [schema.convert(KINDS[name], each, name) for each in value]
        else:
            shared[name] = _converted(name, value)
    if not own:
        return [SamplingParams(**shared)] * count
    return [SamplingParams(**shared, **{name: values[index] for name, values in own.items()}) for index in range(count)]


def checked(params: Any) -> SamplingParams:
    """A caller's own `SamplingParams`. None gives the defaults."""
    if params is None:
        return DEFAULTS
    if not isinstance(params, SamplingParams):
        raise MambaError(f"'params' must be a SamplingParams, not {type(params).__name__}")
    given = {name: value for name, value in vars(params).items() if value is not getattr(DEFAULTS, name)}
    return SamplingParams(**{name: _converted(name, _plain(value)) for name, value in given.items()})


def _converted(name: str, value: Any) -> Any:
    return schema.convert(KINDS[name], [] if value is None and name in LISTS else value, name)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(each) for each in value] if isinstance(value, list | tuple | range) else value
