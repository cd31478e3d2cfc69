"""Checking a call takes the host longer than most kernels run. So a call like an earlier one skips its checks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from mamba_rt import backends
from mamba_rt.operators.call import WATCHED, Call, as_stream
from mamba_rt.utils.errors import MambaError

Given = ParamSpec("Given")
Made = TypeVar("Made")
KEPT = 512
SETTINGS = frozenset({type(None), bool, int, float, str, type})


class _Replay(NamedTuple):
    routine: Any
    sources: list[int]  # for each of its arrays, the place among the caller's
    results: Any  # as the operator nests them, with the routine's numbered


_replays: dict[Any, _Replay] = {}


def replayed(operator: Callable[Given, Made]) -> Callable[Given, Made]:
    """For an operator whose checks see only settings and layouts, unless it returns an array that it was given."""

    @functools.wraps(operator)
    def call(*given: Any, **named: Any) -> Any:
        try:
            stream = as_stream(named.get("stream"))
            arrays: list[Any] = []
            settings = _settings((given, *(each for each in named.items() if each[0] != "stream")), arrays, {})
            gpu, layouts, addresses, _owners = backends.glance(arrays, stream)
        except (TypeError, ValueError, RuntimeError, BufferError, MambaError):
            gpu = None  # the operator will say what is wrong, if anything
        if gpu is None:
            return operator(*given, **named)
        if replay := _replays.get(key := (operator, gpu, settings, layouts)):
            return _nested(replay.results, replay.routine.start([addresses[each] for each in replay.sources], stream))

        calls: list[Call] = []
        watching = WATCHED.set(calls)
        try:
            results = operator(*given, **named)
        finally:
            WATCHED.reset(watching)
        _remember(key, arrays, calls, results)
        return results

    return call


def _settings(given: Any, arrays: list[Any], places: dict[int, int]) -> Any:
    """All but the arrays, which join the list once each. A TypeError for what only the operator can read."""
    found: list[Any] = [type(given)]
    for each in given:
        if (kind := type(each)) in SETTINGS or kind.__name__ == "dtype" or isinstance(each, np.dtype):
            found.append((kind, each))
        elif kind is tuple or kind is list:
            found.append(_settings(each, arrays, places))
        elif kind is np.ndarray or not hasattr(kind, "__dlpack__"):
            raise TypeError
        else:
            found.append(place := places.setdefault(id(each), len(arrays)))
            if place == len(arrays):
                arrays.append(each)
    return tuple(found)


def _remember(key: Any, arrays: list[Any], calls: list[Call], results: Any) -> None:
    """Only a call that ran one routine, on the caller's own arrays, and returned nothing but its results."""
    if len(calls) != 1:
        return
    (call,), places = calls, {id(each): place for place, each in enumerate(arrays)}
    routine, arguments, made = call.ran
    given = {id(view): id(each) for each, view in call.taken}
    try:
        sources = [places[given[id(view)]] for view in routine.arrays(arguments)]
        numbered = _numbered(results, {id(each): number for number, each in enumerate(made)})
    except KeyError:
        return
    if len(_replays) >= KEPT:
        _replays.clear()
    _replays[key] = _Replay(routine, sources, numbered)


def _numbered(results: Any, numbers: dict[int, int]) -> Any:
    if type(results) in (tuple, list):
        return type(results)(_numbered(each, numbers) for each in results)
    return None if results is None else numbers[id(results)]


def _nested(numbered: Any, made: list[Any]) -> Any:
    if type(numbered) is int:
        return made[numbered]
    return numbered and type(numbered)([_nested(each, made) for each in numbered])
