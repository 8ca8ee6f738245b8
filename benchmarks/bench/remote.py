"""An OpenAI-compatible server as a target. It may share our cores, so a token's event is not parsed."""

import json
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import httpx2

from tp_engine.benchmarks.bench.harness import Done, Trial
from tp_engine.errors import InputError

MAX_CONNECTIONS = 512  # Further requests wait here, and their latency includes the wait.
FIRST_CONTACT_TIMEOUT = 30.0  # Seconds.
SILENCE_TIMEOUT = 3600.0  # A queued request hears nothing until those before it are done.
# The last four are what a reply of another shape raises.
PROBLEMS = (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError, AttributeError)


class ServerTarget:
    """Each open request has a thread, which the next request takes over."""

    def __init__(
        self, url: str, *, model: str | None, api_key: str | None, stop_ids: Sequence[int], streaming: bool
    ) -> None:
        self._root = url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._tls = httpx2.create_ssl_context()  # Made once, since it reads every certificate.
        try:
            with self._client(FIRST_CONTACT_TIMEOUT) as client, _request(client, "models") as response:
                listed = json.loads(response.read())["data"]
            model = model or listed[0]["id"]
        except PROBLEMS as error:
            raise InputError(
                f"Cannot list the models at {url}: {error}. Check --url, such as http://127.0.0.1:8000, "
                "and --api_key."
            ) from error
        self._settings: dict[str, Any] = {"model": model, "temperature": 0, "ignore_eos": True}
        if stop_ids:
            self._settings["stop_token_ids"] = stop_ids
        if streaming:
            self._settings |= {"stream": True, "stream_options": {"include_usage": True}}
        self._streaming = streaming
        self._waiting: SimpleQueue[tuple[Trial, Done] | None] = SimpleQueue()
        self._threads = 0
        self._idle_threads = threading.Semaphore(0)

    def send(self, trials: list[Trial], done: Done) -> None:
        for trial in trials:
            self._waiting.put((trial, done))
            if not self._idle_threads.acquire(blocking=False) and self._threads < MAX_CONNECTIONS:
                self._threads += 1
                # An executor's threads would hold up the exit, after Ctrl-C, until every request is answered.
                threading.Thread(target=self._work, daemon=True).start()

    def close(self) -> None:
        for _ in range(self._threads):
            self._waiting.put(None)

    def _client(self, timeout: float) -> httpx2.Client:
        """It uses no proxy, which would be measured too, and keeps no connection that could go stale."""
        return httpx2.Client(
            base_url=self._root,
            headers=self._headers,
            timeout=timeout,
            verify=self._tls,
            trust_env=False,
            limits=httpx2.Limits(max_keepalive_connections=0),
        )

    def _work(self) -> None:
        with self._client(SILENCE_TIMEOUT) as client:
            for trial, done in iter(self._waiting.get, None):
                try:
                    trial.end(self._complete(client, trial))
                except PROBLEMS as error:
                    trial.end(error=str(error) or repr(error))
                self._idle_threads.release()
                done(trial)

    def _complete(self, client: httpx2.Client, trial: Trial) -> int:
        """The number of output tokens, by the server's own count."""
        body = self._settings | {"prompt": trial.sample.prompt, "max_tokens": trial.sample.output_len}
        with _request(client, "completions", body) as response:
            texts = _last_events(response, trial) if self._streaming else [response.read()]
        replies = [json.loads(text) for text in texts]
        for reply in replies:
            reasons = {choice.get("finish_reason") for choice in reply.get("choices") or ()}
            if reply.get("error") or reasons - {None, "stop", "length"}:
                raise ValueError(f"the server failed the request: {reply.get('error') or reasons}")
        if not replies or not replies[-1].get("usage"):
            raise ValueError("the reply ended without the count of its tokens")
        return int(replies[-1]["usage"]["completion_tokens"])


@contextmanager
def _request(client: httpx2.Client, path: str, body: object = None) -> Iterator[httpx2.Response]:
    with client.stream("GET" if body is None else "POST", path, json=body) as response:
        if response.status_code != httpx2.codes.OK:
            beginning = response.read()[:300].decode(errors="replace")
            raise ValueError(f"HTTP {response.status_code} {beginning!r}")
        yield response


def _last_events(response: httpx2.Response, trial: Trial) -> list[bytes]:
    """Note when the first event comes, and return the last two, which say how the stream ended."""
    events: deque[bytes] = deque(maxlen=2)
    unfinished_line = b""
    for chunk in response.iter_bytes():  # iter_lines would also split at a U+2028 in the model's text.
        *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
        for line in lines:
            field, _, data = line.partition(b":")
            if field == b"data" and data.strip() != b"[DONE]":
                trial.first_token = trial.first_token or time.perf_counter()
                events.append(data)
    return list(events)
