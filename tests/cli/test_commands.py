"""What both commands do apart from their work: versions, shipped configs, Ctrl-C, terminals and odd file systems."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mamba_rt
import runs
from mamba_rt.cli import infer, terminal, train
from mamba_rt.training.config_file import read_settings, shipped_configs
from mamba_rt.training.folder import default_out
from mamba_rt.utils.resources import shipped

# Runs a script, and presses Ctrl-C just as NumPy is first imported.
INTERRUPTED = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == "numpy" and signal.raise_signal(signal.SIGINT))
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)


def printed(command, capsys, *arguments):
    with pytest.raises(SystemExit):
        command.main(arguments)
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("command", [train, infer])
def test_the_version(command, capsys):
    assert printed(command, capsys, "--version") == f"mamba-rt {mamba_rt.__version__}\n"


def test_every_public_name_resolves():
    assert [getattr(mamba_rt, name).__name__ for name in mamba_rt.__all__] == mamba_rt.__all__


def test_the_shipped_configs_are_listed(capsys):
    listed, help_text = ", ".join(shipped_configs()), printed(train, capsys, "--help")
    assert "quickstart" in listed and listed in help_text and listed in printed(train, capsys)
    assert listed in runs.refusal("", "quikstart")
    assert Path(re.search("described in (.*)", help_text)[1]).is_file()


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_goes_by_its_bare_name_and_stands_alone(name):
    Path(name).mkdir()
    assert read_settings(name, []) == read_settings(f"configs/{name}.yaml", [])
    assert Path(default_out(name, resume=False)) == Path("runs", name)
    assert not re.search("docs/|examples/", (shipped("configs") / f"{name}.yaml").read_text())


def test_an_example_writes_its_own_data_and_no_other():
    runs.train("device=cpu train.steps=1 train.eval_tokens=64", "forecast")
    assert Path("forecast.npz").exists() and Path("runs/forecast/backbone.safetensors").exists()
    assert "no data at 'parity.jsonl'" in runs.refusal("data.path=parity.jsonl")


@pytest.mark.parametrize("script", ["train.py", "infer.py"])
def test_ctrl_c_during_the_imports_ends_quietly(script):
    command = [sys.executable, "-c", INTERRUPTED, script]
    done = subprocess.run(command, capture_output=True, cwd=runs.SCRIPT.parent)
    assert (done.returncode, done.stderr) == (130, b"")


def test_escape_codes_are_text_at_a_terminal_and_exact_in_a_pipe(capsys, monkeypatch):
    text = "\x1b[2J\x9b\r\x07é\t\n"
    terminal.write(text)
    assert capsys.readouterr().out == text
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.write(text)
    runs.train("out=run sample.prompt=\x1b[2J")
    out = capsys.readouterr().out
    assert out.startswith("\\x1b[2J\\x9b\\r\\x07é\t\n") and "sample:\n\\x1b[2J" in out
    infer.main(["run", "--device=cpu", "--max-tokens=1", "--prompt=\x1b[2J"])
    assert capsys.readouterr().out.startswith("\\x1b[2J")


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_only_gets_a_note(code, capsys, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    runs.train("out=run")
    assert "has no locks" in capsys.readouterr().out and Path("run/model.safetensors").exists()
