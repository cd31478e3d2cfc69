"""Holds a reply to a JSON schema or to calls of tools, through llguidance."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mamba_rt.checkpoint.tokenizer import Tokenizer
from mamba_rt.checkpoint.tokenizer_changes import definition_with
from mamba_rt.server.tools import CLOSE, OPEN, Tools
from mamba_rt.utils.errors import MambaError

# A weak model that may write any white space often writes nothing else. These replace any options in a schema.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar:
    """A constraint for the engine."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self.check()
        return mask

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            raise MambaError(f"the schema cannot be enforced: {self._matcher.get_error().splitlines()[0]:.300}")


class Vocabulary:
    """The bytes of each token."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Sequence[int]) -> None:
        self.tokenizer, self._size, self._spare = tokenizer, size, tokenizer.vocab_size
        # llguidance needs an end-of-text token, so a tokenizer without one gets its next id for that.
        self._ends = [token for token in stop_ids if token < self._spare] or [self._spare]
        self.end_ids = tuple(token for token in self._ends if token < size)  # that a grammar may let the model draw

    @functools.cached_property
    def table(self) -> LLTokenizer:
        definition = definition_with(self.tokenizer, ["<|spare|>"] if self._spare in self._ends else [])
        try:
            return LLTokenizer(json.dumps(definition), max(self._size, self._spare + 1), self._ends)
        except ValueError as error:
            raise MambaError(f"schemas and log-probabilities do not work with this tokenizer: {error!s:.200}") from None

    def bytes_of(self, token: int) -> bytes:
        return self.table.decode_bytes([token])

    def grammar(self, schema: dict[str, Any] | None, tools: Tools) -> Grammar | None:
        """For a reply whose text fits `schema`, if there is one, and whose calls are as `tools` demands."""
        if schema is None and not tools.are_enforced:
            return None
        lark = self._with_calls(schema, tools) if tools.callable else [f"start: {_json(schema)}"]
        limits = LLParserLimits(verbose_errors=False)
        grammar = Grammar(
            LLMatcher(self.table, LLMatcher.grammar_from_lark("\n".join(lark)), log_level=0, limits=limits)
        )
        grammar.allowed()  # some faults show only now
        return grammar

    def _with_calls(self, schema: dict[str, Any] | None, tools: Tools) -> list[str]:
        opening, closing = self._tag(OPEN), self._tag(CLOSE)
        rules = [
            f'calls: call ("\\n" {opening} call)*' if tools.parallel else "calls: call",
            f'call: "\\n" ({" | ".join(f"tool{index}" for index in range(len(tools.callable)))}) "}}\\n" {closing}',
        ]
        for index, (name, parameters) in enumerate(tools.callable.items()):
            start = f'{{"name": "{name}", "arguments": '
            rules += [f"tool{index}: {json.dumps(start)} arguments{index}", f"arguments{index}: {_json(parameters)}"]
        if tools.required:
            return [f"start: {opening} calls", *rules]
        if schema is not None:
            return [f"start: answer | {opening} calls", f"answer: {_json(schema)}", *rules]
        # Text runs up to the first tag. A special token is never part of it.
        lead = f"lead: TEXT {opening}" if opening.startswith("<") else f"lead[lazy]: TEXT {opening}"
        return ["start: TEXT | lead calls", "TEXT: /(.|\\n)*/", lead, *rules]

    def _tag(self, text: str) -> str:
        first, *others = self.tokenizer.encode(text).tolist()
        return f"<[{first}]>" if not others and self.table.is_special_token(first) else json.dumps(text)


def _json(schema: Any) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS})
