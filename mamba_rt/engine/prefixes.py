"""The prefix cache: snapshots of sequences, from which others that begin alike go on."""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.engine.cache import Cache, Slot
from mamba_rt.engine.state import SequenceState

Keys = Sequence[Hashable]  # key i names a sequence's first i + 1 pages of tokens


class Snapshot(NamedTuple):
    slot: Slot
    length: int


def page_keys(ids: np.ndarray) -> Keys:
    """The hash is cryptographic, so that no prompt can be made to pass for another."""
    digest, keys = hashlib.sha256(), []
    for page in ids[: len(ids) // PAGE * PAGE].reshape(-1, PAGE):
        digest.update(page.tobytes())
        keys.append(digest.digest())
    return keys


class PrefixCache:
    """Holds up to `limit` snapshots, each a slot with its pages. The one that was used longest ago goes first.

    A snapshot is of whole pages of a prompt, or of a saved state, which is then its own key.
    """

    def __init__(self, cache: Cache, limit: int) -> None:
        self.cache, self.limit = cache, limit
        self._snapshots: OrderedDict[Hashable, tuple[Snapshot, Keys]] = OrderedDict()  # by the last of its keys
        self._through: defaultdict[Hashable, set[Hashable]] = defaultdict(set)  # the snapshots that have a key

    def __len__(self) -> int:
        return len(self._snapshots)

    def known_pages(self, keys: Keys) -> int:
        """How far a sequence agrees with any snapshot."""
        return next((count for count, key in enumerate(keys) if key not in self._through), len(keys))

    def find(self, keys: Keys) -> Snapshot | None:
        """The longest snapshot that a sequence begins with. Without recurrent states, a part of one serves too."""
        known = self.known_pages(keys)
        if known and not self.cache.states.size:
            return Snapshot(self._use(next(iter(self._through[keys[known - 1]]))).slot, known * PAGE)
        return next((self._use(key) for key in reversed(keys[:known]) if key in self._snapshots), None)

    def keep(self, keys: Keys, slot: Slot, length: int) -> None:
        """Takes a snapshot of a slot that has read `length` tokens."""
        lacks_page = length % PAGE and slot.pages and not self.cache.free_pages
        if not self.limit or keys[-1] in self._snapshots or lacks_page:
            return
        if len(self) == self.limit:
            self._evict()
        self._snapshots[keys[-1]] = Snapshot(self.cache.allocate(slot, length), length), keys
        for key in keys:
            self._through[key].add(keys[-1])

    def restore(self, memory: SequenceState) -> Slot:
        """A slot that goes on from a saved state. The state's forks cost one upload between them."""
        self.make_room(self.cache.pages_for(1))
        if memory in self._snapshots:
            return self.cache.allocate(*self._use(memory))
        self.make_room(self.cache.pages_for(memory.length))
        slot = self.cache.load(memory)
        self.keep([memory], slot, memory.length)
        return slot

    def grow(self, slot: Slot, tokens: int) -> bool:
        """`Cache.grow`, if need be at the cost of snapshots. Says whether there were pages enough."""
        if fits := self.make_room(self.cache.pages_for(tokens) - len(slot.pages)):
            self.cache.grow(slot, tokens)
        return fits

    def make_room(self, pages: int) -> bool:
        while self._snapshots and self.cache.free_pages < pages:
            self._evict()
        return self.cache.free_pages >= pages

    def clear(self) -> None:
        while self._snapshots:
            self._evict()

    def _use(self, key: Hashable) -> Snapshot:
        self._snapshots.move_to_end(key)
        return self._snapshots[key][0]

    def _evict(self) -> None:
        last, (snapshot, keys) = self._snapshots.popitem(last=False)
        self.cache.free(snapshot.slot)
        for key in keys:
            self._through[key].remove(last)
            if not self._through[key]:
                del self._through[key]
