"""The backbone on float inputs: against the language model, finite differences and the f64 reference."""

import dataclasses
import functools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from backbones import backbone, normal
from backends import GPU, assert_close, assert_same_bits
from families import MAIN, SMALL, WIDE, config_of
from mamba_rt import Backbone, BackboneState, MambaError
from specimens import gradient_slack, model, network, share_projections, tokens, weights_of
from tolerances import assert_within_rounding

# The emulator is slow, so it gets one type, and the one family whose state a backbone lays out in its own way.
DEVICES = ["emulator-f32", "cuda-f32", "cuda-bf16", "portable-bf16"]
CASES = [(case, name) for case in MAIN for name in ["cpu-f32", *DEVICES[1:]]] + [(case, "cuda-bf16") for case in WIDE]
each_family = pytest.mark.parametrize("case", MAIN)
RESETS = np.zeros((2, 70), bool)
RESETS[1, [0, 2, 66]] = True


def learning_pass(net, state, x=None):
    """Everything that a pass gives, by name, and its loss."""
    y, final, backward = net.vjp(normal(2, 70, 5) if x is None else x, state, RESETS)
    dy, d_final = normal(*y.shape, seed=1), final and normal(2, net.state_size, seed=2) / 10
    dx, d_initial = backward(dy, d_final)
    found = {"y": y, "dx": dx} | ({"final": final.values, "d_initial": d_initial} if state else {})
    return found | net.take_gradients(), (y * dy).sum() + ((final.values * d_final).sum() if final else 0)


@functools.cache
def reference(case, bidirectional=False):
    net = backbone(case, "cpu-f64", bidirectional=bidirectional)
    _, state = net.forward(normal(2, 5, 5, seed=3))
    return state, learning_pass(net, state)[0]


@each_family
def test_without_projections_it_is_the_language_models_stack(case):
    weights, ids = dict(weights_of(config_of(case))), tokens(2, 20)
    table = weights.pop("backbone.embedding.weight")
    head = weights.pop("lm_head.weight", table)
    net = Backbone(dataclasses.asdict(config_of(case)), device="cpu", dtype="f64")
    net.write_weights(weights)
    assert_close(net.forward(table[ids])[0] @ head.T, model(case, "cpu-f64").forward(ids)[0], "cpu-f64")


def both_ways(cases):
    """The Dragon only reads onward."""
    return [(*case, both) for case in cases for both in (False, True) if not (both and config_of(case[0]).is_dragon)]


@pytest.mark.parametrize(("case", "bidirectional"), both_ways(zip(MAIN)))
def test_gradients_match_finite_differences(case, bidirectional):
    net, (state, found) = backbone(case, "cpu-f64", bidirectional=bidirectional), reference(case, bidirectional)
    weights, x = net.read_weights(), normal(2, 70, 5)

    def check(loss_at, *gradients):
        directions = [normal(*each.shape, seed=seed) for seed, each in enumerate(gradients, 4)]
        high, low = (loss_at(*(step * each for each in directions)) for step in (1e-6, -1e-6))
        expected = sum((gradient * each).sum() for gradient, each in zip(gradients, directions, strict=True))
        assert (high - low) / 2e-6 == pytest.approx(expected, rel=1e-5)

    def with_weights_moved(*moves):
        net.write_weights({key: weights[key] + move for key, move in zip(weights, moves, strict=True)})
        return learning_pass(net, state)[1]

    check(lambda move: learning_pass(net, state, x + move)[1], found["dx"])
    if state:
        check(lambda move: learning_pass(net, BackboneState(state.values + move, state.lengths))[1], found["d_initial"])
    check(with_weights_moved, *(found[key] for key in weights))
    assert all(found[key].any() for key in weights)


def compare_learning_pass(case, bidirectional, name):
    net, (state, expected) = backbone(case, name, bidirectional=bidirectional), reference(case, bidirectional)
    if dragon := config_of(case).is_dragon:
        share_projections(net._ops, (exact := backbone(case, "cpu-f64"))._ops, name)
    found, _ = learning_pass(net, state)
    return found, learning_pass(exact, state)[0] if dragon else expected


@pytest.mark.parametrize(("case", "name", "bidirectional"), both_ways([*CASES, ("mamba2-odd", "emulator-f32")]))
def test_a_learning_pass_matches_the_reference(case, name, bidirectional):
    assert_within_rounding(compare_learning_pass, name, case, bidirectional, slack=gradient_slack(case, name))


