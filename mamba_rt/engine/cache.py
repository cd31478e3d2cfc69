"""What inference remembers on the device: slots for recurrent states, and pages for keys and values."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import PAGE, Carry, Tensor
from mamba_rt.engine.state import SequenceState
from mamba_rt.nn.cache import LayerCache, PerToken, StateLayout
from mamba_rt.utils.sizes import ceil_div


@dataclass(eq=False)
class Slot:
    """One sequence's place. Page i holds its tokens from PAGE * i on, at the same index in every block's pool."""

    index: int
    pages: list[int] = field(default_factory=list)


class Cache:
    """`layers` is what the blocks see. A free slot or page may hold anything."""

    def __init__(self, ops: Backend, layout: StateLayout, slots: int, pages: int) -> None:
        self.ops, self.layout, self.pages = ops, layout, pages
        self.states = ops.zeros((slots, layout.slot_width()), ops.wide)
        self.layers = layout.split_slots(self.states)
        self._pools: dict[tuple[int, str], Tensor] = {}  # by block and piece
        for block, spec in enumerate(layout.specs):
            for name, piece in spec.items():
                if isinstance(piece, PerToken):
                    pool = self._pools[block, name] = ops.zeros((pages * PAGE, piece.size), ops.dtype)
                    self.layers[block][name] = Carry(pool, pool)
        # Heaps, which keep neighbours together.
        self._free_slots, self._free_pages = list(range(slots)), list(range(pages))
        self._page_users = [0] * pages
        self._conversions: dict[tuple[int, bool], Callable[[], None]] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free_pages)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, PAGE) if self._pools else 0

    def allocate(self, prefix: Slot | None = None, length: int = 0) -> Slot:
        """A slot that goes on from the `length` tokens of `prefix`, if given. Full pages are shared, and not copied."""
        slot = Slot(heapq.heappop(self._free_slots))
        if prefix:
            if self.states.size:
                self.ops.copy(self.states[slot.index], self.states[prefix.index])
            slot.pages = prefix.pages[: length // PAGE]
            for page in slot.pages:
                self._page_users[page] += 1
            self.grow(slot, length)
            if length % PAGE:
                for pool in self._pools.values():
                    self.ops.copy(pool[_rows(slot.pages[-1])], pool[_rows(prefix.pages[length // PAGE])])
        return slot

    def grow(self, slot: Slot, tokens: int) -> None:
        """Makes room for so many tokens in all."""
        while len(slot.pages) < self.pages_for(tokens):
            slot.pages.append(heapq.heappop(self._free_pages))
            self._page_users[slot.pages[-1]] = 1

    def free(self, slot: Slot) -> None:
        heapq.heappush(self._free_slots, slot.index)
        for page in slot.pages:
            self._page_users[page] -= 1
            if not self._page_users[page]:
                heapq.heappush(self._free_pages, page)

    def load(self, state: SequenceState) -> Slot:
        slot = self.allocate()
        self.grow(slot, state.length)
        room = len(slot.pages) * PAGE
        flat, own = state.row(self.layout.widths(room)), np.zeros(self.layout.width(), self.ops.wide)
        for key, saved, place in self._pairs(flat, room, own):
            if key not in self._pools:
                place[...] = saved
                continue
            tokens = saved.reshape(room, self._pools[key].shape[1])
            for among_tokens, in_pool in _page_runs(slot):
                self.ops.write(self._pools[key][in_pool], tokens[among_tokens])
        self.write_row(slot.index, own)
        return slot

    def export(self, slot: Slot, length: int) -> SequenceState:
        widths = self.layout.widths(length)
        flat = own = self.read_row(slot.index)
        if self._pools:
            flat = np.zeros(sum(widths), self.ops.wide)
            for key, saved, place in self._pairs(flat, length, own):
                if key in self._pools:
                    fetched = [self.ops.fetch(self._pools[key][in_pool]) for _, in_pool in _page_runs(slot)]
                    place = np.concatenate([each() for each in fetched])[:length]
                saved[...] = place.reshape(saved.shape)
        return SequenceState.from_row(length, flat, widths)

    def write_row(self, slot: int, row: np.ndarray) -> None:
        """Fills a slot from a row as it is saved, but for its tokens' pieces."""
        if not any(self.layout.packings):
            return self.ops.write(self.states[slot], row)
        self.ops.write(self.saved_row, row)
        self.ops.clear(self.states[slot])
        self._conversion(slot, packs=True)()

    def read_row(self, slot: int) -> np.ndarray:
        if not any(self.layout.packings):
            return self.ops.read(self.states[slot])
        self.ops.clear(self.saved_row)
        self._conversion(slot, packs=False)()
        return self.ops.read(self.saved_row[0])

    @functools.cached_property
    def saved_row(self) -> Tensor:
        """Where a state stays on its way between the host and a packed slot."""
        return self.ops.zeros((1, self.layout.width()), self.ops.wide)

    def to_rows(self, rows: Tensor, capacity: int, positions: Tensor) -> None:
        """An op that fills compact rows from all slots, each of which has an equal run of the pages."""
        targets = self.layout.split(Carry(rows, rows), capacity, compact=True)
        for flat, cached in self._plain_pieces(targets, self.layers):
            self.ops.convert(flat, cached)
        for pending, target, layer in zip(self.layout.pending, targets, self.layers, strict=True):
            if pending:
                pending.flush(target, layer, positions)

    def from_rows(self, rows: Tensor, capacity: int) -> None:
        """The other way. `states` must hold zeros."""
        self._pack(self.layers, self.layout.split(Carry(rows, rows), capacity, compact=True))

    def _conversion(self, slot: int, packs: bool) -> Callable[[], None]:
        """The program from `saved_row` to a slot, or back."""
        if (slot, packs) not in self._conversions:
            saved = self.layout.split(Carry(self.saved_row, self.saved_row))
            layers = self.layout.split_slots(self.states[slot : slot + 1])
            function = functools.partial(self._pack if packs else self._unpack, layers, saved)
            self._conversions[slot, packs] = self.ops.compile(function)
        return self._conversions[slot, packs]

    def _pack(self, layers: Sequence[LayerCache], saved: Sequence[LayerCache]) -> None:
        for flat, cached in self._plain_pieces(saved, layers):
            self.ops.convert(cached, flat)
        for packing, layer, source in zip(self.layout.packings, layers, saved, strict=True):
            if packing:
                packing.pack(layer, source)

    def _unpack(self, layers: Sequence[LayerCache], saved: Sequence[LayerCache]) -> None:
        for flat, cached in self._plain_pieces(saved, layers):
            self.ops.convert(flat, cached)
        for packing, layer, target in zip(self.layout.packings, layers, saved, strict=True):
            if packing:
                packing.unpack(target, layer)

    def _pairs(
        self, flat: np.ndarray, capacity: int, own: np.ndarray
    ) -> Iterator[tuple[tuple[int, str], Tensor, Tensor]]:
        """Each piece's key, and its views in a saved row and in a slot's row."""
        sides = self.layout.split(Carry(flat[None]), capacity), self.layout.split(Carry(own[None]))
        for block, (saved, places) in enumerate(zip(*sides, strict=True)):
            for name in saved:
                yield (block, name), saved[name].initial, places[name].initial

    def _plain_pieces(
        self, saved: Sequence[LayerCache], layers: Sequence[LayerCache]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece that is saved and is not packed: its view in the rows, and in the cache."""
        for block, (pieces, layer, packing) in enumerate(zip(saved, layers, self.layout.packings, strict=True)):
            for name, piece in pieces.items():
                (slots, width), cached = piece.final.shape, layer[name].final
                if not width or (packing and name in packing.sizes):
                    continue
                if (block, name) in self._pools:
                    cached = cached.reshape(slots, cached.size // slots)[:, :width]
                yield piece.final, cached


def _rows(page: int, count: int = 1) -> slice:
    return slice(page * PAGE, (page + count) * PAGE)


def _page_runs(slot: Slot) -> Iterator[tuple[slice, slice]]:
    """The rows of each run of neighbouring pages: among the sequence's tokens, and in a pool."""
    for places, pages in runs(slot.pages):
        count = places.stop - places.start
        yield _rows(places.start, count), _rows(pages.start, count)


def runs(numbers: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Each run of consecutive numbers: where it lies in the list, and the numbers themselves."""
    for offset, run in itertools.groupby(range(len(numbers)), key=lambda place: numbers[place] - place):
        places = list(run)
        yield slice(places[0], places[-1] + 1), slice(places[0] + offset, places[-1] + offset + 1)
