"""Linear layers in fp8: the kernels beside NumPy's imitation, and what a model in fp8 keeps of the same bits."""

import functools

import numpy as np
import pytest

from backends import assert_same_bits, backend, tensor
from mamba_rt import MambaError
from mamba_rt.api.model import Model
from mamba_rt.backends.interface.runtime import DTYPES, Parameter
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from specimens import network, tokens

SHAPES = [("hopper-fp8", (150, 136, 264)), ("hopper-fp8", (1100, 128, 128))]
SHAPES += [("cuda-fp8", shape) for shape in [(1, 136, 264), (150, 136, 264), (8200, 768, 3352), (4096, 4096, 2048)]]


def products(name, x, w, dy, bias):
    ops = backend(name)
    x, dy = tensor(ops, x, ops.dtype), tensor(ops, dy, ops.dtype)
    weight = Parameter(tensor(ops, w, ops.dtype), tensor(ops, np.ones(w.shape), ops.wide))
    bias, matrix = Parameter(tensor(ops, bias, ops.wide), ops.zeros(bias.shape, ops.wide)), ops.fp8_matrix(w.shape)
    ops.compile(lambda: ops.cast_fp8(matrix, weight.value))()
    found = ops.compile(
        lambda: (ops.fp8_linear(x, matrix, bias), ops.fp8_linear_backward(dy, x, matrix, weight, bias))
    )()
    return [ops.read(each).astype(float) for each in (*found, weight.grad, bias.grad)]


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("name", "shape"), SHAPES)
def test_the_three_products_round_as_numpy_does(name, shape):
    """Rows and columns differ widely in size, so that a wrong scale shows."""
    backend(name)  # skips at once where there is no GPU
    (rows, inputs, outputs), random = shape, np.random.default_rng(0)

    def uneven(rows, cols):
        sizes = np.outer(np.exp(random.normal(0, 1.5, rows)), np.exp(random.normal(0, 1.5, cols)))
        return (random.normal(0, 1, (rows, cols)) * sizes).astype(DTYPES["bf16"]).astype(float)

    x, w, dy, bias = uneven(rows, inputs), uneven(outputs, inputs), uneven(rows, outputs), uneven(1, outputs)[0]
    exact = x @ w.T + bias, dy @ w, 1 + dy.T @ x
    found, imitated = (products(each, x, w, dy, bias) for each in (name, "numpy-fp8"))
    assert max(map(distance, found, imitated)) < 2**-8
    if rows > 1:  # the bounds are for errors that average out, and one row's sums are a few large terms
        assert all(2**-7 < distance(*pair) < 2**-4 for pair in zip(imitated, exact, strict=False))


def trained(name):
    net = network("mamba2", name, training=True, d_model=128, n_layer=1, vocab_size=61)
    optimizer, ids = Optimizer(net.parameters, OptimConfig()), tokens(2, 41)
    learn = LossProgram(net, (2, 40), optimizer.loss_scale)
    optimizer.reset()
    losses = []
    for _ in range(3):
        losses.append(learn(ids[:, :-1], ids[:, 1:], weight=1 / 80)())
        optimizer.step(1e-3)
    return net, np.array(losses)


def test_fp8_learns_as_f32_does_from_weights_that_it_casts_anew():
    rounded, exact = (trained(name)[1].mean(axis=1) for name in ("numpy-fp8", "numpy-f32"))
    assert exact[2] < exact[0] - 0.5 and 0 < np.abs(rounded - exact).max() < 0.05


@pytest.mark.parametrize("name", ["hopper-fp8", "cuda-fp8"])
def test_a_run_repeats_and_a_rows_losses_are_its_own_scores(name):
    (net, losses), ids = trained(name), tokens(3, 41, seed=1)
    assert_same_bits(trained(name)[1], losses)
    together = LossProgram(net, (3, 40))(ids[:, :-1], ids[:, 1:])()
    assert_same_bits(-together[40:80], Model(net).score(ids[1:2])[0])


@pytest.mark.parametrize(("width", "groups", "joins"), [(136, 1, True), (512, 2, True), (272, 2, False)])
@pytest.mark.parametrize("name", ["hopper-fp8", "cuda-fp8"])
def test_a_norm_casts_its_own_result_with_the_same_bits(name, width, groups, joins):
    ops, random = backend(name, isolate=True), np.random.default_rng(0)
    y, z, w = (tensor(ops, random.normal(size=(rows, width)), ops.dtype) for rows in (9, 9, 128))
    gain, matrix = Parameter(tensor(ops, random.normal(size=width), ops.wide)), ops.fp8_matrix(w.shape)
    ops.compile(lambda: ops.cast_fp8(matrix, w))()

    def product(between):
        return ops.fp8_linear(between(ops.gated_norm(y, z, gain, 1e-5, groups, True)), matrix, None)

    joined, apart = (ops.compile(functools.partial(product, between)) for between in (lambda x: x, ops.copied))
    assert ("cast_fp8" not in [launch.name for launch in joined.launches]) == joins
    assert_same_bits(ops.read(joined()), ops.read(apart()))


def test_an_older_gpu_is_refused():
    with pytest.raises(MambaError, match="Hopper"):
        network("mamba2", "emulator-fp8", d_model=128)
