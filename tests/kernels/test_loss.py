"""The cross-entropy of a head, whose kernel on Hopper never writes the logits."""

import numpy as np
import pytest

from backends import assert_same_bits, backend, tensor
from mamba_rt.backends.interface.runtime import DTYPES, Parameter

NAMES = ["hopper-bf16", "emulator-bf16", "cuda-bf16", "cuda-f16", "cuda-f32"]


def outcome(name, x, w, targets, weights):
    """The losses, the scores of the same logits, and the two gradients."""
    ops = backend(name)
    features, head = tensor(ops, x, ops.dtype), Parameter(tensor(ops, w, ops.dtype), ops.zeros(w.shape, ops.wide))
    wanted, scored = (tensor(ops, each, np.int32) for each in (targets, np.maximum(targets, 0)))
    scales = tensor(ops, weights, ops.wide), tensor(ops, np.ones(1), ops.wide)
    likeliest, scores = ops.zeros(targets.shape, np.int32), ops.zeros(targets.shape, ops.wide)

    def program():
        ops.score(likeliest, scores, ops.linear(features, head, wide=True), scored)
        return ops.cross_entropy(features, head, None, wanted, *scales)

    losses, dx = ops.compile(program)()
    return [ops.read(each).astype(ops.wide) for each in (losses, scores, dx, head.grad)]


def problem(rows, vocab, spread):
    random = np.random.default_rng(0)
    x, w = (random.normal(0, 1, (size, 64)).astype(DTYPES["bf16"]).astype(float) for size in (rows, vocab))
    targets = random.integers(vocab, size=rows)
    targets[:3] = -1, vocab - 1, (x[2] @ w.T).argmax()
    return x, w * spread / 8, targets, random.normal(0, 1, rows)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("spread", [1, 12])
def test_losses_are_the_scores_and_gradients_follow_each_tokens_weight(name, spread):
    """A spread of 12 gives losses of up to 100. The next test is for those beyond the limit of loss/shares.cuh."""
    arguments = problem(9000, 20_011, spread) if name.startswith("cuda") else problem(70, 331, spread)
    (losses, scores, *gradients), (_, _, *expected) = (outcome(each, *arguments) for each in (name, "cpu-f64"))
    assert losses[0] == 0 and not gradients[0][0].any()
    assert_same_bits(losses[1:], 0 - scores[1:])
    for found, wanted in zip(gradients, expected, strict=True):
        assert np.linalg.norm(found - wanted) < 2**-7 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", ["hopper-bf16", "cuda-bf16"])
def test_an_absurd_loss_is_exact_and_its_gradient_still_points_downhill(name):
    arguments = problem(70, 331, spread=256)
    (losses, _, *gradients), (exact, _, *expected) = (outcome(each, *arguments) for each in (name, "cpu-f64"))
    assert exact.max() > 1000
    np.testing.assert_allclose(losses, exact, rtol=1e-5, atol=1e-3)
    for found, wanted in zip(gradients, expected, strict=True):
        assert np.vdot(found, wanted) > 0.7 * np.linalg.norm(found) * np.linalg.norm(wanted)
