"""What `/metrics` tells Prometheus."""

import time
from collections import deque
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mamba_rt.api.engine import Engine

GAUGES = {  # by the field of the engine's stats
    "waiting": "Sequences in the queue",
    "running": "Sequences that have a slot",
    "pages": "Pages of 64 tokens for attention",
    "used_pages": "Pages in use",
    "cached_prefixes": "Snapshots in the prefix cache",
}
COUNTERS = {
    "finished": "Sequences that ran to their end",
    "failed": "Sequences that ended in an error",
    "aborted": "Sequences whose client left",
    "preemptions": "Times that a sequence gave up its memory",
    "cache_hits": "Sequences that went on from a cached prefix",
    "prompt_tokens": "Tokens in prompts",
    "cached_tokens": "Tokens in prompts that the prefix cache held",
    "new_tokens": "Tokens generated",
    "drafted_tokens": "Tokens drafted for speculation",
    "accepted_tokens": "Drafted tokens that were right",
}
FIRST_TOKEN_BUCKETS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120
RATE_SECONDS = 10


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self._counts: deque[tuple[float, int]] = deque(maxlen=RATE_SECONDS)  # times, and the new tokens by then
        self.tick()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.errors = Counter("mamba_errors", "Requests that got an error", ["status"], registry=self.registry)
        self.first_token = Histogram(
            "mamba_time_to_first_token_seconds",
            "From a request's arrival to its first output",
            buckets=FIRST_TOKEN_BUCKETS,
            registry=self.registry,
        )

    def tick(self) -> None:
        """To be called each second."""
        self._counts.append((time.perf_counter(), self._engine.stats.new_tokens))

    def collect(self) -> Iterator[Metric]:
        stats, (since, tokens) = self._engine.stats, self._counts[0]
        for family, descriptions in (GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS):
            for name, description in descriptions.items():
                yield family(f"mamba_{name}", description, getattr(stats, name))
        rate = (stats.new_tokens - tokens) / (time.perf_counter() - since)
        yield GaugeMetricFamily("mamba_tokens_per_second", f"New tokens/s over the last {RATE_SECONDS} s", rate)
