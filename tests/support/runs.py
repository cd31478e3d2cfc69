"""Very small training runs, in this process or in one of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mamba_rt.backends.cpu.compiler import is_installed, library
from mamba_rt.cli.train import main
from mamba_rt.utils.resources import cache_folder

SCRIPT = Path(__file__).parents[2] / "train.py"
TEXT = "".join(f"{n} and {n % 7} make {n + n % 7}.\n" for n in range(300))
CONFIG = """
device: cpu
model: {d_model: 16, n_layer: 1, mamba2: {d_state: 4, headdim: 8}}
data: {path: book.txt}
train: {steps: 6, batch_size: 2, seq_len: 16, log_every: 1, eval_tokens: 64}
optim: {lr: 1e-2}
sample: {max_tokens: 4}
"""


def move_in(tmp_path, monkeypatch):
    """Makes the current folder one with tiny.yaml, book.txt and a token cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mamba_rt.data.corpus.cache_folder", lambda: tmp_path / "cache")
    Path("tiny.yaml").write_text(CONFIG)
    share_kernels(tmp_path / "cache")
    Path("book.txt").write_text(TEXT)


def share_kernels(cache):
    """So that a process with this cache does not compile the CPU's kernels again."""
    if is_installed():
        library()
    cache.mkdir(exist_ok=True)
    (cache / "kernels").symlink_to(cache_folder().resolve() / "kernels")


def train(arguments, config="tiny.yaml"):
    main([config, *arguments.split()])


def train_apart(arguments):
    """For a process of its own, which `move_in` has not patched."""
    os.environ["MAMBA_RT_CACHE"] = "cache"
    train(arguments)


def refusal(arguments, config="tiny.yaml"):
    with pytest.raises(SystemExit) as stop:
        train(arguments, config)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def start(arguments, **options):
    command = [sys.executable, SCRIPT, "tiny.yaml", *arguments.split()]
    environment = os.environ | {"MAMBA_RT_CACHE": "cache"}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment, **options
    )


def metrics(out):
    """Without the times."""
    records = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return [{key: record[key] for key in record.keys() - {"elapsed", "tokens_per_second"}} for record in records]


def assert_same_run(first, second):
    assert metrics(first) == metrics(second)
    for name in ("model.safetensors", "best/model.safetensors"):
        assert Path(first, name).read_bytes() == Path(second, name).read_bytes()
    moments = [max(Path(out).glob("checkpoints/*/training.npz")).read_bytes() for out in (first, second)]
    assert moments[0] == moments[1]
