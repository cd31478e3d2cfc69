"""Forecasts a shop's hourly sales from a table. The sales are made up: a trend, a daily and a weekly cycle, and noise.

python examples/timeseries.py write timeseries.csv
python train.py configs/timeseries.yaml out=runs/timeseries
python examples/timeseries.py test runs/timeseries
"""

import csv
import sys

import numpy as np

import mamba_rt

HOURS, HORIZON = 6000, 24


def table(hours: int) -> dict[str, np.ndarray]:
    hour = np.arange(hours)
    noise = np.random.default_rng(0).normal(size=(hours, 2))
    day, week = (np.sin(2 * np.pi * hour / period) for period in (24, 168))
    return {
        "date": np.datetime64("2024-01-01T00:00:00") + hour * np.timedelta64(1, "h"),
        "sales": np.round(5000 + 0.3 * hour + 800 * day + 400 * week + 100 * noise[:, 0], 1),
        "temperature": np.round(15 + 5 * day + noise[:, 1], 1),
    }


def write(path: str) -> None:
    columns = table(HOURS)
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def test(folder: str) -> None:
    """Forecasts the day after the table's end."""
    columns = table(HOURS + HORIZON)
    history = {name: values[:HOURS] for name, values in columns.items()}
    forecast = mamba_rt.Backbone.load(folder).predict(history)
    error = np.abs(forecast["sales"] - columns["sales"][HOURS:]).mean()
    print(f"mean absolute error from {forecast['date'][0]} to {forecast['date'][-1]}: {error:.1f}")


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("write", "test"):
        sys.exit(__doc__)
    {"write": write, "test": test}[sys.argv[1]](sys.argv[2])
