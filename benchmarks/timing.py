"""What the benchmarks share: a stopwatch for the device, and the model sizes."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.nn.config import ModelConfig
from mamba_rt.utils import schema
from published import config_of

SIZES = {"tiny": (128, 3), "130m": (768, 24), "370m": (1024, 48), "1.4b": (2048, 48), "2.8b": (2560, 64)}
FAMILIES = {
    "mamba1": {"layers": "mamba1"},
    "mamba2": {"layers": "mamba2"},
    "mamba3": {"layers": "mamba3"},
    "mimo": {"layers": "mamba3", "mamba3": {"is_mimo": True}},
    "hybrid": {  # at 130m, configs/hybrid.yaml
        "layers": ["mamba2"] * 4 + ["attention"] + ["mamba2"] * 3,
        "attention": {"num_heads": 12, "num_heads_kv": 4, "rotary_emb_dim": 32},
    },
}


def model_config(family: str, size: str) -> ModelConfig:
    """`size` is a name, or width x layers, such as 768x2. Of the family `published`, it is a name in published.py."""
    if family == "published":
        return config_of(size)
    d_model, n_layer = SIZES.get(size) or size.split("x")
    sizes = {"d_model": d_model, "n_layer": n_layer, "vocab_size": 256 if size == "tiny" else 50277}
    return schema.build(ModelConfig, {**sizes, **FAMILIES[family]})


def seconds(ops: Backend, work: Callable[[], object], window: float = 0.2, rounds: int = 3) -> float:
    """The wall time of one call: the median of `rounds` warm runs, each of calls that fill about `window` seconds.

    A call that takes over two windows is steady, so its time is the better of two.
    """
    marker = ops.zeros((1,), np.int32)

    def run(calls: int) -> float:
        ops.read(marker)
        began = time.perf_counter()
        for _ in range(calls):
            work()
        ops.read(marker)
        return (time.perf_counter() - began) / calls

    run(1)
    once = run(1)
    if once > 2 * window:
        return min(once, run(1))
    return statistics.median(run(max(1, round(window / once))) for _ in range(rounds))
