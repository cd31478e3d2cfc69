"""Makes threads take turns on one model, whose programs and buffers all of its calls share."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])
Item = TypeVar("Item")


def in_turn(method: Method) -> Method:
    """The method runs while holding its object's `_lock`."""

    @functools.wraps(method)
    def locked(self: Any, *arguments: Any, **options: Any) -> Any:
        with self._lock:
            return method(self, *arguments, **options)

    return cast(Method, locked)


def each_in_turn(items: Iterator[Item], lock: AbstractContextManager[Any]) -> Iterator[Item]:
    """Holds the lock while an item is made, but not while the caller has it, so a slow reader blocks nobody."""
    try:
        while True:
            with lock:
                item = next(items, None)
            if item is None:
                return
            yield item
    finally:
        with lock:
            del items  # a generator that is left early cleans up here
