"""The engine's throughput, memory and latencies, on Mamba-2 with random weights.

    python benchmarks/serving.py                           # the standard rows
    python benchmarks/serving.py 130m:mixed:1000 2.8b:gap  # a size, a measurement, and perhaps a count of requests
    python benchmarks/serving.py --trained HuggingFaceTB/SmolLM2-135M-Instruct copying
    python benchmarks/serving.py --device cpu --shrink 16 tiny:mixed:8 tiny:gap

Neighbouring rows of one size share their model and their engine.
"""

import argparse
import functools
import gc
import itertools
import statistics
import sys
import time
import traceback
from collections.abc import Iterator, Sequence

import numpy as np

from mamba_rt import Engine, Model, SamplingParams, load
from mamba_rt.backends import open_backend
from mamba_rt.nn.lm import LanguageModel
from timing import model_config
from traffic import TOP_P, Job, Reply, mixed_load, summary
from workloads import fill

ROWS = [
    "130m:mixed:1000",
    "130m:sampling",
    "130m:drafts",
    "2.8b:mixed:256",
    "2.8b:memory",
    "2.8b:gap",
    "2.8b:prefix",
    "2.8b:drafts",
]
DRAFTS = 4
PASSAGE = """The harbour office opens at seven. Boats under twelve metres pay at the window, and larger ones are billed
by the month. Fuel is sold on the north pier until dusk, except on Sundays, when the pumps are serviced. Visitors may
stay three nights on the outer pontoon. Anyone who leaves a boat for longer must hand a key to the harbour master, who
moves it if a storm is forecast. Water is free, and electricity is metered at each berth."""


