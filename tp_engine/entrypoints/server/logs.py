"""The server's log: its two formats, and a line for each request. No prompt, reply or key is ever logged."""

import json
import logging
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tp_engine.config.request_fields import IgnoredFields
from tp_engine.entrypoints.server.errors import ApiError
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.frontend.choice import Choice

log = logging.getLogger("tp_engine.access")

REQUEST_ID = re.compile(r"[A-Za-z0-9_.:=/+-]{1,128}")  # It goes into headers and the log as it is.
PROBES = ("/health", "/ping", "/live", "/metrics")  # Polled all day, so logged at the level debug.
MAX_LOGGED_PATH = 200
IGNORED_HEADER = "x-ignored-fields"


@dataclass
class RequestRecord:
    """One line of the access log. A handler finds it in `request.state.record`, and adds what it knows."""

    request_id: str
    client: str
    method: str
    path: str
    status: int = 500  # For a stream this is the final outcome, not the 200 in its header.
    seconds: float = 0
    model: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    # Of a request with several choices, these two are the longest, and the next two the most.
    queue_seconds: float | None = None
    first_token_seconds: float | None = None  # From the request's arrival, so it includes the queue.
    preemptions: int | None = None
    recoveries: int | None = None
    reason: str | None = None  # Why it was refused or failed. The error's message might quote the prompt.
    param: str | None = None
    ignored_fields: IgnoredFields | None = None

    def note_choices(self, choices: list[Choice], arrived_at: float) -> None:
        """Record how the request's choices fared. One that was never scheduled has waited until now."""
        histories = [choice.history for choice in choices]
        now = time.monotonic()
        waits = ((it.scheduled_at or now) - (it.submitted_at or arrived_at) for it in histories)
        self.queue_seconds = round(max(waits), 3)
        if first_token_at := max(choice.first_token_at for choice in choices):
            self.first_token_seconds = round(first_token_at - arrived_at, 3)
        self.preemptions = max(it.preemptions for it in histories)
        self.recoveries = max(it.recoveries for it in histories)

    def note_refusal(self, error: ApiError) -> None:
        self.status = error.status
        self.reason = error.reason
        self.param = (
            quote(error.param[:MAX_LOGGED_PATH], safe="[]", errors="replace") if error.param else None
        )


class AccessLog:
    """Middleware that gives each request an id, and logs the request as it ends.

    The response's headers get the id, and the names of the request's fields that were ignored.
    """

    def __init__(
        self, app: ASGIApp, is_on: bool, trace: Callable[[RequestRecord, Headers], None] | None = None
    ) -> None:
        self._app = app
        self._is_on = is_on
        self._trace = trace

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began_at = time.monotonic()
        given_id = Headers(scope=scope).get("x-request-id", "")
        record = RequestRecord(
            request_id=given_id if REQUEST_ID.fullmatch(given_id) else secrets.token_hex(16),
            client=scope["client"][0] if scope.get("client") else "-",
            method=scope["method"],
            path=quote(scope["path"][:MAX_LOGGED_PATH], errors="replace"),
        )
        scope.setdefault("state", {})["record"] = record

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = record.request_id
                headers["request-id"] = record.request_id  # Where Anthropic's clients look.
                if record.ignored_fields:
                    headers[IGNORED_HEADER] = str(record.ignored_fields)
                    record.ignored_fields.warn()
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            record.seconds = round(time.monotonic() - began_at, 3)
            if self._is_on:
                _write(record)
            if self._trace and not record.path.endswith(PROBES):
                self._trace(record, Headers(scope=scope))


def _write(record: RequestRecord) -> None:
    given = vars(record) | {"ignored_fields": str(record.ignored_fields or "") or None}
    fields = {name: value for name, value in given.items() if value is not None}
    line = " ".join(f"{name}={value}" for name, value in fields.items())
    is_routine = record.path.endswith(PROBES) and record.status in (200, 503)
    log.log(logging.DEBUG if is_routine else logging.INFO, "%s", line, extra={"fields": fields})


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class TextFormatter(logging.Formatter):
    """A line that begins with its time and level."""

    def format(self, record: logging.LogRecord) -> str:
        return f"{_timestamp(record)} {record.levelname} tp-engine: {super().format(record)}"


class JsonFormatter(logging.Formatter):
    """Formats each record as one line of JSON. An access log line also has its request's fields."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": _timestamp(record),
            "level": record.levelname,
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(entry | getattr(record, "fields", {}))


def configure_logging(settings: ServerSettings) -> None:
    """Give the engine's log the server's format, and send uvicorn's to the same place."""
    formatter = JsonFormatter() if settings.log_format == "json" else TextFormatter()
    for handler in logging.getLogger("tp_engine").handlers:
        handler.setFormatter(formatter)
        logging.getLogger("uvicorn").addHandler(handler)
