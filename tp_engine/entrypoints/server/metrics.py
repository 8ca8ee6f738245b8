"""Prometheus metrics. The engine's are read at each scrape, and a request's are recorded once, as it ends.

Those that vLLM also has appear under its names too, so that its dashboards and autoscalers go on working.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import Job
from tp_engine.messages import Stats

PREFIX = "tp_engine"
STATES = ("starting", "ready", "recovering", "degraded", "draining", "failed")
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
# By the names of the fields of Stats.
COUNTERS = {
    "steps": "Steps attempted",
    "failed_steps": "Steps that were rolled back",
    "recovered_steps": "Failed steps that a successful one has followed",
    "ranks_lost": "Ranks that died or hung",
    "preemptions": "Sequences that gave up their pages, to be recomputed",
    "cached_tokens": "Prompt tokens found in the prefix cache",
    "output_tokens": "Tokens generated",
    "draft_tokens": "Tokens drafted by speculation",
    "accepted_draft_tokens": "Drafted tokens that were accepted",
}
GAUGES = {
    "running": "Sequences being computed",
    "waiting": "Sequences waiting for a place in the batch",
    "pages": "Pages in the KV pool",
    "pages_in_use": "KV pages held by requests",
    "states_in_use": "Slots for recurrent states held by requests",
    "tp_size": "Ranks serving in each pipeline stage",
    "pp_size": "Pipeline stages",
}
VLLM_NAMES = {
    "preemptions": "num_preemptions",
    "cached_tokens": "prefix_cache_hits",
    "output_tokens": "generation_tokens",
    "draft_tokens": "spec_decode_num_draft_tokens",
    "accepted_draft_tokens": "spec_decode_num_accepted_tokens",
    "running": "num_requests_running",
    "waiting": "num_requests_waiting",
}
VLLM_LABELS = ["model_name", "engine"]


class Snapshot(NamedTuple):
    """The server at the moment of a scrape."""

    state: str
    open_sequences: int
    stats: Stats
    by_replica: list[Stats]
    serving_replicas: int = 0
    spare_worlds: int = 0


class Metrics(Collector):
    """Owns the registry that /metrics shows. Only the server's event loop records in it."""

    def __init__(self, model_name: str, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot
        self._model_name = model_name
        self._vllm_labels = [model_name, "0"]  # For what belongs to no one replica.
        self._prompt_tokens = 0
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        self._requests = Counter(
            f"{PREFIX}_requests", "Requests, by outcome", ["status"], registry=self.registry
        )
        self._successes = Counter(
            "vllm:request_success",
            "Choices that ended, by their reason",
            [*VLLM_LABELS, "finished_reason"],
            registry=self.registry,
        )
        self._first_token = self._histogram(
            "From a request's arrival to a choice's first token",
            ours="time_to_first_token_seconds",
            vllms=["time_to_first_token_seconds"],
        )
        self._mean_token = self._histogram(
            "A choice's mean time for each token after the first",
            ours="time_per_output_token_seconds",
            vllms=["request_time_per_output_token_seconds", "time_per_output_token_seconds"],
        )
        self._latency = self._histogram(
            "From a request's arrival to the end of a choice",
            ours="request_latency_seconds",
            vllms=["e2e_request_latency_seconds"],
        )
        self._decoding = self._histogram(
            "From a choice's first token to its last", vllms=["request_decode_time_seconds"]
        )
        self.record_pause = self._histogram(
            "Between two arrivals of a request's tokens", vllms=["inter_token_latency_seconds"]
        )
        self._prompt_length = self._histogram(
            "A choice's prompt tokens", vllms=["request_prompt_tokens"], buckets=TOKENS
        )
        self._output_length = self._histogram(
            "A choice's output tokens", vllms=["request_generation_tokens"], buckets=TOKENS
        )

    def count_request(self, status: int) -> None:
        self._requests.labels(status).inc()

    def record(self, jobs: list[Job], arrived_at: float) -> None:
        for job in jobs:
            for choice in job.choices:
                self._record_choice(choice, len(job.prompt_token_ids), arrived_at)

    def collect(self) -> Iterator[Metric]:
        now = self._snapshot()
        states = GaugeMetricFamily(f"{PREFIX}_state", "1 for the state that /health gives", labels=["state"])
        for name in STATES:
            states.add_metric([name], 1 if name == now.state else 0)
        yield states
        yield GaugeMetricFamily(
            f"{PREFIX}_open_sequences", "Sequences that count toward max_queue", now.open_sequences
        )
        yield GaugeMetricFamily(f"{PREFIX}_replicas", "Replicas serving", now.serving_replicas)
        yield GaugeMetricFamily(f"{PREFIX}_spare_worlds", "Spare worlds that are ready", now.spare_worlds)
        for family, helps in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, help in helps.items():
                yield family(f"{PREFIX}_{name}", help, getattr(now.stats, name))
                if name in VLLM_NAMES:
                    values = [getattr(stats, name) for stats in now.by_replica]
                    yield self._as_vllm(family, VLLM_NAMES[name], help, values)

        help = "Prompt tokens, for each choice"
        yield CounterMetricFamily(f"{PREFIX}_prompt_tokens", help, self._prompt_tokens)
        for name in ("prompt_tokens", "prefix_cache_queries"):
            yield self._as_vllm(CounterMetricFamily, name, help, [self._prompt_tokens])
        shares = [stats.pages_in_use / stats.pages if stats.pages else 0 for stats in now.by_replica]
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            yield self._as_vllm(GaugeMetricFamily, name, "The share of KV pages in use, from 0 to 1", shares)

    def _record_choice(self, choice: Choice, prompt_tokens: int, arrived_at: float) -> None:
        tokens = len(choice.output.token_ids)
        reason = choice.output.finish_reason
        self._prompt_tokens += prompt_tokens
        if tokens:
            self._first_token(choice.first_token_at - arrived_at)
        if reason not in ("stop", "length"):
            return
        self._successes.labels(*self._vllm_labels, reason).inc()
        self._latency(choice.finished_at - arrived_at)
        self._prompt_length(prompt_tokens)
        self._output_length(tokens)
        if tokens > 1:
            seconds = choice.finished_at - choice.first_token_at
            self._decoding(seconds)
            self._mean_token(seconds / (tokens - 1))

    def _histogram(
        self, help: str, *, vllms: list[str], ours: str | None = None, buckets: Sequence[float] = SECONDS
    ) -> Callable[[float], None]:
        """Register a histogram under our name and vLLM's, and return a function that records in them all."""
        make = partial(Histogram, documentation=help, buckets=buckets, registry=self.registry)
        histograms = [
            make(f"vllm:{name}", labelnames=VLLM_LABELS).labels(*self._vllm_labels) for name in vllms
        ]
        if ours:
            histograms.append(make(f"{PREFIX}_{ours}"))

        def observe(value: float) -> None:
            for histogram in histograms:
                histogram.observe(value)

        return observe

    def _as_vllm(
        self,
        family: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        help: str,
        values: Sequence[float],
    ) -> Metric:
        """Build a metric under vLLM's name, with a value for each replica under the label `engine`."""
        metric = family(f"vllm:{name}", help, labels=VLLM_LABELS)
        for replica, value in enumerate(values):
            metric.add_metric([self._model_name, str(replica)], value)
        return metric
