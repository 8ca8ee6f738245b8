"""Pause and resume: the gate at which requests wait while the engine is paused or its ranks are stopped."""

import asyncio
import time
from collections.abc import Iterable
from enum import StrEnum

from tp_engine.frontend.choice import Choice
from tp_engine.frontend.replicas.dispatcher import Dispatcher
from tp_engine.frontend.replicas.open_requests import Bundle

POLL_SECONDS = 0.005


class PauseMode(StrEnum):
    """What a pause does with the requests that are running. The names are vLLM's."""

    ABORT = "abort"  # They end, with the tokens that they have.
    WAIT = "wait"  # They finish first.
    KEEP = "keep"  # They wait with the new ones, and later go on from their last token.


class Gate:
    """Passes requests on to the dispatcher, or parks them while it is closed."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.choices: dict[int, Choice] = {}  # The parked requests' sequences, by id.
        self._bundles: list[Bundle] = []
        self._is_open = True
        self._dispatcher = dispatcher

    def admit(self, bundles: list[Bundle]) -> None:
        if self._is_open:
            self._dispatcher.place(bundles)
            return
        self._bundles += bundles
        for bundle in bundles:
            for choice in bundle.open_choices:
                choice.history.submitted_at = choice.history.submitted_at or time.monotonic()
                self.choices[choice.id] = choice

    async def close(self, mode: PauseMode) -> None:
        """Park all new requests, and return once no replica has any."""
        self._is_open = False
        dispatcher = self._dispatcher
        if mode is PauseMode.KEEP:
            await self._recall_requests()
        elif mode is PauseMode.ABORT:
            for replica in dispatcher.replicas:
                replica.requests.cancel(replica.requests.users_choices, reason="abort")
        for replica in dispatcher.replicas:
            replica.after_requests_changed()
        while any(replica.requests.users_choices for replica in dispatcher.replicas):
            await asyncio.sleep(POLL_SECONDS)

    def open(self) -> None:
        bundles = [bundle for bundle in self._bundles if bundle.open_choices]
        self._bundles = []
        self.choices = {}
        self._is_open = True
        self._dispatcher.place(bundles)

    def finish(self, choices: Iterable[Choice], reason: str, error: str | None = None) -> None:
        """End those of the choices that are parked."""
        parked = [choice for choice in choices if self.choices.pop(choice.id, None)]
        for choice in parked:
            choice.finish(reason, error)
        if len(self._bundles) > 2 * len(self.choices):
            self._bundles = [bundle for bundle in self._bundles if bundle.open_choices]

    async def _recall_requests(self) -> None:
        """Take every request back from the leaders, and park it ahead of the newer ones."""
        while not all([replica.requests.recall() for replica in self._dispatcher.replicas]):  # noqa: C419
            await asyncio.sleep(POLL_SECONDS)
        newer, self._bundles = self._bundles, []
        for replica in self._dispatcher.replicas:
            self.admit(replica.requests.take_recalled())
        self._bundles += newer
