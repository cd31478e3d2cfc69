"""Models whose projections are ternary."""

from pathlib import Path

import pytest

import mamba_rt
import oracle
from backbones import backbone, normal
from backends import GPU, assert_close, assert_same_bits
from families import MAIN, config_of
from formulas import coded
from mamba_rt import MambaError, Model
from mamba_rt.backends import planning_backend
from mamba_rt.backends.interface.extras import projections
from mamba_rt.engine.loop import Loop
from mamba_rt.engine.runner import Room
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from runs import metrics, move_in, refusal, train
from specimens import logits_in_pieces, model, network, positions, share_projections, tokens, train_pass, weights_of
from tolerances import assert_within_rounding

CASES = [case for case in [*MAIN, "mamba2-odd", "mamba2-tiles", "dragon-rwkv8"] if case != "moe"]
BATCH = tokens(2, 21), positions([20], [7, 13], length=20)
# Any rounding may move an activation to the next code, which only bf16's tolerance covers.
KERNELS = [("mamba2", "emulator-bf16")] + [(case, name) for case in CASES for name in ("cuda-bf16", "portable-bf16")]
KERNELS += [pytest.param(case, "hopper-bf16", marks=pytest.mark.thorough) for case in CASES]


@pytest.mark.parametrize(("case", "name"), [(case, "cpu-f64") for case in CASES] + KERNELS)
def test_prefill_then_decode_match_the_token_loop(case, name):
    ids, config = tokens(1, 22), config_of(case, ternary=True)
    expected = {"logits": oracle.logits(config, weights_of(config), ids[0])}

    def compare(name):
        return {"logits": logits_in_pieces(model(case, name, ternary=True), ids, [20, 21])[0]}, expected

    assert_within_rounding(compare, name)


@pytest.mark.parametrize("name", ["emulator-bf16", *GPU])
def test_a_ternary_mamba_2_decodes_to_the_bits_of_its_prefill(name):
    specimen, ids = model("mamba2", name, ternary=True), tokens(1, 20)
    last, _ = specimen.forward(ids[:, 19:], specimen.forward(ids[:, :19])[1])
    assert_same_bits(last, specimen.forward(ids)[0][:, 19:])


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_those_of_a_plain_model_with_the_codes_for_weights(case, monkeypatch):
    monkeypatch.setitem(projections.LARGEST_CODE, "int8", 2**50)  # so that coding leaves the activations as they are
    monkeypatch.setattr("mamba_rt.backends.reference.extras.projections.SMALLEST_SCALE", 1e-300)
    ternary, plain = network(case, "cpu-f64", ternary=True), network(case, "cpu-f64")
    for key, entry in ternary.parameters.entries.items():
        if entry.projection:
            plain.parameters.write(key, coded(ternary.parameters.read(key), "ternary"))
    found = train_pass(ternary, *BATCH).grads
    for key, expected in train_pass(plain, *BATCH).grads.items():
        assert_close(found[key], expected, "cpu-f64", key)


def compare_training_pass(case, name):
    pair = [network(case, each, ternary=True) for each in (name, "cpu-f64")]
    share_projections(*(net.ops for net in pair), name)
    found, expected = (train_pass(net, *BATCH) for net in pair)
    return found.grads | {"losses": found.losses}, expected.grads | {"losses": expected.losses}


@pytest.mark.parametrize(("case", "name"), KERNELS)
def test_a_training_pass_matches_the_reference(case, name):
    assert_within_rounding(compare_training_pass, name, case)


@pytest.mark.parametrize(("case", "name"), [("mamba2", "cpu-f32"), ("dragon", "cpu-f32"), *KERNELS])
def test_the_codes_follow_each_update(case, name):
    net, ids = network(case, name, training=True, ternary=True), BATCH[0]
    optimizer = Optimizer(net.parameters, OptimConfig())
    optimizer.reset()
    LossProgram(net, (2, 20), optimizer.loss_scale)(ids[:, :-1], ids[:, 1:])
    optimizer.step(0.05)
    fresh = network(case, name, ternary=True)
    for key in net.parameters.entries:
        fresh.parameters.write(key, net.parameters.read(key))
    assert_same_bits(Model(net).forward(ids[:1, :20])[0], Model(fresh).forward(ids[:1, :20])[0])


@pytest.mark.parametrize("case", ["mamba2", "dragon-rwkv8"])
def test_decoding_codes_only_the_activations(case):
    ops = planning_backend()
    ops.reserve = lambda advice: None
    engine = Loop(LanguageModel(ops, config_of(case, ternary=True)), Room.full(1, 0))
    assert {launch.name for launch in engine.decoder.step().launches} & {"token_codes", "tensor_codes"} == {
        "token_codes"
    }


def test_both_directions_of_a_backbone_share_the_codes():
    net = backbone("mamba2", "cpu-f64", ternary=True, bidirectional=True)
    y, _, backward = net.vjp(normal(1, 6, 5))
    backward(y)
    assert all(grad.any() for grad in net.take_gradients().values())


def test_a_ternary_mamba_trains_and_only_loads_as_such(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)
    train("out=run model.ternary=true train.steps=60")
    assert metrics("run")[-1]["val_loss"] < 3
    assert '"ternary": true' in Path("run/config.json").read_text()
    loaded = mamba_rt.load("run", "cpu")
    assert loaded._network.config.ternary
    for dialect in ("mamba-ssm-bin", "transformers"):
        with pytest.raises(MambaError, match="cannot express this model's 'ternary'"):
            loaded.save("other", dialect)
    with pytest.raises(MambaError, match="'ternary' weights, which cannot be quantised"):
        mamba_rt.load("run", "cpu", quantize="int8")
    assert "cannot adapt 'model.ternary' weights" in refusal("init=run finetune.lora_rank=2")
