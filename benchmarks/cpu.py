"""A training step of the tiny model on the CPU, ours and transformers', on the same cores. Needs both installed."""

import tempfile

import numpy as np
import torch
import transformers

from mamba_rt.api.model import Model
from mamba_rt.backends import open_backend
from mamba_rt.cli.malloc import keep_freed_memory
from mamba_rt.nn.lm import LanguageModel
from timing import model_config, seconds
from workloads import train

BATCH, LENGTH = 16, 64


def compare(family: str) -> None:
    ops = open_backend("cpu", "f32")
    network = LanguageModel(ops, model_config(family, "tiny"), training=True)
    train(network, BATCH, LENGTH)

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

    turns = [(train(network, BATCH, LENGTH)[0], seconds(ops, step, window=0.4)) for _ in range(5)]
    ours, theirs = np.median(turns, axis=0)
    print(f"{family}: ours {ours * 1e3:.0f} ms, transformers {theirs * 1e3:.0f} ms a step")


if __name__ == "__main__":
    keep_freed_memory()  # as train.py does
    print(f"transformers {transformers.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    for each in ("mamba1", "mamba2"):
        compare(each)
