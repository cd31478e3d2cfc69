"""relu_lowrank and the BitNet operators: against plain loops, finite differences and the NumPy reference."""

import itertools
import math
import re

import numpy as np
import pytest

from backends import GPU, assert_close, assert_same_bits
from formulas import coded
from mamba_rt import MambaError
from mamba_rt import operators as op
from operands import assert_gradients, assert_matches_reference, dtype_of, run

THOROUGH = [pytest.param(name, marks=pytest.mark.thorough) for name in ("emulator-f32", "emulator-f16")]
DEVICES = ["emulator-bf16", *THOROUGH, *GPU]
CODINGS = list(itertools.product(["binary", "ternary", "int8"], ["int8", "int4", "uint8"], ["token", "tensor"]))
FORMATS = [(format, "tensor") for format in ("binary", "ternary", "int4", "int8", "uint8")]
FORMATS += [(format, "token") for format in ("int4", "int8", "uint8")]
# Tokens, the heads of x, the heads of the weight, L and E.
SHAPES = [(70, 2, 2, 24, 16), (5, 1, 3, 7, 9), (1, 3, 3, 5, 11), (130, 1, 2, 72, 136)]
LARGE = [(4099, 4, 4, 256, 256), (3, 1, 4, 1024, 256), (64, 4, 4, 200, 320), (300, 1, 1, 1001, 5003)]


def cases(brief, every):
    """The emulator takes the brief ones in CI, and all when asked. A GPU takes all."""
    made = [("emulator-bf16", each) for each in brief] + [(name, each) for name in GPU for each in every]
    further = itertools.product(["emulator-f32", "emulator-bf16", "hopper-f16"], every)
    return made + [pytest.param(*each, marks=pytest.mark.thorough) for each in further if each not in made]


def problem(shape, dtype=np.float64):
    """d_out, x, the weight and the bias."""
    (tokens, x_heads, heads, latent, width), random = shape, np.random.default_rng(0)
    sizes = (1, tokens, heads, latent), (1, tokens, x_heads, width), (heads, latent, width)
    d_out, x, weight = (random.normal(size=size) for size in sizes)
    bias = random.normal(size=(heads, latent)).astype(np.result_type(dtype, np.float32))
    return d_out.astype(dtype), x.astype(dtype), (weight / math.sqrt(width)).astype(dtype), bias


def product(x, weight):
    out = np.empty((*x.shape[:2], *weight.shape[:2]))
    for b, t, h, row in np.ndindex(out.shape):
        out[b, t, h, row] = x[b, t, h % x.shape[2]] @ weight[h, row]
    return out


def assert_like_the_host(name, operator, *arguments, **options):
    """In the same types, since f64 rounds some values to other codes."""
    found, expected = run(name, operator, *arguments, **options), operator(*arguments, **options)
    for actual, wanted in zip(
        *([each] if isinstance(each, np.ndarray) else each for each in (found, expected)), strict=True
    ):
        assert actual.dtype == wanted.dtype
        assert_close(actual, wanted, name)
    return found, expected


@pytest.mark.parametrize("shape", SHAPES[1:3])
def test_relu_lowrank_follows_its_formula_and_finite_differences(shape):
    d_out, x, weight, bias = problem(shape)
    options = {"threshold": 0.3, "mask": np.arange(shape[3]) % 3 > 0}
    expected = np.maximum(product(x, weight) + bias - 0.3, 0) * options["mask"]
    assert_close(op.relu_lowrank(x, weight, bias, **options), expected, "cpu-f64")
    assert_close(op.relu_lowrank(x[:, :, 0], weight[0]), np.maximum(product(x, weight), 0)[:, :, 0], "cpu-f64")
    gradients = op.relu_lowrank_backward(d_out, x, weight, bias, **options)
    assert_gradients(lambda *given: op.relu_lowrank(*given, **options), [x, weight, bias], d_out, gradients)
    assert op.relu_lowrank_backward(d_out, x, weight)[2] is None


@pytest.mark.parametrize(("format", "per"), FORMATS)
def test_codes_follow_their_rules(format, per):
    x = np.random.default_rng(0).standard_t(3, (2, 3, 50))
    x[0, 1], x[1, 2, :4] = 0, [0, -0.0, 40, -40]
    codes, scales = op.bit_quantize(x, format=format, per=per)
    assert codes.dtype == (np.uint8 if format == "uint8" else np.int8)
    assert_close(codes * scales, coded(x, format, per), "cpu-f64")
    assert scales.min() >= 1e-8 and scales.shape == ((2, 3, 1) if per == "token" else (1,))


@pytest.mark.parametrize("name", ["cpu-f32", *DEVICES])
def test_ties_round_away_from_zero_and_what_is_not_finite_shows_in_its_scale(name):
    x = np.array([[127, 0.5, -0.5, 2.5, -2.5, 0.498, 1.5, 0]] * 3, dtype_of(name))
    x[1, 3], x[2, 3] = np.nan, -np.inf
    codes, scales = run(name, op.bit_quantize, x, format="int8", per="token")
    assert codes.tolist() == [[127, 1, -1, 3, -3, 0, 2, 0], [0] * 8, [0] * 8]
    np.testing.assert_array_equal(scales[:, 0], [1, np.nan, np.inf])


@pytest.mark.parametrize("name", ["cpu-f32", *DEVICES])
def test_weights_of_one_size_keep_their_signs(name):
    signs = np.random.default_rng(0).choice([-1, 1], (333, 24))
    codes, scale = run(name, op.bit_quantize, (signs * 0.1).astype(dtype_of(name)), format="ternary")
    assert (codes == signs).all() and scale == dtype_of(name).type(0.1)


