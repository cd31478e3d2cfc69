"""What only the Dragon promises or refuses. The tests of all families check its maths."""

import json
import re
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import mamba_rt
from backbones import backbone, normal
from backends import assert_same_bits
from families import config_of
from mamba_rt import BackboneState, MambaError, backends
from mamba_rt.backends.cuda import collectives
from mamba_rt.cli import infer
from mamba_rt.distributed.group import ProcessGroup
from mamba_rt.training.config import RunConfig, plain
from mamba_rt.training.step import TrainStep
from mamba_rt.utils import schema
from runs import assert_same_run, metrics, move_in, refusal, train
from specimens import model, network, tokens

SHIPPED, DRAGON = "configs/dragon.yaml", "model.layers=dragon model.n_layer=2"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)


def test_the_shipped_config_trains_and_infer_runs_it(capsys):
    shorter = "train.steps=40 train.batch_size=2 optim.warmup_steps=5 train.eval_tokens=128 sample.max_tokens=4"
    train(f"device=cpu out=run data.path=book.txt {shorter}", SHIPPED)
    assert metrics("run")[-1]["val_loss"] < 2.5
    capsys.readouterr()
    infer.main(["run", "--device", "cpu", "--prompt", "12 an", "--temperature", "0", "--max-tokens", "8"])
    assert mamba_rt.load("run", "cpu").generate(["12 an"], 8, 0)[0] in capsys.readouterr().out


@pytest.mark.parametrize("options", ["model.dropout=0.1", "model.dragon.memory=rwkv8 model.ternary=true"])
def test_a_run_resumes_to_the_same_bytes(options):
    options += f" {DRAGON} optim.final_lr_fraction=1 train.eval_every=3 train.segment_len=8 train.carry_state=true"
    train(f"out=whole {options}")
    train(f"out=run train.steps=3 {options}")
    train(f"out=run --resume {options}")
    assert_same_run("run", "whole")


def test_a_dry_run_plans_less_memory_the_more_is_recomputed(capsys):
    for recompute in ("none", "mixers", "layers"):
        train(f"--dry-run device=cuda model.dragon.position=rope model.n_layer=12 train.recompute={recompute}", SHIPPED)
    planned = [int(each.replace(",", "")) for each in re.findall(r"memory: ([\d,]+) bytes", capsys.readouterr().out)]
    assert planned[0] > planned[1] > planned[2]


def test_a_run_from_before_these_keys_resumes():
    train("out=run train.steps=3")
    (path,) = Path("run/checkpoints").glob("*/config.yaml")
    path.write_text(older := re.sub(r"  ternary: .*\n|  dragon:\n(    .*\n)+", "", path.read_text()))
    assert "dragon" not in older and "ternary" not in older
    train("out=run --resume")
    assert metrics("run")[-1]["step"] == 6


