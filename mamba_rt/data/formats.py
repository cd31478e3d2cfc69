"""What a record means: a text, a prompt with its completion, a conversation, ready ids, or a pair for DPO."""

import ast
import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from mamba_rt.utils.errors import MambaError

Format = Literal["auto", "prompt_completion", "text", "input_ids", "messages", "sharegpt", "alpaca"]
Fields = Mapping[str, Any]
Message = dict[str, Any]

# The fields that tell each format. A record that has those of several is read as the first.
REQUIRED = {
    "prompt_completion": ("prompt", "completion"),
    "text": ("text",),
    "input_ids": ("input_ids",),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "output"),
}
PAIR = "chosen", "rejected"
MASKS = "completion_mask", "assistant_masks"
OPTIONAL = "input", "question", "history", "system", "tools", "chat_template_kwargs", "labels", "attention_mask"
FIELDS = *(name for names in REQUIRED.values() for name in names), *PAIR, *MASKS, *OPTIONAL
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
ROLES |= {"function_call": "assistant", "observation": "tool"}
IGNORED_LABEL = -100


class Completion(NamedTuple):
    prompt: str
    completion: str


class Conversation(NamedTuple):
    messages: list[Message]
    first: int  # the messages before this one are a prompt, whoever speaks in them
    tools: Any
    variables: Any


