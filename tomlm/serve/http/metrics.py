"""What `/metrics` reports to Prometheus."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tomlm.completion import Completion
from tomlm.frontend import Frontend

_GAUGES = {
    "running": "Sequences in the batch.",
    "waiting": "Sequences that wait for a place in the batch.",
    "pages_used": "Cache pages that a sequence holds.",
    "pages_total": "Cache pages in the pool.",
    "adapters_in_use": "Adapters that a sequence holds.",
    "programs": "Programs compiled. It does not grow once the server is ready.",
}
_COUNTERS = {
    "steps": "Steps of the engine.",
    "prompt_tokens": "Prompt tokens.",
    "reused_tokens": "Prompt tokens that came from the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Times that a sequence gave up its pages.",
    "drafted_tokens": "Tokens drafted.",
    "accepted_tokens": "Drafted tokens that were accepted.",
}
_SECONDS = (*(digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)), float("inf"))


class Metrics:
    """The server's own measurements, and the engine's."""

    def __init__(self, frontend: Frontend) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(frontend))
        ProcessCollector(registry=registry)
        self.responses = Counter("tomlm_responses", "HTTP responses.", ("route", "status"), registry=registry)
        self.open_requests = Gauge("tomlm_open_requests", "Requests admitted and not yet answered.", registry=registry)
        self._first_token = self._histogram("time_to_first_token", "From submission to a sample's first token.")
        self._per_token = self._histogram("time_per_output_token", "The mean gap between a sample's tokens.")
        self._latency = self._histogram("latency", "From submission to a sample's last token.")

    def observe(self, completions: Iterable[Completion]) -> None:
        for completion in completions:
            timings = completion.timings
            self._first_token.observe(timings.first_token_seconds)
            self._latency.observe(timings.total_seconds)
            if timings.decode_tokens_per_second:
                self._per_token.observe(1 / timings.decode_tokens_per_second)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"tomlm_{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)


class _EngineCollector(Collector):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def collect(self) -> Iterator[Metric]:
        stats = self._frontend.any_engine.stats()
        for family, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in meanings.items():
                yield family(f"tomlm_{name}", meaning, value=getattr(stats, name))
