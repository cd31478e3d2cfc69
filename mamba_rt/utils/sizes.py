"""Rounding sizes."""

from typing import TypeVar

import numpy as np

Sizes = TypeVar("Sizes", int, np.ndarray)


def ceil_div(a: Sizes, b: int) -> Sizes:
    return -(-a // b)


def round_up(value: Sizes, multiple: int) -> Sizes:
    return ceil_div(value, multiple) * multiple


def power_of_two(least: int) -> int:
    """The smallest one that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()
