"""Every family on every backend: against the token loop, finite differences and the f64 reference."""

import functools

import numpy as np
import pytest

import oracle
from backends import ALL, GPU, assert_close, assert_same_bits
from families import MAIN, SMALL, WIDE, config_of, paired
from specimens import (
    gradient_slack,
    logits_in_pieces,
    model,
    network,
    positions,
    share_projections,
    tokens,
    train_pass,
    weights_of,
)
from tolerances import assert_loss_close, assert_within_rounding

EVERY_CASE = paired(SMALL, ALL) + paired(WIDE, GPU)
# CI emulates each of these tests in one type: f32 where a tolerance decides, and bf16 where bits do.
close_for_each_family = pytest.mark.parametrize(("case", "name"), paired(MAIN, ALL, further="emulator-bf16"))
equal_for_each_family = pytest.mark.parametrize(("case", "name"), paired(MAIN, ALL, further="emulator-f32"))


@functools.cache
def expected_logits(case):
    config = config_of(case)
    return np.stack([oracle.logits(config, weights_of(config), row) for row in tokens(2, 75)])


def compare_logits(case, cuts, name):
    logits = logits_in_pieces(model(case, name, isolate=True), tokens(2, 75), cuts)
    return {"logits": logits}, {"logits": expected_logits(case)}


@pytest.mark.parametrize(("case", "name"), [(case, "cpu-f64") for case in SMALL] + EVERY_CASE)
def test_prefill_then_decode_match_the_token_loop(case, name):
    assert_within_rounding(compare_logits, name, case, (72, 73, 74))


def hard_pass(net, **options):
    """Two chunks with a ragged end: one row goes on from a state, the other has three documents and padding."""
    earlier = train_pass(net, tokens(2, 6, seed=1), positions([5], [5], length=5), **options)
    where = positions([70], [2, 62, 3], length=70)
    where[0] += 5
    d_final = np.random.default_rng(2).normal(0, 0.01, earlier.final.shape)
    return tokens(2, 71), where, earlier.final, d_final


@functools.cache
def reference_pass(case):
    net = network(case, "cpu-f64", dropout=0.1)
    inputs = hard_pass(net)
    return inputs, train_pass(net, *inputs, seed=3)


@pytest.mark.parametrize("case", SMALL)
def test_gradients_match_finite_differences(case):
    (ids, where, initial, d_final), outcome = reference_pass(case)
    net, random = network(case, "cpu-f64", dropout=0.1), np.random.default_rng(4)
    step = 5e-8 if net.config.is_dragon else 1e-6  # which must not cross a ReLU's corner

    def slope(move):
        ends = [train_pass(net, ids, where, move(sign * step), d_final, seed=3) for sign in (1, -1)]
        high, low = (end.losses.sum() / 64 + (end.final * d_final).sum() for end in ends)
        move(0)
        return (high - low) / (2 * step)

    for key in net.parameters.learned:
        values = weights_of(net.config)[key]
        direction = random.normal(size=values.shape)

        def move_weight(by, key=key, values=values, direction=direction):
            net.parameters.write(key, values + by * direction)
            return initial

        assert slope(move_weight) == pytest.approx((outcome.grads[key] * direction).sum(), rel=1e-5, abs=1e-8), key
    direction = random.normal(size=initial.shape) * (initial if case == "dragon-rwkv8" else 1)  # it divides by n
    expected = pytest.approx((outcome.d_initial * direction).sum(), rel=1e-5, abs=1e-8)
    assert slope(lambda by: initial + by * direction) == expected


OTHER_GEMMS = [("mamba2-odd", name) for name in ("cuda-tf32", "cublas-bf16", "cublas-tf32", "pedantic-f32")]


def compare_training_pass(case, name):
    net, (inputs, expected) = network(case, name, isolate=True, dropout=0.1), reference_pass(case)
    if net.config.is_dragon:
        share_projections(net.ops, (exact := network(case, "cpu-f64", dropout=0.1)).ops, name)
    outcome = train_pass(net, *inputs, seed=3)
    expected = train_pass(exact, *inputs, seed=3) if net.config.is_dragon else expected
    return outcome.tensors, expected.tensors


