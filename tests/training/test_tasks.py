"""The shipped tasks: each example writes data that its config trains on, and tests the model that comes out."""

import json
import re
import runpy
from pathlib import Path

import pytest

import runs

EXAMPLES = Path(__file__).parents[2] / "examples"
SHORT = "device=cpu out=run train.steps=2 train.batch_size=1 train.seq_len=64"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)


def example(name):
    functions = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    return functions["write"], functions["test"]


def records(name):
    return [(each["prompt"], each["completion"]) for each in map(json.loads, Path(name).read_text().splitlines())]


def test_induction(capsys):
    write, test = example("induction")
    write("induction.jsonl", 200)
    for prompt, answer in records("induction.jsonl"):
        _, after, end = prompt.split("\0")
        assert (len(prompt), after[0], end) == (256, answer, "")
    runs.train(f"{SHORT} model.d_model=8 model.mamba1.d_state=2", "configs/induction.yaml")
    test("run", 6)
    assert re.search(r"length 2\^6: \d+ of 256 right", capsys.readouterr().out)


@pytest.mark.parametrize("kind", ["mamba3", "mamba2"])
def test_parity(kind, capsys):
    write, test = example("parity")
    write("parity.jsonl", 2000)
    assert {len(prompt) - 1 for prompt, _ in records("parity.jsonl")} <= set(range(1, 161))
    assert all(sum(map(int, prompt[:-1] + answer)) % 2 == 0 for prompt, answer in records("parity.jsonl"))
    runs.train(f"{SHORT} model.layers={kind}", "configs/parity.yaml")
    test("run", 2)
    assert re.search(r"length 256: \d of 2 right", capsys.readouterr().out)


def test_the_forecast_beats_repeating_the_last_value(capsys):
    write, test = example("forecast")
    write("forecast.npz")
    runs.train("out=run train.steps=40", "configs/forecast.yaml")
    capsys.readouterr()
    test("run")
    error, naive, noise = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert noise < error < naive / 4