@pytest.mark.parametrize(("weight_format", "x_format", "per"), CODINGS)
def test_bit_linear_multiplies_codes_and_passes_gradients_straight_through(weight_format, x_format, per):
    options = {"weight_format": weight_format, "x_format": x_format, "per": per}
    for d_out, x, weight, bias in map(problem, SHAPES[1:3]):
        inputs = [coded(x, x_format, per), coded(weight, weight_format), bias]
        assert_close(op.bit_linear(x, weight, bias, **options), product(*inputs[:2]) + bias, "cpu-f64")
        gradients = op.bit_linear_backward(d_out, x, weight, bias, **options)
        assert_gradients(lambda x, weight, bias: product(x, weight) + bias, inputs, d_out, gradients)


def shapes_on(name, shape):
    return [shape, LARGE[SHAPES.index(shape)]] if name in GPU else [shape]


@pytest.mark.parametrize(("name", "shape"), cases(SHAPES[:1], SHAPES))
def test_the_kernels_of_relu_lowrank(name, shape):
    for each in shapes_on(name, shape):
        # Multiples of 1/8 and 1/64 make every sum exact, so both sides agree on which are positive.
        d_out, x, weight, bias = problem(each, dtype_of(name))
        x, weight, bias = (
            (np.round(x * 8) / 8).astype(x.dtype),
            (np.round(weight * 64) / 64).astype(x.dtype),
            np.round(bias),
        )
        mask = np.arange(each[3]) % 3 > 0
        for arguments, options in [((x, weight), {}), ((x, weight, bias), {"threshold": 0.25, "mask": mask})]:
            assert_matches_reference(name, op.relu_lowrank, *arguments, **options)
            assert_matches_reference(name, op.relu_lowrank_backward, d_out, *arguments, **options)


@pytest.mark.parametrize(("name", "coding"), cases([("ternary", "int8", "token")], CODINGS))
def test_the_kernels_of_bit_linear(name, coding):
    options, shape = dict(zip(["weight_format", "x_format", "per"], coding, strict=True)), CODINGS.index(coding) % 4
    for d_out, *arguments in (problem(each, dtype_of(name)) for each in shapes_on(name, SHAPES[shape])):
        found, expected = assert_like_the_host(name, op.bit_linear, *arguments, **options)
        assert_same_bits(found, expected, "the integer sums are exact")
        assert_like_the_host(name, op.bit_linear_backward, d_out, *arguments, **options)


@pytest.mark.parametrize(("name", "coding"), cases([], FORMATS))
def test_the_kernels_give_the_codes_of_the_host(name, coding):
    for shape in [(3, 5000), (700, 9)] + [(4100, 1024)] * (name in GPU):
        x = np.random.default_rng(0).standard_t(3, shape).astype(dtype_of(name))
        options = {"format": coding[0], "per": coding[1]}
        for pair in zip(run(name, op.bit_quantize, x, **options), op.bit_quantize(x, **options), strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("name", ["cpu-f32", pytest.param("emulator-bf16", marks=pytest.mark.thorough), *GPU])
def test_any_strides_wide_masters_and_a_row_alone(name):
    d_out, x, weight, bias = problem((9, 2, 2, 17, 25), dtype_of(name))
    d_out, x, weight, bias = d_out[..., 1:], x[..., 1:], weight.mT.copy().mT[:, 1:, 1:], bias[:, 1:]
    mask = (np.arange(32) % 3).astype(x.dtype)[::2]
    assert_like_the_host(name, op.relu_lowrank, x, weight, bias, mask=mask)
    assert_like_the_host(name, op.relu_lowrank_backward, d_out[..., 0, :], x[..., 0, :], weight[0], bias[0], mask=mask)
    found, _ = assert_like_the_host(name, op.bit_linear, x, weight.astype(np.float32), bias)
    assert_same_bits(run(name, op.bit_linear, x[:, 4], weight, bias), found[:, 4])
    assert_like_the_host(name, op.bit_linear_backward, d_out, x, weight.astype(np.float32), bias)


X, W = np.ones((2, 3, 4), np.float32), np.ones((3, 5, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: op.relu_lowrank(X[:, :2], W), "'x' must have the shape (..., H or 1, E) with H = 3, not (2, 2, 4)"),
        (lambda: op.relu_lowrank(X[0, 0], W), "'x' must have the shape (..., H or 1, E)"),
        (lambda: op.relu_lowrank(X, W[None]), "'weight' must have the shape (L, E) or (H, L, E)"),
        (lambda: op.relu_lowrank(X, W.mT), "'weight' must have the shape (..., L, E) with E = 4"),
        (lambda: op.relu_lowrank(X.astype(np.float16), W), "'weight' must be float16, not float32"),
        (lambda: op.relu_lowrank(X, W, W[0, :, 0]), "'bias' must have the shape"),
        (lambda: op.relu_lowrank(X, W, mask=[1, 0]), "'mask' must have the shape (L) with L = 5"),
        (lambda: op.relu_lowrank(X, W, threshold=math.inf), "'threshold' must be finite"),
        (lambda: op.relu_lowrank_backward(X, X, W), "'d_out' must have the shape"),
        (lambda: op.bit_linear(X, W, weight_format="int4"), "'weight_format' must be one of binary, ternary, int8"),
        (lambda: op.bit_linear(X, W, x_format="binary"), "'x_format' must be one of int8, int4, uint8"),
        (lambda: op.bit_quantize(X, format="ternary", per="token"), "'per' must be 'tensor'"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(MambaError, match=re.escape(message)):
        call()
