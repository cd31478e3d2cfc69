"""Whole runs: what they learn, print and leave behind."""

import json
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mamba_rt
from backends import EMULATED, GPU, backend
from families import MAIN, config_of
from mamba_rt import backends
from mamba_rt.backends.reference import CpuBackend
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from mamba_rt.cli import profiling
from mamba_rt.data.batches import DataBatch, Split
from mamba_rt.data.corpus import Corpus
from mamba_rt.data.listing import find
from mamba_rt.training.config import RunConfig, plain
from mamba_rt.training.step import Loss, TrainStep
from mamba_rt.utils import schema
from runs import TEXT, assert_same_run, metrics, move_in, refusal, start, train
from specimens import tokens, weights_of
from tolerances import assert_loss_close, assert_within_rounding

RECURRENT = [case for case in MAIN if "attention" not in config_of(case).layers]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)


def learner_of(case, name, **train):
    config = schema.build(RunConfig, {"model": plain(config_of(case)), "train": train})
    learner = TrainStep(backend(name), config)
    learner.optimizer.reset()
    for key, values in weights_of(config.model).items():
        learner.network.parameters.write(key, values)
    return learner


def windows_of(ids):
    return DataBatch(ids[..., :-1], ids[..., 1:], np.broadcast_to(np.arange(ids.shape[-1] - 1), ids[..., 1:].shape))


def losses_of(learner, windows):
    return np.concatenate([part() for part in learner.passes(1, windows)])


def test_the_script_learns_and_leaves_a_model():
    process = start("out=run train.steps=103 train.log_every=50 train.eval_tokens=1e6 sample.prompt=3")
    output, bar = process.communicate()
    assert process.returncode == 0, bar
    assert "device: cpu" in output and "validation loss" in output and "sample:\n3" in output
    assert re.search(r"103/103 .*loss [\d.]+, [\d,]+ tokens/s", bar)
    records = metrics("run")
    assert [record["step"] for record in records] == [1, 50, 100, 103]
    assert records[0]["loss"] == pytest.approx(math.log(256), abs=0.1) and records[-1]["val_loss"] < 2.5

    held_out, model = np.frombuffer(TEXT.encode(), np.uint8)[-round(len(TEXT) / 10) :], mamba_rt.load("run", "cpu")
    pieces = [held_out[None, first : first + 17] for first in range(0, len(held_out) - 1, 16)]
    total = sum(model.gradients(piece[:, :-1], piece[:, 1:])[0] * (piece.size - 1) for piece in pieces)
    assert records[-1]["val_loss"] == pytest.approx(total / (len(held_out) - 1), rel=1e-5)


def test_the_quickstart_needs_no_files_and_takes_a_small_book(capsys):
    short = "train.steps=1 train.eval_tokens=64 sample.max_tokens=1 device=cpu"
    train(short, "configs/quickstart.yaml")
    Path("small.txt").write_text(TEXT[:200])
    train(f"{short} data.path=small.txt", "configs/quickstart.yaml")
    assert "180 tokens to train on, 20 held out\nout: " + str(Path("runs/quickstart-2")) in capsys.readouterr().out
    assert metrics("runs/quickstart") != metrics("runs/quickstart-2")


def test_the_resolved_config_repeats_the_run_and_the_seed_changes_it():
    train("out=a model.dropout=0.1")
    train("out=b train.recompute=layers", "a/config.yaml")
    assert_same_run("a", "b")
    train("out=c seed=1", "a/config.yaml")
    assert metrics("a")[0] != metrics("c")[0]


def test_no_dropout_mask_comes_twice(monkeypatch):
    masks, dropout = {}, CpuBackend.dropout

    def recorded(ops, x, rate, seed, site):
        masks[int(seed[0]), site] = dropout(ops, np.ones_like(x), rate, seed, site).tobytes()
        return dropout(ops, x, rate, seed, site)

    monkeypatch.setattr(CpuBackend, "dropout", recorded)
    train("model.dropout=0.5 train.accumulate=2 train.segment_len=8")
    assert len(set(masks.values())) == len(masks) == 6 * 2 * 2 * 2  # steps, batches, segments and sites


def test_no_run_overwrites_anything():
    train("out=run")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert "'run' already holds a run" in refusal("out=run")
    for arguments in ("out=.", "out=. --resume", "out=run/best --resume"):
        assert "is not empty" in refusal(arguments)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_accumulation_equals_a_larger_batch():
    Path("pairs.jsonl").write_text(
        "".join(json.dumps({"prompt": line[:9], "completion": line[9:]}) + "\n" for line in TEXT.splitlines())
    )
    train("out=a dtype=f64 data.path=pairs.jsonl train.batch_size=6")
    train("out=b dtype=f64 data.path=pairs.jsonl train.accumulate=3")
    for first, second in zip(metrics("a"), metrics("b"), strict=True):
        assert first == pytest.approx(second, rel=1e-9)


def test_init_brings_its_model_and_weights(capsys):
    train("out=a model.d_model=8 train.steps=20")
    train("out=b init=a optim.lr=1e-12 train.steps=1")
    assert "overrules model.d_model\n" in capsys.readouterr().out
    Path("bare.yaml").write_text("init: a\ndata.path: book.txt\ntrain: {steps: 1, batch_size: 2, seq_len: 16}")
    train("out=c device=cpu train.eval_tokens=64 optim.lr=1e-12 sample.max_tokens=0", "bare.yaml")
    for out in "bc":
        assert metrics(out)[-1]["val_loss"] == pytest.approx(metrics("a")[-1]["val_loss"], rel=1e-6)


