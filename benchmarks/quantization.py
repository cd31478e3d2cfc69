"""What each quantised format costs in perplexity, or gains in speed.

python benchmarks/quantization.py FOLDER TEXT    # the perplexity of a model on a text file
python benchmarks/quantization.py                # decoding with random weights, on a GPU
"""

import argparse
import functools
import gc
import math
import time

import numpy as np

import mamba_rt
from mamba_rt.api.model import Model
from mamba_rt.backends import open_backend
from mamba_rt.cli import plain_errors, prompts
from mamba_rt.cli.profiling import table
from mamba_rt.engine.loop import Loop
from mamba_rt.engine.runner import Room
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.nn.quantization import layouts_for, quantize
from timing import model_config, seconds

FORMATS = "none", "int4", "int8", "fp8"


def perplexities(options: argparse.Namespace) -> None:
    text = prompts.read_text(options.text)
    for format in options.formats:
        model = mamba_rt.load(
            options.folder, options.device, options.dtype, quantize=None if format == "none" else format
        )
        ids = model.encode(text)
        windows = [ids[first : first + options.window + 1] for first in range(0, len(ids) - 1, options.window)]
        loss = -np.concatenate(model.score(windows)).mean(dtype=np.float64)
        print(f"{format:5} loss {loss:.4f}   perplexity {math.exp(loss):.4f}   on {len(ids) - 1:,} tokens", flush=True)


def random_network(options: argparse.Namespace, format: str, drawn: dict[str, np.ndarray]) -> LanguageModel:
    """Layers of one shape share their values, which are `drawn` once for all formats."""
    ops = open_backend("cuda", options.dtype)
    choose = None if format == "none" else functools.partial(layouts_for, format=format)
    network = LanguageModel(ops, model_config(options.family, options.size), choose_layouts=choose)
    first, layouts = {}, network.parameters.layouts
    for name, entry in network.parameters.entries.items():
        twin = first.setdefault((name.split(".", 3)[-1], entry.shape), entry)
        if twin is entry:
            if name not in drawn:
                drawn[name] = entry.initializer(np.random.default_rng(0), entry.shape)
            network.parameters.write(name, quantize(drawn[name], layouts[name]) if name in layouts else drawn[name])
        elif name in layouts:
            ops.copy(entry.parameter.value.data, twin.parameter.value.data)
            ops.copy(entry.parameter.value.columns, twin.parameter.value.columns)
        else:
            ops.copy(entry.parameter.value, twin.parameter.value)
    return network


def step_seconds(network: LanguageModel, batch: int) -> float:
    """The public `generate`, greedy: the difference between 160 new tokens and 32, after prompts of 16."""
    model, ids = Model(network), np.random.default_rng(0).integers(network.config.vocab_size, size=(batch, 16))
    long, short = (seconds(network.ops, lambda new=new: model.generate(ids, new, temperature=0)) for new in (160, 32))
    return (long - short) / 128


def speeds(options: argparse.Namespace) -> None:
    print(open_backend("cuda").description)
    drawn, baseline = {}, 0.0
    for format in options.formats:
        began, network = time.perf_counter(), random_network(options, format, drawn)
        taken = step_seconds(network, options.batch)
        baseline, memory = baseline or taken, network.ops.memory.peak_bytes / 2**30
        figures = (
            f"{options.batch / taken:9,.0f} tokens/s {taken * 1e3:7.3f} ms {baseline / taken:5.2f}x {memory:5.2f} GiB"
        )
        print(f"{format:5} {figures}   (took {time.perf_counter() - began:.0f} s)")
        print(table(Loop(network, Room.full(options.batch, 256)).decoder.step().profile()), flush=True)
        del network
        gc.collect()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("text", nargs="?")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--device", default="auto", help="for perplexity")
    parser.add_argument("--window", type=int, default=1024, help="for perplexity: start afresh every so many tokens")
    parser.add_argument("--family", default="mamba2", help="for speed")
    parser.add_argument("--size", default="2.8b", help="for speed")
    parser.add_argument("--batch", type=int, default=1, help="for speed")
    given = parser.parse_args()
    if given.folder and not given.text:
        parser.error("a folder goes with a text file")
    with plain_errors():
        (perplexities if given.folder else speeds)(given)
