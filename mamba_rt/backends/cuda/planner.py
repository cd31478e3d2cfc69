"""Places a program's temporaries in one arena, so that those alive at the same time never overlap."""

from collections.abc import Sequence

import numpy as np

from mamba_rt.backends.cuda.tensor import Buffer
from mamba_rt.utils.sizes import round_up

ALIGNMENT = 256


def plan(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. `uses` lists the buffers that each step touches.

    The largest goes first, to the lowest gap that holds it.
    """
    lives: dict[Buffer, tuple[int, int]] = {}
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            lives[buffer] = lives.get(buffer, (step, step))[0], step
    order = sorted(lives, key=lambda buffer: -buffer.size)
    first, last = np.array([lives[buffer] for buffer in order], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(order)), np.int64)
    for index, buffer in enumerate(order):
        size = round_up(buffer.size, ALIGNMENT)
        rivals = np.flatnonzero((first[:index] <= last[index]) & (last[:index] >= first[index]))
        rivals = rivals[np.argsort(starts[rivals])]
        floors = np.maximum.accumulate(np.append(0, ends[rivals]))
        fits = np.append(starts[rivals] - floors[:-1] >= size, True)
        starts[index] = floors[fits.argmax()]
        ends[index] = starts[index] + size
    return dict(zip(order, starts.tolist(), strict=True)), int(ends.max(initial=0))
