"""How close a result must come. docs/testing.md gives the reasons. `name` is a backend's, and ends with its type."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np
import pytest

from rounding import BITS

# The relative L2 error of one op's result. In f32 and f64 it serves for whole models too.
L2 = {"f64": 1e-9, "f32": 1e-4, "tf32": 0.00125, "f16": 0.00125, "bf16": 0.01}
# Any one element's error, as a share of the largest element. The L2 error of a large tensor would hide it.
PEAK = {"f64": 1e-9, "f32": 1e-4, "tf32": 0.0125, "f16": 0.0125, "bf16": 0.1}
# The error of a mean loss, in nats.
LOSS = {"f64": 1e-11, "f32": 2e-5, "tf32": 0.001, "f16": 0.001, "bf16": 0.008}
# A whole model's tensor may be off by these multiples of what rounding alone does to it.
L2_MARGIN, PEAK_MARGIN, GAIN_MARGIN = 3, 2, 5
GRIDS, GRIDS_IF_LARGE, LARGE = 8, 3, 2_000_000  # results of more than LARGE values take long, and vary less

checks = []  # those of the running test, for `pytest --margins`


class Error(NamedTuple):
    l2: float = 0.0
    peak: float = 0.0
    along: float = 0.0  # the part of it that points along the right values, as that of a wrong factor does


class Check(NamedTuple):
    what: str
    error: float
    bound: float

    @property
    def ratio(self):
        if self.bound > 0 and np.isfinite(self.error):
            return self.error / self.bound
        return 0.0 if self.error == 0 else np.inf

    def __str__(self):
        return f"{self.what} is {self.error:.3g}, the bound {self.bound:.3g}, their ratio {self.ratio:.2f}"


def assert_close(actual, expected, name, what="", slack=1):
    """For one op, or for anything in f32 or f64. `slack` widens the L2 bound for a short chain of ops."""
    _assert_all(_tensor_checks(actual, expected, _type(name), what, slack=slack))


def assert_loss_close(actual, expected, name, what="the loss", slack=1):
    """For a mean loss, or several."""
    _assert_all([Check(f"{what}: the absolute error", _error(actual, expected).peak, slack * LOSS[_type(name)])])


def assert_within_rounding(compare, name, *arguments, slack=1):
    """For whole models. `compare(*arguments, name)` gives that backend's results and the right ones, as two dicts.

    For a 16-bit type it is called again with backends that only round, and their errors set each tensor's bounds.
    """
    kind, (found, expected) = _type(name), compare(*arguments, name)
    assert found.keys() == expected.keys()
    errors = rounding_errors(compare, arguments, kind) if kind in BITS else dict.fromkeys(expected)
    made = []
    for key, values in expected.items():
        made += _tensor_checks(found[key], values, kind, key, errors[key], slack)
    _assert_all(made)


@functools.cache
def rounding_errors(compare, arguments, kind):
    """Each tensor's worst errors over several grids. One grid could be lucky with a tensor of a few values."""
    worst = {}
    for grid in range(GRIDS):
        found, expected = compare(*arguments, f"rounding{grid}-{kind}")
        for key, values in expected.items():
            worst[key] = Error(*np.maximum(worst.get(key, Error()), _error(found[key], values)))
        if grid + 1 == GRIDS_IF_LARGE and sum(map(np.size, expected.values())) > LARGE:
            break
    return worst


@contextlib.contextmanager
def failing(match=None):
    """Demands that a check fails, and leaves it out of the margins."""
    with pytest.raises(AssertionError, match=match) as failure:
        yield failure
    checks.clear()


def _type(name):
    return name.split("-")[1]


def _error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    actual, expected = (np.asarray(each, np.float64).ravel() for each in (actual, expected))
    difference = actual - expected
    along = abs(difference @ expected) / (np.linalg.norm(expected) or 1)
    return Error(np.linalg.norm(difference), np.abs(difference).max(initial=0), along)


def _tensor_checks(actual, expected, kind, what, rounding=None, slack=1):
    what = what or "the result"
    assert np.shape(actual) == np.shape(expected), what
    error, expected = _error(actual, expected), np.asarray(expected, np.float64)
    norm, largest = np.linalg.norm(expected), np.abs(expected).max(initial=0)
    if largest == 0:
        return [Check(f"{what}: the largest of what should be zeros", error.peak, 0)]
    l2_bound = gain_bound = slack * L2[kind]
    peak_bound = PEAK[kind]
    if rounding:
        one_rounding = 2.0 ** -BITS[kind]
        l2_bound = slack * L2_MARGIN * max(rounding.l2 / norm, one_rounding)
        gain_bound = slack * GAIN_MARGIN * max(rounding.along / norm, one_rounding)
        if rounding.peak / largest > peak_bound:  # the type itself cannot keep to it
            peak_bound = PEAK_MARGIN * rounding.peak / largest
    return [
        Check(f"{what}: the relative L2 error", error.l2 / norm, l2_bound),
        Check(f"{what}: the gain's error", error.along / norm, gain_bound),
        Check(f"{what}: the worst element's error", error.peak / largest, peak_bound),
    ]


def _assert_all(made):
    checks.extend(made)
    failures = [str(check) for check in made if not check.ratio <= 1]
    assert not failures, "\n".join(failures)
