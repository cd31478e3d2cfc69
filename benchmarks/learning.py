"""Validation loss against seconds of training, for short runs. Each prints a line of JSON.

    python benchmarks/learning.py "corpus/**/*.py" "130m optim.lr=1e-3" "130m optim.method=muon train.steps=350"

A run is a config and the keys to change. The seconds leave out start-up and validation.
"""

import argparse
import gc
import json
import time

from mamba_rt.backends import open_backend
from mamba_rt.cli import plain_errors
from mamba_rt.training.config_file import read_settings
from mamba_rt.training.loop import steps_after
from mamba_rt.training.recipe import Recipe
from mamba_rt.training.step import TrainStep

SHORT = "train.steps=500 train.accumulate=1 train.eval_tokens=131072 optim.warmup_steps=50"
VALIDATIONS = 10


def learn(path: str, tokenizer: str, run: str) -> dict[str, object]:
    name, *changes = run.split()
    recipe = Recipe(read_settings(name, [*SHORT.split(), f"data.path={path}", f"tokenizer={tokenizer}", *changes]))
    config = recipe.config
    train_step, data = TrainStep(open_backend(config.device, config.dtype), config), recipe.open_data()
    recipe.start(train_step.network.parameters)
    train_step.optimizer.reset()
    windows, steps = steps_after(0, train_step, data), config.train.steps
    train_step.step(1, next(windows)).wait()  # which compiles

    seconds, curve, began = 0.0, [], time.perf_counter()
    for step in range(2, steps + 1):
        loss = train_step.step(step, next(windows))
        if step * VALIDATIONS % steps < VALIDATIONS:
            loss.wait()
            seconds += time.perf_counter() - began
            curve.append((round(seconds, 2), round(train_step.evaluate(data.validation(config.train)), 4)))
            began = time.perf_counter()
    return {"run": run, "data": data.description[-1], "curve": curve}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="as data.path")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with plain_errors():
        for each in options.runs:
            print(json.dumps(learn(options.path, options.tokenizer, each)), flush=True)
            gc.collect()
