"""Frozen parameters and LoRA, against the gradients of the whole model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import mamba_rt
import runs
from backends import GPU, assert_close, backend
from families import STACKED, config_of
from mamba_rt.backends import planning_backend
from mamba_rt.nn.finetune import FinetuneConfig
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from specimens import network, positions, tokens, train_pass, weights_of
from tolerances import assert_within_rounding

BATCH = tokens(2, 71), positions([70], [2, 62, 3], length=70)


def tuned(case, name, **keys):
    net = LanguageModel(backend(name), config_of(case), True, FinetuneConfig(**keys))
    for key, values in weights_of(net.config).items():
        net.parameters.write(key, values)
    return net


@pytest.mark.parametrize("case", STACKED)
def test_freezing_changes_no_other_gradient(case):
    whole = train_pass(network(case, "cpu-f32"), *BATCH).grads
    part = train_pass(tuned(case, "cpu-f32", freeze=("*",), unfreeze=("*.0.norm.*", "*.0.*out_proj*")), *BATCH).grads
    assert {"backbone.layers.0.norm.weight", "backbone.layers.0.mixer.out_proj.weight"} <= set(part)
    assert len(part) <= 3
    for key, grad in part.items():
        np.testing.assert_array_equal(grad, whole[key])


def compare_lora_with_merged(case, name):
    net, random = tuned(case, name, lora_rank=8, lora_alpha=4.0), np.random.default_rng(0)
    factors = {key: random.normal(0, 0.1, entry.shape) for key, entry in net.parameters.adapters.items()}
    for key, values in factors.items():
        net.parameters.write(key, values)
    plain = network(case, "cpu-f64")
    for key, values in weights_of(net.config).items():
        merged = values + (
            0.5 * factors[f"{key}.lora_up"] @ factors[f"{key}.lora_down"] if f"{key}.lora_up" in factors else 0
        )
        assert_close(net.parameters.read(key), merged, name, key)
        plain.parameters.write(key, merged)

    actual, expected = train_pass(net, *BATCH), train_pass(plain, *BATCH)
    wanted = {"losses": expected.losses}
    for key in {key.rpartition(".")[0] for key in factors}:
        down, up = f"{key}.lora_down", f"{key}.lora_up"
        wanted[down] = 0.5 * factors[up].T @ expected.grads[key]
        wanted[up] = 0.5 * expected.grads[key] @ factors[down].T
    return actual.grads | {"losses": actual.losses}, wanted


@pytest.mark.parametrize(
    ("case", "name"), [(case, name) for case in STACKED for name in ["cpu-f64", *GPU]] + [("mamba2", "emulator-bf16")]
)
def test_lora_acts_and_learns_as_its_merged_matrices(case, name):
    assert_within_rounding(compare_lora_with_merged, name, case)


def test_frozen_matrices_cost_two_bytes_a_value_and_no_product():
    def plan(**keys):
        ops = planning_backend("bf16")
        net = LanguageModel(ops, config_of("mamba2", d_model=768), True, FinetuneConfig(**keys))
        optimizer = Optimizer(net.parameters, OptimConfig())
        launches = LossProgram(net, (1, 256), optimizer.loss_scale).program.launches
        lasting = ops.memory.planned_bytes - ops.memory.arena_wanted
        return lasting / net.parameters.count, sum(
            launch.name.startswith(("gemm", "loss_wgmma")) for launch in launches
        )

    (whole_bytes, whole_products), (frozen_bytes, frozen_products) = plan(), plan(freeze=("*",), unfreeze=("*.D",))
    assert frozen_bytes < 2.1 and whole_bytes > 17
    assert 3 * frozen_products == 2 * whole_products


@pytest.fixture
def base(tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)
    runs.train("out=base")
    return load_file("base/model.safetensors")


def changed(out, base):
    after = load_file(f"{out}/model.safetensors")
    assert after.keys() == base.keys()
    return {key: after[key] - base[key] for key in base if (after[key] != base[key]).any()}


def test_frozen_parameters_are_saved_as_they_were(base):
    runs.train("out=run init=base finetune.freeze=*.mixer.* finetune.unfreeze=*.D")
    assert set(changed("run", base)) == {key for key in base if ".mixer." not in key or key.endswith(".D")}
    assert not [key for key in np.load("run/checkpoints/step-0000000006/training.npz") if "proj" in key]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_lora_merges_on_save_and_resumes_bit_for_bit(base, device):
    backend(f"{device}-f32")
    keys = f"init=base finetune.lora_rank=2 finetune.lora_targets=*in_proj* train.save_every=3 device={device}"
    runs.train(f"out=whole {keys}")
    if device == "cpu":
        [(key, change)] = changed("whole", base).items()
        assert key.endswith("in_proj.weight") and np.linalg.matrix_rank(change, tol=1e-5) == 2
    assert mamba_rt.load("whole").generate(["1 and"], 2)

    shutil.copytree("whole", "resumed")
    for later in ("checkpoints/step-0000000006", "best"):
        shutil.rmtree(Path("resumed", later))
    assert "'finetune.lora_alpha' was None" in runs.refusal(f"out=resumed {keys} finetune.lora_alpha=1 --resume")
    runs.train(f"out=resumed {keys} --resume")
    runs.assert_same_run("whole", "resumed")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("finetune.freeze=in_proj", "'in_proj' in 'finetune.freeze' matches no parameter"),
        ("finetune.freeze=*", "leaves nothing to train"),
        ("finetune.unfreeze=*.D", "does nothing without"),
        ("finetune.lora_alpha=8", "does nothing without 'finetune.lora_rank'"),
        ("finetune.lora_rank=2 finetune.lora_targets=*conv1d*", "matches no projection"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, monkeypatch, keys, cause):
    runs.move_in(tmp_path, monkeypatch)
    assert cause in runs.refusal(f"out=run {keys}")
    assert not Path("run").exists()
