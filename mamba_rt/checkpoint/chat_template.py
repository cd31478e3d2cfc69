"""Turns a conversation into the text that a model was trained on, by the checkpoint's Jinja template."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import import_extra

END_OF_MESSAGE = "<end of the message to continue>"


@dataclass(frozen=True)
class ChatTemplate:
    sources: Mapping[str, str]  # by name: `default`, and perhaps `tool_use`
    special_tokens: Mapping[str, str]  # such as `bos_token`, which templates use as variables

    def source(self, with_tools: bool = False) -> str:
        if not self.sources:
            places = "chat_template.jinja, or 'chat_template' in tokenizer_config.json"
            raise MambaError(f"the model has no chat template: its folder needs {places}")
        name = "tool_use" if with_tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise MambaError(f"none of the model's chat templates is named 'default': {', '.join(self.sources):.100}")
        return self.sources[name]

    def render(
        self,
        messages: Any,
        tools: Any = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """By default, the text ends where the assistant's reply begins. `variables` go to the template as they are."""
        _check(messages, tools)
        source = self.source(with_tools=tools is not None)
        own = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        if taken := sorted(own.keys() & (variables or {}).keys()):
            raise MambaError(f"the chat template's variable {taken[0]!r} cannot be set")
        given = {"documents": None, **self.special_tokens, **(variables or {}), **own}
        try:
            plain = json.loads(json.dumps(given))  # so that the template reaches no object of the caller's
        except (TypeError, ValueError, RecursionError) as error:
            raise MambaError(f"a conversation may hold only what JSON can: {error}") from None
        import_extra("jinja2", "hub", "a chat template")
        from mamba_rt.checkpoint import sandbox

        return sandbox.render(source, plain)

    def render_unfinished(self, messages: Any) -> str:
        """The text up to the end of the last message's content, for the model to continue that message."""
        _check(messages, None)
        *earlier, last = messages
        marked = [*earlier, {**last, "content": (last.get("content") or "") + END_OF_MESSAGE}]
        text, found, _ = self.render(marked, add_generation_prompt=False).rpartition(END_OF_MESSAGE)
        if not found:
            raise MambaError("the chat template leaves out the last message, so the model cannot continue it")
        return text


def _check(messages: Any, tools: Any) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise MambaError("a conversation must be a list of at least one message, each with 'role' and 'content'")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise MambaError(f"message {index} must be a mapping with 'role' and 'content'")
        only_calls_tools = message.get("content") is None and message.get("tool_calls")
        if not isinstance(message.get("content"), str) and not only_calls_tools:
            raise MambaError(f"message {index} needs text as its 'content'")
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(each, dict) for each in tools)):
        raise MambaError("'tools' must be a list of JSON schemas")
