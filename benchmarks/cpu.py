"""The CPU's tables. Ours and the peers take turns on the same cores, and each figure is the best of the rounds.

python benchmarks/cpu.py --llama-bench path/to/llama-bench     # all of them; needs gguf, torch and transformers
python benchmarks/cpu.py stepper training
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mamba_rt import Backbone
from mamba_rt.api.model import Model
from mamba_rt.backends import open_backend
from mamba_rt.cli.malloc import keep_freed_memory
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.nn.quantization import layouts_for, quantize
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from mamba_rt.utils import schema
from timing import model_config

PROMPT, NEW = 512, 48  # tokens
BATCH, LENGTH = 16, 64  # of a training step
# Our dtype and quantisation, and llama.cpp's nearest type.
WEIGHTS = [("f32", None, "F32"), ("bf16", None, "BF16"), ("bf16", "int8", "Q8_0"), ("bf16", "int4", "Q4_0")]
SMOLLM2 = {
    **{"d_model": 576, "n_layer": 30, "vocab_size": 49152, "layers": "attention", "d_intermediate": 1536},
    "attention": {"num_heads_kv": 3, "rotary_emb_dim": 64, "qkv_proj_bias": False, "out_proj_bias": False},
}
MODELS = {"mamba2": model_config("mamba2", "130m"), "smollm2": schema.build(ModelConfig, SMOLLM2)}
PEAK = """
import re, sys, mamba_rt
model = mamba_rt.load(sys.argv[1], "cpu", sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def random_model(config: ModelConfig, dtype: str, format: str | None = None) -> Model:
    """Layers of one shape have the same values, each in its own memory."""
    choose = functools.partial(layouts_for, format=format) if format else None
    network, drawn = LanguageModel(open_backend("cpu", dtype), config, choose_layouts=choose), {}
    for name, entry in network.parameters.entries.items():
        if (kind := (name.split(".", 3)[-1], entry.shape)) not in drawn:
            values = entry.initializer(np.random.default_rng(0), entry.shape)
            drawn[kind] = quantize(values, entry.format.layout) if entry.format.layout else values
        network.parameters.write(name, drawn[kind])
    return Model(network)


def best(work: Callable[[], object], rounds: int, calls: int = 1) -> float:
    return min(timeit.repeat(work, number=calls, repeat=rounds)) / calls


def our_speeds(model: Model) -> tuple[float, float]:
    """Tokens/s of the public `stream`, greedy: up to the first new token after a prompt, and between later ones."""
    prompt = np.random.default_rng(0).integers(1000, size=(1, PROMPT))
    prefill = best(lambda: model.generate(prompt, 1, temperature=0), 1)
    times = [time.perf_counter() for _ in model.stream(prompt[:, :1], NEW + 2, temperature=0)]
    return PROMPT / prefill, NEW / (times[NEW + 1] - times[1])


def inference(options: argparse.Namespace, name: str) -> None:
    print(f"\n| {name}, tokens/s | prefill {PROMPT} | llama.cpp | ratio | decode | llama.cpp | ratio |")
    for dtype, format, their_type in WEIGHTS:
        model, ours, theirs = random_model(MODELS[name], dtype, format), [], [(np.nan, np.nan)]
        with tempfile.TemporaryDirectory() as folder:
            if options.llama_bench:
                import llama_cpp_peer

                llama_cpp_peer.write_model(path := Path(folder, "model.gguf"), MODELS[name], their_type)
                peer = options.llama_bench, path, model._ops.threads, PROMPT, NEW
            ours.append(our_speeds(model))
            for _ in range(options.rounds):
                if options.llama_bench:
                    theirs.append(llama_cpp_peer.tokens_per_second(*peer))
                ours.append(our_speeds(model))
        pairs = zip(np.fmax.reduce(ours), np.fmax.reduce(theirs), strict=True)
        cells = " | ".join(f"{own:.0f} | {other:.0f} | {own / other:.2f}" for own, other in pairs)
        print(f"| {format or dtype} beside {their_type} | {cells} |", flush=True)


def our_step(device: str, family: str) -> tuple[LanguageModel, Callable[[], None]]:
    network = LanguageModel(open_backend(device, "f32"), model_config(family, "tiny"), training=True)
    network.parameters.initialize(0)
    optimizer = Optimizer(network.parameters, OptimConfig())
    optimizer.reset()
    learn = LossProgram(network, (BATCH, LENGTH), optimizer.loss_scale)
    ids = np.random.default_rng(0).integers(256, size=(BATCH, LENGTH + 1))

    def step() -> None:
        learn(ids[:, :-1], ids[:, 1:], weight=1 / (BATCH * LENGTH))
        optimizer.step(1e-4)

    return network, step


def transformers_step(network: LanguageModel, family: str) -> Callable[[], None]:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        Model(network).save(folder, dialect="transformers")
        chunks = {"chunk_size": LENGTH} if family == "mamba2" else {}  # its default would pad each row to 256
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder, **chunks).train()
    optimizer = torch.optim.AdamW(peer.parameters(), lr=1e-4, fused=True)
    ids = torch.from_numpy(np.random.default_rng(0).integers(256, size=(BATCH, LENGTH)))

    def step() -> None:
        optimizer.zero_grad()
        peer(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()

    return step


def training(options: argparse.Namespace) -> None:
    print(f"\n| a training step, tiny, {BATCH} x {LENGTH}, ms | compiled | NumPy | ratio | transformers |")
    for family in "mamba1", "mamba2", "mamba3":
        network, compiled = our_step("cpu", family)
        steps = [(compiled, 10), (our_step("numpy", family)[1], 2)]
        if family != "mamba3":
            steps.append((transformers_step(network, family), 2))
        rounds = [[best(step, repeats) for step, repeats in steps] for _ in range(options.rounds)]
        ours, reference, *peer = 1e3 * np.min(rounds, axis=0)
        cells = [f"{ours:.0f}", f"{reference:.0f}", f"{reference / ours:.1f}", *(f"{each:.0f}" for each in peer)]
        print(f"| {family} | {' | '.join(cells)} |", flush=True)


def stepper(options: argparse.Namespace) -> None:
    print("\n| Stepper.step, 3 layers of width 128, state 16, µs | compiled, one thread | NumPy |")
    for family in "mamba1", "mamba2", "mamba3":
        keys, x = {"d_model": 128, "n_layer": 3, "layers": family, family: {"d_state": 16}}, np.ones((1, 16), "f4")
        nets = [Backbone(keys, inputs=16, outputs=4, device=device) for device in ("cpu", "numpy")]
        nets[0]._ops.threads = 1
        times = [best(functools.partial(net.stepper().step, x), 10 * options.rounds, 20) for net in nets]
        print(f"| {family} | {times[0] * 1e6:.0f} | {times[1] * 1e6:.0f} |", flush=True)


def loading(options: argparse.Namespace) -> None:
    print("\n| loading Mamba-2 130m, MiB | the file | peak memory |")
    for dtype in "f32", "bf16":
        with tempfile.TemporaryDirectory() as folder:
            random_model(MODELS["mamba2"], dtype).save(folder)
            size = Path(folder, "model.safetensors").stat().st_size
            peak = int(subprocess.check_output([sys.executable, "-c", PEAK, folder, dtype]))
        print(f"| {dtype} | {size >> 20} | {peak >> 10} |", flush=True)


def short_prompts(options: argparse.Namespace) -> None:
    model, times = random_model(MODELS["mamba2"], "f32"), []
    for shape in (8, 4), (1, PROMPT):
        prompts = np.random.default_rng(0).integers(1000, size=shape)
        times.append(1e3 * best(functools.partial(model.generate, prompts, 1, temperature=0), options.rounds))
    print(f"\nto the first token: {times[0]:.0f} ms for 8 prompts of 4, and {times[1]:.0f} ms for one of {PROMPT}")


TABLES = {name: functools.partial(inference, name=name) for name in MODELS}
TABLES |= {table.__name__: table for table in (short_prompts, stepper, loading, training)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program, built for this machine")
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    keep_freed_memory()  # as the commands do
    print(open_backend("cpu").description)
    for each in given.tables:
        TABLES[each](given)
