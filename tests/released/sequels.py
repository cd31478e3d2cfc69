"""Goes on from each stored file, in the current folder. It uses only public names, so any release can run it."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

import mamba_rt

RUNS = ["text-run", "lora-run", "regression-run", "carry-run"]
STATES = {  # and their models
    "mamba1.state": "mamba1",
    "mamba3.state": "mamba3",
    "hybrid.state": "hybrid",
    "dragon.state": "dragon",
    "int4.state": "int4",
    "pending-f32.state": "hybrid",
    "pending-bf16.state": "hybrid",
}
IDS = np.arange(2 * 9).reshape(2, 9) * 5 % 32
X = np.sin(np.arange(2 * 6 * 3)).reshape(2, 6, 3)


def train(arguments):
    script = str(Path(mamba_rt.__file__).parents[1] / "train.py")
    with mock.patch.object(sys, "argv", [script, *arguments.split()]):
        runpy.run_path(script, run_name="__main__")


def outcome(run):
    records = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    logged = {key: np.array([each[key] for each in records if key in each]) for key in ("step", "loss", "val_loss")}
    if Path(run, "backbone.safetensors").exists():
        return logged | mamba_rt.Backbone.load(f"{run}/backbone.safetensors", device="cpu").read_weights()
    return logged | load_file(f"{run}/model.safetensors")


def resume(run):
    train(f"{run}/config.yaml train.steps=6 --resume")
    return outcome(run)


def continue_state(state, device="cpu"):
    model, state = mamba_rt.load(STATES[state], device, "f32"), mamba_rt.State.load(state)
    ids = IDS[: len(state)]
    return {
        "lengths": np.array(state.lengths),
        "logits": model.forward(ids, state)[0],
        "scores": np.array(model.score(ids, state)),
        "greedy": np.array(model.generate(ids[:, :1], 6, temperature=0, state=state)),
    }


def continue_backbone(device="cpu"):
    net = mamba_rt.Backbone.load("backbone.safetensors", device=device, dtype="f32")
    state = mamba_rt.BackboneState(**np.load("backbone-state.npz"))
    stepper = net.stepper(2)
    stepper.write_state(state)
    stepped = stepper.step(X[:, 0])
    y, final, backward = net.vjp(X, state)
    dx, d_state = backward(y)
    net.update()
    return {"stepped": stepped, "y": y, "final": final.values, "dx": dx, "d_state": d_state} | net.read_weights()
