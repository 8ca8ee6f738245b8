"""The engine as an API server process sees it: a proxy for the supervisor, which is in another process.

relay.py is the other end of the link.
"""

import asyncio
import itertools
import zlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tp_engine.config import SamplingParams
from tp_engine.errors import EngineError
from tp_engine.frontend.api_processes.link import Answer, Call, Cancel, Link, Outputs, Status, Submit
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import CheckedParams, InputProcessor, Job, Prompt
from tp_engine.frontend.outputs import CompletionOutput
from tp_engine.frontend.pooling.processor import PoolingJobs, PoolingProcessor, PoolingRequest
from tp_engine.frontend.stats_logger import EngineCounts
from tp_engine.frontend.streaming import OnDelta, Shortcut, stream_batches
from tp_engine.frontend.supervisor.supervisor import State
from tp_engine.frontend.text import Tokenizer

CLOSED = "the engine was closed"


class RemoteEngine:
    """A proxy with those methods of `AsyncLLM` and of its `EngineClient` that the HTTP server uses.

    It prepares requests and detokenizes in this process. Methods that change or ask the engine block until
    the supervisor answers, so they must be called on a thread other than the event loop's.
    """

    def __init__(self, link: Link, status: Status, tokenizer: Tokenizer | None, number: int) -> None:
        """`number` counts the API processes that were started before this one."""
        self.state, self.options, self.spec, self.plan = status
        self.tokenizer = tokenizer
        options = self.options
        if options.seed is not None and number:  # Each process must draw different request seeds.
            options = replace(options, seed=zlib.crc32(f"{options.seed} {number}".encode()))
        self._inputs = InputProcessor(self.spec, tokenizer, options)
        self._pooling = PoolingProcessor(self.spec, self._inputs)
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._choices: dict[int, Choice] = {}
        self._calls: dict[int, Future[Any]] = {}
        self._call_numbers = itertools.count()

    @property
    def engine(self) -> Self:
        return self

    async def run(self) -> None:
        """Handle the supervisor's messages until it closes the link, and then fail whatever is open."""
        while (message := await self._link.receive()) is not None:
            match message:
                case Outputs():
                    self._apply(message)
                case Status():
                    self.state, self.options, self.spec, self.plan = message
                    self._inputs.spec = self.spec
                case Answer(number, value, None):
                    self._calls.pop(number).set_result(value)
                case Answer(number, _, error):
                    self._calls.pop(number).set_exception(error)
        self.state = State.CLOSED
        for id in list(self._choices):
            self._choices.pop(id).finish("error", CLOSED)
        for call in self._calls.values():
            call.set_exception(EngineError(CLOSED))

    # Requests

    def chat_text(self, chat: Mapping[str, Any], budget: RequestBudget) -> str:
        return self._inputs.chat_text(chat, budget)

    def check_params(self, params: SamplingParams) -> CheckedParams:
        return self._inputs.check_params(params)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | CheckedParams,
        cache_salt: str = "",
        budget: RequestBudget | None = None,
    ) -> Job:
        return self._inputs.prepare(prompt, params, self.plan.limits, cache_salt, budget)

    def prepare_pooling(self, request: PoolingRequest) -> PoolingJobs:
        return self._pooling.prepare(request, self.plan.limits)

    def stream_batches(
        self, jobs: Sequence[Job], shortcut: Shortcut | None = None
    ) -> AsyncGenerator[list[CompletionOutput], None]:
        return stream_batches(self, jobs, shortcut)

    def submit(self, jobs: Sequence[Job], *, on_delta: OnDelta, on_one_replica: bool) -> None:
        if self.state is State.CLOSED:
            raise EngineError(CLOSED)
        for job in jobs:
            for choice in job.choices:
                choice.on_delta = on_delta
                self._choices[choice.id] = choice
        self._link.send(Submit([[choice.request for choice in job.choices] for job in jobs]))

    def cancel(self, jobs: Sequence[Job]) -> None:
        if ids := [choice.id for job in jobs for choice in job.open_choices]:
            self._link.send(Cancel(ids))
            for id in ids:
                self._choices.pop(id).finish("cancelled")

    def _apply(self, outputs: Outputs) -> None:
        """Pass a message's tokens and endings to their choices, and cancel those that hit a stop string."""
        choices = self._choices
        for id, (history, cached_tokens) in outputs.histories.items():
            if choice := choices.get(id):
                choice.history = history
                choice.output.cached_tokens = cached_tokens
        for id, scores in outputs.prompt_scores:
            if choice := choices.get(id):
                choice.add_prompt_scores(scores)
        stopped = []
        for id, token, score in outputs.tokens:
            if (choice := choices.get(id)) and choice.add(token, score):
                choices.pop(id).finish("stop")
                stopped.append(id)
        if stopped:
            self._link.send(Cancel(stopped))
        for id, reason, error, pooled in outputs.endings:
            if choice := choices.pop(id, None):
                choice.pooled = pooled
                choice.finish(reason, error)

    # Calls of the `EngineClient`'s methods

    def call(self, method: str, *arguments: Any) -> Any:
        """Run a method of the supervisor's `EngineClient`, and return or raise what it does."""
        answer: Future[Any] = Future()

        def send() -> None:
            if self.state is State.CLOSED:
                return answer.set_exception(EngineError(CLOSED))
            number = next(self._call_numbers)
            self._calls[number] = answer
            return self._link.send(Call(number, method, arguments))

        self._loop.call_soon_threadsafe(send)
        return answer.result()

    def administer(self, method: str, *arguments: Any) -> Any:
        return self.call("administer", method, *arguments)

    def counts(self) -> EngineCounts:
        counts: EngineCounts = self.call("counts")
        return counts

    def start_profile(self) -> None:
        self.call("start_profile")

    def stop_profile(self) -> list[Path]:
        traces: list[Path] = self.call("stop_profile")
        return traces
