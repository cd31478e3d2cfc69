"""Speed and memory of `mamba_rt.Trainer` on a GPU, with random weights and tokens.

    python benchmarks/post_training.py                # every row
    python benchmarks/post_training.py --tiny lora    # a trial on the CPU

trainer      Mamba-2 130m beside the step of train.py: 16 sequences of 2,048, and then of 64 to 2,048
first-token  Mamba-2 1.4b: from `update` returning to the first sampled token
lora         LoRA of rank 16 on every projection of a Llama of 2,048 x 16, 8 x 2,048
lora-peft    the same in transformers with PEFT
qlora        LoRA on Nemotron Nano 9B v2 with int4 weights, 1 x 4,096
"""

import argparse
import gc
import itertools
import statistics
import subprocess
import sys
import time
from typing import Any
from unittest import mock

import numpy as np

import workloads
from mamba_rt import Trainer
from mamba_rt.backends import open_backend
from mamba_rt.backends.interface.quantized import Layout, Quantized
from mamba_rt.checkpoint import configs
from mamba_rt.cli import plain_errors
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.nn.parameters import Parameters
from mamba_rt.nn.quantization import quantize
from mamba_rt.training.config import plain
from published import config_of
from timing import model_config, seconds

LLAMA = {
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}  # those of Llama 3.2 1B
TINY = "--tiny" in sys.argv
DEVICE, LENGTH = ("cpu", 128) if TINY else ("cuda", 2048)
RANK = 16
DRAWN_ROWS = 1024  # of a matrix; the rest repeat them


def fill(parameters: Parameters, *_: Any, **__: Any) -> None:
    """Stands in for `Parameters.initialize`, which needs a minute for a large model."""
    ops, random, twins = parameters.ops, np.random.default_rng(0), {}
    for name, entry in (parameters.entries | parameters.adapters).items():
        twin = twins.setdefault((name.split(".", 3)[-1], entry.shape), entry)
        rows, layout = entry.shape[0], parameters.layouts.get(name)
        if twin is not entry and layout:
            ops.copy(entry.parameter.value.data, twin.parameter.value.data)
            ops.copy(entry.parameter.value.columns, twin.parameter.value.columns)
        elif twin is not entry:
            for homes in zip(parameters.homes(entry), parameters.homes(twin), strict=True):
                ops.copy(*homes)
        elif layout:
            shape, repeated = (DRAWN_ROWS, entry.shape[1]), np.arange(rows) % DRAWN_ROWS
            drawn = quantize(entry.initializer(random, shape), Layout(layout.format, shape, layout.columns))
            parts = (part[repeated] for part in (drawn.codes, drawn.scales, drawn.zeros))
            parameters.write(name, Quantized(layout, *parts))
        else:
            drawn = min(rows, DRAWN_ROWS)
            values = entry.initializer(random, (drawn, *entry.shape[1:]))
            for home in parameters.homes(entry):
                ops.write(home[:drawn], values)
                for first in range(drawn, rows, drawn):
                    ops.copy(home[first : first + drawn], home[: min(drawn, rows - first)])


def new_trainer(config: ModelConfig, **options: Any) -> Trainer:
    if TINY:
        return Trainer(plain(model_config("mamba2", "64x2")) | {"vocab_size": 256}, DEVICE, **options)
    with mock.patch.object(Parameters, "initialize", fill):
        return Trainer(plain(config), DEVICE, **options)


def speed(trainer: Trainer, batches: list[list[int]]) -> float:
    """Tokens/s over steps whose sequences have these lengths."""
    random, vocabulary = np.random.default_rng(0), trainer.model.vocab_size
    steps = [[random.integers(vocabulary, size=length) for length in lengths] for lengths in batches]
    weights = [[random.random(length - 1) / sum(lengths) for length in lengths] for lengths in batches]

    def work() -> None:
        for sequences, own in zip(steps, weights, strict=True):
            trainer.backward(sequences, own)
            trainer.update(1e-5)

    taken = seconds(trainer.model._ops, work, window=0.4)
    assert not trainer.stats.skipped
    return sum(itertools.chain(*batches)) / taken


def summary(rate: float, trainer: Trainer) -> str:
    ops = trainer.model._ops
    return f"{rate:,.0f} tokens/s" + (f", {ops.memory.peak_bytes / 2**30:.1f} GiB" if ops.traits.is_gpu else "")


def beside_train_py() -> str:
    config = model_config("mamba2", "tiny" if TINY else "130m")
    taken, tokens = workloads.train(LanguageModel(open_backend(DEVICE), config, training=True), 16, LENGTH)[:2]
    gc.collect()
    trainer, ragged = new_trainer(config), np.random.default_rng(0).integers(64, LENGTH, (8, 16), endpoint=True)
    lines = [f"train.py: {tokens / taken:,.0f} tokens/s"]
    for name, batches in ("even", [[LENGTH] * 16]), ("ragged", ragged.tolist()):
        rate = speed(trainer, batches)
        lines.append(f"{name}: {summary(rate, trainer)}, {rate * taken / tokens:.2f} of that")
    return "; ".join(lines)


def first_token() -> str:
    trainer, prompt = new_trainer(model_config("mamba2", "1.4b")), list(range(128))

    def wait(after_backward: bool) -> float:
        trainer.backward([prompt * 4], [1 / 512])
        if after_backward:
            trainer.model._ops.read(trainer._optimizer.status)
        trainer.update(1e-5)
        began = time.perf_counter()
        trainer.model.generate([prompt], 1)
        return (time.perf_counter() - began) * 1e3

    alone, queued = (statistics.median(wait(waited) for _ in range(7)) for waited in (True, False))
    return f"{alone:.1f} ms for a prompt of 128; {queued:.1f} ms with a backward pass of 512 tokens still under way"


def lora() -> str:
    trainer = new_trainer(configs.read({"model_type": "llama", **LLAMA}), finetune={"lora_rank": RANK})
    return summary(speed(trainer, [[LENGTH] * 8]), trainer)


def lora_peft() -> str:
    import peft
    import torch
    import transformers

    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}
    config = transformers.LlamaConfig(**LLAMA | (small if TINY else {}))
    with torch.device(DEVICE):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")).train()
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(learned, 1e-5, fused=True)
    ids = torch.randint(config.vocab_size, (8, LENGTH), device=DEVICE)

    def step() -> float:
        began = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learned, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for all of the step
        return time.perf_counter() - began

    taken = statistics.median(step() for _ in range(7))
    return f"{ids.numel() / taken:,.0f} tokens/s, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"


def qlora() -> str:
    finetune = {"lora_rank": RANK, "quantize": "int4"}
    trainer = new_trainer(config_of("nemotron-nano-9b-v2"), finetune=finetune, recompute="layers")
    return summary(speed(trainer, [[2 * LENGTH]]), trainer)


ROWS = {"trainer": beside_train_py, "first-token": first_token, "lora": lora, "lora-peft": lora_peft, "qlora": qlora}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--tiny", action="store_true", help="small models on the CPU")
    rows = parser.parse_args().rows or list(ROWS)
    if len(rows) > 1:  # each in a process of its own, which starts with all the memory free
        command = [sys.executable, __file__, *(["--tiny"] if TINY else [])]
        sys.exit(any([subprocess.run([*command, row], check=False).returncode for row in rows]))
    with plain_errors():
        began = time.perf_counter()
        print(f"{rows[0]:12} {ROWS[rows[0]]()}   (took {time.perf_counter() - began:.0f} s)", flush=True)
