"""The experts' ops on given logits, so that no rounding changes a choice."""

import dataclasses

import numpy as np
import pytest

from backends import GPU, assert_close, assert_same_bits, backend, tensor
from mamba_rt.backends.interface.moe import Balance, Router
from mamba_rt.backends.interface.runtime import Batch, Parameter
from mamba_rt.nn.quantization import layouts_for, quantize

SOFTMAX = Router(5, 2, normalize=False)
SIGMOID = Router(40, 3, sigmoid=True, scale=2.5, groups=4, top_groups=2)
EMULATED = ["emulator-f32", "hopper-bf16"]


def exact(*shape, seed=0):
    """In every type."""
    return np.random.default_rng(seed).integers(-48, 49, shape) / 64


def layer(name, router, tokens, sizes, backward=False, format=None, rows=slice(None)):
    """One matrix for each expert between `dispatch` and `combine`. The last three tokens are padding."""
    ops, (n, k) = backend(name, isolate=True), sizes
    where = np.where(np.arange(tokens) < tokens - 3, 1, -1)[rows]
    logits = tensor(
        ops, np.random.default_rng(1).normal(size=(tokens, router.experts)).astype(np.float32)[rows], ops.wide
    )
    x, plus = (tensor(ops, exact(tokens, width, seed=width)[rows], ops.dtype) for width in (k, n))
    dy = tensor(ops, exact(len(where), n, seed=2) * (where >= 0)[:, None], ops.dtype)
    matrix = exact(router.experts * n, k, seed=3) / 8
    weight = Parameter(tensor(ops, matrix, ops.dtype), ops.zeros(matrix.shape, ops.wide))
    if format:
        layout = layouts_for({"": matrix.shape}, format)[""]
        ops.write_quantized(place := ops.quantized(layout), quantize(matrix, layout))
        weight = Parameter(place)
    if router.sigmoid:
        router = dataclasses.replace(router, bias=Parameter(tensor(ops, exact(router.experts) / 4, ops.wide)))
    batch = Batch(tensor(ops, where[None], np.int32), "train", backward)
    counts, balance = ops.zeros((router.experts,), np.int32), Balance(0.5, *[tensor(ops, np.array([2]), ops.wide)] * 2)

    def passes():
        routing = ops.route(counts, router, logits, batch, [weight])
        inputs = ops.dispatch(x, routing)
        outputs = (
            ops.quantized_expert_linear(inputs, place, routing)
            if format
            else ops.expert_linear(inputs, weight, routing)
        )
        y = ops.combine(outputs, routing, plus)
        if not backward:
            return y, counts
        d_outputs, d_weights = ops.combine_backward(dy, outputs, routing)
        dx = ops.dispatch_backward(ops.expert_linear_backward(d_outputs, inputs, weight, routing), routing, x)
        return y, counts, dx, weight.grad, ops.route_backward(d_weights, routing, balance)

    return dict(zip(("y", "counts", "dx", "d_weight", "d_logits"), map(ops.read, ops.compile(passes)()), strict=False))


def check(name, *arguments, **options):
    found, expected = (layer(each, *arguments, **options) for each in (name, "cpu-f64"))
    assert_same_bits(found["counts"], expected["counts"])
    for key, values in expected.items():
        assert_close(found[key], values, name, key)
    return found


@pytest.mark.parametrize("name", EMULATED + GPU)
@pytest.mark.parametrize(("router", "tokens"), [(SOFTMAX, 200), (SIGMOID, 30)])
def test_both_passes_match_the_reference(name, router, tokens):
    assert check(name, router, tokens, (80, 72), backward=True)["counts"].sum() == (tokens - 3) * router.top_k


@pytest.mark.parametrize("name", GPU)
@pytest.mark.parametrize(
    ("router", "sizes"), [(Router(64, 6), (1024, 384)), (SIGMOID, (464, 672)), (SOFTMAX, (37, 21))]
)
def test_large_batches_match_the_reference(name, router, sizes):
    check(name, router, 1500, sizes, backward=True)


@pytest.mark.parametrize("name", ["hopper-bf16", *GPU])
@pytest.mark.parametrize("format", [None, "int4"])
def test_a_token_has_the_same_bits_in_any_batch(name, format):
    """The counts reach every height of tile."""
    whole = check(name, SOFTMAX, 200, (80, 72), format=format)["y"]
    for count in (1, 100) if name == "hopper-bf16" else (1, 20, 40, 100):
        assert_same_bits(
            layer(name, SOFTMAX, 200, (80, 72), format=format, rows=slice(7, 7 + count))["y"], whole[7 : 7 + count]
        )


@pytest.mark.parametrize("router", [SOFTMAX, dataclasses.replace(SIGMOID, bias=None)])
def test_the_balance_loss_has_the_gradient_of_its_formula(router):
    ops, random = backend("cpu-f64"), np.random.default_rng(0)
    logits, direction, counts = *random.normal(size=(2, 9, router.experts)), np.zeros(router.experts, np.int32)
    routing = ops.route(counts, router, logits, Batch(np.ones((1, 9)), "train"), [])

    def loss(logits):
        scores = 1 / (1 + np.exp(-logits)) if router.sigmoid else np.exp(logits)
        return (
            0.3 * router.experts * (scores / scores.sum(axis=1, keepdims=True)).mean(axis=0) @ (counts / counts.sum())
        )

    d_logits = ops.route_backward(np.zeros((9, router.top_k)), routing, Balance(0.3, np.array([1 / 9]), np.ones(1)))
    slope = (loss(logits + 1e-6 * direction) - loss(logits - 1e-6 * direction)) / 2e-6
    assert (d_logits * direction).sum() == pytest.approx(slope, rel=1e-6)
