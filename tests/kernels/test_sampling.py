"""The sampler's rules on every backend."""

import numpy as np
import pytest

from backends import backend, tensor
from mamba_rt.backends.interface.sampling import DRAWN, SEEN, Settings, Steering

pytestmark = pytest.mark.parametrize("name", ["cpu-f32", "emulator-f32", "cuda-f32"])
SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])


def sample(name, logits, seen=None, position=3, temperature=1, top_k=0, top_p=1, min_p=0, penalty=1):
    """Row i has the seed i. Returns the tokens, their log-probabilities, the positions and the marks."""
    ops, rows = backend(name), len(logits)
    settings = np.tile(np.float32(Settings(temperature, top_k, top_p, min_p, penalty, logprobs=1)), (rows, 1))
    seen = np.zeros(logits.shape, np.uint8) if seen is None else np.uint8(seen)
    results = np.full(rows, -7, np.int32), np.zeros(rows, np.float32)
    given = *results, np.full(rows, position, np.int32), seen, np.float32(logits), settings
    tensors = [tensor(ops, values) for values in (*given, np.arange(rows, dtype=np.uint64))]
    ops.compile(lambda: ops.sample(*tensors))()
    return [ops.read(each) for each in tensors[:4]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"top_k": 2}, SHARES * (SHARES >= 0.25)),
        ({"top_p": 0.7}, SHARES * (SHARES >= 0.2)),
        ({"top_k": 3, "top_p": 0.7}, SHARES * (SHARES >= 0.25)),
        ({"min_p": 0.2}, SHARES * (SHARES >= 0.1)),
        ({"temperature": 0, "top_k": 40}, SHARES == 0.4),
    ],
)
def test_the_distribution(name, settings, expected):
    rows = 1500
    logits = np.log(SHARES) + np.linspace(-20, 20, rows)[:, None]  # every cut is relative to its own row
    counts = np.bincount(sample(name, logits, **settings)[0], minlength=5)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    np.testing.assert_allclose(counts / rows, expected / expected.sum(), atol=0.045)


def test_tokens_that_share_a_group_keep_their_shares(name):
    rows, ids, logits = 800, [3, 67, 131, 5, 69], np.full(140, -50.0)
    logits[ids] = np.log(SHARES)
    counts = np.bincount(sample(name, np.tile(logits, (rows, 1)))[0], minlength=140)
    np.testing.assert_allclose(counts[ids] / rows, SHARES, atol=0.06)


def test_a_seed_gives_the_same_tokens_as_on_the_cpu(name):
    logits = np.random.default_rng(0).normal(0, 3, (8, 5003))
    for settings in (
        {},
        {"top_k": 50, "top_p": 0.9, "temperature": 1.3},
        {"top_p": 0.6, "seen": logits > 7, "penalty": 2},
    ):
        np.testing.assert_array_equal(sample(name, logits, **settings)[0], sample("cpu-f32", logits, **settings)[0])


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.5}])
def test_cuts_among_nearly_equal_logits_are_exact(name, settings):
    """The kernel's rough bounds cannot settle most of these draws."""
    logits = np.random.default_rng(0).normal(0, 0.003, (200, 12))
    np.testing.assert_array_equal(sample(name, logits, **settings)[0], sample("cpu-f32", logits, **settings)[0])


def test_the_penalty_lowers_seen_logits_of_either_sign(name):
    logits, seen = np.array([[2, 1.5, -9], [-1, -1.5, -9]]), [[1, 0, 0], [1, 0, 0]]
    tokens, _, positions, marks = sample(name, logits, seen, temperature=0, penalty=2)
    assert (tokens.tolist(), positions.tolist(), marks.tolist()) == ([1, 1], [4, 4], [[1, DRAWN, 0]] * 2)


def test_an_idle_row_is_left_alone(name):
    tokens, _, positions, marks = sample(name, np.zeros((1, 4)), position=-1)
    assert (tokens[0], positions[0], marks.sum()) == (-7, -1, 0)


def test_log_probabilities_ignore_the_settings_and_padding_is_never_drawn(name):
    logits, seen = np.log([[*SHARES, 3.0]] * 40), np.ones((40, 5))
    tokens, logprobs, _, _ = sample(name, logits + 7, seen, temperature=2, top_k=3, penalty=1.5)
    assert set(tokens) == {1, 3, 4}
    np.testing.assert_allclose(np.exp(logprobs), SHARES[tokens] / 4, rtol=1e-5)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5}])
def test_a_row_of_nan_gives_a_valid_id_and_says_so(name, settings):
    tokens, logprobs, _, _ = sample(name, np.full((1, 5), np.nan), **settings)
    assert 0 <= tokens[0] < 5 and np.isnan(logprobs[0])


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_offsets_and_masks_steer_the_rows_that_have_them(name, temperature):
    """Row i is in slot 2 - i. Its token is then 0, 1 and 33: as given, by its offsets, and by its mask."""
    ops, logits = backend(name), np.tile(-np.arange(40, dtype=np.float32), (3, 1))
    flags = [{}, {"has_offsets": 1, "presence_penalty": 0.5, "frequency_penalty": 0.125}, {"has_mask": 1}]
    settings = np.float32([Settings(temperature, top_p=0.9, **own) for own in flags])
    offsets, masks = np.tile(np.float32([0, 3] + [0] * 38), (3, 1)), np.tile(np.int32([0, 0b110]), (3, 1))
    steering = Steering(*(tensor(ops, each) for each in (np.int32([2, 1, 0]), offsets, masks)))
    given = *np.zeros((3, 3), np.int32), np.full((3, 40), SEEN, np.uint8), logits, settings, np.zeros(3, np.uint64)
    tokens, logprobs, *rest = (tensor(ops, values) for values in given)
    program = ops.compile(lambda: ops.sample(tokens, logprobs.view(np.float32), *rest, steering))
    program(), program()
    assert ops.read(tokens).tolist() == [0, 1, 33]
    assert ops.read(steering.offsets)[:, 1].tolist() == [3, 2.25, 3]


def test_the_likeliest_ids_come_in_order_until_there_are_no_more(name):
    ops, logits = backend(name), np.random.default_rng(0).integers(-9, 9, (3, 150)).astype(np.float32)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for vocabulary in (140, 3):
        given = np.full((3, 20), -7, np.int32), np.zeros((3, 20), np.float32), logits, np.int32([20, 0, 5])
        tensors = [tensor(ops, values) for values in given]
        ops.compile(lambda: ops.top_logprobs(*tensors, vocabulary))()  # noqa: B023
        ids, logprobs = map(ops.read, tensors[:2])
        order = [[*np.argsort(-row[:vocabulary], kind="stable"), *[-1] * 20] for row in logits]
        assert [ids[0].tolist(), ids[1, 0], ids[2, :5].tolist()] == [order[0][:20], -7, order[2][:5]]
        np.testing.assert_allclose(logprobs[0, :vocabulary], expected[0, ids[0, :vocabulary]], atol=1e-5)
