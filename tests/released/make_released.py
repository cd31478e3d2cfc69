"""Writes files/ and expected/. It runs on the released commit's code, and not on this tree's: see README.md."""

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import sequels

import emulator
import mamba_rt
from mamba_rt.cuda import CudaBackend
from mamba_rt.ops.runtime import DTYPES

HERE = Path(__file__).resolve().parent
CONFIG = """
device: cpu
model: {d_model: 16, n_layer: 1, mamba2: {d_state: 4, headdim: 8}}
train: {steps: 3, batch_size: 2, seq_len: 16, log_every: 1, eval_tokens: 64}
optim: {lr: 1e-2}
sample: {max_tokens: 0}
"""
ON_IDS = "data.path=ids.bin model.vocab_size=32"
MODELS = {
    "mamba1": "model.layers=[mamba1] model.mamba1.d_state=4",
    "mamba3": "model.layers=[mamba3] model.mamba3.d_state=8 model.mamba3.headdim=8",
    "hybrid": "model.layers=[mamba2,attention] model.d_intermediate=16 model.attention.num_heads=2"
    " model.attention.num_heads_kv=1 model.attention.head_dim=8 model.attention.rotary_emb_dim=4"
    " model.attention.d_conv=4",
    "dragon": "model.layers=[dragon] model.dragon.heads=2 model.dragon.expand=2",
}
random = np.random.default_rng(0)
PAST = random.integers(0, 32, (2, 71))


def write_runs():
    Path("tiny.yaml").write_text(CONFIG)
    Path("book.txt").write_text("".join(f"{n} and {n % 7} make {n + n % 7}.\n" for n in range(60)))
    random.integers(0, 32, 1000).astype("<u2").tofile("ids.bin")
    x = random.normal(size=(20, 6, 2)).astype(np.float32)
    np.savez("series.npz", x=x, y=np.roll(x, 1, axis=1)[..., :1])
    sequels.train("tiny.yaml out=text-run data.path=book.txt model.dropout=0.1")
    sequels.train("tiny.yaml out=lora-run data.path=book.txt init=text-run finetune.lora_rank=2")
    sequels.train("tiny.yaml out=regression-run data.path=series.npz head.task=regression train.seq_len=6")
    sequels.train(f"tiny.yaml out=carry-run {ON_IDS} train.carry_state=true train.accumulate=2")
    (tokens,) = Path(os.environ["MAMBA_RT_CACHE"]).glob("tokens/*-*")
    shutil.copyfile(tokens, "book.tokens")


def write_states():
    for name, keys in MODELS.items():
        sequels.train(f"tiny.yaml out=draft {ON_IDS} model.n_layer=2 train.steps=10 {keys}")
        mamba_rt.load("draft", "cpu").save(name)
        shutil.rmtree("draft")
    mamba_rt.load("hybrid", "cpu", quantize="int4").save("int4")
    for name in [*MODELS, "int4"]:
        mamba_rt.load(name, "cpu").read([PAST[0], PAST[1, :5]]).save(f"{name}.state")
    for dtype in ("f32", "bf16"):
        with mock.patch("mamba_rt.model.open_backend", return_value=CudaBackend(emulator.Emulator(), DTYPES[dtype])):
            model = mamba_rt.load("hybrid")
        # One whole chunk, six pending tokens from prefill, and a seventh from decode.
        model.forward(PAST[:1, 70:], model.read(PAST[:1, :70]))[1].save(f"pending-{dtype}.state")


def write_backbone():
    keys = {"d_model": 16, "n_layer": 2, "layers": ["mamba2", "attention"], "mamba2": {"d_state": 4, "headdim": 8}}
    keys["attention"] = {"num_heads": 2, "head_dim": 8, "rotary_emb_dim": 4, "d_conv": 4}
    net = mamba_rt.Backbone(keys, inputs=3, outputs=2, capacity=24, optim={"lr": 0.01}, device="cpu")
    for x in random.normal(size=(3, 2, 7, 3)):
        y, _, backward = net.vjp(x)
        backward(y)
        net.update()
    net.save("backbone.safetensors")
    _, state = net.forward(x, resets=np.arange(14).reshape(2, 7) == 10)
    np.savez("backbone-state.npz", values=state.values, lengths=state.lengths)


def write_expected(folder):
    results = {state: sequels.continue_state(state) for state in sequels.STATES}
    results |= {run: sequels.resume(run) for run in sequels.RUNS} | {"backbone": sequels.continue_backbone()}
    folder.mkdir()
    for name, arrays in results.items():
        np.savez_compressed(folder / f"{name}.npz", **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        os.environ["MAMBA_RT_CACHE"] = cache
        os.chdir(scratch)
        write_runs()
        write_states()
        write_backbone()
        shutil.copytree(scratch, HERE / "files")
        write_expected(HERE / "expected")
