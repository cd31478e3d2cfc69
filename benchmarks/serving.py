"""The engine's and the server's throughput, memory and latencies, on Mamba-2 with random weights.

    python benchmarks/serving.py                           # the standard rows
    python benchmarks/serving.py 130m:mixed:1000 2.8b:gap  # a size, a measurement, and perhaps a count of requests
    python benchmarks/serving.py --device cpu --shrink 16 tiny:mixed:8 tiny:gap

Neighbouring rows of one size share their model and their engine. `http` needs the `serve` extra and aiohttp.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import multiprocessing
import socket
import statistics
import string
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

from mamba_rt import Engine, Model, SamplingParams
from mamba_rt.backends import open_backend
from mamba_rt.checkpoint.tokenizer import ByteTokenizer, JsonTokenizer
from mamba_rt.engine.budget import slot_bytes
from mamba_rt.engine.drafts import Drafter
from mamba_rt.nn.lm import LanguageModel
from replay import RIGHT, WRONG, Fixed, Replay, recorded
from timing import model_config
from traffic import TOP_P, Job, Reply, mixed_load, summary, throughput
from workloads import fill

ROWS = [
    "2.8b:mixed:256",
    "2.8b:parts:256",
    "2.8b:memory",
    "2.8b:gap",
    "2.8b:prefix",
    "2.8b:http:256",
    "2.8b:drafts",
    "130m:mixed:1000",
    "130m:parts:1000",
    "130m:sampling",
    "130m:drafts",
]
CLIENTS, DRAFTS = 128, 4


class Bench:
    """Each public method is a measurement, and returns its line."""

    def __init__(self, model: Model, options: argparse.Namespace) -> None:
        self.model, self.ops, self.options, self.shrink = model, model._ops, options, options.shrink
        self.vocabulary, self._seeds = model._network.config.vocab_size, itertools.count()

    def mixed(self, count: int) -> str:
        """All requests are submitted at once."""
        self._serve(self._jobs(8))
        return summary(self._serve(self._jobs(count)))

    def parts(self, count: int) -> str:
        """The mixed load's prompts alone and its outputs alone, which shows where its time goes."""

        def seconds(jobs: list[Job]) -> float:
            began = time.perf_counter()
            self._serve(jobs)
            return time.perf_counter() - began

        jobs = self._jobs(count)
        reading = seconds([job._replace(new_tokens=1) for job in jobs])
        decoding = seconds([job._replace(prompt=job.prompt[:1]) for job in jobs])
        read, new = sum(len(job.prompt) for job in jobs), sum(job.new_tokens for job in jobs)
        return f"{reading:.3f} s to read {read:,} tokens; {decoding:.3f} s to decode {new:,}"

    def http(self, count: int) -> str:
        """The mixed load, streamed to clients in another process, beside the same clients calling the engine."""
        import http_load

        direct = throughput(self._serve(self._jobs(count), CLIENTS))
        with self._server() as url, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
            clients.submit(http_load.serve, url, self._jobs(2), CLIENTS).result()
            replies = clients.submit(http_load.serve, url, self._jobs(count), CLIENTS).result()
        return f"{throughput(replies) / direct:.3f}x of {direct:,.0f} in process: {summary(replies)}"

    def memory(self) -> str:
        """What one more sequence takes, and all that the engine takes, with its activations and its prefix cache."""
        sequences, room = self._engine.max_sequences, self._engine._loop.room
        each, gib = slot_bytes(self.model._network) / 2**30, self._engine_bytes / 2**30
        return f"{each:.3f} GiB a sequence; {gib:.1f} GiB in all for {sequences} and {room.prefixes} snapshots"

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
        """One sequence with drafts that are all right, all wrong, and as right as a trained model's n-grams were."""
        settings = {"temperature": 0, "logit_bias": {RIGHT: 100}}

        def with_drafts(drafter: Drafter, length: int = 512) -> tuple[float, float]:
            self._speculating._loop.speculator.drafter = drafter
            return self._speed(self._speculating, [1, 2], length, **settings)

        plain, _ = self._speed(self._lone, [1, 2], **settings)
        right, step = with_drafts(Fixed(RIGHT), 256)
        speeds = {"all right": right, "none right": with_drafts(Fixed(WRONG))[0]}
        speeds |= {name: with_drafts(Replay(text), len(text.output))[0] for name, text in recorded().items()}
        ratios = "; ".join(f"{name} {speed / plain:.2f}x" for name, speed in speeds.items())
        return f"{plain:,.0f} tokens/s without; checking {DRAFTS} takes {step * plain:.2f} steps; {ratios}"

    @functools.cached_property
    def _engine(self) -> Engine:
        began, before = time.perf_counter(), self.ops.free_bytes()
        engine = Engine(self.model, self.options.max_sequences, prefill_tokens=self.options.prefill_tokens)
        self._engine_bytes = before - self.ops.free_bytes() if before else engine._loop.runner.cache.states.nbytes
        gc.freeze()  # as the server does
        print(f"an engine for {engine.max_sequences} started in {time.perf_counter() - began:.0f} s", flush=True)
        return engine

    @functools.cached_property
    def _lone(self) -> Engine:
        return Engine(self.model, 1, cached_prefixes=0, prefill_tokens=64)

    @functools.cached_property
    def _speculating(self) -> Engine:
        return Engine(self.model, 1, cached_prefixes=0, prefill_tokens=64, speculate=DRAFTS)

    @contextlib.contextmanager
    def _server(self) -> Iterator[str]:
        from mamba_rt.server.app import Server
        from mamba_rt.server.orders import Limits

        server = Server(self.model, self._engine, "random", Limits(2048, 256, 1024, 1 << 20), None, grace_seconds=5)
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
            url, running = f"http://127.0.0.1:{listener.getsockname()[1]}/v1", thread.submit(server.run, listener)
            try:
                yield url
            finally:
                server.stop()
                running.result()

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

    def _speed(self, engine: Engine, prompt: list[int], length: int = 512, **settings: object) -> tuple[float, float]:
        """New tokens/s after the first, and the median seconds between outputs."""
        reply = Reply()
        replies = {engine.add(prompt, SamplingParams(length // self.shrink, seed=1, **settings)): reply}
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


def _tokenizer(size: int) -> JsonTokenizer:
    """Bytes and words of four letters, so that the server has real decoding to do."""
    definition = ByteTokenizer.definition()
    words = ("\u0120" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    definition["model"]["vocab"] |= dict(zip(words, range(256, size), strict=False))
    return JsonTokenizer(definition)


def _benches(options: argparse.Namespace) -> Iterator[tuple[Bench, list[str]]]:
    for size, rows in itertools.groupby(options.rows, key=lambda row: row.split(":")[0]):
        gc.unfreeze()  # the last size's engine
        gc.collect()
        network = LanguageModel(open_backend(options.device), model_config("mamba2", size))
        network.ops.reserve("use a smaller model")
        fill(network)
        yield Bench(Model(network, _tokenizer(network.config.vocab_size)), options), list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--max-sequences", type=int, default=256)
    parser.add_argument("--prefill-tokens", type=int)
    parser.add_argument("--shrink", type=int, default=1, help="divide all lengths by this")
    options = parser.parse_args()
    print(open_backend(options.device).description)
    failed = False
    for bench, rows in _benches(options):
        for row in rows:
            _, name, *counts = row.split(":")
            try:
                print(f"{row:18} {getattr(bench, name)(*map(int, counts))}", flush=True)
            except Exception:  # the other rows still count
                traceback.print_exc()
                failed = True
        del bench
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
