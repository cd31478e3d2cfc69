"""The edges of the sparse-graph, local-grid and pyramid memories."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mamba_rt.backends.interface.extras.memories import Edges, Wiring
from mamba_rt.operators.call import Call
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

MAX_EDGES = 2**30  # and cells, and slots, so that a table of them has 32-bit indices
LOCAL_READ, HUB_READ, COARSE_READ, PYRAMID_READS = 0, 1, 2, 3
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (8, 4, 2, 1))

Route = Literal[
    "patch_from_patch", "patch_from_coarse", "patch_from_hub", "coarse_from_coarse", "coarse_from_hub",
    "patch_to_patch", "patch_to_coarse", "patch_to_hub", "coarse_to_coarse", "coarse_to_hub",
]  # fmt: skip


class SplitWiring(NamedTuple):
    """The wiring of each bank of a split pyramid. All three have the same cells."""

    patch: Wiring
    coarse: Wiring
    hub: Wiring


def graph_wiring(sources: Any, targets: Any, *, cells: int, slots: int) -> Wiring:
    """Cell sources[i] reads and writes slot targets[i]. Repeats count again, and an id out of range drops its edge."""
    cells, slots = schema.convert(schema.Count, cells, "cells"), schema.convert(schema.Count, slots, "slots")
    call = Call()
    sources, targets = (_ids(call, name, ids) for name, ids in (("sources", sources), ("targets", targets)))
    _check_size(max(cells, slots, sources.size))
    kept = (sources >= 0) & (sources < cells) & (targets >= 0) & (targets < slots)
    edges = Edges((cells, slots), sources[kept], targets[kept])
    return Wiring(cells, slots, edges, edges)


def grid_wiring(height: int, width: int, *, radius: int = 1, diagonals: bool = True, itself: bool = True) -> Wiring:
    """Cell y * width + x reads its neighbours' slots and writes its own."""
    height, width = schema.convert(schema.Count, height, "height"), schema.convert(schema.Count, width, "width")
    pairs, own = _neighbours(height, width, radius, diagonals, itself), np.arange(cells := height * width)
    return Wiring(cells, cells, Edges((cells, cells), *pairs), Edges((cells, cells), own, own))


def pyramid_wiring(
    height: int,
    width: int,
    *,
    stride: int,
    hubs: int = 1,
    radius: int = 1,
    diagonals: bool = True,
    itself: bool = True,
    coarse_read: Literal["pool", "tile"] = "pool",
) -> Wiring:
    """A grid of patches, then a grid `stride` times coarser, then hubs, which are slots but not cells.

    A cell has three reads: of its neighbours, of the hubs and, if it is a patch, of one coarse slot. It writes its own
    slot, the hubs and, if it is a patch, the coarse slot above it.
    """
    pyramid = _Pyramid(height, width, stride, hubs, radius, diagonals, itself, coarse_read)
    cells, slots, pairs = pyramid.cells, pyramid.slots, pyramid.pairs
    reads = {
        LOCAL_READ: pairs("patch_from_patch", "coarse_from_coarse"),
        HUB_READ: pairs("patch_from_hub", "coarse_from_hub"),
        COARSE_READ: pairs("patch_from_coarse"),
    }
    read_pairs = np.hstack([(cell * PYRAMID_READS + read, slot) for read, (cell, slot) in reads.items()])
    write_pairs = pairs("patch_to_patch", "coarse_to_coarse", "patch_to_coarse", "patch_to_hub", "coarse_to_hub")
    edges = Edges((cells * PYRAMID_READS, slots), *read_pairs), Edges((cells, slots), *write_pairs)
    return Wiring(cells, slots, *edges, PYRAMID_READS, slots - cells, HUB_READ)


def split_pyramid_wiring(
    height: int,
    width: int,
    *,
    stride: int,
    hubs: int = 1,
    radius: int = 1,
    diagonals: bool = True,
    itself: bool = True,
    coarse_read: Literal["pool", "tile"] = "pool",
    without: Sequence[Route] = (),
) -> SplitWiring:
    """The pyramid's patch slots, coarse slots and hubs as three banks, less the reads and writes in `without`."""
    pyramid = _Pyramid(height, width, stride, hubs, radius, diagonals, itself, coarse_read)
    cells, without = pyramid.cells, schema.convert(tuple[Route, ...], without, "without")

    def bank(name: str, first: int, end: int) -> Wiring:
        def edges(ending: str) -> Edges:
            cell, slot = pyramid.pairs(
                *(each for each in pyramid.routes if each.endswith(ending) and each not in without)
            )
            return Edges((cells, end - first), cell, slot - first)

        hubs = end - first if name == "hub" else 0
        return Wiring(cells, end - first, edges(f"from_{name}"), edges(f"to_{name}"), hubs=hubs, weighted_writes=True)

    return SplitWiring(
        bank("patch", 0, pyramid.patches), bank("coarse", pyramid.patches, cells), bank("hub", cells, pyramid.slots)
    )