class Bench:
    """Each public method is a measurement, and returns its line."""

    def __init__(self, model: Model, options: argparse.Namespace) -> None:
        self.model, self.ops, self.options, self.shrink = model, model._ops, options, options.shrink
        self.vocabulary, self._seeds = model._network.config.vocab_size, itertools.count()

    def mixed(self, count: int) -> str:
        """All requests are submitted at once."""
        self._serve(self._jobs(8))
        return summary(self._serve(self._jobs(count)))

    def memory(self) -> str:
        """All that the engine takes, with its activations and its prefix cache, over the sequences that it runs."""
        sequences, gib = self._engine.max_sequences, self._engine_bytes / 2**30
        return f"{gib / sequences:.3f} GiB for each of {sequences} sequences"

    def gap(self) -> str:
        """32 sequences decode while a prompt of 32,768 tokens is read."""
        engine, params = self._engine, SamplingParams(100_000, top_p=TOP_P)
        replies = {engine.add(self._prompt(128), params): Reply() for _ in range(min(32, engine.max_sequences - 1))}
        while not all(each.tokens > 16 for each in replies.values()):
            _note_step(engine, replies)
        for each in replies.values():
            del each.arrivals[:-1]
        long = replies[engine.add(self._prompt(32768), SamplingParams(1))] = Reply()
        while not long.tokens:
            _note_step(engine, replies)
        for request_id in replies:
            engine.abort(request_id)
        engine.step()
        gaps = 1e3 * np.array([gap for each in replies.values() for gap in each.gaps])
        read = long.arrivals[0] - long.sent
        return f"longest gap {gaps.max():.1f} ms, median {np.median(gaps):.1f}; the prompt took {read:.2f} s"

    def prefix(self) -> str:
        """The time to the first token of 8,192 tokens and a question of 32, without those tokens cached and with."""

        def first_token(opening: list[int]) -> float:
            (reply,) = self._serve([Job(opening + self._prompt(32), 1, 0)])
            return 1e3 * (reply.arrivals[0] - reply.sent)

        times = [(first_token(opening), first_token(opening)) for opening in map(self._prompt, [8192] * 3)]
        cold, cached = np.median(times, axis=0)
        return f"{cached:.1f} ms cached, {cold:.1f} ms not: {cached / cold:.3f}x"

    def sampling(self) -> str:
        """One sequence. Random weights give flat logits, so temperature 0.1 stands for a trained model's peaks."""
        greedy, flat, peaked = (
            self._speed(self._lone, [1, 2], temperature=temperature, top_p=top_p)[0]
            for temperature, top_p in [(0, 1), (1, TOP_P), (0.1, TOP_P)]
        )
        return f"greedy {greedy:,.0f} tokens/s; top-p {flat / greedy:.3f}x, and {peaked / greedy:.3f}x with peaks"

    def drafts(self) -> str:
        """One sequence with n-gram drafts. A logit bias makes them all right, or leaves them to chance among 16 ids."""
        prompt = np.random.default_rng(0).integers(16, size=4096 // self.shrink).tolist()
        parts = []
        for name, ids in ("all right", [3]), ("by chance", range(16)):
            settings = {"logit_bias": dict.fromkeys(ids, 100), "temperature": 4, "top_k": len(ids)}
            plain, _ = self._speed(self._lone, prompt, **settings)
            speed, step = self._speed(self._speculating, prompt, **settings)
            parts.append(f"{name} {speed / plain:.2f}x of {plain:,.0f} tokens/s")
            if len(ids) == 1:
                parts.append(f"checking {DRAFTS} takes {step * plain:.2f} steps")
        return "; ".join(parts)

    def copying(self) -> str:
        """A trained model goes on with a passage that it has begun to repeat, and with one that it has not."""
        parts = []
        for name, text in ("repeating", f"{PASSAGE}\n\n{PASSAGE}\n\n{PASSAGE[:40]}"), ("new text", PASSAGE):
            settings = {"temperature": 0 if name == "repeating" else 1}
            plain, speed = (self._speed(each, text, **settings)[0] for each in (self._lone, self._speculating))
            parts.append(f"{name} {speed / plain:.2f}x of {plain:,.0f} tokens/s")
        return "; ".join(parts)

    @functools.cached_property
    def _engine(self) -> Engine:
        began, before = time.perf_counter(), self.ops.free_bytes()
        engine = Engine(self.model, self.options.max_sequences, prefill_tokens=self.options.prefill_tokens)
        self._engine_bytes = before - self.ops.free_bytes() if before else engine._loop.runner.cache.states.nbytes
        print(f"an engine for {engine.max_sequences} started in {time.perf_counter() - began:.0f} s", flush=True)
        return engine

    @functools.cached_property
    def _lone(self) -> Engine:
        return Engine(self.model, 1, cached_prefixes=0, prefill_tokens=64)

    @functools.cached_property
    def _speculating(self) -> Engine:
        return Engine(self.model, 1, cached_prefixes=0, prefill_tokens=64, speculate=DRAFTS)

    def _prompt(self, length: int) -> list[int]:
        return np.random.default_rng(next(self._seeds)).integers(self.vocabulary, size=length // self.shrink).tolist()

    def _jobs(self, count: int) -> list[Job]:
        """With new ids each time, so that the prefix cache has none of them."""
        return mixed_load(count, self.vocabulary, next(self._seeds), self.shrink)

    def _serve(self, jobs: Sequence[Job], clients: int | None = None) -> list[Reply]:
        """Each client sends its next job when its last has ended."""
        engine, waiting, replies = self._engine, iter(jobs), {}
        idle = clients or len(jobs)
        while True:
            for job in itertools.islice(waiting, idle):
                reply = Reply()
                replies[engine.add(job.prompt, SamplingParams(job.new_tokens, top_p=TOP_P, seed=job.seed))] = reply
            if not engine.busy:
                return list(replies.values())
            idle = _note_step(engine, replies)

    def _speed(self, engine: Engine, prompt: str | list[int], **settings: object) -> tuple[float, float]:
        """New tokens/s after the first, and the median seconds between outputs."""
        reply = Reply()
        replies = {engine.add(prompt, SamplingParams(512 // self.shrink, seed=1, **settings)): reply}
        while not reply.tokens:
            _note_step(engine, replies)
        first = reply.tokens
        while engine.busy:
            _note_step(engine, replies)
        return (reply.tokens - first) / sum(reply.gaps), statistics.median(reply.gaps)


def _note_step(engine: Engine, replies: dict[int, Reply]) -> int:
    """Returns how many requests ended."""
    outputs = engine.step()
    for output in outputs:
        assert not output.error, output.error
        replies[output.request_id].note(len(output.ids))
    return sum(1 for output in outputs if output.finish)


def _benches(options: argparse.Namespace) -> Iterator[tuple[Bench, list[str]]]:
    if options.trained:
        yield Bench(load(options.trained, options.device, "auto"), options), options.rows
        return
    for size, rows in itertools.groupby(options.rows, key=lambda row: row.split(":")[0]):
        gc.collect()
        network = LanguageModel(open_backend(options.device), model_config("mamba2", size))
        network.ops.reserve("use a smaller model")
        fill(network)
        yield Bench(Model(network), options), list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--trained", metavar="MODEL", help="measure this model; the rows then have no size")
    parser.add_argument("--max-sequences", type=int, default=256)
    parser.add_argument("--prefill-tokens", type=int)
    parser.add_argument("--shrink", type=int, default=1, help="divide all lengths by this")
    options = parser.parse_args()
    print(open_backend(options.device).description)
    failed = False
    for bench, rows in _benches(options):
        for row in rows:
            name, *counts = row.split(":")[0 if options.trained else 1 :]
            try:
                print(f"{row:18} {getattr(bench, name)(*map(int, counts))}", flush=True)
            except Exception:  # the other rows still count
                traceback.print_exc()
                failed = True
        del bench
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
