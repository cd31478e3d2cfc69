"""The rows of workloads.py on mamba-ssm, the reference implementation, with random weights and tokens.

    pip install torch==2.11.0 transformers einops ninja packaging wheel
    pip install --no-build-isolation --no-deps causal-conv1d==1.7.0 mamba-ssm==2.3.2.post1    # needs nvcc
    python benchmarks/peer.py train:mamba2:130m:16:2048 prefill:mamba1:130m:8:2048 decode:mamba2:2.8b:64

Training is bf16 autocast over f32 weights, with the fused kernels, a compiled loss, clipping and fused AdamW.
Inference is `generate` in bf16, greedy, with CUDA Graphs for decoding. Triton compiles and tunes for minutes at first.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable

import causal_conv1d
import mamba_ssm
import torch
import triton
from mamba_ssm.models import mixer_seq_simple
from mamba_ssm.models.config_mamba import MambaConfig
from mamba_ssm.modules import mamba2, mamba_simple
from torch.nn import functional

DEVICE = "cuda"
SIZES = {"tiny": (128, 3), "130m": (768, 24), "370m": (1024, 48), "1.4b": (2048, 48), "2.8b": (2560, 64)}
MIXERS = {"mamba1": mamba_ssm.Mamba, "mamba2": mamba_ssm.Mamba2, "mamba3": mamba_ssm.Mamba3}
Model = mamba_ssm.MambaLMHeadModel
Work = Callable[[], object]


def build(family: str, size: str, dtype: torch.dtype) -> Model:
    for module in (mamba_simple, mamba2):
        if None in (module.causal_conv1d_fn, module.causal_conv1d_update, module.selective_state_update):
            raise ImportError(f"{module.__name__} lacks a kernel and would take its slow path")
    mixer_seq_simple.Mamba2 = MIXERS[family]  # The model class has no name for Mamba-3, so every mixer takes this slot.
    d_model, n_layer = SIZES[size]
    config = MambaConfig(
        d_model=d_model,
        n_layer=n_layer,
        vocab_size=256 if size == "tiny" else 50277,
        pad_vocab_size_multiple=16,
        ssm_cfg={"layer": "Mamba2"},
    )
    return Model(config, device=DEVICE, dtype=dtype)


def random_ids(model: Model, *shape: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape, device=DEVICE)


@torch.compile(dynamic=False, fullgraph=True)
def head_loss(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).flatten(0, 1).float(), targets.flatten())


def train(family: str, size: str, batch: int, length: int) -> tuple[int, list[Work]]:
    """The whole step: forward, loss, backward, clipping and AdamW."""
    model = build(family, size, torch.float32)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    inputs, targets = random_ids(model, batch, length), random_ids(model, batch, length)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = head_loss(model.backbone(inputs), model.lm_head.weight, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return batch * length, [step]


def prefill(family: str, size: str, batch: int, length: int) -> tuple[int, list[Work]]:
    """`generate`, up to its first new token."""
    model = build(family, size, torch.bfloat16)
    prompts = random_ids(model, batch, length)
    return batch * length, [lambda: model.generate(prompts, length + 1)]


def decode(family: str, size: str, batch: int) -> tuple[int, list[Work]]:
    """The difference between 160 new tokens and 32, after prompts of 16. The longer goes first and makes the graph."""
    model = build(family, size, torch.bfloat16)
    prompts = random_ids(model, batch, 16)
    return batch * 128, [lambda new=new: model.generate(prompts, 16 + new, cg=True) for new in (160, 32)]


def prepare(row: str) -> tuple[int, list[Work]]:
    """A row's tokens, and the call that makes them; the time of any further call is to be taken off. All are warm."""
    kind, family, size, *shape = row.split(":")
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    tokens, calls = {"train": train, "prefill": prefill, "decode": decode}[kind](family, size, *map(int, shape))
    for call in calls:
        call()
    return tokens, calls


def seconds(work: Work, window: float = 0.4, rounds: int = 3) -> float:
    """The wall time of one call: the median of `rounds` runs, each of calls that fill about `window` seconds."""

    def run(calls: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls

    once = run(1)
    if once > window:  # A long call is steady, and needs fewer rounds.
        return min(once, run(1))
    return statistics.median(run(round(window / once)) for _ in range(rounds))


def measure(row: str, tokens: int, calls: list[Work]) -> str:
    torch.cuda.reset_peak_memory_stats()
    whole, *overheads = map(seconds, calls)
    taken, memory = whole - sum(overheads), torch.cuda.max_memory_allocated() / 2**30
    steps = 128 if row.startswith("decode") else 1
    return f"{row:40} {tokens / taken:12,.0f} tokens/s {taken / steps * 1e3:10.3f} ms {memory:6.2f} GiB"


def profile(row: str, tokens: int, calls: list[Work]) -> str:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        calls[0]()
        torch.cuda.synchronize()
    kernels = sorted(trace.key_averages(), key=lambda kernel: -kernel.device_time_total)
    busy = sum(kernel.device_time_total for kernel in kernels)
    lines = [f"    {each.key[:80]:80} {each.device_time_total / 1e3:8.3f} ms {each.count:4} x" for each in kernels[:20]]
    return "\n".join([f"{row}: kernels run for {busy / 1e3:.3f} ms", *lines])


def forget_tuning() -> None:
    """Triton's choices ignore the batch and length, so one row would inherit those made for another."""
    for each in gc.get_objects():
        if type(each) is triton.runtime.Autotuner:
            each.cache.clear()


def versions() -> str:
    packages = (mamba_ssm, causal_conv1d, torch, triton)
    return ", ".join([torch.cuda.get_device_name(), *(f"{each.__name__} {each.__version__}" for each in packages)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--no-profile", action="store_true", help="leave out the time per kernel of training rows")
    options = parser.parse_args()
    # The profiler slows every later launch, so it comes after all timings.
    reports = [(measure, row) for row in options.rows]
    reports += [(profile, row) for row in options.rows if row.startswith("train") and not options.no_profile]
    print(versions())
    failed = False
    for report, row in reports:
        forget_tuning()
        try:
            print(report(row, *prepare(row)), flush=True)
        except Exception as error:  # A row that the peer cannot run must not lose the others.
            print(f"{row:40} failed: {type(error).__name__}: {error}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
