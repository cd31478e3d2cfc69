"""Reads a column of times: dates in their usual spellings, or plain numbers."""

import re
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mamba_rt.data.tables.cells import Cells, matching

SECOND = 1_000_000  # dates are held as microseconds since 1970
HOUR, DAY = 3600 * SECOND, 86_400 * SECOND
EPOCH = datetime(1970, 1, 1)
PARTS = (
    r"(?s)^(?P<date>.*?)(?:[ T,]+(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r"[\s\x{202f}]*(?P<half>[AaPp][Mm])?\s*(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)?)?$"
)
# The orders in which a date may have its parts, once every separator is a space.
LAYOUTS = ["%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y %m", "%m %Y"]
LAYOUTS += ["%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %Y", "%Y %b", "%b %y"]
COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?"
ADVICE = "state the format with 'data.time_format' (or --time-format), such as %d/%m/%Y"


class Times(NamedTuple):
    values: np.ndarray  # f64
    are_dates: bool
    in_utc: bool = False


def read(cells: Cells, name: str, stated_format: str | None) -> Times:
    texts = cells.texts(name)
    if (empty := matching(texts, "")).any():
        raise cells.refusal(name, empty, "is empty, but every row needs a time")
    if stated_format:
        texts = _as_iso(cells, name, texts, stated_format)
    elif matching(texts, COMPACT_DATE).all():
        texts = pc.replace_substring_regex(texts, r"^(\d{4})(\d\d)", r"\1 \2 ")
    elif matching(texts, r"-?\d+([.,]\d+)?(e[+-]?\d\d?)?").all():
        return Times(pc.replace_substring(texts, ",", ".").cast(pa.float64()).to_numpy(), are_dates=False)

    parts = pc.extract_regex(texts, PARTS)
    hour, minute, second = (_numbers(parts.field(part)) for part in ("hour", "minute", "second"))
    morning, afternoon = (matching(parts.field("half"), half) for half in ("[Aa].", "[Pp]."))
    hour = np.where(morning, hour % 12, np.where(afternoon, hour % 12 + 12, hour))
    local = _dates(cells, name, parts.field("date")) + np.round((hour * 3600 + minute * 60 + second) * SECOND)
    zoned = ~matching(parts.field("zone"), "")
    if zoned.any() and not zoned.all():
        raise cells.refusal(name, ~zoned, "has no time zone, though other rows have one")
    distinct = np.unique(local)
    if not zoned.any() or (len(distinct) > 1 and np.diff(distinct).min() >= DAY - HOUR):
        return Times(local, are_dates=True)  # whole days follow the local calendar, whatever the zone
    zones, which = _distinct(parts.field("zone"))
    return Times(local - np.array([_offset(zone) for zone in zones])[which], are_dates=True, in_utc=True)


def as_array(times: Times) -> np.ndarray:
    """As datetime64 in the coarsest unit that loses nothing, or as numbers."""
    if not times.are_dates:
        whole = np.all(times.values % 1 == 0) and np.all(np.abs(times.values) < 2**63)
        return times.values.astype(np.int64) if whole else times.values
    exact = np.round(times.values).astype(np.int64).astype("datetime64[us]")
    coarser = (exact.astype(f"datetime64[{unit}]") for unit in ("D", "s", "ms"))
    return next((each for each in coarser if np.array_equal(each, exact)), exact)


def _dates(cells: Cells, name: str, texts: pa.Array) -> np.ndarray:
    """One layout must fit every row. If two do and disagree, as day-first and month-first may, neither is taken."""
    distinct, which = _distinct(texts)
    words = [_plain_words(each) for each in distinct]
    readings = [
        np.array([_parsed(each, layout) for each in words])[which]
        for layout in LAYOUTS
        if not np.isnan(_parsed(words[0], layout))
    ]
    complete = [reading for reading in readings if not np.isnan(reading).any()]
    if not complete:
        unread = min(map(np.isnan, readings), key=np.count_nonzero, default=np.ones(len(which), bool))
        raise cells.refusal(
            name, unread, f"is not a date in a known spelling, or not in that of the first row: {ADVICE}"
        )
    for other in complete[1:]:
        if (differing := other != complete[0]).any():
            raise cells.refusal(name, differing, f"may have the day or the month first: {ADVICE}")
    return complete[0]


def _plain_words(date: str) -> str:
    """`Monday, March 1st, 2024` as `mar 1 2024`, and `2024-Q2` as `2024 4`."""
    date = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", date.lower())
    date = re.sub(r"q([1-4])\b", lambda quarter: f" {3 * int(quarter[1]) - 2}", date)
    return " ".join(word[:3] if word.isalpha() else word for word in re.findall(r"\d+|[^\W\d]+", date))


def _parsed(words: str, layout: str) -> float:
    try:
        return (datetime.strptime(words, layout) - EPOCH) / timedelta(microseconds=1)
    except ValueError:
        return np.nan


def _as_iso(cells: Cells, name: str, texts: pa.Array, stated_format: str) -> pa.Array:
    distinct, which = _distinct(texts)
    converted = []
    for index, each in enumerate(distinct):
        try:
            converted.append(datetime.strptime(each, stated_format).isoformat())
        except (ValueError, re.error):
            raise cells.refusal(name, which == index, f"does not have the format {stated_format!r}") from None
    return pa.array(converted).take(which)


def _distinct(texts: pa.Array) -> tuple[list[str], np.ndarray]:
    """The different texts in the order that they appear in, and which of them each row has."""
    encoded = texts.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _numbers(texts: pa.Array) -> np.ndarray:
    return pc.replace_substring_regex(texts, "^$", "0").cast(pa.float64()).to_numpy()


def _offset(zone: str) -> int:
    if zone in ("Z", "UTC"):
        return 0
    digits = zone[1:].replace(":", "").ljust(4, "0")
    size = int(digits[:2]) * HOUR + int(digits[2:]) * 60 * SECOND
    return -size if zone.startswith("-") else size