class Ready(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray


Document = str | Completion | Conversation | Ready


def fitting(fields: Fields) -> list[str]:
    """The formats that a record could have. A table leaves the cells of the others empty."""
    given = {name for name, value in fields.items() if value is not None}
    present = [name for name, needed in REQUIRED.items() if given.issuperset(needed)]
    return [name for name in present if any(fields[each] != "" for each in REQUIRED[name])] or present[:1]


def read(fields: Fields, format: Format = "auto") -> Document:
    found = [name for name in fitting(fields) if format in ("auto", name)]
    if not found and format != "auto":
        raise _missing(fields, " and ".join(map(repr, REQUIRED[format])))
    if not found and all(name in fields for name in PAIR):
        raise MambaError("'chosen' and 'rejected' are for DPO: use the config dpo, or set dpo.beta=0.1")
    if not found:
        others = "'messages', 'conversations', 'instruction' and 'output', or 'input_ids'"
        raise _missing(fields, f"'text', 'prompt' and 'completion', {others}", "; 'data.text' names another field")
    return READERS[found[0]](fields)


def read_field(fields: Fields, name: str) -> Document:
    """A field that the user named holds a text or a conversation."""
    if isinstance(value := _text_or_messages(fields, name), str):
        return value
    return _conversation(fields, [], value)


def read_pair(fields: Fields) -> tuple[Document, Document]:
    """The chosen document and the rejected one."""
    if any(fields.get(name) is None for name in PAIR):
        raise _missing(fields, "'chosen' and 'rejected', since 'dpo.beta' is set")
    chosen, rejected = (_text_or_messages(fields, name) for name in PAIR)
    prompt: str | list[Message] = ""
    if fields.get("prompt"):
        prompt = _text_or_messages(fields, "prompt")
    elif fields.get("conversations"):
        prompt = _messages(fields, "conversations")
    elif fields.get("instruction") or fields.get("question"):
        prompt = _instruction(fields, "instruction" if fields.get("instruction") else "question")
    elif chosen[:1] != rejected[:1]:
        raise _missing(fields, "a 'prompt', unless 'chosen' and 'rejected' both begin with it")
    return _continued(fields, prompt, chosen), _continued(fields, prompt, rejected)


def _continued(fields: Fields, prompt: str | list[Message], completion: str | list[Message]) -> Document:
    if isinstance(completion, str):
        if isinstance(prompt, str):
            return Completion(prompt, completion)
        completion = [{"role": "assistant", "content": completion}]
    if completion[0]["role"] in ("system", "user") and (isinstance(prompt, str) or completion[: len(prompt)] == prompt):
        prompt = []  # the completion repeats it
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    return _conversation(fields, prompt, completion)


def _conversation(fields: Fields, prompt: list[Message], rest: list[Message]) -> Conversation:
    if fields.get("system") and [*prompt, *rest][0]["role"] != "system":
        prompt = [{"role": "system", "content": _text(fields, "system")}, *prompt]
    variables = _structured(fields, "chat_template_kwargs") or None
    if not isinstance(variables, dict | None):
        raise MambaError("'chat_template_kwargs' must be a mapping")
    return Conversation([*prompt, *rest], len(prompt), _without_nulls(_structured(fields, "tools")) or None, variables)


def _alpaca(fields: Fields) -> Conversation:
    reply = {"role": "assistant", "content": _text(fields, "output")}
    return _conversation(fields, [], [*_instruction(fields, "instruction"), reply])


def _instruction(fields: Fields, name: str) -> list[Message]:
    """Any earlier exchanges, and then the request."""
    history = _structured(fields, "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise MambaError("'history' must be a list of pairs, each a request and its reply")
    request = [_text(fields, name), *([_text(fields, "input")] if fields.get("input") else [])]
    texts = [*(text for pair in history for text in pair), "\n\n".join(request)]
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


def _ready(fields: Fields) -> Ready:
    ids = _integers(fields, "input_ids")
    present = [name for name in ("labels", "attention_mask", *MASKS) if fields.get(name) not in (None, "")]
    columns = {name: _integers(fields, name) for name in present}
    for name, values in columns.items():
        if len(values) != len(ids):
            raise MambaError(f"{name!r} has {len(values)} values, but 'input_ids' has {len(ids)}")
    labels, real = columns.get("labels", ids), columns.get("attention_mask", np.ones(len(ids))) != 0
    scored = np.all([labels != IGNORED_LABEL, *(columns[name] != 0 for name in MASKS if name in columns)], axis=0)
    if (labels != ids)[scored & real].any():
        raise MambaError(f"each of 'labels' must be {IGNORED_LABEL} or the id at the same place: do not shift them")
    return Ready(ids[real], scored[real])


READERS: dict[str, Callable[[Fields], Document]] = {
    "prompt_completion": lambda fields: _continued(
        fields, _text_or_messages(fields, "prompt"), _text_or_messages(fields, "completion")
    ),
    "text": lambda fields: _text(fields, "text"),
    "input_ids": _ready,
    "messages": lambda fields: _conversation(fields, [], _messages(fields, "messages")),
    "sharegpt": lambda fields: _conversation(fields, [], _messages(fields, "conversations")),
    "alpaca": _alpaca,
}


def _text(fields: Fields, name: str) -> str:
    if not isinstance(value := fields.get(name), str):
        raise _missing(fields, f"{name!r}, as a string")
    return value


def _integers(fields: Fields, name: str) -> np.ndarray:
    values = _structured(fields, name)
    if not isinstance(values, list) or not all(map(_is_whole, values)):
        raise MambaError(f"{name!r} must be a list of whole numbers")
    return np.array(values, np.int64)


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1 << 31 and value == int(value)


def _text_or_messages(fields: Fields, name: str) -> str | list[Message]:
    value = fields.get(name)
    if isinstance(value, str) and value.startswith("[{"):
        with contextlib.suppress(MambaError):  # then it is a text that only begins like a conversation
            return _messages(fields, name)
    return _messages(fields, name) if isinstance(value, list | dict) else _text(fields, name)


def _messages(fields: Fields, name: str) -> list[Message]:
    value = _structured(fields, name)
    listed = [value] if isinstance(value, dict) else value
    if not isinstance(listed, list) or not listed or not all(isinstance(each, dict) for each in listed):
        raise MambaError(f"{name!r} must be a list of at least one message")
    return [_message(_without_nulls(each)) for each in listed]


def _message(given: Message) -> Message:
    """As chat templates expect it."""
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    if not isinstance(role, str):
        raise MambaError("a message needs 'role' and 'content', or 'from' and 'value'")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise MambaError("a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    role = role.strip().lower()
    message = given | {"role": ROLES.get(role, role), "content": content}
    if isinstance(calls := given.get("tool_calls"), list):
        message |= {"content": content or "", "tool_calls": [_call(each) for each in calls]}
    return message


def _call(call: Any) -> Any:
    """OpenAI's files have the arguments as text, and templates take an object."""
    if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"arguments": _structured(function, "arguments") or {}}}
    return call


def _structured(fields: Fields, name: str) -> Any:
    """A table's cell holds a list as JSON, or as pandas writes it. Neither is run as code."""
    if not isinstance(value := fields.get(name), str) or not value:
        return value
    parsers: list[Callable[[str], Any]] = [json.loads, ast.literal_eval]
    for parse in parsers:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    raise MambaError(f"{name!r} is text that is not valid JSON: {value[:40]!r}")


def _without_nulls(value: Any, depth: int = 16) -> Any:
    """Parquet gives every mapping of a column the keys that any of them has."""
    if isinstance(value, dict) and depth:
        return {key: _without_nulls(item, depth - 1) for key, item in value.items() if item is not None}
    return [_without_nulls(item, depth - 1) for item in value] if isinstance(value, list) and depth else value


def _missing(fields: Fields, wanted: str, advice: str = "") -> MambaError:
    found = f"; this one has {', '.join(map(repr, list(fields)[:8]))}" if fields else ""
    return MambaError(f"a record needs {wanted}{found}{advice}")
