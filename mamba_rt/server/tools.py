"""Tools: which of them a reply may call, and the `<tool_call>` form in which it does."""

import contextlib
import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from mamba_rt.server.fields import REQUIRED, Fields
from mamba_rt.utils.schema import Rule

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MAX_TOOLS = 128
NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
NAME = re.compile(r"[\w.-]{1,64}")

Name = Annotated[
    str, Rule("1 to 64 letters, digits, dots, dashes or underscores", lambda name: bool(NAME.fullmatch(name)))
]
Call = dict[str, Any]  # as the API has it


@dataclass(frozen=True)
class Tools:
    declared: list[dict[str, Any]] = field(default_factory=list)  # for the template, as the client sent them
    callable: dict[str, dict[str, Any]] = field(default_factory=dict)  # the schema of the arguments, by name
    required: bool = False
    parallel: bool = True
    are_enforced: bool = False


def read_tools(fields: Fields) -> Tools:
    declared, schemas, strict = fields.left.get("tools", []), {}, False
    for tool in fields.sections("tools"):
        tool.take("type", Literal["function"])
        function = tool.section("function")
        if (name := function.take("name", Name, REQUIRED)) in schemas:
            raise function.error("name", "is that of an earlier tool")
        schemas[name] = {"type": "object"} | (function.take("parameters", dict) or NO_PARAMETERS)
        if schemas[name]["type"] != "object":
            raise function.error("parameters", "must describe an object")
        strict |= function.take("strict", bool, False)
    if len(schemas) > MAX_TOOLS:
        raise fields.error("tools", f"may have up to {MAX_TOOLS} tools")

    parallel = fields.take("parallel_tool_calls", bool, True)
    if isinstance(fields.left.get("tool_choice"), dict):
        choice = fields.section("tool_choice")
        choice.take("type", Literal["function"])
        if (name := choice.section("function").take("name", Name, REQUIRED)) not in schemas:
            raise fields.error("tool_choice", f"names {name!r}, which is not among the 'tools'")
        return Tools(declared, {name: schemas[name]}, required=True, parallel=False, are_enforced=True)
    mode = fields.take("tool_choice", Literal["auto", "none", "required"], "auto")
    if mode == "required" and not schemas:
        raise fields.error("tool_choice", "requires a call, and there are no 'tools'")
    if mode == "none":
        return Tools()
    return Tools(declared, schemas, mode == "required", parallel, are_enforced=strict or mode == "required")


def spelled_out(messages: list[dict[str, Any]], tools: Tools) -> list[dict[str, Any]]:
    """For a template that knows no tools: the system message lists them, and earlier calls become text."""
    plain = []
    for message in messages:
        calls = [_spelled(call["function"]) for call in message.get("tool_calls", [])]
        plain.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    if not tools.declared:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools.declared)
    example = _spelled({"name": "its name", "arguments": {"a parameter": "a value"}})
    notice = f"You may call these functions:\n{listed}\n\nTo call one, write:\n{example}"
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{notice}"}, *plain[1:]]
    return [{"role": "system", "content": notice}, *plain]


class CallReader:
    """Splits a reply into text and calls as it arrives. All from the first tag on waits for the reply's end."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held = names, ""

    def read(self, text: str, last: bool) -> tuple[str, list[Call]]:
        held = self._held + text
        if last:
            return self._split(held)
        if (start := held.find(OPEN)) < 0:
            endings = range(max(0, len(held) - len(OPEN)), len(held) + 1)
            start = next(each for each in endings if OPEN.startswith(held[each:]))
        safe = held[:start].rstrip()
        self._held = held[len(safe) :]
        return safe, []

    def _split(self, rest: str) -> tuple[str, list[Call]]:
        """What is no well-formed call of a known tool stays text."""
        text, calls = "", []
        while OPEN in rest:
            before, _, rest = rest.partition(OPEN)
            if found := self._call(rest.lstrip()):
                calls.append(found[0])
                text, rest = text + before.rstrip(), found[1].lstrip().removeprefix(CLOSE)
            else:
                text += before + OPEN
        return text + (rest.rstrip() if calls else rest), calls

    def _call(self, text: str) -> tuple[Call, str] | None:
        """The call with which `text` begins, and what follows it."""
        with contextlib.suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text)
            match value:
                case {"name": str(name), "arguments": dict(arguments)} if name in self._names:
                    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
                    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}, text[end:]
        return None


def _spelled(function: dict[str, Any]) -> str:
    return f"{OPEN}\n{json.dumps(function, ensure_ascii=False)}\n{CLOSE}"
