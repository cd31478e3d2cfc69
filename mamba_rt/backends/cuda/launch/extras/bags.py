"""Launches for bags. Backward, the indices are sorted by row, so that one thread owns each sum."""

from typing import cast

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.device import Argument
from mamba_rt.backends.cuda.launch.eager import Eager, Strided
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.eager import accum_dtype
from mamba_rt.backends.interface.extras.bags import RUN, Bagging
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import ceil_div, round_up

LOOKUPS = 4  # for each thread
WINDOW = 64  # entries whose runs a thread adds up
DIGIT_BITS, SORT_WARPS, SORT_STEP = (
    9,
    16,
    128,
)  # of kernels/extras/embedding_bag/digits.cuh; a step is the entries that a warp loads
ENTRY = np.dtype(np.int64)  # has the size of one


class Bags(Eager):
    def pool_bags(self, table: Strided, bagging: Bagging, winners: bool = False) -> tuple[Tensor, Tensor | None]:
        rows, (bags, width) = self.matrix(table), (bagging.bags, table.shape[1])
        out = self.unpadded((bags, width), self.dtype)
        if not bagging.offsets:
            arguments, shares = (out, rows, bagging.indices, *_limits(bagging)), (ceil_div(bags, LOOKUPS), width)
            self._by_columns("lookup", shares, *arguments, Id=bagging.indices.dtype, SHARE=LOOKUPS)
            return out, None
        best = self.unpadded((bags, width), np.int32) if winners else None
        inputs = rows, bagging.indices, bagging.offsets, *_limits(bagging)
        self._by_columns("pool_bags", out.shape, out, best, *inputs, **_types(bagging), **_mode(bagging))
        return out, best

    def pool_bags_backward(
        self, d_out: Strided, bagging: Bagging, winners: Tensor | None, into: Strided | None = None
    ) -> Tensor | None:
        count, width = bagging.indices.size if bagging.bags else 0, d_out.shape[-1]
        if into and not self.matrix_view(into):
            raise MambaError("on a GPU, the rows of 'into' must each be contiguous, and follow one another")
        entries, d = self._sorted_entries(bagging, count), self.matrix(d_out)

        windows, stretches = ceil_div(count, WINDOW), count // RUN
        marks, firsts, run_counts = (self.empty((size,), np.int32) for size in (count, windows + 1, stretches + 1))
        arguments = marks, firsts, run_counts, entries, count, bagging.rows
        self.launch("extras/embedding_bag/mark_runs", ceil_div(count, 256), *arguments, T=ENTRY, RUN=RUN, WINDOW=WINDOW)

        weights = self._mean_weights(bagging) if bagging.mode == "mean" else None
        d_table = cast(Tensor, self.matrix(into)) if into else self.blank((bagging.rows, width), self.dtype)
        slots = self.empty((2 * (stretches + 1), width), accum_dtype(self.dtype))
        terms = d, winners, weights, entries, marks, firsts, bagging.rows
        constants = {"Out": d_table.dtype, "ADD": bool(into), **_mode(bagging)}
        self._by_columns("add_entries", (windows, width), d_table, slots, *terms, **constants, RUN=RUN)
        runs = d_table, slots, entries, run_counts
        self.elementwise(
            "extras/embedding_bag/add_runs",
            (stretches, width),
            *runs,
            most=2,
            Wide=slots.dtype,
            T=d_table.dtype,
            RUN=RUN,
        )
        return None if into else d_table

    def _by_columns(self, name: str, shape: tuple[int, ...], *arguments: Argument, **constants: Constant) -> None:
        """For a kernel of kernels/extras/embedding_bag/rows.cuh, whose threads each take up to 16 bytes of a row."""
        most = 16 // self.dtype.itemsize
        self.elementwise(
            f"extras/embedding_bag/{name}", shape, *arguments, most=most, Wide=accum_dtype(self.dtype), **constants
        )

    def _mean_weights(self, bagging: Bagging) -> Tensor:
        weights = self.empty((bagging.bags,), accum_dtype(self.dtype))
        arguments = weights, bagging.indices, bagging.offsets, *_limits(bagging), bagging.bags
        self.launch(
            "extras/embedding_bag/weigh_bags", ceil_div(bagging.bags, 8), *arguments, T=weights.dtype, **_types(bagging)
        )
        return weights

    def _sorted_entries(self, bagging: Bagging, count: int) -> Tensor:
        """Each index's row and bag, stably sorted by row. Those that are not live come last."""
        entries = self.empty((count,), ENTRY)
        arguments = entries, bagging.indices, bagging.offsets, *_limits(bagging), bagging.bags
        self.launch("extras/embedding_bag/list_entries", ceil_div(count, 256), *arguments, T=ENTRY, **_types(bagging))

        # Every block reads all blocks' counts, so there is at most one for each SM.
        share = round_up(ceil_div(max(count, 1), SORT_WARPS * self.device.multiprocessors), SORT_STEP)
        blocks = ceil_div(count, SORT_WARPS * share)
        for shift in range(0, bagging.rows.bit_length(), DIGIT_BITS):
            counts = self.empty((blocks, 1 << DIGIT_BITS), np.int32)
            unsorted, entries = entries, self.empty((count,), ENTRY)
            self.launch("extras/embedding_bag/count_digits", blocks, counts, unsorted, count, share, shift, T=ENTRY)
            self.launch(
                "extras/embedding_bag/sort_by_digit", blocks, entries, counts, unsorted, count, share, shift, T=ENTRY
            )
        return entries


def _limits(bagging: Bagging) -> tuple[int, int, int]:
    return bagging.indices.size, bagging.rows, bagging.padding


def _types(bagging: Bagging) -> dict[str, Constant]:
    return {"Id": bagging.indices.dtype, "Offset": (bagging.offsets or bagging.indices).dtype}


def _mode(bagging: Bagging) -> dict[str, Constant]:
    return {"MEAN": bagging.mode == "mean", "MAX": bagging.mode == "max"}
