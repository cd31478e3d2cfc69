"""Checkpoints that mamba-ssm and transformers wrote, against what they compute. See golden/README.md."""

import functools
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from backends import GPU
from checkpoints import CASES, GOLDEN, HYBRIDS, copy_of, opened
from families import paired
from mamba_rt.api.model import Model
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from rounding import BITS
from tolerances import assert_loss_close, assert_within_rounding, failing

REAL_IDS = 61
EXPERTS = {"hybrids/granite-moe": 6, "hybrids/jamba-moe": 4, "hybrids/nemotron-h-moe": 8}

each_case = pytest.mark.parametrize("case", CASES)
# CI emulates one case of each mixer, and two hybrids.
EMULATED = ["mamba1-hf", "mamba2-hf", "mamba3-siso-official", "hybrids/falcon-h1", "hybrids/nemotron-h-moe"]
FURTHER = [
    pytest.param(case, name, marks=pytest.mark.thorough)
    for case in CASES + HYBRIDS
    for name in ("emulator-f32", "emulator-bf16", "emulator-f16")
    if case not in EMULATED or name != "emulator-f32"
]


@functools.cache
def expected_of(case):
    return load_file(GOLDEN / f"{case}.expected.safetensors")


@functools.cache
def results(case, name, folder=None):
    """The loss, and the tensors under their names in the expected file."""
    folder = folder or GOLDEN / case
    model, ids, source = Model(opened(folder, name)), expected_of(case)["tokens"], Checkpoint(folder)
    logits, _ = model.forward(ids[:, :-1])
    loss, grads = model.gradients(ids[:, :-1], ids[:, 1:])
    return loss, {"logits": logits} | {f"grad.{key}": grad for key, grad in source.as_stored(grads).items()}


def compare(case, name):
    expected = {key: values for key, values in expected_of(case).items() if key.startswith(("logits", "grad."))}
    return results(case, name)[1], expected


@pytest.mark.parametrize(
    ("case", "name"), paired(CASES + HYBRIDS, ["cpu-f32", *GPU]) + paired(EMULATED, ["emulator-f32"]) + FURTHER
)
def test_logits_and_gradients(case, name):
    assert_loss_close(results(case, name)[0], expected_of(case)["loss"].item(), name)
    if case not in EXPERTS or name.split("-")[1] not in BITS:
        assert_within_rounding(compare, name, case)


@pytest.fixture(scope="module")
def all_chosen(tmp_path_factory):
    """Jamba's projections are halved. At full size, rounding alone breaks the bound on one element on most grids."""
    made = {case: copy_of(case, tmp_path_factory.mktemp("all"), num_experts_per_tok=n) for case, n in EXPERTS.items()}
    file = made["hybrids/jamba-moe"] / "model.safetensors"
    save_file({key: w / 2 if w.ndim > 1 and "proj" in key else w for key, w in load_file(file).items()}, file)
    return made


def compare_with_f64(case, folder, name):
    return results(case, name, folder)[1], results(case, "cpu-f64", folder)[1]


@pytest.mark.parametrize("name", [*GPU, pytest.param("emulator-bf16", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("case", EXPERTS)
def test_logits_and_gradients_when_every_expert_is_chosen(case, name, all_chosen):
    """Stands in for the tensors' check above in 16 bits, where rounding alone sends some tokens to other experts.

    That moves an expert's gradient by up to 0.9 of its largest value, and a bound that allowed it would check nothing.
    """
    assert_within_rounding(compare_with_f64, name, case, all_chosen[case])


@each_case
@pytest.mark.parametrize("kind", ["f32", "f16", "bf16"])
def test_a_constant_loss_fails(case, kind):
    with failing("the loss"):
        assert_loss_close(np.log(64), expected_of(case)["loss"].item(), f"any-{kind}")


@each_case
@pytest.mark.parametrize("name", ["cpu-f32", "rounding9-f16", "rounding9-bf16"])
def test_zeroed_and_scaled_gradients_fail(case, name):
    """Any gradient, if it is zeroed. A twentieth only shows in one that is well-conditioned, as out_proj's is."""
    assert_within_rounding(compare, name, case)
    tensors = results(case, name)[1]
    grads = [key for key in tensors if key.startswith("grad.")]
    for factor, keys in ((0, grads), (0.95, [key for key in grads if key.endswith("out_proj.weight")])):
        with (
            mock.patch.dict(tensors, {key: factor * tensors[key] for key in keys}),
            failing() as failure,
        ):
            assert_within_rounding(compare, name, case)
        assert [key for key in keys if f"{key}:" not in str(failure.value)] == []


@each_case
@pytest.mark.parametrize("name", ["cpu-f32", "cuda-f32"])
def test_greedy_tokens(case, name):
    net, expected = opened(GOLDEN / case, name), expected_of(case)["greedy"]
    model, ids = Model(net), expected[:, :5]
    if net.config.vocab_size == REAL_IDS:
        assert model.generate(ids.tolist(), max_new_tokens=16, temperature=0) == expected[:, 5:].tolist()
    state = None
    for wanted in expected[:, 5:].T:
        logits, state = model.forward(ids, state)
        ids = logits[:, -1:, :REAL_IDS].argmax(axis=2)
        assert ids[:, 0].tolist() == wanted.tolist()


@each_case
@pytest.mark.parametrize("name", ["cpu-f32", *GPU])
def test_adamw_losses(case, name):
    net, expected = opened(GOLDEN / case, name, training=True), expected_of(case)
    inputs, targets = expected["tokens"][:, :-1], expected["tokens"][:, 1:]
    optimizer = Optimizer(net.parameters, OptimConfig(betas=(0.9, 0.95), weight_decay=0.1, vector_decay=0.1, clip=0.5))
    learner = LossProgram(net, inputs.shape, optimizer.loss_scale)
    # In f16, a modest loss scale: a step that overflowed would be skipped.
    net.ops.write(optimizer.loss_scale, np.array([256 if optimizer.scales_loss else 1]))
    losses = []
    for _ in expected["adamw_losses"]:
        losses.append(learner(inputs, targets, weight=1 / inputs.size)().mean(dtype=np.float64))
        optimizer.step(1e-2)
    assert_loss_close(losses, expected["adamw_losses"], name, slack=16)  # errors grow with each update
