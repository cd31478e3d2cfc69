"""Reading tables: numbers and dates as people write them, order, gaps, and what is refused."""

import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from mamba_rt.utils.errors import MambaError

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

from mamba_rt.data.tables import cells, numbers, rows, steps, times  # noqa: E402

MOMENTS = [datetime(2024, 1, 12, 6) + timedelta(hours=6 * step) for step in range(6)]
SALES = [1234.5, -0.25, np.nan, 7.0, 1_234_567.0, 3.0]
CLEAN = ["1234.5", "-0.25", "", "7", "1234567", "3"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(delimiter=",", spelling="%Y-%m-%d %H:%M", sales=CLEAN, title=""):
    lines = [f"{moment:{spelling}}{delimiter}{value}\n" for moment, value in zip(MOMENTS, sales, strict=True)]
    return f"{title}Date{delimiter}Sales\n{''.join(reversed(lines))}"


def read(text, name="a.csv", **options):
    if text is not None:
        Path(name).write_text(text, encoding="utf-8")
    columns = rows.Columns((), ("sales",), "date", None, **options)
    return rows.read([cells.read(Path(name), ["date", "sales"])], columns)


def assert_clean(found):
    assert times.as_array(found.times).tolist() == MOMENTS
    np.testing.assert_array_equal(found.targets[:, 0], SALES)


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(title="\ufeffSales, by date\n\n"),
        table(";", "%d.%m.%Y %H:%M:%S", ["1.234,5", "-0,25", "NA", "7", "1.234.567", "3,0"], "sep=;\n"),
        table("\t", "%m/%d/%y %I:%M %p", ["$1,234.50", "-$0.25", "#N/A", "7e0", "1,234,567", " 3 "]),
        table("|", "%A, %B %d, %Y %H:%M", ["1 234,5", "\u22120,25", "-", "+7", "1\xa0234\xa0567", "3"]),
        table(", ", "%d-%b-%Y %H:%M"),
        table(",", "%Y/%m/%dT%H:%M:%S.000Z").replace("\n", ",\n") + ",,\n",
    ],
)
def test_every_spelling_gives_the_clean_values_in_order(text):
    assert_clean(read(text))


def test_parquet_gives_the_same():
    parquet.write_table(pyarrow.table({"date": MOMENTS, "sales": pyarrow.array(SALES, from_pandas=True)}), "a.parquet")
    assert_clean(read(None, "a.parquet"))


def test_an_ambiguous_spelling_needs_its_key():
    days, amounts = "date,sales\n01/02/2024,1\n01/03/2024,2\n", 'date,sales\n1,"1,234"\n2,5\n'
    with pytest.raises(MambaError, match=r"line 2: '01/02/2024' .* day or the month first.*data\.time_format"):
        read(days)
    assert times.as_array(read(days, time_format="%d/%m/%Y").times).astype(str).tolist() == ["2024-02-01", "2024-03-01"]
    for text in (amounts, "date;sales\n1;1.234\n"):
        with pytest.raises(MambaError, match=r"line 2: .* decimals or thousands.*data\.decimal"):
            read(text)
    assert [read(amounts, decimal=mark).targets[0, 0] for mark in ("point", "comma")] == [1234, 1.234]


def test_another_column_settles_the_decimal_mark():
    Path("a.csv").write_text("a;b\n1.234;0,5\n")
    assert numbers.read(cells.read(Path("a.csv"), ["a"]), ["a", "b"], None).tolist() == [[1234, 0.5]]


def gridded(*moments):
    found = read("date,sales\n" + "".join(f"{moment},1\n" for moment in moments))
    step = steps.find(found.times, found.continues)
    return rows.with_gaps_filled(found, step), step


WEEKDAYS = [str(day) for day in np.busday_offset("2024-01-01", np.arange(15))]


@pytest.mark.parametrize(
    ("moments", "length", "following", "season"),
    [
        (
            ["2024-01-01 00:00", "2024-01-01 01:00", "2024-01-01 02:00", "2024-01-01 05:00"],
            6,
            "2024-01-01T06:00:00",
            24,
        ),
        (["2024-03-31 01:00+01:00", "2024-03-31 03:00+02:00"], 2, "2024-03-31T02:00:00", 24),
        (["2024-03-30T00:00+01:00", "2024-03-31T00:00+01:00", "2024-04-01T00:00+02:00"], 3, "2024-04-02", 7),
        (["20240227", "20240228"], 2, "2024-02-29", 7),
        (WEEKDAYS, 15, "2024-01-22", 5),
        (["2024-01-07", "2024-01-14"], 2, "2024-01-21", 52),
        (["2023-12-31", "2024-01-31", "2024-02-29"], 3, "2024-03-31", 12),
        (["Nov 2023", "Dec 2023", "Feb 2024"], 4, "2024-03-01", 12),
        (["2023Q3", "2023Q4"], 2, "2024-01-01", 4),
        ([1998, 1999, 2001], 4, "2002", None),
    ],
)
def test_the_step_fills_gaps_and_leads_on(moments, length, following, season):
    found, step = gridded(*moments)
    assert (len(found), np.isnan(found.targets).sum()) == (length, length - len(moments))
    ahead = found.times._replace(values=steps.after(step, found.times.values[-1], 1))
    assert (str(times.as_array(ahead)[0]), steps.usual_season(step)) == (following, season)


@pytest.mark.parametrize(
    ("moments", "message"),
    [
        ([1, 2, 3, 2], "'a.csv', line 3 and line 5 have the same time"),
        ([10, 20, 30, 31, 40], "line 4 and line 5 are less than a step (10) apart"),
        (["2024-01-01", "2024-01-02", "2042-01-04"], "line 4 is 6,577 steps (1 day each) after"),
        (["2024-02-28", "2024-02-30"], "line 3: '2024-02-30' in column 'date' is not a date"),
        (["2024-01-01", "Total"], "line 3: 'Total' in column 'date' is not a date"),
        (["2024-01-01", ""], "line 3: '' in column 'date' is empty"),
        (["2024-01-01 01:00Z", "2024-01-01 02:00"], "has no time zone"),
    ],
)
def test_times_that_cannot_be_right_are_named(moments, message):
    with pytest.raises(MambaError, match=re.escape(message)):
        gridded(*moments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("date,sales\n", "has no rows"),
        ("day,sales\n1,2\n", "has no column 'date'; its columns are 'day', 'sales'"),
        ("date,sales,Sales\n1,2,3\n", "two columns named 'sales'"),
        ("date,sales\n1,2\n2,2,5\n", "line 3: 3 values, but the header names 2"),
        ("date,sales\n1,2\n2,12 kg\n", "line 3: '12 kg' in column 'sales' is not a number"),
        ("date;sales\n1;2.5\n2;2.5\n3;2,5\n", "line 4: '2,5' in column 'sales' is not a number"),
        ("date,sales\n1,1e999\n", "is infinite"),
    ],
)
def test_broken_tables_are_named_with_their_line(text, message):
    with pytest.raises(MambaError, match=re.escape(message)):
        read(text)