class _Pyramid:
    """Its five reads and five writes, each as two rows: cells, and slots."""

    def __init__(
        self,
        height: int,
        width: int,
        stride: int,
        hubs: int,
        radius: int,
        diagonals: bool,
        itself: bool,
        coarse_read: str,
    ) -> None:
        sizes = {"height": height, "width": width, "stride": stride, "hubs": hubs}
        height, width, stride, hubs = (schema.convert(schema.Count, size, name) for name, size in sizes.items())
        schema.convert(Literal["pool", "tile"], coarse_read, "coarse_read")
        if height % stride or width % stride:
            raise MambaError(f"'stride' must divide the height and the width, {height} and {width}, and is {stride}")
        rows, cols, patches = height // stride, width // stride, height * width
        cells = patches + rows * cols
        _check_size(cells * (hubs + PYRAMID_READS))

        fine, coarse = (_neighbours(*grid, radius, diagonals, itself) for grid in ((height, width), (rows, cols)))
        _check_size(fine.shape[1] + coarse.shape[1] + patches + cells * hubs)
        y, x = np.divmod(patch := np.arange(patches), width)
        above = np.stack([patch, patches + y // stride * cols + x // stride])
        tiled = np.stack([patch, patches + y % rows * cols + x % cols])
        own, to_hubs = np.tile(np.arange(cells), (2, 1)), np.indices((cells, hubs)) + np.array([[[0]], [[cells]]])
        patch_hubs, coarse_hubs = to_hubs[:, :patches].reshape(2, -1), to_hubs[:, patches:].reshape(2, -1)
        self.patches, self.cells, self.slots = patches, cells, cells + hubs
        self.routes: dict[Route, np.ndarray] = {
            "patch_from_patch": fine,
            "patch_from_coarse": above if coarse_read == "pool" else tiled,
            "patch_from_hub": patch_hubs,
            "coarse_from_coarse": coarse + patches,
            "coarse_from_hub": coarse_hubs,
            "patch_to_patch": own[:, :patches],
            "patch_to_coarse": above,
            "patch_to_hub": patch_hubs,
            "coarse_to_coarse": own[:, patches:],
            "coarse_to_hub": coarse_hubs,
        }

    def pairs(self, *routes: Route) -> np.ndarray:
        return np.hstack([np.empty((2, 0), np.int64), *(self.routes[each] for each in routes)])


def _ids(call: Call, name: str, given: Any) -> np.ndarray:
    ids = call.take(name, given, "edges", INTEGERS, empty=True)
    if call.gpu:
        raise MambaError(f"{name!r} must be on the host")
    return ids.astype(np.int64)


def _neighbours(height: int, width: int, radius: int, diagonals: bool, itself: bool) -> np.ndarray:
    """Two rows: cells, and their neighbours."""
    radius = schema.convert(schema.Natural, radius, "radius")
    diagonals, itself = schema.convert(bool, diagonals, "diagonals"), schema.convert(bool, itself, "itself")
    down, across = min(radius, height - 1), min(radius, width - 1)
    _check_size(height * width * ((2 * down + 1) * (2 * across + 1) if diagonals else 2 * (down + across) + 1))
    dy, dx = np.mgrid[-down : down + 1, -across : across + 1]
    wanted = np.where((dy == 0) & (dx == 0), itself, diagonals | (dy == 0) | (dx == 0))
    y, x = np.divmod(np.arange(height * width)[:, None], width)
    y, x = y + dy[wanted], x + dx[wanted]
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return np.stack([np.nonzero(inside)[0], (y * width + x)[inside]])


def _check_size(count: int) -> None:
    if count >= MAX_EDGES:
        raise MambaError(f"a wiring must have fewer than 2**30 cells, slots and edges, and this one needs {count:,}")
