"""Reads columns of numbers, written with a decimal point or a decimal comma. NaN stands for a missing value."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mamba_rt.data.tables.cells import Cells, matching

MISSING = r"(?i:|na|n/a|#n/a|nan|null|none|-|--|\?|\.)"
DECORATION = r"^[$€£¥]\s*|[\s\x{a0}]*[$€£¥%]$"
SPACED_THOUSANDS = r"(\d)[ '\x{a0}\x{202f}\x{2019}](\d\d\d)"
THOUSANDS = {".": ",", ",": "."}  # the separator that goes with each decimal mark
LARGEST = 1e150  # whose square is still finite


def _pattern(decimal: str) -> str:
    whole = rf"\d+|[1-9]\d?\d?(?:[{THOUSANDS[decimal]}]\d\d\d)+"
    return rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"


ANY_NUMBER = f"{_pattern('.')}|{_pattern(',')}"


def is_numeric(cells: Cells, name: str) -> bool:
    """Whether most of a column's values are numbers. Then `read` insists that all of them are."""
    column = cells.column(name)
    if _is_typed(column):
        return column.null_count < len(column)
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return False
    texts = _bare(cells, name).drop_null()
    return 2 * int(matching(texts, ANY_NUMBER).sum()) > len(texts)


def read(cells: Cells, names: Sequence[str], decimal: str | None) -> np.ndarray:
    """As (rows, columns). Unless `decimal` states the mark, it is the one that the values allow."""
    texts = {name: _bare(cells, name) for name in names if not _is_typed(cells.column(name))}
    marks = {name: _possible_marks(cells, name, column, decimal) for name, column in texts.items()}
    certain = {possible for possible in marks.values() if len(possible) == 1}
    values = np.empty((len(cells.table), len(names)))
    for index, name in enumerate(names):
        if name in texts:
            mark = marks[name] if len(marks[name]) == 1 else _likely_mark(cells, name, texts[name], certain)
            column = pc.replace_substring(pc.replace_substring(texts[name], THOUSANDS[mark], ""), mark, ".")
        else:
            column = cells.column(name)
        values[:, index] = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if (huge := np.abs(values[:, index]) > LARGEST).any():
            raise cells.refusal(name, huge, "is infinite or too large; leave the cell empty if it has no value")
    return values


def _is_typed(column: pa.Array) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(is_kind(column.type) for is_kind in kinds)


def _bare(cells: Cells, name: str) -> pa.Array:
    """Without currency signs and spaces between thousands, and null where the value is missing."""
    texts = cells.texts(name)
    texts = pc.if_else(matching(texts, MISSING), None, texts)
    if matching(texts.drop_null(), r"[0-9.,eE+-]+").all():
        return texts
    replacements = {"\u2212": "-", r"^-[$€£¥]": "-", DECORATION: "", "(?i)^true$": "1", "(?i)^false$": "0"}
    for pattern, replacement in replacements.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    for _ in range(2):  # neighbouring groups share a digit, so one pass finds only every second separator
        texts = pc.replace_substring_regex(texts, SPACED_THOUSANDS, r"\1\2")
    return texts


def _possible_marks(cells: Cells, name: str, texts: pa.Array, stated: str | None) -> str:
    """The decimal marks with which every value of the column is a number."""
    fits = {mark: matching(texts.fill_null("0"), _pattern(mark)) for mark in stated or ".,"}
    if possible := "".join(mark for mark in fits if fits[mark].all()):
        return possible
    best = max(fits, key=lambda mark: int(fits[mark].sum()))
    if (neither := ~matching(texts.fill_null("0"), ANY_NUMBER)).any():
        raise cells.refusal(name, neither, "is not a number; leave the cell empty if it has no value")
    raise cells.refusal(name, ~fits[best], f"is not a number with the decimal mark {best!r}")


def _likely_mark(cells: Cells, name: str, texts: pa.Array, certain: set[str]) -> str:
    """For a column that reads both ways, such as one of `1,234`. The table's other columns may settle it."""
    has_mark = {mark: matching(texts.fill_null(""), f".*[{mark}].*") for mark in ".,"}
    if len(certain) == 1:
        return next(iter(certain))
    if not has_mark[","].any() and (cells.delimiter != ";" or not has_mark["."].any()):
        return "."
    advice = "state the decimal mark, as point or comma, with 'data.decimal' (or --decimal)"
    raise cells.refusal(name, has_mark["."] | has_mark[","], f"may have decimals or thousands: {advice}")
