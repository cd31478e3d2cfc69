"""Turns the body of a request into token ids and settings. Every field is honoured, harmless or refused."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from mamba_rt.api.arguments import KINDS
from mamba_rt.api.model import Model
from mamba_rt.checkpoint.tokenizer import with_bos
from mamba_rt.engine.request import SamplingParams, TopCount
from mamba_rt.server.fields import REQUIRED, ApiError, Fields
from mamba_rt.server.grammar import Grammar, Vocabulary
from mamba_rt.server.tools import CLOSE, Tools, read_tools, spelled_out
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import parse_json
from mamba_rt.utils.schema import Count, Natural, Rule

MAX_CHOICES = 128  # of a request: its prompts times `n`
MAX_ITEMS = {"stop": 16, "stop_token_ids": 64, "logit_bias": 1024}
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 2_000_000  # in a reply, with the alternatives; each takes hundreds of bytes on its way
COMPLETION_TOKENS = 16  # OpenAI's default

SAME_NAMES = "temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "stop"
HARMLESS = "user", "metadata", "safety_identifier", "service_tier", "prediction"  # and all `prompt_cache_*` hints
IDLE_VALUES = {"store": False, "modalities": ["text"], "suffix": "", "best_of": 1}  # at which a field asks for nothing

Seed = Annotated[int, Rule("from -2**63 to 2**64 - 1", lambda value: -(2**63) <= value < 2**64)]
TopK = Annotated[int, Rule("from -1 to 2147483647", lambda value: -1 <= value < 2**31)]
TopP = Annotated[float, Rule("from 0 to 1", lambda value: 0 <= value <= 1)]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class Limits(NamedTuple):
    length: int  # tokens in a prompt and its reply
    chat_tokens: int  # of a chat's reply, if the request names no limit
    sequences: int  # running or waiting
    body_bytes: int


class Prompt(NamedTuple):
    ids: np.ndarray
    echo: str = ""  # the text to put before the reply
    hidden: int = 0  # opening tokens that the client did not send


@dataclass
class Order:
    """What one request asks for: `n` choices for each prompt."""

    prompts: list[Prompt]
    params: SamplingParams
    n: int
    stream: bool
    include_usage: bool
    grammar: Grammar | None = None
    tools: Tools = field(default_factory=Tools)

    def sequences(self) -> Iterator[tuple[Prompt, SamplingParams]]:
        seed = self.params.seed
        for prompt in self.prompts:
            for index in range(self.n):
                yield prompt, dataclasses.replace(self.params, seed=None if seed is None else (seed + index) % 2**64)


class OrderReader:
    """Any thread may use it."""

    def __init__(self, model: Model, name: str, limits: Limits) -> None:
        self.model, self.name, self.limits = model, name, limits
        self._inference, self._stop_ids = model._inference, tuple(model.stop_ids)
        self._template = self._inference.tokenizer.files.chat_template()
        self.vocabulary = Vocabulary(self._inference.tokenizer, model.vocab_size, self._stop_ids)
        with contextlib.suppress(MambaError):  # only the requests that need it are refused
            _ = self.vocabulary.table

    def chat(self, body: bytes) -> Order:
        fields = self._fields(body)
        messages = [_message(each) for each in fields.sections("messages")]
        if not messages:
            raise fields.error("messages", "must have at least one message")
        tools, variables = read_tools(fields), fields.take("chat_template_kwargs", dict)
        if "tools" not in self._template.source(with_tools=bool(tools.declared)):
            messages = spelled_out(messages, tools)
        text = self._template.render(messages, tools.declared or None, variables)
        prompt = Prompt(self._inference.ids(text, "the conversation"))  # a template spells out any opening token

        usual = max(1, min(self.limits.chat_tokens, self.limits.length - len(prompt.ids)))
        new_tokens = fields.take("max_completion_tokens", Count, fields.take("max_tokens", Count, usual))
        logprobs, top = fields.take("logprobs", bool, False), fields.take("top_logprobs", TopCount, 0)
        if top and not logprobs:
            raise fields.error("top_logprobs", "needs 'logprobs' to be true")
        return self._order(fields, [prompt], SamplingParams(new_tokens, logprobs=logprobs, top_logprobs=top), tools)

    def completion(self, body: bytes) -> Order:
        fields = self._fields(body)
        given, echo = fields.take("prompt", object, REQUIRED), fields.take("echo", bool, False)
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        if is_batch and len(given) > MAX_CHOICES:
            raise fields.error("prompt", f"may have up to {MAX_CHOICES} prompts")
        prompts = [self._prompt(each, echo) for each in (given if is_batch else [given])]
        if fields.left.get("best_of") == fields.left.get("n"):
            fields.take("best_of", Count)
        new_tokens, top = fields.take("max_tokens", Natural, COMPLETION_TOKENS), fields.take("logprobs", TopCount)
        logprobs = top is not None
        params = SamplingParams(new_tokens, logprobs=logprobs, top_logprobs=top or 0, prompt_logprobs=echo and logprobs)
        return self._order(fields, prompts, params, Tools())

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"there is no model {name[:100]!r}: this server has {self.name!r}"
            raise ApiError(message, "model", 404, "model_not_found")

    def _fields(self, body: bytes) -> Fields:
        try:
            fields = Fields(parse_json(body))
        except MambaError as error:
            raise ApiError(f"the body is {error!s:.200}") from None
        self.check_name(fields.take("model", str, self.name))
        for key, value in list(fields.left.items()):
            if key in HARMLESS or key.startswith("prompt_cache_") or IDLE_VALUES.get(key) == value:
                del fields.left[key]
        return fields

    def _prompt(self, given: Any, echo: bool) -> Prompt:
        if not isinstance(given, str):
            ids = self._inference.ids(given, "'prompt'")
            return Prompt(ids, self.model.decode(ids[: self.limits.length]) if echo else "")
        own = self._inference.tokenizer.encode(given)
        ids = self._inference.ids(with_bos(own, self._inference.bos), "'prompt'")
        return Prompt(ids, given if echo else "", hidden=len(ids) - len(own))

    def _order(self, fields: Fields, prompts: list[Prompt], params: SamplingParams, tools: Tools) -> Order:
        """Reads the fields that both kinds of request have."""
        n = fields.take("n", Count, 1)
        self._check_size(prompts, n, params)
        stream, options = fields.take("stream", bool, False), fields.section("stream_options")
        include_usage = options.take("include_usage", bool, False)
        options.take("include_obfuscation", bool)
        options.refuse_the_rest()

        grammar = self.vocabulary.grammar(_schema(fields.section("response_format")), tools)
        ignore_eos = fields.take("ignore_eos", bool, False)
        if ignore_eos and grammar:
            raise fields.error("ignore_eos", "does not go with a schema")
        ends = self.vocabulary.end_ids if grammar else self._stop_ids
        params = _with_sampling(fields, params, () if ignore_eos else ends)
        if tools.callable and not tools.parallel and not grammar:
            params = dataclasses.replace(params, stop=(*params.stop, CLOSE))
        if params.logprobs:
            _ = self.vocabulary.table
        fields.refuse_the_rest()
        return Order(prompts, params, n, stream, include_usage, grammar, tools)

    def _check_size(self, prompts: list[Prompt], n: int, params: SamplingParams) -> None:
        if n * len(prompts) > (most := min(MAX_CHOICES, self.limits.sequences)):
            raise ApiError(f"'n' times the number of prompts may be up to {most}", "n")
        longest, limit = max(len(each.ids) for each in prompts), self.limits.length
        if longest + params.max_new_tokens > limit:
            sizes = f"a prompt of {longest:,} tokens and a reply of {params.max_new_tokens:,}"
            raise ApiError(f"{sizes} exceed the maximum context length of {limit:,}", code="context_length_exceeded")
        scored = sum(params.max_new_tokens + (len(each.ids) if params.prompt_logprobs else 0) for each in prompts)
        if params.logprobs and (count := n * scored * (1 + params.top_logprobs)) > MAX_LOGPROBS:
            raise ApiError(f"a reply may have up to {MAX_LOGPROBS:,} log-probabilities, not {count:,}", "logprobs")


def _with_sampling(fields: Fields, params: SamplingParams, ends: tuple[int, ...]) -> SamplingParams:
    for key, most in MAX_ITEMS.items():
        if isinstance(fields.left.get(key), list | dict) and len(fields.left[key]) > most:
            raise fields.error(key, f"may have up to {most:,} items")
    settings = {name: fields.take(name, KINDS[name]) for name in SAME_NAMES if name in fields.left}
    if any(len(stop) > MAX_STOP_LENGTH for stop in settings.get("stop", ())):
        raise fields.error("stop", f"may have up to {MAX_STOP_LENGTH} characters in each string")
    return dataclasses.replace(
        params,
        **settings,
        top_k=max(0, fields.take("top_k", TopK, 0)),  # clients of other servers turn it off with -1
        top_p=fields.take("top_p", TopP, 1.0) or 1e-30,
        seed=fields.take("seed", Seed),
        stop_ids=(*ends, *fields.take("stop_token_ids", KINDS["stop_ids"], ())),
    )


def _schema(response_format: Fields) -> dict[str, Any] | None:
    kind = response_format.take("type", Literal["text", "json_object", "json_schema"], "text")
    schema = {"type": "object"} if kind == "json_object" else None
    if kind == "json_schema":
        schema = response_format.section("json_schema").take("schema", dict, REQUIRED)
    response_format.refuse_the_rest()
    return schema


def _message(message: Fields) -> dict[str, Any]:
    """As templates expect it. Other fields, such as `name`, go to the template as they are."""
    role = message.take("role", Role, REQUIRED)
    if isinstance(message.left.get("content"), list):
        content = "".join(map(_text, message.sections("content")))
    else:
        content = message.take("content", str, "" if role == "assistant" else REQUIRED)
    calls = [_earlier_call(each) for each in message.sections("tool_calls")]
    own = {"role": "system" if role == "developer" else role, "content": content}
    return message.left | own | ({"tool_calls": calls} if calls else {})


def _text(part: Fields) -> str:
    part.take("type", Literal["text"], REQUIRED)
    return part.take("text", str, REQUIRED)


def _earlier_call(call: Fields) -> dict[str, Any]:
    """The API has the arguments as text, and templates as an object."""
    function = call.section("function")
    name, arguments = function.take("name", str, REQUIRED), function.take("arguments", str) or "{}"
    try:
        return call.left | {"function": {"name": name, "arguments": json.loads(arguments)}}
    except ValueError:
        raise function.error("arguments", "must be JSON") from None
