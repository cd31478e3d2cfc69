"""Checkpoints that mamba-ssm and transformers wrote, against what they compute. See golden/README.md."""

import functools

import numpy as np
import pytest
from safetensors.numpy import load_file

from backends import GPU, assert_close
from checkpoints import CASES, GOLDEN, opened
from families import paired
from mamba_rt.api.model import Model
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.optim.adamw import AdamW, OptimConfig
from mamba_rt.training.passes import LossProgram

REAL_IDS = 61
# Gradients that miss f16's tolerance, at 0.02: one passes through a norm of two values, and one is a sum that cancels.
TOUCHY = {"falcon-mamba-hf": "1.mixer.x_proj.weight", "mamba3-mimo-official": "0.mixer.dt_bias"}

each_case = pytest.mark.parametrize("case", CASES)
# CI emulates one case of each family.
EMULATED = ["mamba1-hf", "mamba2-hf", "mamba3-siso-official"]
FURTHER = [pytest.param(case, "emulator-f32", marks=pytest.mark.thorough) for case in CASES if case not in EMULATED]


@functools.cache
def expected_of(case):
    return load_file(GOLDEN / f"{case}.expected.safetensors")


@pytest.mark.parametrize(
    ("case", "name"), paired(CASES, ["cpu-f32", *GPU]) + paired(EMULATED, ["emulator-f32"]) + FURTHER
)
def test_logits_and_gradients(case, name):
    model, expected, source = Model(opened(GOLDEN / case, name)), expected_of(case), Checkpoint(GOLDEN / case)
    inputs, targets = expected["tokens"][:, :-1], expected["tokens"][:, 1:]
    assert_close(model.forward(inputs)[0], expected["logits"], name, "logits")

    loss, grads = model.gradients(inputs, targets)
    assert_close(loss, expected["loss"], name, "the loss")
    grads = {f"grad.{source.stored_name(key)}": grad for key, grad in grads.items()}
    assert grads.keys() == {key for key in expected if key.startswith("grad.")}
    touchy = [key for key in grads if name == "cuda-f16" and key.endswith(TOUCHY.get(case, ()))]
    for key, grad in grads.items():
        assert_close(grad, expected[key], "cuda-bf16" if key in touchy else name, key)
    try:
        for key in touchy:
            assert_close(grads[key], expected[key], name, key)
    except AssertionError as error:
        pytest.xfail(str(error))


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
    optimizer = AdamW(net.parameters, OptimConfig(betas=(0.9, 0.95), weight_decay=0.1, vector_decay=0.1, clip=0.5))
    learner = LossProgram(net, inputs.shape, optimizer.loss_scale)
    # In f16, a modest loss scale: a step that overflowed would be skipped.
    net.ops.write(optimizer.loss_scale, np.array([256 if optimizer.scales_loss else 1]))
    losses = []
    for _ in expected["adamw_losses"]:
        losses.append(learner(inputs, targets, weight=1 / inputs.size)().mean(dtype=np.float64))
        optimizer.step(1e-2)
    assert_close(losses, expected["adamw_losses"], name)
