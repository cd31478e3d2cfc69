"""Forecasts the next 8 values of a noisy series with two seasons, from every step of its past.

python examples/forecast.py write forecast.npz
python train.py configs/forecast.yaml out=runs/forecast
python examples/forecast.py test runs/forecast
"""

import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import mamba_rt

LENGTH, HORIZON, NOISE = 64, 8, 0.1


def examples(seed: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """One long series, cut into x (sequences, LENGTH, 1) and y (sequences, LENGTH, HORIZON)."""
    time = np.arange(steps)
    series = np.sin(time / 2) + np.sin(time / 5) / 2 + np.random.default_rng(seed).normal(0, NOISE, steps)
    ahead = sliding_window_view(series.astype(np.float32), 1 + HORIZON)
    cut = ahead[: len(ahead) // LENGTH * LENGTH].reshape(-1, LENGTH, 1 + HORIZON)
    return cut[..., :1], cut[..., 1:]


def write(path: str) -> None:
    x, y = examples(seed=0, steps=50_000)
    with open(path, "wb") as file:
        np.savez(file, x=x, y=y)


def test(folder: str) -> None:
    x, y = examples(seed=1, steps=10_000)
    forecasts, _ = mamba_rt.Backbone.load(folder).forward(x)
    error, naive = (np.mean((guess[:, -1] - y[:, -1]) ** 2) for guess in (forecasts, x))
    print(f"mean squared error: {error:.4f}; of repeating the last value: {naive:.4f}; of the noise: {NOISE**2:.4f}")


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("write", "test"):
        sys.exit(__doc__)
    {"write": write, "test": test}[sys.argv[1]](sys.argv[2])