@pytest.mark.parametrize("case", ["dragon-rwkv8", "dragon-rope", "dragon-slopes", "dragon-erf"])
def test_a_folder_holds_the_model_and_passes_for_nobody_elses(case):
    original, ids = model(case, "cpu-f32"), tokens(1, 9)
    original.save("saved")
    assert json.loads(Path("saved/config.json").read_text()).keys() == {"model_type", "mamba_rt"}
    assert_same_bits(mamba_rt.load("saved", "cpu").forward(ids)[0], original.forward(ids)[0])
    for dialect in ("mamba-ssm-bin", "transformers"):
        with pytest.raises(MambaError, match=f"'{dialect}' cannot express 'dragon' layers"):
            original.save("other", dialect)
    with pytest.raises(MambaError, match="'dragon' layers, which cannot be quantised"):
        mamba_rt.load("saved", "cpu", quantize="int8")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format version 2 is newer"),
        ('"n_layer": 2', '"n_layer": 2000000000', "n_layer' must be from 1 to 4096"),
        ('"expand": 2', '"expand": 1000000', "has the shape"),
        ('"heads": 2,', "", "missing key 'mamba_rt.model.dragon.heads'"),
        ('"ternary": false,', "", "missing key 'mamba_rt.model.ternary'"),
        ('"dragon"\n', '"mamba2"\n', "is not 'dragon'"),
        ('"model_type"', '"hidden_size": 32, "model_type"', "unknown key 'hidden_size'"),
    ],
)
def test_a_changed_config_file_is_refused(old, new, message):
    model("dragon", "cpu-f32").save("saved")
    path = Path("saved/config.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(MambaError, match=message):
        mamba_rt.load("saved", "cpu")


@pytest.mark.parametrize("changes", [{"n_layer": 3}, {"dragon": {"heads": 4, "expand": 2}}, {"ternary": True}])
def test_a_state_does_not_pass_to_another_model_with_the_same_weights(changes):
    first, other = network("dragon", "cpu-f32"), network("dragon", "cpu-f32", **changes)
    for key in first.parameters.entries:
        other.parameters.write(key, first.parameters.read(key))
    with pytest.raises(MambaError, match="another model"):
        mamba_rt.Model(other).forward([[1]], mamba_rt.Model(first).read([[1, 2]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("model.layers=[dragon,mamba2]", "cannot mix 'dragon'"),
        ("model.d_intermediate=8", "'model.d_intermediate' is not for 'dragon'"),
        ("model.bidirectional=true", "'model.bidirectional' is not for 'dragon'"),
        ("model.dragon.heads=5", "'model.dragon.heads' must divide the 64 channels"),
        ("model.dragon.heads=64 model.dragon.position=rope", "heads of even width"),
        ("model.dragon.memory=rwkv8 model.dragon.position=rope", "'model.dragon.position' does nothing"),
        ("model.dragon.slopes=[1,2]", "'model.dragon.slopes' needs"),
        ("model.dragon.position=pope train.carry_state=true", "'train.carry_state'"),
        ("finetune.lora_rank=2", "'finetune.lora_rank' cannot adapt 'dragon' layers"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, message):
    assert message in refusal(f"{DRAGON} {options}")


def test_frozen_weights_stay_and_change_no_other_gradient():
    train(f"out=first {DRAGON} model.dragon.memory=rwkv8 train.steps=1")
    options = "init=first train.steps=1 optim.clip=0"
    train(f"out=all {options}")
    train(f"out=part {options} finetune.freeze=* finetune.unfreeze=*encoder_y*")
    first, whole, part = (load_file(f"{out}/model.safetensors") for out in ("first", "all", "part"))
    for key, values in part.items():
        assert_same_bits(values, (whole if "encoder_y" in key else first)[key], key)


def test_a_fault_names_its_layer(monkeypatch):
    monkeypatch.setattr("mamba_rt.nn.dragon.alibi_decay", lambda heads, slopes: (float("nan"),) * heads)
    assert "the output of backbone.layers.0.mixer is not finite" in refusal(DRAGON)


def test_a_backbone_with_rotations_refuses_positions_that_would_wrap():
    net, x = backbone("dragon-rope", "cpu-f32"), normal(1, 3, 5)
    with pytest.raises(MambaError, match="must have fewer than 1,073,741,824 tokens"):
        net.forward(x, BackboneState(net.forward(x)[1].values, [2**30]))


def test_ranks_add_up_a_shared_gradient_only_after_every_layer_has_added_to_it(monkeypatch):
    class Pair(ProcessGroup):
        size = 2

        def connect(self, ops):
            return collectives.CudaCollectives(ops, collectives.Transport)

    monkeypatch.setattr(collectives, "BUCKET", 1024)
    config = schema.build(RunConfig, {"model": plain(config_of("dragon-rwkv8"))})
    learner = TrainStep(backends.planning_backend(), config, Pair())
    grads, sent = learner.network.parameters.grads, []
    for launch in learner._last_backward.program.launches[:-1]:
        spans = [(each.offset, each.offset + each.span) for each in launch.tensors() if each.buffer is grads.buffer]
        assert not any(start < until and since < end for start, end in spans for since, until in sent)
        sent += spans * (launch.name == "start_sum")
    assert sum(end - start for start, end in sent) == grads.span
