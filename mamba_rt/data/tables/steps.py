"""The time between the rows of a series: finding it, counting in it, and stepping on into the future."""

import numpy as np

from mamba_rt.checkpoint.table_spec import Step
from mamba_rt.data.tables.times import DAY, HOUR, SECOND, Times

COMMON = 0.1  # a gap that is at least this share of all gaps may be the step; where none is, the times are jittered
DURATIONS = {"week": 7 * DAY, "day": DAY, "hour": HOUR, "minute": 60 * SECOND, "second": SECOND}


def find(times: Times, continues: np.ndarray) -> Step:
    """The usual step of sorted times. `continues` is that of `Rows`."""

    def usual_gap(unit: str) -> float:
        gaps = np.round(np.diff(_counted(times.values, unit))[continues], 9)
        sizes, counts = np.unique(gaps[gaps > 0], return_counts=True)
        if not len(sizes):
            return 1.0
        return float(sizes[counts.argmax()] if counts.max() >= COMMON * len(gaps) else np.median(gaps[gaps > 0]))

    if not times.are_dates:
        return Step("number", usual_gap("number"))
    gap, days = usual_gap("microsecond"), _days(times.values)
    months = days.astype("datetime64[M]")
    day_spreads = (np.ptp((days - edge.astype("datetime64[D]")).astype(np.int64)) for edge in (months, months + 1))
    if gap >= 28 * DAY and min(day_spreads) <= 3:  # counted from the month's start or end, and allowing for weekends
        return Step("month", usual_gap("month"))
    if gap == DAY and np.ptp(times.values) >= 14 * DAY and np.is_busday(days).all():
        return Step("weekday", 1)
    return Step("microsecond", gap)


def between(step: Step, times: np.ndarray) -> np.ndarray:
    """The whole number of steps from each time to the next."""
    return np.round(np.diff(_counted(times, step.unit)) / step.size)


def after(step: Step, last: float, count: int) -> np.ndarray:
    """The next `count` times."""
    ahead = np.arange(1, count + 1) * step.size
    if step.unit in ("number", "microsecond"):
        return last + ahead
    [day] = _days(np.array([last]))
    if step.unit == "weekday":
        days = np.busday_offset(day, ahead.astype(np.int64), roll="backward")
    else:
        month = day.astype("datetime64[M]")
        months = month + ahead.astype(np.int64)
        month_ends = (months + 1).astype("datetime64[D]") - 1
        is_month_end = (day + 1).astype("datetime64[M]") != month
        days = month_ends if is_month_end else np.minimum(month_ends, months + (day - month))
    return days.astype(np.int64) * float(DAY) + last % DAY


def usual_season(step: Step) -> int | None:
    """The steps in a day, a week or a year: the first of these that is a whole number of them."""
    periods = {"microsecond": [DAY, 7 * DAY, 364 * DAY], "weekday": [5], "month": [12], "number": []}[step.unit]
    return next((int(period // step.size) for period in periods if period > step.size and not period % step.size), None)


def describe(step: Step) -> str:
    unit, size = step.unit, step.size
    if unit == "number":
        return f"{size:g}"
    if unit == "microsecond":
        name = next((name for name, length in DURATIONS.items() if not size % length), "second")
        return _plural(size / DURATIONS[name], name)
    return _plural(size, unit)


def _plural(count: float, noun: str) -> str:
    return f"{count:g} {noun}" + ("" if count == 1 else "s")


def _counted(times: np.ndarray, unit: str) -> np.ndarray:
    if unit == "month":
        return _days(times).astype("datetime64[M]").astype(np.int64)
    if unit == "weekday":
        return np.busday_count(np.datetime64(0, "D"), _days(times))
    return times


def _days(times: np.ndarray) -> np.ndarray:
    return (times // DAY).astype(np.int64).astype("datetime64[D]")
