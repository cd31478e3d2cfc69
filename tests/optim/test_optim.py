"""The optimizer's guards and schedule. The golden tests check its arithmetic."""

import numpy as np
import pytest

from backends import ALL, assert_same_bits
from mamba_rt.backends.interface.core import Status
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import FIRST_LOSS_SCALE, Optimizer
from specimens import network


def prepared(name, **settings):
    net = network("mamba2", name, training=True)
    optimizer = Optimizer(net.parameters, OptimConfig(**settings))
    optimizer.reset()
    return net.ops, net.parameters, optimizer


@pytest.mark.parametrize("name", ALL)
def test_only_matrices_and_filters_decay(name):
    _, parameters, optimizer = prepared(name, weight_decay=0.5)
    before = {key: parameters.read(key) for key in parameters.entries}
    optimizer.step(0.5)
    for key, values in before.items():
        assert_same_bits(parameters.read(key), values * np.float32(0.75 if values.ndim > 1 else 1), key)


@pytest.mark.parametrize("name", ALL)
def test_a_gradient_that_is_not_finite_changes_nothing(name):
    ops, parameters, optimizer = prepared(name)
    before = ops.read(parameters.master)
    ops.write(parameters.grads, np.where(np.arange(parameters.size) == 99, np.nan, 1))
    optimizer.step(0.1)
    assert_same_bits(ops.read(parameters.master), before)
    assert not ops.read(optimizer.moments).any() and not ops.read(parameters.grads).any()
    assert Status(*ops.read(optimizer.status))[:2] == (0, 1)


@pytest.mark.parametrize("name", ["emulator-f16", "cuda-f16"])
def test_the_loss_scale_follows_overflows(name, monkeypatch):
    monkeypatch.setattr("mamba_rt.optim.optimizer.GROWTH_INTERVAL", 2)
    ops, parameters, optimizer = prepared(name)
    scales = []
    for value in (np.inf, np.inf, 1, 1, 1):
        ops.write(parameters.grads, np.full(parameters.size, value))
        optimizer.step(0.1)
        scales.append(ops.read(optimizer.loss_scale)[0] / FIRST_LOSS_SCALE)
    assert scales == [0.5, 0.25, 0.25, 0.5, 0.5]
    assert Status(*ops.read(optimizer.status))[:2] == (3, 2)


def test_warm_up_then_cosine():
    config = OptimConfig(lr=2, warmup_steps=4, final_lr_fraction=0.1)
    rates = [config.learning_rate(step, 15) for step in (1, 4, 5, 10, 15)]
    assert rates == pytest.approx([0.5, 2, 2, 1.1, 0.2])


def test_warm_up_then_constant_then_a_straight_decay():
    config = OptimConfig(lr=2, warmup_steps=4, decay_steps=5, final_lr_fraction=0)
    assert [config.learning_rate(step, 15) for step in (1, 5, 10, 11, 15)] == pytest.approx([0.5, 2, 2, 1.6, 0])
    assert OptimConfig(lr=2, decay_steps=0).learning_rate(15, 15) == 2
