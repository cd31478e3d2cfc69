"""The operator library beside PyTorch, in turns on one GPU. A time is the whole public call, in a queue of many.

python benchmarks/operators [topic ...]
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from mamba_rt.cli import plain_errors

TOPICS = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
WINDOW, ROUNDS = 0.05, 3


def seconds(work: Callable[[], object], calls: int, wait: Callable[[], None]) -> float:
    wait()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - began) / calls


def compare(works: list[Callable[[], object]], wait: Callable[[], None]) -> list[float]:
    """Each one's median over warm rounds, which fill about WINDOW seconds."""
    for work in works:
        seconds(work, 2, wait)
    calls = [max(1, round(WINDOW / seconds(work, 2, wait))) for work in works]
    rounds = [[seconds(*pair, wait) for pair in zip(works, calls, strict=True)] for _ in range(ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="topic", help=", ".join(TOPICS))
    parser.add_argument("--rehearse", action="store_true", help="small cases on the CPU, to check the benchmark itself")
    options = parser.parse_args()
    if unknown := set(options.topics) - set(TOPICS):
        parser.error(f"no topic {min(unknown)!r}: there are {', '.join(TOPICS)}")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("this PyTorch sees no GPU")
    device, wait = ("cpu", lambda: None) if options.rehearse else ("cuda", torch.cuda.synchronize)
    print(f"{'cpu' if options.rehearse else torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'':64}{'ours, µs':>12}{'other, µs':>12}{'ratio':>8}{'target':>8}")
    for topic in options.topics or TOPICS:
        for name, target, *works in importlib.import_module(topic).cases(device, small=options.rehearse):
            ours, other = compare(works, wait)
            print(f"{name:64}{ours * 1e6:12,.1f}{other * 1e6:12,.1f}{other / ours:8.2f}{target:8.2f}", flush=True)


if __name__ == "__main__":
    with plain_errors():
        main()
