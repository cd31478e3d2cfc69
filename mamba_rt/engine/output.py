"""Turns one request's tokens into pieces of output, and decides where it ends."""

import math
from dataclasses import dataclass
from typing import Literal

from mamba_rt.checkpoint.tokenizer import Tokenizer
from mamba_rt.engine.request import Request
from mamba_rt.utils.errors import MambaError

Finish = Literal["length", "stop"]
NOT_FINITE = "the model's logits are not finite: its weights are damaged, or overflow in this dtype"


@dataclass(frozen=True, slots=True)
class Piece:
    """The next stretch of one prompt's output."""

    index: int  # of the prompt
    ids: list[int]
    text: str | None  # None if the prompt was ids and has no stop strings
    logprobs: list[float] | None  # one for each id, if asked for
    finish: Finish | None  # set in the prompt's last piece


class OutputStream:
    """A stop id is left out of the ids. A stop string is left out of the text, and its tokens stay in the ids."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.index, self.request, self.room = index, request, request.sampling.max_new_tokens
        self.text = _Text(tokenizer, request) if tokenizer else None

    def take(self, ids: list[int], logprobs: list[float]) -> Piece:
        how, count, stopped = self.request.sampling, 0, False
        for token, logprob in zip(ids, logprobs, strict=True):
            if not math.isfinite(logprob):
                raise MambaError(NOT_FINITE)
            if stopped := token in how.stop_ids:
                break
            count += 1
            if stopped := self.text is not None and self.text.add(token):
                break
        self.room -= count
        self.request.finished = stopped or not self.room
        text = self.text.release(last=self.request.finished) if self.text else None
        finish: Finish | None = "stop" if stopped else None if self.room else "length"
        return Piece(self.index, ids[:count], text, logprobs[:count] if how.logprobs else None, finish)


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
