"""Guesses at the next tokens, for speculative decoding. A wrong guess costs time, and changes no token."""

from collections.abc import Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from mamba_rt.engine.request import Request
from mamba_rt.engine.scheduler import Running

NGRAM_LENGTHS = 8, 3  # the longer match is tried first
ID_BYTES = 4


class Drafter(Protocol):
    def warm(self) -> None:
        """Makes whatever programs it has."""

    def has_guess(self, running: Running) -> bool:
        """Whether it is worth waiting for the tokens that are still under way, to draft after them."""

    def draft(self, batch: Sequence[Running], counts: Sequence[int]) -> list[list[int]]:
        """Up to so many ids to follow each request's output."""


class NgramDrafter:
    """Finds the last few tokens earlier in the prompt or the output, and guesses that the same will follow."""

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Request, bytearray] = WeakKeyDictionary()  # the ids as bytes, for a fast search

    def warm(self) -> None:
        """It has no programs."""

    def has_guess(self, running: Running) -> bool:
        return bool(self.following(running.request, 1))

    def draft(self, batch: Sequence[Running], counts: Sequence[int]) -> list[list[int]]:
        return [self.following(each.request, count) for each, count in zip(batch, counts, strict=True)]

    def following(self, request: Request, count: int) -> list[int]:
        if request not in self._texts:
            self._texts[request] = bytearray(request.prompt.tobytes())
        text = self._texts[request]
        text += np.array(request.output[len(text) // ID_BYTES - len(request.prompt) :], np.int32).tobytes()
        for length in NGRAM_LENGTHS:
            ending = text[-length * ID_BYTES :]
            found = text.rfind(ending, 0, len(text) - ID_BYTES)
            while found > 0 and found % ID_BYTES:  # it starts within an id
                found = text.rfind(ending, 0, found + len(ending) - 1)
            if found >= 0:
                following = np.frombuffer(text[found + len(ending) :][: count * ID_BYTES], np.int32)
                return np.resize(following, count).tolist()  # a match that runs into the end repeats
        return []
