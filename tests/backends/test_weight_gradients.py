"""The weights' gradients are put off: their inputs are made again, and they run beside other launches."""

from dataclasses import replace

import numpy as np
import pytest

from backends import assert_close, assert_same_bits, backend, tensor
from mamba_rt.backends import planning_backend
from mamba_rt.backends.cuda.launch import gemm
from mamba_rt.backends.interface.runtime import Parameter
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from mamba_rt.utils import schema
from specimens import network, positions, tokens, train_pass


def planned(recompute="none", **model):
    """A training step at 130m: its GiB, and its launches."""
    config = schema.build(ModelConfig, {"d_model": 768, "n_layer": 24, "vocab_size": 50277, **model})
    net = LanguageModel(planning_backend(), config, training=True)
    optimizer = Optimizer(net.parameters, OptimConfig())
    program = LossProgram(net, (16, 2048), optimizer.loss_scale, recompute=recompute).program
    return net.ops.memory.planned_bytes / 2**30, [launch.name for launch in program.launches]


@pytest.mark.parametrize(
    ("layers", "recompute", "most"), [("mamba1", "none", 15), ("mamba2", "states", 15.8), ("mamba3", "none", 19)]
)
def test_a_step_keeps_no_input_of_a_projection_and_pairs_its_gradients(layers, recompute, most):
    memory, launches = planned(recompute, layers=layers)
    assert memory < most
    assert sum(name.endswith("+ gemm_wgmma") for name in launches) >= 2 * 24 - 2


def test_a_norm_is_not_run_again_for_a_result_that_its_backward_kernel_makes():
    _, launches = planned("mixers", layers="mamba2")
    assert [launches.count(name) for name in ("add_norm", "gated_norm", "ssd_forward")] == [25, 24, 48]


@pytest.mark.parametrize("name", ["hopper-bf16", "cuda-bf16"])
@pytest.mark.parametrize("doubled", [False, True])
def test_only_the_very_result_of_a_norm_is_made_again(name, doubled, monkeypatch):
    """With `doubled`, the projection takes twice the result, which the norm's backward kernel must not replace."""
    monkeypatch.setattr(gemm, "LONG_GEMM", 0)
    ops, random = backend(name, isolate=True), np.random.default_rng(0)
    monkeypatch.setattr(ops.device, "multiprocessors", 132)
    residual = tensor(ops, random.normal(size=(200, 256)), ops.wide)
    dy, matrix = (tensor(ops, random.normal(size=(rows, 256)), ops.dtype) for rows in (200, 256))
    weight = Parameter(matrix, ops.zeros(matrix.shape, ops.wide))
    gain = Parameter(tensor(ops, random.normal(size=256), ops.wide), ops.zeros((256,), ops.wide))

    def both_passes():
        x, total = ops.add_norm(residual, None, gain, None, 1e-5)
        x = ops.scaled_sum(2, x) if doubled else x
        dx = ops.linear_backward(dy, x, weight)
        for _ in range(2):
            ops.add_norm_backward(dx, None, total, gain, None, 1e-5)
        return x

    program = ops.compile(both_passes)
    x = ops.read(program()).astype(float)
    pair = [launch.aside is not None for launch in program.launches if "add_norm_backward" in launch.name]
    assert pair == [doubled, not doubled]
    assert_close(ops.read(weight.grad), ops.read(dy).astype(float).T @ x, "cuda-f32")


@pytest.mark.parametrize("case", ["mamba1-130m", "mamba2-130m", "mamba3-130m"])
@pytest.mark.parametrize("name", ["cuda-bf16", "cuda-fp8"])
def test_a_pair_gives_the_bits_of_its_launches_in_turn(case, name, monkeypatch):
    inputs = tokens(16, 2049), positions(*[[1000, 1048]] * 16, length=2048)
    paired = [train_pass(network(case, name, graphs=graphs), *inputs) for graphs in (True, False)]
    net, pairs = network(case, name), []

    def in_turn(launches, graph, sequence=net.ops.device.sequence):
        pairs.extend(launch for launch in launches if launch.aside)
        return sequence([replace(part, aside=None) for launch in launches for part in launch.parts()], graph)

    monkeypatch.setattr(net.ops.device, "sequence", in_turn)
    apart = train_pass(net, *inputs, recompute="states")
    assert pairs
    for key, grad in apart.grads.items():
        for each in paired:
            assert_same_bits(each.grads[key], grad, key)