def compare_steps_and_passes(case, name):
    x, resets = normal(2, 72, 5), np.zeros((2, 72), bool)
    resets[1, 62] = True
    net, (expected, last) = backbone(case, name), backbone(case, "cpu-f64").forward(x, resets=resets)
    stepper, (head, state) = net.stepper(2), net.forward(x[:, :60])
    stepper.write_state(state)
    steps = np.stack([stepper.step(x[:, t], resets[:, t]) for t in range(60, 67)], axis=1)
    state = stepper.read_state()
    stepper.step(x[:, 0])
    tail, state = net.forward(x[:, 67:], state)
    assert state.lengths.tolist() == last.lengths.tolist() == [72, 10]
    return {"y": np.concatenate([head, steps, tail], axis=1)}, {"y": expected}


@pytest.mark.parametrize(("case", "name"), [*CASES, ("mamba2", "cuda-f16"), ("mamba2-odd", "emulator-f32")])
def test_steps_and_passes_hand_their_states_to_each_other(case, name):
    assert_within_rounding(compare_steps_and_passes, name, case)


@pytest.mark.parametrize("name", DEVICES)
def test_new_weights_leave_a_steppers_past_as_it_was(name):
    def states(name):
        net = backbone("mamba2-odd", name)
        stepper = net.stepper(2)
        for token in normal(3, 2, 5):
            stepper.step(token)
        net.write_weights({key: values + 3 for key, values in net.read_weights().items() if "A_log" in key})
        before = stepper.read_state().values
        return {"before": before, "y": stepper.step(token), "after": stepper.read_state().values}

    assert_within_rounding(lambda each: (states(each), states("cpu-f64")), name)


def test_a_loop_may_run_for_more_than_2_to_the_31_steps():
    net, x = backbone("mamba2", "cpu-f32"), normal(1, 9, 5)
    _, state = net.forward(x)
    old, stepper = BackboneState(state.values, [2**31 - 3]), net.stepper()
    stepper.write_state(old)
    expected = net.forward(x, state)[0]
    assert_same_bits(net.forward(x, old)[0], expected)
    assert_close(np.stack([stepper.step(x[:, t]) for t in range(9)], axis=1), expected, "cpu-f32")
    assert stepper.read_state().lengths.tolist() == [net.forward(x, old)[1].lengths[0]] == [2**31 + 6]


@pytest.mark.parametrize("name", ["cpu-f64", *DEVICES])
def test_passes_that_wait_together_give_the_gradient_of_one_long_pass(name):
    net, x, dy = backbone("mamba2-odd", name), normal(1, 9, 5), normal(1, 9, 3, seed=1)
    expected_dx, nothing = net.vjp(x)[2](dy)
    expected, state, backwards = net.take_gradients(), None, []
    for piece in np.split(x, 3, axis=1):
        _, state, backward = net.vjp(piece, state)
        backwards.append(backward)
    net.forward(x)
    d_state, pieces = None, []
    for backward, piece in zip(backwards[::-1], np.split(dy, 3, axis=1)[::-1], strict=True):
        dx, d_state = backward(piece, d_state)
        pieces.insert(0, dx)
    assert d_state is nothing is None
    assert_close(np.concatenate(pieces, axis=1), expected_dx, name, slack=4)  # a whole layer, and both sides round
    for key, gradient in net.take_gradients().items():
        assert_close(gradient, expected[key], name, key, slack=4)


@pytest.mark.parametrize("case", [case for case in SMALL if not config_of(case).is_dragon])
def test_bidirectional_layers_treat_both_ends_of_each_document_alike(case):
    net, x = backbone(case, "cpu-f64", bidirectional=True, embedding_multiplier=1, logits_multiplier=1), normal(1, 9, 5)
    weights = net.read_weights()
    y, state = net.forward(x, resets=[np.arange(9) == 4])
    assert state is None
    for key in [key for key in weights if ".reverse." in key]:
        other = key.replace(".reverse.", ".")
        weights[key], weights[other] = weights[other], weights[key]
    net.write_weights(weights)
    for document in (np.s_[:, :4], np.s_[:, 4:]):
        assert_close(net.forward(x[document][:, ::-1])[0][:, ::-1], y[document], "cpu-f64")


def test_bidirectional_layers_are_refused_where_they_make_no_sense():
    net, x = backbone("mamba2", "cpu-f32", bidirectional=True), normal(1, 4, 5)
    for attempt in (
        net.stepper,
        lambda: net.forward(x, BackboneState([[0.0]], [1])),
        lambda: net.vjp(x)[2](x[..., :3], [[0.0]]),
        lambda: network("mamba2", "cpu-f32", bidirectional=True),
    ):
        with pytest.raises(MambaError, match="bidirectional"):
            attempt()


def train(net):
    y, _, backward = net.vjp(normal(2, 6, 5))
    backward(y)
    return net.update()


