"""Rounding sizes."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def power_of_two(least: int) -> int:
    """The smallest one that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()
