"""Turns one request's tokens into pieces of output, and decides where it ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mamba_rt.checkpoint.tokenizer import Tokenizer
from mamba_rt.engine.request import Request

Finish = Literal["length", "stop"]
Alternatives = dict[int, float]  # the likeliest ids at one position, best first, and their log-probabilities
CONSTRAINT_FAILED = "the constraint failed"
NOT_FINITE = "the model's logits are not finite: its weights are damaged, or overflow in this dtype"


@dataclass(frozen=True, slots=True)
class Piece:
    """The next stretch of one prompt's output."""

    index: int  # of the prompt
    ids: list[int]
    text: str | None  # None if the prompt was ids and has no stop strings
    logprobs: list[float] | None  # one for each id, if asked for
    finish: Finish | None  # set in the prompt's last piece
    stop_id: int | None = None  # the one of `stop_ids` that ended it, which is not among the `ids`
    stop_logprob: float | None = None


@dataclass(slots=True)
class Output:
    """What one step of an engine found for one request. docs/engine.md describes each field."""

    request_id: int
    ids: list[int]
    text: str | None
    logprobs: list[float] | None
    top_logprobs: list[Alternatives] | None
    finish: Finish | Literal["error"] | None
    prompt_tokens: int
    cached_tokens: int
    error: str | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[Alternatives] | None = None
    stop_id: int | None = None
    stop_logprob: float | None = None


class OutputStream:
    """A stop id is left out of the ids. A stop string is left out of the text, and its tokens stay in the ids."""

    def __init__(self, request_id: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.request_id, self.request = request_id, request
        self.text = _Text(tokenizer, request) if tokenizer else None

    def take(self, ids: list[int], logprobs: list[float], top: Sequence[Alternatives] = ()) -> Output:
        """Adds ids to the request's output, up to where it ends."""
        request, how = self.request, self.request.sampling
        room = how.max_new_tokens - len(request.output)
        count, stopped, stop = 0, False, None
        for token, logprob in zip(ids[:room], logprobs, strict=False):
            if not math.isfinite(logprob):
                return self.failure(NOT_FINITE)
            if stopped := token in how.stop_ids:
                stop = token, logprob
                break
            count += 1
            if stopped := self.text is not None and self.text.add(token):
                break
            try:
                if stopped := request.constraint is not None and bool(request.constraint.advance(token)):
                    break
            except Exception as error:  # the caller's code, which may fail in any way
                return self.failure(f"{CONSTRAINT_FAILED}: {error}")
        request.output += ids[:count]
        finish: Finish | None = "stop" if stopped else "length" if count == room else None
        output = Output(
            self.request_id,
            ids[:count],
            self.text.release(last=finish is not None) if self.text else None,
            logprobs[:count] if how.logprobs else None,
            list(top[:count]) if how.top_logprobs else None,
            finish,
            len(request.prompt),
            request.cached_tokens or 0,
        )
        if stop:
            output.stop_id, output.stop_logprob = stop
        return output

    def failure(self, message: str) -> Output:
        output = self.take([], [])
        output.finish, output.error = "error", message
        return output


class _Text:
    """Holds back what may yet turn out to be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self.decode, self.stops = tokenizer.decoder(request.prompt), request.sampling.stop
        self.held, self.cut = "", False

    def add(self, token: int) -> bool:
        """Whether it completes a stop string."""
        self.held += self.decode(token)
        if starts := [self.held.index(stop) for stop in self.stops if stop in self.held]:
            self.held, self.cut = self.held[: min(starts)], True
        return self.cut

    def release(self, last: bool) -> str:
        held = self.held
        if last:
            return held if self.cut else held + self.decode(None)
        doubtful = (start for start in range(len(held)) if any(stop.startswith(held[start:]) for stop in self.stops))
        safe = next(doubtful, len(held)) if self.stops else len(held)
        self.held = held[safe:]
        return held[:safe]
