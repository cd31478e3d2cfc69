"""Turns the engine's outputs into OpenAI's objects. A whole reply is made as one chunk of all its outputs would be."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from mamba_rt.engine.output import Alternatives, Output
from mamba_rt.server.grammar import Vocabulary
from mamba_rt.server.orders import Order
from mamba_rt.server.tools import CallReader

Json = dict[str, Any]
News = Mapping[int, Sequence[Output]]  # by the index of the choice
LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Scored(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: Alternatives


class Reply:
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, order: Order, model: str, vocabulary: Vocabulary) -> None:
        self.order, self.vocabulary = order, vocabulary
        self._header = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._cached_tokens = self._new_tokens = 0

    def whole(self, news: News) -> Json:
        choices = [self._counted(index, news[index]) for index in sorted(news)]
        return {**self._header, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def chunks(self, news: News) -> Iterator[Json]:
        usage = {"usage": None} if self.order.include_usage else {}
        for index, outputs in news.items():
            yield {**self._header, "object": self.chunk_kind, "choices": [self._counted(index, outputs)], **usage}

    def usage_chunk(self) -> Json:
        return {**self._header, "object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def choice(self, index: int, outputs: Sequence[Output], is_first: bool) -> Json:
        raise NotImplementedError

    def spelling(self, token: int) -> str:
        """OpenAI spells a token that is only a part of a character by its bytes."""
        data = self.vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _counted(self, index: int, outputs: Sequence[Output]) -> Json:
        is_first = index not in self._begun
        self._begun.add(index)
        if is_first and index % self.order.n == 0:  # a prompt counts once
            self._cached_tokens += outputs[0].cached_tokens
        self._new_tokens += sum(len(each.ids) for each in outputs)
        return {"index": index, **self.choice(index, outputs, is_first)}

    def _usage(self) -> Json:
        prompt_tokens = sum(len(each.ids) for each in self.order.prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, order: Order, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(order, model, vocabulary)
        self._readers = [CallReader(order.tools.callable) for _ in range(order.n)]

    def choice(self, index: int, outputs: Sequence[Output], is_first: bool) -> Json:
        order, text, finish = self.order, _text(outputs), outputs[-1].finish
        text, calls = self._readers[index].read(text, last=bool(finish)) if order.tools.callable else (text, [])
        message: Json = {"role": "assistant", "content": text} if is_first else {"content": text}
        if calls:
            numbered = [{"index": place, **call} for place, call in enumerate(calls)]
            message |= {"content": text or None, "tool_calls": numbered if order.stream else calls}
        return {
            "delta" if order.stream else "message": message,
            "logprobs": {"content": list(map(self._entry, _scored(outputs)))} if order.params.logprobs else None,
            "finish_reason": "tool_calls" if calls and finish == "stop" else finish,
        }

    def _entry(self, scored: Scored) -> Json:
        def described(token: int, logprob: Any) -> Json:
            data = list(self.vocabulary.bytes_of(token))
            return {"token": self.spelling(token), "logprob": max(logprob, LEAST_LOGPROB), "bytes": data}

        top = [described(*pair) for pair in scored.top.items()]
        return {**described(scored.token, scored.logprob), "top_logprobs": top}


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, order: Order, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(order, model, vocabulary)
        self._offsets: dict[int, _Offsets] = {}

    def choice(self, index: int, outputs: Sequence[Output], is_first: bool) -> Json:
        prompt, first, logprobs = self.order.prompts[index // self.order.n], outputs[0], None
        if self.order.params.logprobs:
            scored = _scored(outputs)
            if first.prompt_logprobs is not None:
                tops = first.prompt_top_logprobs or [{}] * len(first.prompt_logprobs)
                ids = prompt.ids.tolist()
                echoed = [Scored(ids[0], None, {}), *map(Scored, ids[1:], first.prompt_logprobs, tops)]
                scored = echoed[prompt.hidden :] + scored
            if is_first:
                unsaid = prompt.ids[: prompt.hidden] if self.order.params.prompt_logprobs else prompt.ids
                self._offsets[index] = _Offsets(self.vocabulary.tokenizer.decoder(unsaid))
            logprobs = self._logprobs(scored, self._offsets[index])
        text = (prompt.echo if is_first else "") + _text(outputs)
        return {"text": text, "logprobs": logprobs, "finish_reason": outputs[-1].finish}

    def _logprobs(self, scored: Sequence[Scored], offsets: "_Offsets") -> Json:
        def likeliest(each: Scored) -> Json | None:
            if each.logprob is None:
                return None
            pairs = (each.top | {each.token: each.logprob}).items()
            return {self.spelling(token): max(logprob, LEAST_LOGPROB) for token, logprob in pairs}

        return {
            "tokens": [self.spelling(each.token) for each in scored],
            "token_logprobs": [each.logprob for each in scored],
            "top_logprobs": list(map(likeliest, scored)),
            "text_offset": [offsets.of_next(each.token) for each in scored],
        }


class _Offsets:
    """Counts the characters before each token of a choice."""

    def __init__(self, decode: Callable[[int], str]) -> None:
        self._decode, self._length = decode, 0

    def of_next(self, token: int) -> int:
        offset = self._length
        self._length += len(self._decode(token))
        return offset


def _text(outputs: Sequence[Output]) -> str:
    return "".join(each.text or "" for each in outputs)


def _scored(outputs: Sequence[Output]) -> list[Scored]:
    scored: list[Scored] = []
    for each in outputs:
        scored += map(Scored, each.ids, each.logprobs or [], each.top_logprobs or [{}] * len(each.ids))
    return scored
