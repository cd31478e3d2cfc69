"""Adapters apart from their base. tests/peers/test_peft.py compares them with PEFT's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import runs
from backends import assert_close, assert_same_bits
from checkpoints import GOLDEN
from mamba_rt import MambaError, Trainer, load
from mamba_rt.cli import infer
from specimens import tokens

BASE, IDS = GOLDEN / "hybrids/granite-moe", tokens(1, 20)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def tuned(steps=2, **finetune):
    return learn(Trainer(BASE, "cpu", finetune={"lora_rank": 2, "lora_alpha": 3, **finetune}), steps)


def learn(trainer, steps):
    for _ in range(steps):
        trainer.backward(IDS, [1])
        trainer.update(0.02)
    return trainer


def logits(model):
    return model.forward(IDS)[0]


def test_an_adapter_applies_by_name_by_itself_and_beside_its_base(tmp_path):
    trainer = tuned(unfreeze=["*norm_f*", "*embedding*"])
    trainer.save_adapter(tmp_path / "adapter")
    for folder in (BASE, tmp_path / "adapter"):
        shutil.copytree(folder, tmp_path / "both", dirs_exist_ok=True)
    expected = logits(trainer.model)
    assert np.abs(expected - logits(load(BASE, "cpu"))).max() > 0.1
    for folder, adapter in (BASE, tmp_path / "adapter"), (tmp_path / "adapter", None), (tmp_path / "both", None):
        assert_close(logits(load(folder, "cpu", adapter=adapter)), expected, "cpu-f32")
    for save in (trainer.model.save, trainer.save_adapter):
        with pytest.raises(MambaError, match="would be applied"):
            save(tmp_path / "both")


def test_over_quantised_weights_it_stays_apart_and_training_resumes(tmp_path):
    trainer = tuned(quantize="int4")
    trainer.save(tmp_path / "whole")
    resumed, state = Trainer(tmp_path / "whole", "cpu"), trainer.model.read(IDS)
    resumed.save_adapter(tmp_path / "adapter")
    loaded = load(BASE, "cpu", quantize="int4", adapter=tmp_path / "adapter")
    loaded.save(tmp_path / "again")
    continued = Trainer(tmp_path / "again", "cpu", finetune={"lora_rank": 3})
    for model in (loaded, load(tmp_path / "whole", "cpu"), load(tmp_path / "again", "cpu"), continued.model):
        assert_close(logits(model), logits(trainer.model), "cpu-f32")
    assert_same_bits(logits(learn(resumed, 1).model), logits(learn(trainer, 1).model))
    with pytest.raises(MambaError, match="another model"):
        trainer.model.generate([[1]], state=state)
    with pytest.raises(MambaError, match="with a LoRA of rank 2"):
        Trainer(tmp_path / "again", "cpu", finetune={"lora_rank": 1})


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_run_saves_its_adapter_apart(quantize, tmp_path, monkeypatch, capsys):
    runs.move_in(tmp_path, monkeypatch)
    runs.train("out=base")
    keys = "init=base finetune.lora_rank=2 train.save_every=3" + (f" finetune.quantize={quantize}" if quantize else "")
    runs.train(f"out=run {keys}")
    assert json.loads(Path("run/best/adapter", CONFIG).read_text())["base_model_name_or_path"] == str(tmp_path / "base")
    apart = load("base", "cpu", quantize=quantize, adapter="run/adapter")
    assert_close(logits(apart), logits(load("run", "cpu")), "cpu-f32")
    assert Path("run", CONFIG).exists() == bool(quantize)

    shutil.copytree("run", "resumed")
    shutil.rmtree("resumed/checkpoints/step-0000000006")
    runs.train(f"out=resumed {keys} --resume")
    runs.assert_same_run("run", "resumed")
    assert Path("run/adapter", WEIGHTS).read_bytes() == Path("resumed/adapter", WEIGHTS).read_bytes()
    with pytest.raises(SystemExit, match=f"'base' has no {CONFIG}"):
        infer.main(["base", "--adapter", "base", "--prompt", "1 and"])


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): values for name, values in tensors.items()}


@pytest.mark.parametrize(
    ("keys", "change", "cause"),
    [
        ({"use_dora": True}, dict, "'use_dora' is True"),
        ({"peft_type": "IA3"}, dict, "only 'LORA'"),
        ({"init_lora_weights": "pissa"}, dict, "'init_lora_weights'"),
        ({"lora_alpha": "big"}, dict, "'lora_alpha' must be"),
        ({"alpha_pattern": {"(": 1}}, dict, "broken regular expression"),
        ({"base_model_name_or_path": None}, dict, "names no base"),
        ({"base_model_name_or_path": "./gone"}, dict, "'./gone' does not exist"),
        ({"base_model_name_or_path": "."}, dict, "never comes to one with weights"),
        ({}, renamed("layers.0", "layers.99"), "has no place in the base"),
        ({}, renamed("lora_B", "lora_C"), "lacks its other factor"),
        ({}, lambda tensors: {name: values[:2, :2].copy() for name, values in tensors.items()}, "adapts a matrix of"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(keys, change, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuned(0).save_adapter(".")
    Path(CONFIG).write_text(json.dumps(json.loads(Path(CONFIG).read_text()) | keys))
    save_file(change(load_file(WEIGHTS)), WEIGHTS)
    with pytest.raises(MambaError, match=cause):
        load(".", "cpu")
