"""Turns an example into the one text that inference would read, and finds which of its tokens are to be learned."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mamba_rt.checkpoint.chat_template import ChatTemplate
from mamba_rt.checkpoint.tokenizer import PIECE, Tokenizer, with_bos
from mamba_rt.data.formats import Completion, Conversation, Ready
from mamba_rt.utils.errors import MambaError

BATCH = 1 << 22  # the most characters that are encoded together, which takes the library's threads and much memory
STAND_IN = "<the reply to find>"
EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the characters to learn
    opens: bool  # with the opening token. A chat template spells that out itself
    ends: bool  # with the end-of-text token


class Marker:
    def __init__(self, tokenizer: Tokenizer, bos: int | None = None) -> None:
        self.tokenizer, self.bos = tokenizer, bos

    def mark(self, example: Completion | Conversation) -> Marked:
        """A conversation is cut off behind its last reply."""
        if isinstance(example, Completion):
            text = example.prompt + example.completion
            spans = [(len(example.prompt), len(text))] if example.completion else []
            return Marked(text, spans, opens=True, ends=True)
        text, spans, closing = self._render(example, example.messages), [], None
        for index, message in enumerate(example.messages):
            if index >= example.first and message["role"] == "assistant" and message.get("weight") != 0:
                start, end = self._reply(example, index, text)
                closing = self._closing.match(text, end)
                spans.append((start, closing.end() if closing else end))
        return Marked(text[: spans[-1][1]] if spans else text, spans, opens=False, ends=not closing)

    def encode(self, examples: Sequence[Marked]) -> list[Ready]:
        """A token is learned if any of its characters is. Encoding the text up to an edge shows where the edge lies."""
        ends = [{len(each.text), *(edge for span in each.spans for edge in span)} for each in examples]
        texts = [each.text[:end] for each, own in zip(examples, ends, strict=True) for end in own]
        are_short = max(map(len, texts), default=0) <= PIECE and sum(map(len, texts)) <= BATCH
        encoded = iter(self.tokenizer.encode_batch(texts) if are_short else map(self.tokenizer.encode, texts))
        return [
            self._ready(each, {end: next(encoded) for end in own}) for each, own in zip(examples, ends, strict=True)
        ]

    def end_of_turn(self) -> int | None:
        """The token with which the template closes a reply, if it has one."""
        marked = self.mark(Conversation(EXCHANGE, 0, None, None))
        return None if marked.ends else int(self.tokenizer.encode(marked.text)[-1])

    def _ready(self, example: Marked, ids_up_to: dict[int, np.ndarray]) -> Ready:
        ids, end_of_text = ids_up_to[len(example.text)], self.tokenizer.end_of_text
        scored = np.zeros(len(ids), bool)
        for start, end in example.spans:
            last = _shared(ids, ids_up_to[end])
            scored[_shared(ids, ids_up_to[start]) : last if last == len(ids_up_to[end]) else last + 1] = True
        if example.ends and end_of_text is not None and end_of_text not in ids[-1:]:
            ids, scored = np.append(ids, end_of_text), np.append(scored, bool(example.spans))
        opened = with_bos(ids, self.bos if example.opens else None)
        return Ready(opened, np.append(False, scored) if len(opened) > len(ids) else scored)

    def _reply(self, example: Conversation, index: int, text: str) -> tuple[int, int]:
        """Where a message lies in the text: in what changes if it is replaced.

        The lengths of shorter conversations would not do, as a template may write a turn otherwise once more follow.
        """
        if example.messages[index].get("tool_calls") and "tool_calls" not in self._template.source(bool(example.tools)):
            raise MambaError(f"the chat template would leave out the 'tool_calls' of message {index}")
        earlier, later = example.messages[:index], example.messages[index + 1 :]
        replaced = self._render(example, [*earlier, {"role": "assistant", "content": STAND_IN}, *later])
        before, found, after = replaced.partition(STAND_IN)
        if not found:
            raise MambaError(f"the chat template leaves out the content of message {index}")
        start = _shared(_characters(text), _characters(before))
        if earlier and text.startswith(prompt := self._render(example, earlier, add_generation_prompt=True)):
            start = len(prompt)
        return start, len(text) - _shared(_characters(text[start:])[::-1], _characters(after)[::-1])

    def _render(self, example: Conversation, messages: list[dict], add_generation_prompt: bool = False) -> str:
        return self._template.render(messages, example.tools, example.variables, add_generation_prompt)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not (template := self.tokenizer.files.chat_template()).sources:
            raise MambaError("the model has no chat template: set data.chat_template=plain, or name a file or a model")
        return template

    @functools.cached_property
    def _closing(self) -> re.Pattern[str]:
        """Any of the tokenizer's added tokens, perhaps after white space."""
        added = [each["content"] for each in self.tokenizer.definition().get("added_tokens") or []]
        choices = [re.escape(text) for text in sorted(added, key=len, reverse=True) if text.strip()]
        return re.compile(rf"\s*(?:{'|'.join(choices) or '(?!)'})")


def _characters(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _shared(ids: np.ndarray, others: np.ndarray) -> int:
    """How many values both begin with."""
    count = min(len(ids), len(others))
    if ids[:count].tobytes() == others[:count].tobytes():  # as is usual, and found faster so
        return count
    return int(np.argmax(ids[:count] != others[:count]))
