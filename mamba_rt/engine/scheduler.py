"""Decides which requests run: continuous batching over a fixed memory. It sees no text and no tensors."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.engine.passes import Reading
from mamba_rt.engine.prefixes import Keys, PrefixCache, Snapshot, page_keys
from mamba_rt.engine.request import Request


@dataclass(eq=False, kw_only=True)
class Running(Reading):
    """A request while it has a slot. It is read, then decoded; `position` counts launches that are still under way."""

    request: Request
    keys: Keys  # of the pages that it reads
    scores: list[Callable[[], Any]] = field(default_factory=list)  # of its prompt's pieces
    void: bool = False  # whether to throw away what is still under way
    misses: int = 0  # of speculation, in a row
    guesses_from: int = 0  # the position at which speculation may try again

    @property
    def decodes(self) -> bool:
        return self.unread <= 0

    @property
    def ahead(self) -> int:
        """The tokens that were launched and have not yet reached the host."""
        return self.position + 1 - self.start - len(self.request.prompt) - len(self.request.output)


class Scheduler:
    """First come, first served. If pages run out, the newest request gives up its own, and is read again later."""

    def __init__(self, prefixes: PrefixCache, sequences: int, shares_prompts: bool) -> None:
        self.prefixes, self.cache, self.sequences = prefixes, prefixes.cache, sequences
        self.shares_prompts = shares_prompts and prefixes.limit > 0
        self.waiting: OrderedDict[Request, Keys | None] = OrderedDict()  # with its keys, once it has been looked at
        self.running: dict[Request, Running] = {}  # the oldest first
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def admit(self) -> list[Running]:
        """Gives slots to as many waiting requests as fit."""
        admitted: list[Running] = []
        leaders = self.reading() if self.waiting else []
        for request in list(itertools.islice(self.waiting, self.sequences - len(self.running))):
            keys = self._keys_of(request)
            found = None if request.wants_scores else self.prefixes.find(keys)
            if not request.wants_scores and _follows(leaders + admitted, keys, found.length if found else 0):
                continue
            if not self._fits(request, found):
                break
            del self.waiting[request]
            admitted.append(self._start(request, keys, found))
        return admitted

    def reading(self) -> list[Running]:
        return [each for each in self.running.values() if not each.decodes]

    def decoding(self) -> list[Running]:
        return [each for each in self.running.values() if each.decodes]

    def note_read(self, running: Running) -> None:
        """After each piece of a prompt."""
        if running.position in running.stops:
            running.stops.remove(running.position)
            self.prefixes.keep(running.keys[: running.position // PAGE], running.slot, running.position)

    def grow(self, batch: list[Running], tokens: int) -> list[Running]:
        """Finds pages for so many more tokens of each, and returns those that were not preempted for it."""
        if not self.cache.layout.grows:
            return batch
        for each in batch:
            while not each.void and not self.prefixes.grow(each.slot, min(each.position + tokens, each.request.end)):
                self.preempt(next(reversed(self.running.values())))
        return [each for each in batch if not each.void]

    def preempt(self, running: Running) -> None:
        """Tokens that are still under way will be drawn again, and come out the same."""
        running.void = True
        self.release(running.request)
        self.add(running.request)
        self.waiting.move_to_end(running.request, last=False)
        self.preemptions += 1

    def release(self, request: Request) -> None:
        """Launches run in order, so a slot may pass to another request while one of them still uses it."""
        self.waiting.pop(request, None)
        if running := self.running.pop(request, None):
            self.cache.free(running.slot)

    def _keys_of(self, request: Request) -> Keys:
        if (keys := self.waiting[request]) is None:
            is_shared = self.shares_prompts and not request.memory
            keys = self.waiting[request] = page_keys(request.ids()[:-1]) if is_shared else ()
        return keys

    def _fits(self, request: Request, found: Snapshot | None) -> bool:
        """Whether there are pages for its prompt, and still one for each running request that has yet to grow."""
        cache = self.cache
        shared = found.slot.pages[: found.length // PAGE] if found else []
        needed = cache.pages_for(_first_tokens(request)) - len(shared)
        if needed + len(self.running) <= cache.free_pages or not cache.layout.grows:
            return True
        growing = sum(len(each.slot.pages) < cache.pages_for(each.request.end) for each in self.running.values())
        held = set(shared).union(*(each.slot.pages for each in self.running.values()))
        return needed + growing <= cache.pages - len(held)

    def _start(self, request: Request, keys: Keys, found: Snapshot | None) -> Running:
        cached = found.length if found else 0
        # A snapshot at the end serves the next turn. One where it parts from a known prompt serves all that do so.
        stops = {PAGE * pages for pages in (len(keys), self.prefixes.known_pages(keys)) if PAGE * pages > cached}
        slot = self.prefixes.restore(request.memory) if request.memory else self.cache.allocate(*found or ())
        self.prefixes.grow(slot, _first_tokens(request))
        if request.cached_tokens is None:
            request.cached_tokens = cached
        scoring = request.wants_scores, request.sampling.top_logprobs
        place = request.ids(), request.start, slot, request.start + cached
        self.running[request] = Running(*place, *scoring, stops, request=request, keys=keys)
        return self.running[request]


def _follows(leaders: list[Running], keys: Keys, cached: int) -> bool:
    """Whether to wait for a request that begins alike and is being read. It then leaves a snapshot where they part."""
    first = cached // PAGE
    if first == len(keys):
        return False
    for leader in leaders:
        if len(leader.keys) > first and leader.keys[first] == keys[first]:
            shared = PAGE * sum(own == its for own, its in zip(keys, leader.keys, strict=False))
            if leader.position < shared:
                leader.stops.add(shared)
                return True
    return False


def _first_tokens(request: Request) -> int:
    """That a request's slot holds after its first step."""
    return min(request.start + len(request.prompt) + len(request.output), request.end)
