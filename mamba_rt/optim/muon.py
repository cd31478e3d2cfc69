"""Muon, for the blocks' matrices: momentum whose singular values are all brought near 1."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from mamba_rt.backends.interface.core import Matrices

GROUP_ELEMENTS = 1 << 26  # that are orthogonalised together, which bounds the temporaries
ADAMW_RMS = 0.2  # of a typical AdamW update


def update_scale(shape: tuple[int, int]) -> float:
    """Gives an orthogonal update the size of AdamW's, so that one learning rate and weight decay serve both."""
    return ADAMW_RMS * math.sqrt(max(shape))


def runs(heights: Iterable[int]) -> Iterator[tuple[slice, int]]:
    """Of matrices that lie one above the other: the rows and the count of each run of equal ones."""
    first = 0
    for height, equal in itertools.groupby(heights):
        count = len(list(equal))
        yield slice(first, first + count * height), count
        first += count * height


def groups(matrices: Iterable[Matrices]) -> Iterator[list[Matrices]]:
    """Each has matrices of one shape."""
    by_shape: defaultdict[tuple[int, int], list[Matrices]] = defaultdict(list)
    for each in matrices:
        by_shape[each.shape].append(each)
    for alike in by_shape.values():
        size = max(1, GROUP_ELEMENTS // math.prod(alike[0].master.shape))
        yield from (alike[first : first + size] for first in range(0, len(alike), size))
