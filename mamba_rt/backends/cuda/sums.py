"""Gathers a program's sums of partial gradients into few launches, since most are too small to fill the GPU.

A sum waits for others until a launch needs its result. Its bits do not change.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from mamba_rt.backends.cuda.compiler import Kernel
from mamba_rt.backends.cuda.device import Launch, Struct, Work
from mamba_rt.backends.cuda.tensor import Tensor

SUMS, SUM_BYTES = 16, 48  # the table of kernels/layers/add_rows.cu
WAITING_BYTES = 24 << 20  # of partial sums, beyond which they would drop out of L2


class Sum(NamedTuple):
    total: Tensor
    parts: Tensor
    rows: int
    width: int
    share: int
    lanes: int


def sums_launch(kernel: Kernel, sums: Sequence[Sum], blocks: Sequence[int]) -> Launch:
    firsts = Struct(tuple(itertools.accumulate(blocks[:-1], initial=0)), SUMS * 4)
    table = Struct((Struct(tuple(map(Struct, sums)), SUMS * SUM_BYTES), firsts))
    return Launch(kernel, sum(blocks), (table,), writes=tuple(each.total for each in sums))


def gather_sums(launches: Sequence[Work]) -> Iterator[Work]:
    waiting: list[Launch] = []

    def released() -> Iterator[Launch]:
        if waiting:
            yield sums_launch(waiting[0].kernel, [_sum(each) for each in waiting], [each.blocks for each in waiting])
        waiting.clear()

    for work in launches:
        if any(_must_follow(work, _sum(each)) for each in waiting):
            yield from released()
        if not (isinstance(work, Launch) and work.name == "add_rows"):
            yield work
            continue
        if waiting and waiting[0].kernel != work.kernel:
            yield from released()
        waiting.append(work)
        if len(waiting) == SUMS or sum(_sum(each).parts.span for each in waiting) >= WAITING_BYTES:
            yield from released()
    yield from released()


def _sum(launch: Launch) -> Sum:
    """Of a launch that has only one."""
    sums = cast(Struct, cast(Struct, launch.arguments[0]).fields[0])
    return cast(Sum, cast(Struct, sums.fields[0]).fields)


def _must_follow(work: Work, earlier: Sum) -> bool:
    return any(map(earlier.total.overlaps, work.tensors())) or any(map(earlier.parts.overlaps, work.written()))
