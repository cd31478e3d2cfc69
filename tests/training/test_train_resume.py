"""Nothing is lost: signals, kills, full disks, and numbers that are not finite."""

import errno
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from backends import backend
from mamba_rt import backends
from mamba_rt.backends.cpu import CompiledBackend
from mamba_rt.training.step import TrainStep
from runs import assert_same_run, metrics, move_in, refusal, start, train, train_apart

EVERYTHING = "model.dropout=0.1 train.carry_state=true train.accumulate=2 train.eval_every=3 optim.warmup_steps=2"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)


def checkpoints(out):
    return [path.name.removeprefix("step-").lstrip("0") for path in sorted(Path(out, "checkpoints").iterdir())]


def before_step(monkeypatch, number, action):
    step = TrainStep.step

    def patched(learner, current, *rest):
        if current == number:
            action(learner)
        return step(learner, current, *rest)

    monkeypatch.setattr(TrainStep, "step", patched)


def wait_for_a_step(process, out):
    """Until the run has logged something new."""
    for line in process.stdout:
        if line.startswith("resuming"):
            size = os.path.getsize(f"{out}/metrics.jsonl")
            while process.poll() is None and os.path.getsize(f"{out}/metrics.jsonl") == size:
                time.sleep(0.001)
            return
    pytest.fail(process.stderr.read())


@posix
@pytest.mark.parametrize("name", ["cpu-f32", "cpu-f64", "cuda-bf16", "cuda-f16"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_run_resumes_to_the_same_bytes(number, name, monkeypatch, capsys):
    backend(name)
    settings = "{} train.steps=9 device={} dtype={}".format(EVERYTHING, *name.split("-"))
    train(f"out=whole {settings}")
    before_step(monkeypatch, 4, lambda _: signal.raise_signal(number))
    with pytest.raises(SystemExit) as stop:
        train(f"{settings} --resume")
    assert stop.value.code == 128 + number and "resuming from step 0\n" in capsys.readouterr().out
    for step in (4, 9):
        train(f"{settings} --resume")
        assert f"resuming from step {step}\n" in capsys.readouterr().out
        assert_same_run("runs/tiny", "whole")


@posix
def test_twenty_kills_change_nothing():
    settings, moments = f"{EVERYTHING} train.steps=80 train.save_every=1 train.keep_checkpoints=2", random.Random(0)
    train(f"out=whole {settings}")
    forks = multiprocessing.get_context("forkserver")  # which imports only once for all twenty
    forks.set_forkserver_preload(["pytest", "mamba_rt.cli.train"])
    for _ in range(20):
        earlier = set(Path().glob("killed/checkpoints/step-*[0-9]"))
        process = forks.Process(target=train_apart, args=[f"out=killed {settings} --resume"])
        process.start()
        while process.is_alive() and set(Path().glob("killed/checkpoints/step-*[0-9]")) <= earlier:
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.02))  # most of which goes into saving
        process.kill()
        process.join()
        assert process.exitcode in (-signal.SIGKILL, 0)
    train(f"out=killed {settings} --resume")
    assert_same_run("killed", "whole")
    assert checkpoints("killed") == ["79", "80"] and not list(Path("killed").rglob("*.partial"))


@pytest.mark.parametrize("name", ["cpu-f32", "cuda-bf16"])
def test_a_run_at_a_constant_rate_is_lengthened_to_the_bytes_of_one_planned_so(name):
    backend(name)
    settings = "optim.method=muon train.eval_every=3 device={} dtype={}".format(*name.split("-"))
    train(f"out=whole {settings} optim.decay_steps=3")
    train(f"out=run {settings} optim.decay_steps=0 train.steps=3")
    assert "'optim.method' was muon" in refusal(f"out=run {settings} optim.method=adamw --resume")
    train(f"out=run {settings} optim.decay_steps=3 --resume")
    assert_same_run("run", "whole")


@posix
def test_two_runs_cannot_share_a_folder():
    with start("out=run train.steps=1e9 --resume") as process:
        try:
            wait_for_a_step(process, "run")
            assert "another run is using 'run'" in refusal("out=run train.steps=1e9 --resume")
        finally:
            process.terminate()
        assert "stopped and saved" in process.communicate()[0]
    assert checkpoints("run")[-1] == str(metrics("run")[-1]["step"])


