"""The tanh and erf norms."""

import math

import numpy as np
import pytest

from backends import GPU, assert_close
from mamba_rt import MambaError
from mamba_rt.operators import pointwise_norm, pointwise_norm_backward
from operands import assert_gradients, assert_matches_reference, dtype_of


def draw(shape, shifted, dtype=np.float64):
    """The gradient of the result, and the inputs."""
    random, wide = np.random.default_rng(0), np.promote_types(dtype, np.float32)
    d_out, x = (2 * random.standard_normal((2, *shape))).astype(dtype)
    weight, bias = random.standard_normal((2, shape[-1])).astype(wide)
    return d_out, [x, weight, bias, np.array([0.7], wide), *[np.array([-0.2], wide)] * shifted]


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("curve", ["tanh", "erf"])
def test_values_and_gradients(curve, shifted):
    d_out, inputs = draw((2, 3, 5), shifted)
    x, weight, bias = inputs[:3]
    expected = weight * np.vectorize(getattr(math, curve))(0.7 * x - 0.2 * shifted) + bias
    assert_close(pointwise_norm(*inputs, curve=curve), expected, "cpu-f64")
    gradients = pointwise_norm_backward(d_out, *inputs, curve=curve)
    assert shifted or gradients[-1] is None
    assert_gradients(lambda *given: pointwise_norm(*given, curve=curve), inputs, d_out, gradients[: len(inputs)])


def check(name, shape, curve):
    d_out, inputs = draw(shape, curve == "erf", dtype_of(name))
    inputs[0].reshape(-1)[:2] = 6e4, -6e4  # where the curves are flat
    assert_matches_reference(name, pointwise_norm, *inputs, curve=curve)
    assert_matches_reference(name, pointwise_norm_backward, d_out, *inputs, curve=curve)


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-bf16", *GPU])
@pytest.mark.parametrize(("shape", "curve"), [((3, 7, 37), "tanh"), ((70, 264), "erf")])
def test_kernels(name, shape, curve):
    check(name, shape, curve)


@pytest.mark.parametrize("name", [pytest.param("emulator-f32", marks=pytest.mark.thorough), *GPU])
@pytest.mark.parametrize(("shape", "curve"), [((3,), "erf"), ((4000, 8), "tanh"), ((2, 5000), "erf")])
def test_kernels_at_other_sizes(name, shape, curve):
    check(name, shape, curve)


def test_refusals():
    d_out, (x, weight, bias, alpha) = draw((2, 5), False)
    for message, attempt in {
        "'curve' must be one of": lambda: pointwise_norm(x, weight, bias, alpha, curve="sigmoid"),
        "'bias' .* E = 5": lambda: pointwise_norm(x, weight, bias[1:], alpha),
        r"'alpha' must have the shape \(1\)": lambda: pointwise_norm(x, weight, bias, weight),
        "'d_out' must have the shape": lambda: pointwise_norm_backward(d_out[:1], x, weight, bias, alpha),
        "at most 65,536": lambda: pointwise_norm(np.ones(70_000), weight, bias, alpha),
    }.items():
        with pytest.raises(MambaError, match=message):
            attempt()
