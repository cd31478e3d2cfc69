"""Saving, and finding a model by its folder or its name."""

import json
import sys

import pytest
from safetensors.numpy import load_file

from checkpoints import (
    CASES,
    GOLDEN,
    HYBRIDS,
    assert_refused,
    assert_same_weights,
    copy_of,
    keys_of,
    opened,
    weights_in,
)
from mamba_rt import checkpoint, load
from mamba_rt.checkpoint import Checkpoint, configs
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from specimens import network

DIALECTS = "mamba-ssm", "mamba-ssm-bin", "transformers"
# Golden cases that a dialect refuses, and the word that it names.
INEXPRESSIBLE = {
    ("falcon-mamba-hf", "mamba-ssm-bin"): "mamba1.mixer_rms_eps",
    ("mamba2-attention-official", "transformers"): "attention.",
    ("mamba2-groups-mlp-official", "transformers"): "mamba2+mlp",
    **{(case, "mamba-ssm-bin"): "layers" for case in HYBRIDS},
    **{(case, "transformers"): "mamba3" for case in CASES if case.startswith("mamba3")},
}


def save(net, folder, dialect="mamba-ssm", tokenizer=None, **options):
    checkpoint.save(folder, net.config, net.parameters, tokenizer, dialect, **options)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("case", CASES + HYBRIDS)
def test_a_saved_model_loads_as_it_was_or_is_refused_by_name(tmp_path, case, dialect):
    net, folder = opened(GOLDEN / case), tmp_path / "new"
    if word := INEXPRESSIBLE.get((case, dialect)):
        assert_refused(lambda: save(net, folder, dialect), word)
        assert not folder.exists()
        return
    again = opened(save(net, folder, dialect))
    assert configs.differences(again.config, net.config) == []
    assert again.config == net.config or dialect == "transformers"
    assert_same_weights(weights_in(again), weights_in(net))
    assert contents(save(again, tmp_path / "again", dialect)) == contents(folder)


def test_the_default_dialect_has_mamba_ssms_keys_and_names(tmp_path):
    net = opened(GOLDEN / "mamba2-official")
    save(net, tmp_path, tokenizer=ByteTokenizer(), stop_ids=[3, 4])
    assert json.loads((tmp_path / "config.json").read_text()).keys() == keys_of("mamba2-official").keys()
    assert_same_weights(load_file(tmp_path / "model.safetensors"), weights_in(net))
    assert isinstance(Checkpoint(tmp_path).tokenizer(), ByteTokenizer)
    assert Checkpoint(tmp_path).stop_ids == (3, 4)


@pytest.mark.parametrize("dialect", DIALECTS[:2])
@pytest.mark.parametrize("name", ["cpu-f64", "emulator-bf16", "cuda-f16"])
def test_weights_keep_the_type_that_they_are_held_in(tmp_path, name, dialect):
    net = network("mamba2-odd", name)
    assert_same_weights(weights_in(opened(save(net, tmp_path, dialect), name)), weights_in(net))


def test_options_that_a_peer_lacks_are_refused_by_name(tmp_path):
    net = network("mamba2", "cpu-f32", norm_eps=1e-3)
    assert_refused(lambda: save(net, tmp_path, "mamba-ssm-bin"), "norm_eps")
    assert_refused(lambda: save(network("mamba2-odd", "cpu-f32"), tmp_path, "transformers"), "rms_norm")
    assert_refused(lambda: save(net, tmp_path, "gguf"), "gguf", "transformers")
    assert Checkpoint(save(net, tmp_path)).config == net.config


def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    before = contents(save(network("mamba2", "cpu-f32"), tmp_path))
    monkeypatch.setattr(ByteTokenizer, "save", full_disk)
    other = network("mamba2-odd", "cpu-f32")
    assert_refused(lambda: save(other, tmp_path, tokenizer=ByteTokenizer()), str(tmp_path), "No space")
    assert_refused(lambda: save(other, tmp_path, "mamba-ssm-bin"), "model.safetensors", "another folder")
    assert_refused(lambda: save(other, tmp_path / "config.json"), "config.json")
    assert contents(tmp_path) == before


def test_a_model_can_be_saved_over_its_own_folder(tmp_path):
    net = opened(copy_of("mamba2-hf", tmp_path))
    (tmp_path / ".saving-killed").mkdir()
    assert_same_weights(weights_in(opened(save(net, tmp_path))), weights_in(net))
    assert contents(tmp_path).keys() == {"config.json", "generation_config.json", "model.safetensors"}


def test_a_source_that_is_no_model_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of("mamba2-hf", tmp_path))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "runs").mkdir()
    (tmp_path / "model.safetensors").unlink()
    assert_refused(lambda: Checkpoint("runs/typo"), "runs/typo", "does not exist")
    assert_refused(lambda: Checkpoint("runs"), "runs", "config.json")
    assert_refused(lambda: Checkpoint("config.json"), "config.json", "folder")
    assert_refused(lambda: Checkpoint(tmp_path), "model.safetensors", "pytorch_model.bin")
    assert_refused(lambda: Checkpoint("owner/name"), "owner/name", "pip install")


def test_saving_asks_the_hub_for_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    official = save(network("mamba2", "cpu-f32", vocab_size=50277), tmp_path / "official", "mamba-ssm-bin")
    load(official, "cpu").save(tmp_path / "ours")
    assert_same_weights(weights_in(opened(tmp_path / "ours")), weights_in(opened(official)))
