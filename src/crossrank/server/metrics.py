"""Prometheus metrics. No label holds a client's text."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from crossrank.engine import Output
from crossrank.engine.client import Client

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, client: Client) -> None:
        self.registry, self._client = CollectorRegistry(), client
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"crossrank_{name}", meaning, labels, registry=self.registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"crossrank_{name}_seconds", meaning, registry=self.registry, buckets=_SECONDS)

        self.refusals = counter("refusals", "Requests that were answered with an error at once", "status")
        self._requests = counter("requests", "Sequences that have ended", "finish_reason")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of the sequences that have ended")
        self._cached_tokens = counter("cached_tokens", "Those of them that came from the prefix cache")
        self._new_tokens = counter("generated_tokens", "New tokens of the sequences that have ended")
        self._first_token = histogram("time_to_first_token", "From a request's arrival to its first token")
        self._later_tokens = histogram("time_between_tokens", "A sequence's mean time for each later token")
        self._duration = histogram("request_duration", "From a request's arrival to its end")

    def note_end(self, output: Output | None, arrival: float, first_token: float) -> None:
        """A sequence that failed has no output."""
        self._requests.labels(output.finish_reason if output else "error").inc()
        if output:
            self._prompt_tokens.inc(output.num_prompt_tokens)
            self._cached_tokens.inc(output.num_cached_tokens)
            self._new_tokens.inc(len(output.token_ids))
            self._duration.observe(time.monotonic() - arrival)
            if output.token_ids:
                self._first_token.observe(first_token - arrival)
            if len(output.token_ids) > 1:
                self._later_tokens.observe((time.monotonic() - first_token) / (len(output.token_ids) - 1))

    def collect(self) -> Iterator[Metric]:
        stats = self._client.stats
        yield GaugeMetricFamily("crossrank_healthy", "Whether the ranks can serve", self._client.failure is None)
        yield GaugeMetricFamily("crossrank_ranks", "Ranks that the model runs on", self._client.num_ranks)
        yield GaugeMetricFamily("crossrank_requests_running", "Sequences in the batch", stats.num_running)
        yield GaugeMetricFamily("crossrank_requests_waiting", "Sequences that wait for room", stats.num_waiting)
        yield GaugeMetricFamily("crossrank_cache_pages", "Pages of the cache", stats.num_pages)
        yield GaugeMetricFamily("crossrank_cache_pages_used", "Pages that sequences hold", stats.num_used_pages)
        yield CounterMetricFamily("crossrank_preemptions", "Times that one gave up its pages", stats.num_preemptions)
        yield CounterMetricFamily("crossrank_prefill_tokens", "Prompt tokens computed", stats.usage.prefill_tokens)
        yield CounterMetricFamily("crossrank_decode_tokens", "Tokens decoded", stats.usage.decode_tokens)
