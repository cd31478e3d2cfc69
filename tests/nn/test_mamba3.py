"""What is particular to Mamba-3: its record of the last token, its running angles, and MIMO's shorter chunks."""

import numpy as np
import pytest

import oracle
from backends import ALL, assert_close, assert_same_bits, tensor
from mamba_rt.api.model import Model
from mamba_rt.backends.interface.runtime import Carry
from mamba_rt.training.passes import Carried, LossProgram
from mamba_rt.utils.errors import MambaError
from specimens import network, positions, tokens, train_pass, weights_of

CASE = "mamba3-odd"
each_f32 = pytest.mark.parametrize("name", [name for name in ALL if name.endswith("f32")])


def uneven(name):
    """Every rank gets MIMO weights of its own."""
    net, random = network(CASE, name), np.random.default_rng(5)
    for key, values in weights_of(net.config).items():
        if ".mimo_" in key:
            net.parameters.write(key, values + random.normal(0, 0.3, values.shape))
    return net


def some_states(rows):
    return train_pass(uneven("cpu-f64"), tokens(rows, 4, seed=1), positions(*[[3]] * rows, length=3)).final


@each_f32
def test_rows_that_go_on_start_afresh_or_only_pad(name):
    initial, where = some_states(3), positions([37], [16], [0], length=50)
    where[0, :37] += 3
    initial[1] = np.nan
    d_final = np.random.default_rng(2).normal(0, 0.01, initial.shape)
    outcome, expected = (train_pass(uneven(each), tokens(3, 51), where, initial, d_final) for each in (name, "cpu-f64"))

    used = uneven(name).stack.layout.specs[0]["ssm"].size
    assert_same_bits(outcome.final[2], initial[2].astype(np.float32))
    assert_same_bits(outcome.d_initial[2, :used], d_final[2, :used].astype(np.float32))
    assert not outcome.d_initial[1].any()
    assert_close(outcome.final, expected.final, name)
    assert_close(outcome.d_initial, expected.d_initial, name)
    for key, grad in expected.grads.items():
        assert_close(outcome.grads[key], grad, name, key)


@each_f32
def test_gradients_need_no_place_for_the_gradient_of_the_state(name):
    net, initial, ids, where = uneven(name), some_states(1), tokens(1, 6), positions([5], length=5) + 3
    expected, ops = train_pass(net, ids, where, initial).grads, net.ops
    program = LossProgram(
        net, where.shape, tensor(ops, np.ones(1), ops.wide), carried=Carried(Carry(tensor(ops, initial, ops.wide)))
    )
    program(ids[:, :-1], ids[:, 1:], where, 1 / 64, 0)()
    for key, grad in net.parameters.take_gradients().items():
        assert_same_bits(grad, expected[key], key)


@each_f32
def test_angles_stay_accurate_after_many_turns(name):
    """With large steps and one token repeated, a plain f32 sum of the angles would lose the digits that matter."""
    net, changed = network("mamba3", name, n_layer=1), {"backbone.layers.0.mixer.dt_bias": np.array([0.5, 1, 2, 3])}
    net.parameters.write(*next(iter(changed.items())))
    ids = np.concatenate([np.full(2000, 7), tokens(32)])
    assert_close(
        Model(net).forward([ids])[0][0], oracle.logits(net.config, weights_of(net.config) | changed, ids), name
    )


def test_too_high_a_rank_is_refused():
    with pytest.raises(MambaError, match="mimo_rank"):
        network("mamba3", "cpu-f32", mamba3={"is_mimo": True, "mimo_rank": 9})
