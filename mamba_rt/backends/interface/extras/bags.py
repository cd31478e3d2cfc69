"""Bags of a table's rows, pooled by their sum, mean or maximum. A lookup is a bag of one.

An index is live if it names a row other than the padding, and the others are skipped. Bag b holds the indices from
offsets[b] up to offsets[b + 1], both clamped to those that exist. Backward, an index belongs to the bag that a
bisection of the offsets finds, which is the same one unless they decrease.

The ops take a caller's arrays, so that no backend has to convert a whole table.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

from mamba_rt.backends.interface.eager import Array
from mamba_rt.backends.interface.runtime import Tensor

Mode = Literal["sum", "mean", "max"]
RUN = 64  # A row's gradient adds up its terms in runs of so many, in order, and then the runs' sums, in order.


@dataclass(frozen=True)
class Bagging:
    indices: Tensor
    offsets: Tensor  # None for bags of one
    rows: int  # of the table
    padding: int  # a row, or -1
    mode: Mode

    @property
    def bags(self) -> int:
        return (self.indices if self.offsets is None else self.offsets).size


class BagsOps(Protocol):
    def pool_bags(self, table: Array, bagging: Bagging, winners: bool = False) -> tuple[Tensor, Tensor]:
        """A row for each bag, and if asked, the row that each maximum comes from: the earliest, or -1 if none."""

    def pool_bags_backward(self, d_out: Array, bagging: Bagging, winners: Tensor, into: Array = None) -> Tensor:
        """The table's gradient, or None once it has been added to the array `into`. Only a maximum has `winners`."""
