"""What blocks remember from pass to pass: named pieces, and their places in a flat row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mamba_rt.backends.interface.runtime import PAGE, Batch, Carry, Result, Tensor, Traits
from mamba_rt.utils.sizes import round_up

ALIGNMENT = 32  # elements; each block's part of a row starts on a cache line
LayerCache = Mapping[str, Carry]  # one block's pieces, by name


@dataclass(frozen=True)
class PerSequence:
    """A recurrent state, in the wide type."""

    size: int


@dataclass(frozen=True)
class Packing:
    """A backend's own form for some of a block's pieces, while they are in a slot of the cache."""

    sizes: Mapping[str, int]  # by piece
    pack: Callable[[LayerCache, LayerCache], None]  # the op (cleared cache, saved); `saved` may be compact
    unpack: Callable[[LayerCache, LayerCache], None]  # the op (saved, cache)


@dataclass(frozen=True)
class Pending:
    """Room, in the wide type, for inputs that inference has not yet added to a recurrent state.

    The op `flush(target, cache, positions)` fills `target` with that state as if they had been added.
    """

    size: int
    flush: Callable[[LayerCache, LayerCache, Tensor], None]
    span: int = PAGE  # they are added at every multiple of so many tokens
    packing: Packing | None = None


@dataclass(frozen=True)
class PerToken:
    """Keys and values. At inference they lie in pages, in the backend's dtype. They come last in a block."""

    size: int


CacheSpec = Mapping[str, PerSequence | Pending | PerToken]


class StateLayout:
    """One sequence's pieces as a row of the wide type, block after block. Saved states have this form.

    A row has room for `capacity` tokens in each `PerToken` piece. A `compact` row has no `Pending` pieces.
    """

    def __init__(self, specs: Sequence[CacheSpec]) -> None:
        self.specs = specs
        self.grows = any(isinstance(piece, PerToken) for spec in specs for piece in spec.values())
        self.pending = [next((each for each in spec.values() if isinstance(each, Pending)), None) for spec in specs]
        self.packings = [pending.packing if pending else None for pending in self.pending]

    def widths(self, capacity: int = 0, compact: bool = False) -> list[int]:
        """Each block's columns."""
        return [round_up(sum(_sizes(spec, capacity, compact)), ALIGNMENT) for spec in self.specs]

    def width(self, capacity: int = 0, compact: bool = False) -> int:
        return sum(self.widths(capacity, compact))

    def slot_width(self) -> int:
        """The columns of a slot of the cache. Without packings, a slot is a row with no room for tokens."""
        return self._slot_columns()[1]

    def split_slots(self, slots: Tensor) -> list[dict[str, Carry]]:
        """Views of each block's pieces, for updating in place."""
        views = [{name: slots[:, columns] for name, columns in block.items()} for block in self._slot_columns()[0]]
        return [{name: Carry(view, view) for name, view in block.items()} for block in views]

    def _slot_columns(self) -> tuple[list[dict[str, slice]], int]:
        blocks: list[dict[str, slice]] = []
        end = 0
        for spec, packing in zip(self.specs, self.packings, strict=True):
            blocks.append({})
            for name, size in zip(spec, _sizes(spec, 0, compact=False), strict=True):
                if packing and name in packing.sizes:
                    end, size = round_up(end, ALIGNMENT), packing.sizes[name]
                blocks[-1][name] = slice(end, end + size)
                end += size
            end = round_up(end, ALIGNMENT)
        return blocks, end

    def token_width(self) -> int:
        """What each token adds to the pages."""
        return sum(piece.size for spec in self.specs for piece in spec.values() if isinstance(piece, PerToken))

    def split(self, rows: Carry, capacity: int = 0, compact: bool = False) -> list[dict[str, Carry]]:
        """Views of each block's pieces."""
        blocks = zip(self.specs, rows.split(*self.widths(capacity, compact)), strict=True)
        return [dict(zip(spec, own.split(*_sizes(spec, capacity, compact)), strict=True)) for spec, own in blocks]


def scan_with_pending(traits: Traits, batch: Batch, cache: LayerCache, scan: Callable[..., Result]) -> Result:
    """Calls the op scan(batch, state, pending) on a block's pieces "ssm" and "pending"."""
    if batch.mode == "train" or (batch.mode == "verify" and not traits.keeps_pending):
        return batch.updating(cache["ssm"], scan)
    return scan(batch, cache["ssm"], cache["pending"].final)


def initial_only(cache: LayerCache) -> LayerCache:
    """For doing a forward pass again, which must not write the final state twice."""
    return {name: Carry(piece.initial) for name, piece in cache.items()}


def _sizes(spec: CacheSpec, capacity: int, compact: bool) -> list[int]:
    counts = {PerSequence: 1, Pending: 0 if compact else 1, PerToken: capacity}
    return [piece.size * counts[type(piece)] for piece in spec.values()]
