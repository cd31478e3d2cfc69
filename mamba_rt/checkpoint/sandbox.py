"""Jinja's sandbox, set up as transformers does for chat templates, with limits on a template's work.

The sandbox keeps a template from files and from Python's internals. It does not keep one from running on, so loops
and calls are counted here, and values are measured where they can grow. Import this module only when it is needed,
since Jinja is optional.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mamba_rt.utils.errors import MambaError

MAX_SOURCE = 1 << 20  # characters of a template
MAX_STEPS = 1 << 21  # turns of loops, and calls
MAX_LENGTH = 1 << 26  # of the output, and of any text or list on the way to it
MAX_BITS = 1 << 12  # of a whole number

_steps: ContextVar[int] = ContextVar("steps")


def render(source: str, variables: dict[str, Any]) -> str:
    if len(source) > MAX_SOURCE:
        raise MambaError(f"the chat template has more than {MAX_SOURCE:,} characters")
    _steps.set(0)
    pieces, length = [], 0
    try:
        for piece in _compiled(source).generate(variables):
            pieces.append(piece)
            length += len(piece)
            _check_length(length)
    except MambaError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise MambaError(f"the chat template is broken at line {error.lineno}: {_one_line(error.message)}") from None
    except Exception as error:  # a template can cause any error that Python's operators can
        raise MambaError(f"the chat template failed: {_one_line(error) or type(error).__name__}") from None
    return "".join(pieces)


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols])
    environment.filters |= {"tojson": _to_json, "counted": _counted, "measured": _measured}
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _filtered(loop.iter, "counted")
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _filtered(assignment.node, "measured")
    tree.set_environment(environment)
    return environment.from_string(tree)


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _step()
        for value in (*args, *kwargs.values()):
            _measured(context, value)
        return _measured(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_BITS:
                raise MambaError(f"the chat template computes a number of more than {MAX_BITS:,} bits")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's own words. Its body renders as if the tags were not there."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@jinja2.pass_context  # which keeps Jinja from calling it while compiling
def _counted(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


@jinja2.pass_context
def _measured(_: Context, value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _step() -> None:
    _steps.set(_steps.get() + 1)
    if _steps.get() > MAX_STEPS:
        raise MambaError(f"the chat template takes more than {MAX_STEPS:,} steps")


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise MambaError(f"the chat template makes more than {MAX_LENGTH:,} characters or items")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own, it escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise MambaError(f"the chat template refuses the conversation: {_one_line(message)}")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _one_line(message: object) -> str:
    return " ".join(str(message).split())[:300]
