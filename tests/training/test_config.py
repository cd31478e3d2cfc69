"""Reading run configs: YAML as people write it, overrides, refusals, and the configs that ship."""

import dataclasses
import re
from pathlib import Path

import pytest

from checkpoints import GOLDEN
from mamba_rt.nn.stack import MIXERS
from mamba_rt.training.config import dotted, plain
from mamba_rt.training.config_file import read_settings
from mamba_rt.training.recipe import Recipe
from mamba_rt.training.snapshot import config_text
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import shipped
from runs import CONFIG, SCRIPT, move_in, refusal, train


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)


def config_of(text, *overrides):
    Path("given.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Recipe(read_settings("given.yaml", overrides)).config


def test_numbers_in_every_spelling():
    config = config_of(
        "model: {d_model: 64, n_layer: 010, mamba2: {dt_limit: [0, .inf]}}\n"
        "optim: {lr: 2e-5, betas: [.9, '0.99']}\ntrain: {steps: 1e4, eval_tokens: 1_000, carry_state: yes}\nout: 2024"
    )
    assert (config.optim.lr, config.optim.betas, config.model.mamba2.dt_limit) == (2e-5, (0.9, 0.99), (0, float("inf")))
    assert (config.train.steps, config.train.eval_tokens, config.model.n_layer) == (10_000, 1000, 10)
    assert config.train.carry_state is True and config.out == "2024"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    text = CONFIG + "out: café  # où\n"
    assert config_of(text.replace("\n", "\r\n").encode(encoding)) == config_of(text)


def test_overrides_change_one_key_each():
    overrides = "train.steps=3e2", "data.path=[a b.txt, c]", "graphs=false", "sample.prompt=A: #1=2", "out=007"
    config, before = config_of(CONFIG, *overrides), config_of(CONFIG)
    assert config.train == dataclasses.replace(before.train, steps=300)
    assert (config.data.path, config.graphs, config.sample.prompt, config.out) == (
        ("a b.txt", "c"),
        False,
        "A: #1=2",
        "007",
    )


def test_a_config_extends_another():
    assert config_of("extends: tiny.yaml\nmodel.mamba2.d_state: 8") == config_of(CONFIG, "model.mamba2.d_state=8")


def test_the_resolved_config_reads_back():
    config = config_of(CONFIG, "out=no", "sample.prompt=é\n1e3", "optim.lr=1e-7")
    assert config_of(config_text(config)) == config


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    "text, message",
    [
        ("train:\n  steps: 1\n  steps: 2", "line 3: the key 'steps' is repeated"),
        ("seed: 1\ntrain:\n\tsteps: 1", "line 3"),
        ("seed: !!python/object/apply:os.getcwd []", "line 1: the tag '!!python/object/apply:os.getcwd'"),
        (b"seed: 1\nout: caf\xe9\n", "line 2: not text"),
        ("", "must be a mapping"),
        ("- 1", "must be a mapping"),
        ("extends: given.yaml", "must not lead back"),
        ("extends: absent.yaml", "no config file at 'absent.yaml'"),
        ("a: &a [*a]", "aliases"),
        pytest.param(LAUGHS, "aliases", id="laughs"),
        pytest.param("a: " + "[" * 60_000, "nested more than 16 deep", id="deep"),
        pytest.param("#" * 70_000, "larger than a config may be", id="large"),
    ],
)
def test_bad_files_are_refused(text, message):
    with pytest.raises(MambaError, match=re.escape(message)):
        config_of(text)


@pytest.mark.parametrize(
    "override, message",
    [
        ("train.stepz=3", "unknown key 'train.stepz'; the nearest is 'train.steps'"),
        ("lr=3", "unknown key 'lr'; the nearest is 'optim.lr'"),
        ("train.steps=many", "'train.steps' must be a whole number, not 'many'"),
        ("train.steps=0", "'train.steps' must be from 1"),
        ("train.steps", "must have the form key=value"),
        ("model=3", "'model' must be a mapping"),
        ("device=tpu", "not 'tpu'"),
        ("dtype=f16", "'f16' does not run on 'cpu'"),
        ("train.segment_len=5", "must divide"),
        ("model.layers=attention train.carry_state=true", "'train.carry_state' needs a state of fixed size"),
        ("data.path=absent.txt", "'absent.txt'"),
        ("data.path=[]", "missing key 'data.path'"),
        ("train.seq_len=9000", "'book.txt' is too short"),
        ("model.vocab_size=100", "'book.txt' has the token id 110"),
        ("init=./absent", "'./absent'"),
        ("tokenizer=./absent.json", "'./absent.json'"),
        ("out=book.txt/run", "'book.txt' is not a folder"),
        ("--profile", "times GPU kernels"),
    ],
)
def test_bad_settings_are_refused_before_any_folder_is_made(override, message):
    assert message in refusal(override)
    assert not Path("runs").exists()


@pytest.mark.parametrize("path", sorted(shipped("configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_are_found_from_anywhere(path):
    keys = [] if "model" in read_settings(str(path), []) else [f"init={GOLDEN / 'mamba2-hf'}"]
    assert Recipe(read_settings(f"configs/{path.name}", keys)).config == Recipe(read_settings(str(path), keys)).config


@pytest.mark.parametrize("kind", sorted(MIXERS.keys() - {"attention"}))
@pytest.mark.parametrize("size, nominal", [("130m", 130e6), ("2.8b", 2.8e9)])
def test_dry_run_plans_the_published_sizes(size, nominal, kind, capsys):
    train(f"--dry-run model.layers={kind} device=cuda", f"configs/{size}.yaml")
    found = re.search(r"([\d,]+) parameters.*memory: ([\d,]+) bytes", capsys.readouterr().out, re.DOTALL)
    parameters, planned = (int(number.replace(",", "")) for number in found.groups())
    assert parameters == pytest.approx(nominal, rel=0.05)
    assert 18 * parameters < planned < 78 << 30
    assert not Path("runs").exists()


def test_every_key_is_documented():
    page = (SCRIPT.parent / "docs" / "config.md").read_text(encoding="utf-8")
    assert [key for key in dotted(plain(config_of(CONFIG))) if f"`{key}`" not in page] == []


@pytest.mark.parametrize(("batch", "recompute"), [(16, "none"), (80, "states"), (120, "mixers"), (200, "layers")])
def test_auto_recomputes_only_what_it_must_to_fit_an_h100(batch, recompute, capsys):
    train(f"--dry-run device=cuda train.batch_size={batch}", "configs/130m.yaml")
    assert f"recompute: {recompute}\n" in capsys.readouterr().out