@pytest.mark.parametrize(("case", "name"), EVERY_CASE + OTHER_GEMMS)
def test_training_pass_matches_the_reference(case, name):
    assert_within_rounding(compare_training_pass, name, case, slack=gradient_slack(case, name))


@close_for_each_family
def test_a_state_carries_over_any_cut(case, name):
    assert_within_rounding(compare_logits, name, case, (1, 3, 67, 68, 70))


def compare_one_token(case, name):
    inputs, targets = tokens(3, 1), tokens(3, 1, seed=1)
    pair = model(case, name), model(case, "cpu-f64")
    share_projections(*(each._ops for each in pair), name)
    (loss, grads), (expected_loss, expected) = (each.gradients(inputs, targets) for each in pair)
    assert_loss_close(loss, expected_loss, name, slack=4)  # a mean of only three tokens
    return grads, expected


@close_for_each_family
def test_one_token_has_gradients(case, name):
    assert_within_rounding(compare_one_token, name, case)


def compare_packed_with_apart(case, name):
    net, ids = network(case, name), tokens(1, 71)
    # A Dragon's gradients jump where rounding moves a value across a ReLU's corner, so it is compared with itself.
    exact = net if net.config.is_dragon and not name.startswith("rounding") else network(case, "cpu-f64")
    packed = train_pass(net, ids, positions([30, 40], length=70))
    first = train_pass(exact, ids[:, :31], positions([30], length=30))
    second = train_pass(exact, ids[:, 30:], positions([40], length=40))
    apart = {key: grad + second.grads[key] for key, grad in first.grads.items()}
    return packed.grads | {"losses": packed.losses}, apart | {"losses": np.hstack([first.losses, second.losses])}


@close_for_each_family
def test_packed_documents_never_meet(case, name):
    net, where, ids = network(case, name), positions([30, 40], length=70), tokens(1, 71)
    edited = np.where(np.arange(71) < 30, (ids + 1) % 61, ids)
    later = [train_pass(net, each, where).losses[:, 30:] for each in (edited, ids)]
    if (case, name) == ("moe", "numpy-f32"):  # BLAS rounds an expert's rows by their number
        assert_close(*later, name)
    else:
        assert_same_bits(*later)
    assert_within_rounding(compare_packed_with_apart, name, case)


@equal_for_each_family
def test_the_same_bits_again_without_graphs_and_with_recomputation(case, name):
    inputs, _ = reference_pass(case)
    first = train_pass(network(case, name, dropout=0.1), *inputs, seed=3)
    every = name.endswith("bf16") or name == "cpu-f32"
    for recompute in ("states", "mixers", "layers") if every else ("layers",):
        again = train_pass(network(case, name, graphs=False, dropout=0.1), *inputs, seed=3, recompute=recompute)
        assert_same_bits(again.losses, first.losses)
        for key, grad in first.grads.items():
            assert_same_bits(again.grads[key], grad, key)


@equal_for_each_family
def test_each_prompt_of_a_ragged_batch_gets_its_solo_output(case, name):
    specimen = model(case, name)
    prompts = [tokens(length, seed=length).tolist() for length in (70, 1, 3)]
    settings = {"max_new_tokens": 5, "temperature": 0.9, "repetition_penalty": 1.2, "seed": 7}
    alone = [specimen.generate([prompt], **settings)[0] for prompt in prompts]
    assert specimen.generate(prompts, batch_size=2, **settings) == alone


@pytest.mark.parametrize(("case", "name"), paired(MAIN, [name for name in ALL if name.endswith("f32")]))
def test_greedy_generation_follows_the_logits(case, name):
    specimen, prompt = model(case, name, tie_embeddings=False), tokens(66).tolist()
    (new,) = specimen.generate([prompt], max_new_tokens=6, temperature=0)
    logits, _ = specimen.forward([prompt + new])
    assert new == logits[0, 65:-1, :61].argmax(axis=1).tolist()