def test_a_disk_that_fills_at_any_flush_loses_nothing(monkeypatch):
    settings, fsync = "train.steps=2 train.eval_every=1 train.keep_checkpoints=1 sample.max_tokens=0", os.fsync
    calls = []
    train(f"out=warm {settings}")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", calls.append)
        train(f"out=whole {settings}")
    for room in range(0, len(calls), 5):
        left = iter(range(room))

        def flush(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", flush)
            assert os.strerror(errno.ENOSPC) in refusal(f"out=full{room} {settings}")
        train(f"out=full{room} {settings} --resume")
        assert_same_run(f"full{room}", "whole")


@posix
@pytest.mark.parametrize("limit", [500, 20_000, 40_000], ids=["metrics", "weights", "moments"])
def test_a_write_that_stops_halfway_loses_nothing(limit, monkeypatch):
    import resource

    settings, usual = "train.save_every=2", resource.getrlimit(resource.RLIMIT_FSIZE)
    train(f"out=whole {settings}")
    with monkeypatch.context() as patch, open(os.devnull, "w") as nowhere:
        patch.setattr(sys, "stderr", nowhere)  # pytest keeps these in files
        patch.setattr(sys, "stdout", nowhere)
        before_step(patch, 3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1])))
        try:
            assert os.strerror(errno.EFBIG) in refusal(f"out=full {settings}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert checkpoints("full") == ["2"]
    train(f"out=full {settings} --resume")
    assert_same_run("full", "whole")


def test_the_last_few_and_the_best_are_kept(monkeypatch):
    losses = iter([3, 1, 2, 2, 2, 2] * 2)
    monkeypatch.setattr(TrainStep, "evaluate", lambda *_: next(losses))
    train("out=few train.eval_every=1 train.save_every=1 train.keep_checkpoints=2")
    train("out=all train.eval_every=1 train.save_every=0")
    assert checkpoints("few") == ["5", "6"] and checkpoints("all") == ["1", "2", "6"]
    for home, step in [("few/best", 2), ("few", 6)]:
        kept = Path(f"all/checkpoints/step-{step:010}/model.safetensors")
        assert Path(home, "model.safetensors").read_bytes() == kept.read_bytes()


def test_a_changed_config_is_explained(capsys):
    train("out=run")
    assert "'model.d_model' was 16 and is now 32" in refusal("out=run model.d_model=32 --resume")
    assert "'train.batch_size' was 2 and is now 4" in refusal("out=run train.batch_size=4 --resume")
    assert "already at step 6" in refusal("out=run train.steps=5 --resume")
    train("out=run train.steps=8 --resume")
    assert "changed: 'train.steps' was 6 and is now 8\nresuming from step 6" in capsys.readouterr().out
    Path("book.txt").write_text("Another book altogether. " * 9)
    assert "other tokens" in refusal("out=run train.steps=9 --resume")


@pytest.mark.parametrize("name", ["training.npz", "progress.json", "model.safetensors", "config.yaml"])
def test_a_damaged_checkpoint_is_named(name):
    train("out=run")
    path = Path("run/checkpoints/step-0000000006", name)
    path.write_bytes(path.read_bytes()[:-9])
    assert name in refusal("out=run --resume")


def test_a_newer_checkpoint_is_refused():
    train("out=run")
    Path("run/checkpoints/step-0000000006/progress.json").write_text(json.dumps({"format_version": 3}))
    assert "format_version 3" in refusal("out=run --resume")


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-f32", "cuda-bf16", "cuda-f16"])
def test_an_output_that_overflows_is_named_and_not_saved(name, monkeypatch):
    ops, weight = backend(name), "backbone.layers.1.mixer.in_proj.weight"
    monkeypatch.setattr(backends, "open_backend", lambda *_: ops)

    def spoil(learner):
        parameters = learner.network.parameters
        parameters.write(weight, np.full(parameters.shapes[weight], 1e30 if ops.dtype != np.float16 else 6e4))

    before_step(monkeypatch, 3, spoil)
    message = refusal("out=run model.n_layer=3 train.save_every=2")
    assert "the output of backbone.layers.1.mixer is not finite; the checkpoint of step 2 is intact" in message
    assert checkpoints("run") == ["2"] and len(metrics("run")) == 2


def test_a_gradient_that_is_not_finite_is_named_and_never_applied(monkeypatch):
    backward, seen = CompiledBackend.conv_backward, []

    def broken(ops, dx, d_out, x, weight, *rest):
        backward(ops, dx, d_out, x, weight, *rest)
        weight.grad[0, 0] = np.nan

    def spoil(learner):
        monkeypatch.setattr(CompiledBackend, "conv_backward", broken)
        seen.extend([learner.network.parameters.master, learner.network.parameters.master.copy()])

    before_step(monkeypatch, 3, spoil)
    assert "step 3: the gradient of backbone.layers.0.mixer.conv1d.weight is not finite" in refusal("out=run")
    np.testing.assert_array_equal(*seen)


def test_weights_that_overflow_are_not_saved():
    message = refusal("out=run optim.lr=1e38 optim.weight_decay=1e3 train.save_every=1")
    assert "step 1: backbone.embedding.weight is not finite" in message and checkpoints("run") == []
