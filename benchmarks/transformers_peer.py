"""A training step of a published hybrid in transformers, to set beside the same row of workloads.py.

    python benchmarks/transformers_peer.py train:published:granite-4-h-tiny/10:8:2048

It is bf16 autocast over f32 weights, with clipping and fused AdamW. transformers uses the kernels of mamba-ssm and
causal-conv1d if they are installed. Each way to run the experts is timed, since the fastest depends on the machine.
"""

import argparse
import importlib.util
import statistics
import time

import torch
import transformers

from published import keys_of

EXPERTS = "grouped_mm", "eager"


def seconds(model: transformers.PreTrainedModel, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> float:
    """The median of three steps, after two more."""
    taken = []
    for _ in range(5):
        torch.cuda.synchronize()
        began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        taken.append(time.perf_counter() - began)
    return statistics.median(taken[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("row")
    parser.add_argument("--weights", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    _, _, name, batch, length = options.row.split(":")
    config = transformers.AutoConfig.for_model(**keys_of(name))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.weights)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = torch.randint(config.vocab_size, (int(batch), int(length)), device="cuda")
    kernels = "with" if importlib.util.find_spec("mamba_ssm") else "without"
    print(f"{torch.cuda.get_device_name()}, transformers {transformers.__version__} {kernels} mamba-ssm")
    for experts in EXPERTS:
        model.set_experts_implementation(experts)
        torch.cuda.reset_peak_memory_stats()
        try:
            taken = seconds(model, optimizer, ids)
        except RuntimeError as error:  # out of memory, or a path that this machine lacks
            print(f"{experts:12} failed: {str(error)[:200]}", flush=True)
            optimizer.zero_grad()
            continue
        memory = torch.cuda.max_memory_allocated() / 2**30
        print(
            f"{experts:12} {ids.numel() / taken:12,.0f} tokens/s {taken * 1e3:10.3f} ms {memory:6.2f} GiB", flush=True
        )


if __name__ == "__main__":
    main()
