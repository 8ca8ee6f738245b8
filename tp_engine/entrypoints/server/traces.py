"""OpenTelemetry traces: a span for each request, with vLLM's names and what the access log knows."""

import os
import time
from importlib.util import find_spec

from starlette.datastructures import Headers

from tp_engine.entrypoints.server.logs import RequestRecord
from tp_engine.errors import InputError

PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
PROTOCOLS = ("grpc", "http/protobuf")
# A span's attribute for each field of the record.
ATTRIBUTES = {
    "request_id": "gen_ai.request.id",
    "model": "gen_ai.response.model",
    "path": "url.path",
    "status": "http.response.status_code",
    "reason": "error.type",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "output_tokens": "gen_ai.usage.completion_tokens",
    "queue_seconds": "gen_ai.latency.time_in_queue",
    "first_token_seconds": "gen_ai.latency.time_to_first_token",
    "seconds": "gen_ai.latency.e2e",
    "preemptions": "tp_engine.preemptions",
    "recoveries": "tp_engine.recoveries",
}


def checked_protocol() -> str:
    """Return the protocol that the environment names, after checking that traces can be sent by it."""
    protocol = os.environ.get(PROTOCOL_VARIABLE, PROTOCOLS[0])
    if protocol not in PROTOCOLS:
        raise InputError(f"{PROTOCOL_VARIABLE} must be {' or '.join(PROTOCOLS)}, not {protocol!r:.60}.")
    if not all(map(find_spec, ("opentelemetry", "opentelemetry.sdk", "opentelemetry.exporter"))):
        raise InputError(
            "--otlp_traces_endpoint needs OpenTelemetry. Install tp-engine with its extra [traces]."
        )
    return protocol


class Tracer:
    """Sends the spans to a collector, in batches and on a thread of its own."""

    def __init__(self, endpoint: str) -> None:
        protocol = checked_protocol()
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporter = (
            grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"))
            if protocol == "grpc"
            else http.OTLPSpanExporter(endpoint)
        )
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "tp-engine")}
        provider = TracerProvider(resource=Resource.create(service))  # It sends the last spans at exit.
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = provider.get_tracer("tp_engine")

    def __call__(self, record: RequestRecord, headers: Headers) -> None:
        """Add the span of a request that has just ended, under the trace that its `traceparent` names."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        now = time.time_ns()
        values = {attribute: getattr(record, field) for field, attribute in ATTRIBUTES.items()}
        span = self._tracer.start_span(
            "llm_request",
            context=TraceContextTextMapPropagator().extract(headers),
            kind=trace.SpanKind.SERVER,
            attributes={name: value for name, value in values.items() if value is not None},
            start_time=now - int(record.seconds * 1e9),
        )
        if record.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end(now)