@pytest.mark.parametrize("name", ["cpu-f32", "cpu-f64", *GPU[:2]])
def test_a_saved_backbone_learns_on_with_the_same_bits(name, tmp_path):
    net, (device, dtype) = backbone("mamba2", name, dropout=0.2), name.split("-")
    train(net)
    net.save(tmp_path / "new" / "net")
    loaded, before = Backbone.load(tmp_path / "new" / "net", device=device, dtype=dtype), net.read_weights()
    assert train(loaded) == train(net) > 0
    for key, values in net.read_weights().items():
        assert_same_bits(loaded.read_weights()[key], values, key)
        assert (values != before[key]).any(), key


def test_dropout_is_new_in_each_learning_pass_and_absent_from_the_others():
    net, x = backbone("mamba2", "cpu-f32", dropout=0.2), normal(1, 4, 5)
    assert (net.vjp(x)[0] != net.vjp(x)[0]).any()
    assert_same_bits(net.forward(x)[0], backbone("mamba2", "cpu-f32").forward(x)[0])


def test_a_gradient_that_is_not_finite_changes_no_weight():
    net = backbone("mamba2", "cpu-f32")
    before, (y, _, backward) = net.read_weights(), net.vjp(normal(1, 4, 5))
    backward(y * np.nan)
    assert np.isnan(net.update())
    np.testing.assert_equal(net.read_weights(), before)
    assert np.isfinite(train(net))


def test_a_bad_file_is_named(tmp_path):
    path = tmp_path / "net"
    backbone("mamba2", "cpu-f32").save(path)
    whole, tensors = path.read_bytes(), safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata()
    for data, cause in [
        (whole[:-9], "damaged"),
        (b"", "damaged"),
        (safetensors.numpy.save(tensors), "not a saved backbone"),
        (safetensors.numpy.save(tensors, header | {"format_version": "2"}), "version 2"),
        (safetensors.numpy.save(tensors, header | {"settings": "{}"}), "missing key"),
        (safetensors.numpy.save({k: v for k, v in tensors.items() if k != "input.bias"}, header), "'input.bias'"),
        (safetensors.numpy.save(tensors | {"counts": np.zeros(3)}, header), "'counts'"),
    ]:
        path.write_bytes(data)
        with pytest.raises(MambaError, match=f"net: .*{cause}"):
            Backbone.load(path, device="cpu")


def test_bad_calls_name_their_cause(tmp_path):
    net, x, sizes = backbone("attention", "cpu-f32"), normal(2, 81, 5), {"d_model": 64, "n_layer": 1}
    (y, long, used), stale, full = net.vjp(x), net.vjp(x)[2], net.stepper(2)
    used(y)
    net.update()
    full.write_state(net.forward(x[:, :80])[1])
    for attempt, cause in [
        (lambda: net.forward(x[0]), r"\(sequences, length, 5\), not \(81, 5\)"),
        (lambda: net.forward(x[:, :0]), "shape"),
        (lambda: net.forward([[["a"] * 5]]), "real numbers"),
        (lambda: net.forward([[[1], [1, 2]]]), "must be an array"),
        (lambda: net.forward(x, resets=np.full((2, 81), 2)), "true and false"),
        (lambda: net.forward(x, long.values), "BackboneState"),
        (lambda: net.forward(x[:1], long), "2 sequences"),
        (lambda: net.forward(x, BackboneState(long.values[:, 1:], [1, 1])), "state.values"),
        (lambda: net.forward(x, long), "81 tokens"),
        (lambda: full.step(x[:, 0]), "81 tokens"),
        (lambda: BackboneState(long.values, [1, -1]), "lengths"),
        (lambda: used(y), "already run"),
        (lambda: stale(y), "weights have changed"),
        (lambda: net.vjp(x)[2](x), "'dy'"),
        (lambda: net.update(lr=-1), "'lr'"),
        (lambda: net.write_weights({"input": x}), "no weight 'input'"),
        (lambda: net.write_weights({"output.bias": [0, 1]}), "shape"),
        (lambda: net.write_weights({"output.bias": [0, 1, np.inf]}), "not finite"),
        (lambda: net.save(tmp_path), "folder"),
        (lambda: Backbone.load(tmp_path / "absent", device="cpu"), "no such file"),
        (lambda: Backbone(sizes | {"d_modle": 1}), "model.d_model"),
        (lambda: Backbone(sizes, optim={"warmup_steps": 3}), "no schedule"),
        (lambda: Backbone(sizes, optim={"decay_steps": 3}), "no schedule"),
        (lambda: Backbone(sizes | {"layers": "attention"}, device="cpu").stepper(), "'capacity'"),
        (lambda: backbone("mamba2", "emulator-f16").vjp(x), "f16"),
    ]:
        with pytest.raises(MambaError, match=cause):
            attempt()


def test_the_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["custom_loss.py", "30"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_loss.py"))
    first, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:2])
    assert last < first / 3
