"""Prometheus metrics. The engine's are read at each scrape, and a request's are recorded once, as it ends.

Those that vLLM also has appear under its names too, so that its dashboards and autoscalers go on working.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tp_engine.entrypoints.server.shared_counts import FIRST_METRIC, OPEN_SEQUENCES, SharedCounts
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.stats_logger import EngineCounts

PREFIX = "tp_engine"
STATES = ("starting", "ready", "recovering", "degraded", "sleeping", "draining", "failed")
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
FINISH_REASONS = ("stop", "length")
STATUSES = range(600)
# The columns of the shared counts. The histograms' follow them.
PROMPT_TOKENS = FIRST_METRIC
FIRST_SUCCESS = PROMPT_TOKENS + 1
FIRST_STATUS = FIRST_SUCCESS + len(FINISH_REASONS)
FIRST_HISTOGRAM = FIRST_STATUS + len(STATUSES)


class Histogram(NamedTuple):
    """A histogram, whose columns in the shared counts are one for each bucket, one for +Inf, and the sum."""

    help: str
    names: list[str]
    buckets: Sequence[float]
    first_column: int

    @property
    def sum_column(self) -> int:
        return self.first_column + len(self.buckets) + 1


class Metrics(Collector):
    """Owns the registry that /metrics shows. Only the server's event loop records in it."""

    def __init__(
        self,
        model_name: str,
        counts: SharedCounts,
        snapshot: Callable[[], tuple[str, EngineCounts]],
        pid: int | None = None,
    ) -> None:
        """`snapshot` gives the server's state and the engine's counts. `pid` is the supervisor's process."""
        self._snapshot = snapshot
        self._counts = counts
        self._model_name = model_name
        self._vllm_labels = [model_name, "0"]  # For what belongs to no one replica.
        self._histograms: list[Histogram] = []
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(pid=lambda: pid or os.getpid(), registry=self.registry)

        self._first_token = self._histogram(
            "From a request's arrival to a choice's first token",
            "time_to_first_token_seconds",
            ours="time_to_first_token_seconds",
        )
        self._mean_token = self._histogram(
            "A choice's mean time for each token after the first",
            "request_time_per_output_token_seconds",
            "time_per_output_token_seconds",
            ours="time_per_output_token_seconds",
        )
        self._latency = self._histogram(
            "From a request's arrival to the end of a choice",
            "e2e_request_latency_seconds",
            ours="request_latency_seconds",
        )
        self._queueing = self._histogram("A choice's wait for its first step", "request_queue_time_seconds")
        self._prefill = self._histogram(
            "From a choice's first step to its first token", "request_prefill_time_seconds"
        )
        self._decoding = self._histogram(
            "From a choice's first token to its last", "request_decode_time_seconds"
        )
        self._inference = self._histogram(
            "From a choice's first step to its end", "request_inference_time_seconds"
        )
        self.record_pause = self._histogram(
            "Between two arrivals of a request's tokens", "inter_token_latency_seconds"
        )
        in_tokens = partial(self._histogram, buckets=TOKENS)
        self._prompt_length = in_tokens("A choice's prompt tokens", "request_prompt_tokens")
        self._output_length = in_tokens("A choice's output tokens", "request_generation_tokens")
        self._longest_output = in_tokens(
            "The output tokens of a prompt's longest choice", "request_max_num_generation_tokens"
        )
        self._max_tokens = in_tokens("The output tokens that a prompt may have", "request_params_max_tokens")
        self._choices = in_tokens("A prompt's number of choices", "request_params_n")

    def count_request(self, status: int) -> None:
        self._counts.own[FIRST_STATUS + status] += 1

    def record(self, jobs: list[Job], arrived_at: float) -> None:
        for job in jobs:
            for choice in job.choices:
                self._record_choice(choice, len(job.prompt_token_ids), arrived_at)
            if all(choice.output.finish_reason in FINISH_REASONS for choice in job.choices):
                request = job.choices[0].request
                self._longest_output(max(len(choice.output.token_ids) for choice in job.choices))
                self._max_tokens(request.max_len - request.prompt_len)
                self._choices(len(job.choices))

    def collect(self) -> Iterator[Metric]:
        state, now = self._snapshot()
        states = GaugeMetricFamily(f"{PREFIX}_state", "1 for the state that /health gives", labels=["state"])
        for name in STATES:
            states.add_metric([name], 1 if name == state else 0)
        yield states
        yield GaugeMetricFamily(
            f"{PREFIX}_open_sequences",
            "Sequences that count toward max_queue",
            self._counts.total(OPEN_SEQUENCES),
        )
        yield GaugeMetricFamily(f"{PREFIX}_replicas", "Replicas serving", now.serving_replicas)
        yield GaugeMetricFamily(f"{PREFIX}_spare_worlds", "Spare worlds that are ready", now.spare_worlds)
        for family, helps in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, help in helps.items():
                yield family(f"{PREFIX}_{name}", help, getattr(now.stats, name))
                if name in VLLM_NAMES:
                    values = [getattr(stats, name) for stats in now.by_replica]
                    yield self._as_vllm(family, VLLM_NAMES[name], help, values)

        prompt_tokens = self._counts.total(PROMPT_TOKENS)
        help = "Prompt tokens, for each choice"
        yield CounterMetricFamily(f"{PREFIX}_prompt_tokens", help, prompt_tokens)
        for name in ("prompt_tokens", "prefix_cache_queries"):
            yield self._as_vllm(CounterMetricFamily, name, help, [prompt_tokens])
        shares = [stats.pages_in_use / stats.pages if stats.pages else 0 for stats in now.by_replica]
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            yield self._as_vllm(GaugeMetricFamily, name, "The share of KV pages in use, from 0 to 1", shares)
        yield from self._outcomes()
        yield from self._histogram_families()

    def _outcomes(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(f"{PREFIX}_requests", "Requests, by outcome", labels=["status"])
        for status in STATUSES:
            if count := self._counts.total(FIRST_STATUS + status):
                requests.add_metric([str(status)], count)
        yield requests
        labels = [*VLLM_LABELS, "finished_reason"]
        successes = CounterMetricFamily(
            "vllm:request_success", "Choices that ended, by their reason", labels=labels
        )
        for column, reason in enumerate(FINISH_REASONS, FIRST_SUCCESS):
            successes.add_metric([*self._vllm_labels, reason], self._counts.total(column))
        yield successes

    def _histogram_families(self) -> Iterator[Metric]:
        for histogram in self._histograms:
            bounds = [*map(floatToGoString, histogram.buckets), "+Inf"]
            counts = accumulate(map(self._counts.total, range(histogram.first_column, histogram.sum_column)))
            buckets = list(zip(bounds, counts, strict=True))
            for name in histogram.names:
                is_vllms = name.startswith("vllm:")
                family = HistogramMetricFamily(name, histogram.help, labels=VLLM_LABELS * is_vllms)
                family.add_metric(
                    self._vllm_labels * is_vllms, buckets, self._counts.total(histogram.sum_column)
                )
                yield family

    def _record_choice(self, choice: Choice, prompt_tokens: int, arrived_at: float) -> None:
        tokens = len(choice.output.token_ids)
        reason = choice.output.finish_reason
        history = choice.history
        self._counts.own[PROMPT_TOKENS] += prompt_tokens
        if tokens:
            self._first_token(choice.first_token_at - arrived_at)
        if reason not in FINISH_REASONS:
            return
        self._counts.own[FIRST_SUCCESS + FINISH_REASONS.index(reason)] += 1
        self._latency(choice.finished_at - arrived_at)
        self._prompt_length(prompt_tokens)
        self._output_length(tokens)
        if history.scheduled_at:
            self._queueing(history.scheduled_at - history.submitted_at)
            self._prefill((choice.first_token_at or choice.finished_at) - history.scheduled_at)
            self._inference(choice.finished_at - history.scheduled_at)
        if tokens > 1:
            seconds = choice.finished_at - choice.first_token_at
            self._decoding(seconds)
            self._mean_token(seconds / (tokens - 1))

    def _histogram(
        self, help: str, *vllms: str, ours: str | None = None, buckets: Sequence[float] = SECONDS
    ) -> Callable[[float], None]:
        """Add a histogram under vLLM's names and any of ours, and return the function that records in it."""
        names = [f"vllm:{name}" for name in vllms] + ([f"{PREFIX}_{ours}"] if ours else [])
        first = self._histograms[-1].sum_column + 1 if self._histograms else FIRST_HISTOGRAM
        self._histograms.append(Histogram(help, names, buckets, first))
        sum_column = self._histograms[-1].sum_column
        row = self._counts.own

        def observe(value: float) -> None:
            row[first + bisect_left(buckets, value)] += 1
            row[sum_column] += value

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
