"""Regression and classification from YAML: gradients, runs, the saved backbone, and arrays as people save them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mamba_rt
import runs
from backends import GPU, backend, tensor
from families import config_of
from mamba_rt.nn.float_model import FloatModel
from mamba_rt.training.objectives import CrossEntropy, SquaredError
from mamba_rt.training.passes import LossProgram
from specimens import positions
from tolerances import assert_within_rounding

CONFIG = """
device: cpu
model: {d_model: 16, n_layer: 1, mamba2: {d_state: 4, headdim: 8}}
head: {task: regression}
data: {path: series.npz, val_fraction: 0.25}
train: {steps: 6, batch_size: 4, log_every: 1, save_every: 3}
optim: {lr: 2e-2}
"""
X = np.random.default_rng(0).normal(size=(40, 6, 2)).astype(np.float32)
Y = np.roll(X, 1, axis=1)[..., :1]
LENGTHS = np.arange(40) % 6 + 1
LABELS = (X[np.arange(40), LENGTHS - 1, 0] > 0).astype(int)
CLASSIFY = "head.task=classification head.per=sequence"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)
    Path("tiny.yaml").write_text(CONFIG)
    np.savez("series.npz", x=X, y=Y)
    np.savez("labels.npz", x=X, y=LABELS, lengths=LENGTHS)


def saved(out):
    return mamba_rt.Backbone.load(f"{out}/backbone.safetensors", device="cpu")


def one_pass(task, name):
    """The model, and a function for the sum of its losses, over 64, on a batch with padding and missing targets."""
    ops, random = backend(name), np.random.default_rng(0)
    net = FloatModel(ops, config_of("mamba2"), 5, 3)
    net.parameters.initialize(seed=0)
    where, x = positions([70], [41], length=70), random.normal(size=(2, 70, 5))
    if task == "regression":
        missing = (where < 0)[..., None] | (random.random((2, 70, 3)) < 0.2)
        targets = np.where(missing, np.nan, random.normal(size=missing.shape))
    else:
        targets = np.where(where < 0, -1, random.integers(-1, 3, where.shape))
    objective = SquaredError() if task == "regression" else CrossEntropy()
    program = LossProgram(net, where.shape, tensor(ops, np.array([8]), ops.wide), objective=objective)
    return net, lambda: program(x, targets, where, weight=1 / 512)().sum() / 64


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_gradients_match_finite_differences(task):
    (net, loss), random = one_pass(task, "cpu-f64"), np.random.default_rng(1)
    loss()
    for key, grad in net.parameters.take_gradients().items():
        weights, direction, ends = net.parameters.read(key), random.normal(size=grad.shape), []
        for step in (1e-6, -1e-6, 0):
            net.parameters.write(key, weights + step * direction)
            ends.append(loss())
        assert (ends[0] - ends[1]) / 2e-6 == pytest.approx((grad * direction).sum(), rel=1e-5, abs=1e-8), key


@pytest.mark.parametrize("name", ["emulator-bf16", *GPU])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_kernels_match_the_reference(task, name):
    def results(name):
        net, loss = one_pass(task, name)
        return {"loss": loss()} | net.parameters.take_gradients()

    expected = results("cpu-f64")
    assert_within_rounding(lambda each: (results(each), expected), name)


@pytest.mark.parametrize("keys", ["", "train.segment_len=3", "model.bidirectional=true model.layers=mamba1"])
def test_regression_learns_and_the_saved_backbone_agrees(keys):
    runs.train(f"out=run train.steps=60 train.save_every=0 {keys}")
    error = np.mean((saved("run").forward(X[30:])[0] - Y[30:]) ** 2)
    assert runs.metrics("run")[-1]["val_loss"] == pytest.approx(error, rel=1e-4)
    assert error < 0.5 * np.var(Y[30:])


def test_classification_reads_each_sequence_at_its_own_end(capsys):
    runs.train(f"out=run data.path=labels.npz {CLASSIFY} train.steps=20 train.save_every=0")
    logits = saved("run").forward(X[30:])[0][np.arange(10), LENGTHS[30:] - 1]
    last, losses = runs.metrics("run")[-1], np.logaddexp(*logits.T) - logits[np.arange(10), LABELS[30:]]
    assert last["val_loss"] == pytest.approx(losses.mean(), rel=1e-4)
    assert last["val_accuracy"] == np.mean(logits.argmax(axis=1) == LABELS[30:]) > 0.6
    assert f"accuracy {last['val_accuracy']:.2%}" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("keys", ["model.dropout=0.1", f"data.path=labels.npz {CLASSIFY} finetune.lora_rank=2"])
def test_a_run_resumes_bit_for_bit(keys, device):
    backend(f"{device}-f32")
    runs.train(f"out=whole {keys} device={device}")
    shutil.copytree("whole", "resumed")
    shutil.rmtree("resumed/checkpoints/step-0000000006")
    runs.train(f"out=resumed {keys} device={device} --resume")
    assert runs.metrics("whole") == runs.metrics("resumed")
    for name in ("backbone.safetensors", "checkpoints/step-0000000006/training.npz"):
        assert Path("whole", name).read_bytes() == Path("resumed", name).read_bytes()


def test_changed_data_does_not_resume():
    runs.train("out=run")
    np.savez("series.npz", x=X, y=-Y)
    assert "holds other values" in runs.refusal("out=run --resume")


def test_a_new_head_on_a_frozen_body(capsys):
    runs.train("out=first")
    assert "is new, yet frozen" in runs.refusal(
        f"out=run init=first data.path=labels.npz {CLASSIFY} finetune.lora_rank=2"
    )
    runs.train(f"out=second init=first data.path=labels.npz {CLASSIFY} finetune.freeze=* finetune.unfreeze=output.*")
    assert "the output layer starts afresh" in capsys.readouterr().out
    before, after = saved("first").read_weights(), saved("second").read_weights()
    assert {key for key in after if not np.array_equal(after[key], before[key])} == {"output.weight", "output.bias"}


def test_a_fault_is_traced():
    assert "is not finite" in runs.refusal("out=run optim.lr=1e30")


def test_every_way_to_store_the_arrays_gives_the_same_run():
    runs.train("out=clean")
    np.savez_compressed("other.npz", x=np.asfortranarray(X.astype(">f8")), y=Y[..., 0], notes=np.array([{}]))
    for name, values in {"x": X[:30], "y": Y[:30], "vx": X[30:], "vy": Y[30:]}.items():
        np.save(name, values)
    runs.train("out=other data.path=other.npz")
    runs.train("out=apart data.path=[x.npy,y.npy] data.val_path=[vx.npy,vy.npy]")
    assert runs.metrics("clean") == runs.metrics("other") == runs.metrics("apart")


@pytest.mark.parametrize(
    ("arrays", "keys", "cause"),
    [
        ({"X": X, "y": Y}, "", "no array named 'x'"),
        ({"x": X[0], "y": Y}, "", "x must have the shape (sequences, length, inputs), not (6, 2)"),
        ({"x": X, "y": LABELS}, "", "with head.per=step, y must have the shape (40, 6) or (40, 6, outputs), not (40,)"),
        ({"x": np.where(X[7, 2, 1] == X, np.nan, X), "y": Y}, "", "x is not finite in f32 in sequence 7"),
        ({"x": X, "y": Y * np.nan}, "", "y has no target"),
        ({"x": X, "y": Y, "lengths": LENGTHS + 1}, "", "the length is not from 1 to 6 in sequence 5"),
        ({"x": X, "y": LABELS / 2}, CLASSIFY, "y is not a class"),
        ({"x": X, "y": LABELS.astype(str)}, CLASSIFY, "y must hold real numbers"),
        ({"x": X, "y": LABELS.astype(object)}, CLASSIFY, "holds more than numbers"),
        ({"x": X, "y": LABELS * 2}, f"{CLASSIFY} head.outputs=2", "needs 'head.outputs' to be 3"),
        ({"x": X[:1], "y": Y[:1]}, "", "leaves no sequence to train on"),
        ({"x": X, "y": Y}, "train.seq_len=5", "needs 'train.seq_len' to be 6"),
        ({"x": X, "y": Y}, "train.carry_state=true", "is for text"),
        ({"x": X, "y": Y}, "head.task=null", "set 'head.task'"),
        ({"x": X, "y": Y}, "data.path=book.txt", "is not a .npy or .npz file"),
        ({"x": X, "y": Y}, "data.path=[series.npz,series.npz]", "needs one .npz file"),
    ],
)
def test_what_cannot_work_is_refused(arrays, keys, cause):
    np.savez("series.npz", **arrays)
    assert cause in runs.refusal(f"out=run {keys}")
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["series.npz", "x.npy"])
def test_a_file_that_is_cut_short_is_named(name):
    np.save("x", X)
    whole = Path(name).read_bytes()
    for size in (7, 40, len(whole) - 30):
        Path(name).write_bytes(whole[:size])
        assert f"{name!r} is damaged" in runs.refusal(f"out=run data.path={name}")