def test_token_files_need_no_tokenizer(capsys):
    np.arange(300, dtype="<u2").tofile("train.bin")
    np.arange(40, dtype="<u2").tofile("val.bin")
    train("out=run data.path=train.bin data.val_path=val.bin model.vocab_size=300")
    assert "300 tokens to train on, 40 held out" in capsys.readouterr().out
    assert Path("run/model.safetensors").exists() and not Path("run/tokenizer.json").exists()


def test_a_run_without_validation():
    train("out=run data.val_fraction=0")
    assert "val_loss" not in metrics("run")[-1] and not Path("run/best").exists()


@pytest.mark.parametrize("case", MAIN)
def test_packed_documents_do_not_leak(case):
    def losses(middle):
        path = Path(f"{middle}.jsonl")
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in ["0123456", middle, "765432"]))
        corpus = Corpus(find([str(path)]), ByteTokenizer(), 61)
        windows = Split(corpus, 0, corpus.length).windows(np.array([[0]]), 18)
        return losses_of(learner_of(case, "cpu-f64", batch_size=1, seq_len=18), windows)

    first, second = losses("11111"), losses("98 76")
    assert np.flatnonzero(np.abs(first - second) > 1e-12).tolist() == [7, 8, 9, 10]


@pytest.mark.parametrize("name", ["cpu-f64", "cuda-f32", "cuda-bf16"])
@pytest.mark.parametrize("case", RECURRENT)
def test_carried_state_equals_one_long_window(case, name):
    whole = windows_of(tokens(1, 2, 31))
    halves = DataBatch(*(np.concatenate(np.split(array, 2, axis=-1)) for array in whole))
    carried = losses_of(learner_of(case, name, batch_size=2, seq_len=15, accumulate=2, carry_state=True), halves)
    expected = losses_of(learner_of(case, name, batch_size=2, seq_len=30), whole)
    assert_loss_close(np.hstack(carried.reshape(2, 2, 15)).ravel(), expected, name, slack=8)  # of single tokens


@pytest.mark.parametrize("name", ["cpu-f64", "cuda-f32", "cuda-bf16"])
@pytest.mark.parametrize("case", RECURRENT)
def test_segments_give_the_gradient_of_one_pass(case, name):
    windows = windows_of(tokens(2, 2, 31))
    windows = windows._replace(positions=windows.positions + np.array([0, 30])[:, None, None])

    def results(name, segment_len):
        learner = learner_of(
            case, name, batch_size=2, seq_len=30, accumulate=2, segment_len=segment_len, carry_state=True
        )
        loss = Loss(list(learner.passes(1, windows)), windows.scored).wait()
        scored = learner.evaluate([windows.part(0)])
        return learner.network.parameters.take_gradients(), [loss, scored]

    (found, losses), (expected, expected_losses) = results(name, 10), results(name, 30)
    assert_loss_close(losses, expected_losses, name)
    exact, _ = results("cpu-f64", 30)
    assert_within_rounding(lambda each: (found, expected) if each == name else (results(each, 10)[0], exact), name)


@pytest.mark.parametrize("name", [EMULATED[0], *GPU])
def test_kernels_follow_the_cpu_and_resume_on_it_and_back(name, monkeypatch):
    settings = "train.steps=7 train.save_every=2 train.carry_state=true train.segment_len=8 sample.max_tokens=0"
    backend(name)
    train(f"out=cpu {settings}")

    def leg(device, last_kept):
        """Runs to the end, and then forgets what came after one checkpoint."""
        monkeypatch.setattr(backends, "open_backend", lambda *_: backend(device))
        train(f"out=mixed {settings} train.keep_checkpoints=9 --resume")
        for path in Path("mixed/checkpoints").iterdir():
            if int(path.name[5:]) > last_kept:
                path.rename(f"{path}.partial")

    for device, last_kept in [(name, 2), ("cpu-f32", 4), (name, 7)]:
        leg(device, last_kept)
    if not name.endswith("-f16"):  # which skips steps while it finds its loss scale
        assert_loss_close(*([record["loss"] for record in metrics(out)] for out in ("mixed", "cpu")), name, slack=4)
    assert [record["step"] for record in metrics("mixed")] == list(range(1, 8))


def test_profile_names_the_kernels_of_a_step(capsys):
    backend("cuda-bf16")
    train("device=cuda --profile")
    assert re.search(r"^adamw +\d+ .*%$", capsys.readouterr().out, re.MULTILINE) and not Path("runs").exists()


def test_the_profile_table_sums_by_kernel():
    scan, gemm = (SimpleNamespace(name=name) for name in ("scan", "gemm"))
    rows = profiling.table([(scan, 0.001), (gemm, 0.001), (gemm, 0.002)]).splitlines()[1:]
    assert [" ".join(row.split()) for row in rows] == [
        "gemm 2 3.000 1500.0 75.0%",
        "scan 1 1.000 1000.0 25.0%",
        "total 3 4.000 1333.3 100.0%",
    ]


def test_plot():
    images = pytest.importorskip("matplotlib.image")
    train("out=run train.plot=true")
    pixels = images.imread("run/plot.png")
    for half in np.array_split(pixels, 2):
        assert (half[..., 2] - half[..., 0] > 0.4).sum() > 300  # a blue line in each panel


def test_tensorboard_events():
    event = pytest.importorskip("tensorboardX.proto.event_pb2").Event
    train("out=run train.tensorboard=true")
    data, losses = next(Path("run/tensorboard").iterdir()).read_bytes(), []
    while data:  # a length and its checksum, an event, and its checksum
        end = 12 + int.from_bytes(data[:8], "little")
        losses += [value.simple_value for value in event.FromString(data[12:end]).summary.value if value.tag == "loss"]
        data = data[end + 4 :]
    assert losses == pytest.approx([record["loss"] for record in metrics("run")])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install 'mamba-rt[plot]'" in refusal("train.plot=true")
