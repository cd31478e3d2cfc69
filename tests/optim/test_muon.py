"""Muon's step, beside the NumPy backend's and PyTorch's."""

from itertools import pairwise

import numpy as np
import pytest

from backends import ALL, assert_same_bits
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from specimens import network

RATE = 0.02


def stepped(case, name, method="muon", spoiled=False):
    """How far two steps move each parameter, and the weights and gradients that they had."""
    parameters = network(case, name, training=True, n_layer=2).parameters
    optimizer, ops = Optimizer(parameters, OptimConfig(method=method, clip=0.0)), parameters.ops
    optimizer.reset()
    before = {key: parameters.read(key) for key in parameters.learned}
    gradients = np.random.default_rng(0).normal(0, 0.01, (2, parameters.size)).astype(np.float32)
    gradients[:, 0] = np.nan if spoiled else 0
    for each in gradients:
        ops.write(parameters.grads, each * ops.read(optimizer.loss_scale))
        optimizer.step(RATE)
    assert not any(each.any() for each in parameters.take_gradients().values())
    for entry in parameters.learned.values():
        master, *_, value = map(ops.read, [*parameters.homes(entry), entry.parameter.value])
        assert_same_bits(master.astype(value.dtype), value)
    moved = {key: parameters.read(key) - values for key, values in before.items()}
    return moved, before, {key: [entry.view(each) for each in gradients] for key, entry in parameters.learned.items()}


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("case", ["mamba2-odd", "moe"])
def test_a_step_is_the_references(case, name):
    """In 16 bits, five steps with coefficients near 5 magnify each rounding of 2**-9 to a few percent."""
    found, expected = (stepped(case, each)[0] for each in (name, "cpu-f64"))
    for key, values in expected.items():
        assert distance(found[key], values) < (1e-3 if name.endswith("f32") else 0.04), key


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-bf16", "cuda-bf16"])
def test_a_gradient_that_is_not_finite_moves_no_matrix(name):
    assert not any(each.any() for each in stepped("moe", name, spoiled=True)[0].values())


def test_only_the_blocks_matrices_leave_adamw():
    with_muon, without = (stepped("moe", "cpu-f32", method)[0] for method in ("muon", "adamw"))
    changed = {key.split(".")[-2] for key in without if not np.array_equal(with_muon[key], without[key])}
    assert changed == {"in_proj", "out_proj", "fc1", "fc2"}


def test_a_step_is_pytorchs():
    torch = pytest.importorskip("torch")
    moved, before, gradients = stepped("mamba2", "cpu-f32")
    config = network("mamba2", "cpu-f32").config
    channels, keys = config.mamba2.channels(config.d_model), config.mamba2.ngroups * config.mamba2.d_state
    z_x_b_c_dt = np.cumsum([0, channels, channels, keys, keys, channels // config.mamba2.headdim])
    parts = [(key, slice(None)) for key in moved if key.endswith("out_proj.weight")]
    parts += [(key, slice(*ends)) for key in moved if key.endswith("in_proj.weight") for ends in pairwise(z_x_b_c_dt)]
    weights = [torch.nn.Parameter(torch.tensor(before[key][rows])) for key, rows in parts]
    peer = torch.optim.Muon(weights, RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for step in range(2):
        for (key, rows), weight in zip(parts, weights, strict=True):
            weight.grad = torch.tensor(gradients[key][step][rows])
        peer.step()
    assert len(parts) == 12
    for (key, rows), weight in zip(parts, weights, strict=True):
        expected = weight.detach().numpy() - before[key][rows]
        assert distance(moved[key][rows], expected) < 0.04, key  # it iterates in bf16
