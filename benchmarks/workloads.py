"""Tokens/s, peak memory and time per kernel for whole models, with random weights and tokens.

    python benchmarks/workloads.py                                       # the standard rows
    python benchmarks/workloads.py train:mamba2:130m:16:2048 prefill:mamba1:130m:8:2048 decode:mamba2:2.8b:64
    python benchmarks/workloads.py decode:published:nemotron-nano-9b-v2:1:2048 decode:hybrid:130m:32:3800

A decode row may also give the prompts' length.
Any row may end in what to recompute (`:states`, `:mixers`, `:layers`), a dtype or a GEMM mode.
"""

import argparse
import collections
import gc
import itertools
import time
from typing import Any, get_args

import numpy as np

from mamba_rt.api.model import Model
from mamba_rt.backends import Dtype, open_backend
from mamba_rt.cli import plain_errors
from mamba_rt.cli.profiling import table
from mamba_rt.nn.blocks import Recompute
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from timing import model_config, seconds

ROWS = [
    "train:mamba2:130m:16:2048",
    "train:mamba2:1.4b:4:2048",
    "train:mamba2:tiny:16:64",
    "prefill:mamba2:130m:8:2048",
    "decode:mamba2:130m:1",
    "decode:mamba2:2.8b:1",
    "decode:mamba2:130m:64",
    "decode:mamba2:2.8b:64",
]
Measured = tuple[float, int, list[Any]]  # seconds a step, its tokens, and its programs


def fill(network: LanguageModel) -> None:
    """Layers of one shape share their random values, which saves minutes on a large model."""
    ops, first, random = network.ops, {}, np.random.default_rng(0)
    for name, entry in network.parameters.entries.items():
        twin = first.setdefault((name.split(".", 3)[-1], entry.shape), entry)
        if twin is entry and entry.experts:  # so do experts
            rows = entry.shape[0] // entry.experts
            for home in network.parameters.homes(entry):
                ops.write(home[:rows], entry.initializer(np.random.default_rng(0), (rows, entry.shape[1])))
                for start in range(rows, entry.shape[0], rows):
                    ops.copy(home[start : start + rows], home[:rows])
        elif twin is entry:
            network.parameters.write(name, entry.initializer(random, entry.shape))
        else:
            for homes in zip(network.parameters.homes(entry), network.parameters.homes(twin), strict=True):
                ops.copy(*homes)


def train(network: LanguageModel, batch: int, length: int, recompute: Recompute = "none") -> Measured:
    """The whole step: upload, forward, loss, backward, clipping and AdamW."""
    optimizer = Optimizer(network.parameters, OptimConfig())
    learn = LossProgram(network, (batch, length), optimizer.loss_scale, recompute=recompute)
    network.ops.reserve("use a smaller batch")
    fill(network)
    optimizer.reset()
    batches = itertools.cycle(np.random.default_rng(0).integers(network.config.vocab_size, size=(8, batch, length + 1)))
    losses = collections.deque(maxlen=1)

    def step() -> None:
        ids = next(batches)
        losses.append(learn(ids[:, :-1], ids[:, 1:], weight=1 / (batch * length)))
        optimizer.step(1e-4)

    taken = seconds(network.ops, step, window=0.4)
    assert np.isfinite(losses[0]()).all()
    return taken, batch * length, [learn.program, optimizer.program]


def prefill(network: LanguageModel, batch: int, length: int) -> Measured:
    """The public `generate`, up to its first new token."""
    fill(network)
    model = Model(network)
    prompts = np.random.default_rng(0).integers(network.config.vocab_size, size=(batch, length))
    taken = seconds(network.ops, lambda: model.generate(prompts, 1, temperature=0))
    return taken, batch * length, [program for _, program in model._inference.idle_loops[-1].runner.programs.values()]


def decode(network: LanguageModel, batch: int, prompt: int = 16) -> Measured:
    """The public `generate`, greedy: the difference between 160 new tokens and 32, after the prompts."""
    fill(network)
    model = Model(network)
    prompts = np.random.default_rng(0).integers(network.config.vocab_size, size=(batch, prompt))
    long, short = (
        seconds(network.ops, lambda new=new: model.generate(prompts, new, temperature=0)) for new in (160, 32)
    )
    return (long - short) / 128, batch, [_step_at(model, prompts)]


def _step_at(model: Model, prompts: np.ndarray) -> Any:
    """The program for one step, with every sequence under way, so that a profile sees real states and routing."""
    stream = model.stream(prompts, 160, temperature=0)
    next(stream), stream.close()
    return model._inference.idle_loops[-1].decoder.step()


def measure(row: str, profile: bool) -> None:
    kind, family, size, *rest = row.split(":")
    dtype = next((each for each in rest if each in get_args(Dtype)), "bf16")
    gemm = next((each for each in rest if each.startswith("cublas")), "deterministic")
    began, ops = time.perf_counter(), open_backend("cuda", dtype, gemm=gemm)
    network = LanguageModel(ops, model_config(family, size), training=kind == "train")
    sizes = [int(each) for each in rest if each.isdecimal()] + [each for each in rest if each in get_args(Recompute)]
    taken, tokens, programs = {"train": train, "prefill": prefill, "decode": decode}[kind](network, *sizes)
    memory, wall = ops.memory.peak_bytes / 2**30, time.perf_counter() - began
    print(
        f"{row:40} {tokens / taken:12,.0f} tokens/s {taken * 1e3:10.3f} ms {memory:6.2f} GiB   (took {wall:.0f} s)",
        flush=True,
    )
    if profile and programs:
        print(table([timing for program in programs for timing in program.profile()]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--no-profile", action="store_true", help="leave out the time per kernel")
    options = parser.parse_args()
    with plain_errors():
        print(open_backend("cuda").description)
        for each in options.rows:
            measure(each, not options.no_profile)
            gc.collect()
