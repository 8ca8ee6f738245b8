"""vLLM's `AsyncLLMEngine` and `LLMEngine`, whose callers name each request and get its `RequestOutput`s."""

import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from tp_engine.config import RequestOutputKind, SamplingParams
from tp_engine.entrypoints.admin import AdminMethods, AsyncAdminMethods
from tp_engine.entrypoints.llm import AsyncLLM, EngineOwner
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.input_processor import Job, Prompt
from tp_engine.frontend.outputs import CompletionOutput, RequestOutput
from tp_engine.lora.request import LoRARequest

log = logging.getLogger("tp_engine")


class OutputCollector:
    """Turns the deltas of a request's choices into outputs of the kind that it has asked for."""

    def __init__(self, job: Job, kind: RequestOutputKind) -> None:
        self.job = job
        self._kind = kind
        self._unfinished = len(job.choices)
        self._choices = {index: CompletionOutput(index) for index in range(len(job.choices))}

    def add(self, deltas: list[CompletionOutput]) -> RequestOutput | None:
        """Fold in new deltas, and return the next output. It is None until a FINAL_ONLY request ends."""
        self._unfinished -= sum(delta.finished() for delta in deltas)
        if self._kind is RequestOutputKind.DELTA:
            self._choices = {}
        elif not self._unfinished:
            return self._output(self.job.result().outputs)
        elif self._kind is RequestOutputKind.FINAL_ONLY:
            return None
        for delta in deltas:
            earlier = self._choices.get(delta.index)
            self._choices[delta.index] = _joined(earlier, delta) if earlier else delta
        return self._output([self._choices[index] for index in sorted(self._choices)])

    def _output(self, choices: list[CompletionOutput]) -> RequestOutput:
        job = self.job
        outputs = [
            replace(choice, finish_reason="abort") if choice.finish_reason == "cancelled" else choice
            for choice in choices
        ]
        return RequestOutput(job.prompt, job.prompt_token_ids, outputs, job.request_id, not self._unfinished)


def _joined(earlier: CompletionOutput, delta: CompletionOutput) -> CompletionOutput:
    return replace(
        delta,
        text=earlier.text + delta.text,
        token_ids=earlier.token_ids + delta.token_ids,
        logprobs=None if delta.logprobs is None else (earlier.logprobs or []) + delta.logprobs,
        prompt_logprobs=earlier.prompt_logprobs or delta.prompt_logprobs,
    )


class NamedRequests(EngineOwner):
    """The base class of both engines, which tracks open requests by the caller's request ids."""

    _open: Mapping[str, object]

    @property
    def tokenizer(self) -> Any:
        return self.get_tokenizer()

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    def shutdown(self, timeout: float | None = None) -> None:
        """The same as `close`, which waits for no request."""
        self.close()

    def _named_params(
        self, request_id: str, params: SamplingParams, priority: int, **given: Any
    ) -> SamplingParams:
        if request_id in self._open:
            raise InputError(f"A request with the id {request_id!r:.200} is still open.", "request_id")
        return replace(self._request_params(params, priority or None, **given), request_id=request_id)


class AsyncLLMEngine(NamedRequests, AsyncAdminMethods):
    """vLLM's engine for event loops. The constructor returns while the ranks load."""

    def __init__(self, model: Any, **options: Any) -> None:
        self._llm = AsyncLLM(model, **options)
        self.engine = self._llm.engine
        self._open: dict[str, Job | None] = {}  # None while a request is being checked.
        self._aborted: set[str] = set()

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        trace_headers: object = None,
        session_id: object = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs of the params' `output_kind`. Closing the generator cancels the request.

        `trace_headers` and `session_id` have no effect.
        """
        params = self._named_params(
            request_id, sampling_params, priority, lora_request=lora_request, tokenization=tokenization_kwargs
        )
        self._open[request_id] = None
        try:
            job = self._open[request_id] = await self._llm.prepare(prompt, params)
            collector = OutputCollector(job, params.output_kind)
            if request_id in self._aborted:  # It was aborted while it was being checked, so it never starts.
                for choice in job.choices:
                    choice.finish("cancelled")
                if output := collector.add([choice.output for choice in job.choices]):
                    yield output
                return
            async with aclosing(self._llm.stream_batches([job])) as batches:
                async for batch in batches:
                    if output := collector.add(batch):
                        yield output
        finally:
            del self._open[request_id]
            self._aborted.discard(request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End these requests, whose last outputs then have the `finish_reason` "abort"."""
        ids = self._open.keys() & _as_ids(request_id)
        self._aborted |= ids
        self.engine.cancel(job for id in ids if (job := self._open[id]))

    async def check_health(self) -> None:
        """Raise the engine's error if it has failed, or EngineError if it is closed."""
        if self.is_stopped:
            raise self.engine.error or EngineError("The engine is closed.")

    async def start_profile(self, profile_prefix: str | None = None) -> None:
        await self._llm.start_profile(profile_prefix)

    async def stop_profile(self) -> list[Path]:
        return await self._llm.stop_profile()

    async def do_log_stats(self) -> None:
        log.info("%s", self.engine.stats_logger.stats)

    @property
    def errored(self) -> bool:
        return self.engine.error is not None

    @property
    def is_stopped(self) -> bool:
        return self.engine.state in ("failed", "closed")

    @property
    def is_running(self) -> bool:
        return not self.is_stopped


class LLMEngine(NamedRequests, AdminMethods):
    """vLLM's synchronous engine, for callers that write their own `step` loop.

    A request runs from the moment that it is added. `step` only collects the outputs.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self._wait_until_ready()
        self._open: dict[str, OutputCollector] = {}
        self._deltas: SimpleQueue[tuple[OutputCollector, CompletionOutput]] = SimpleQueue()

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: object = None,
        priority: int = 0,
    ) -> str:
        """Validate and submit a request. `arrival_time` and `trace_headers` have no effect."""
        params = self._named_params(
            request_id, params, priority, lora_request=lora_request, tokenization=tokenization_kwargs
        )
        collector = OutputCollector(self.engine.prepare(prompt, params), params.output_kind)
        self.engine.submit([collector.job], on_delta=lambda delta: self._deltas.put((collector, delta)))
        self._open[request_id] = collector
        return request_id

    def step(self) -> list[RequestOutput]:
        """Wait for new tokens, and return an output for each request that has gained some."""
        arrived = [self._deltas.get()] if self._open else []
        while not self._deltas.empty():
            arrived.append(self._deltas.get())
        by_request = defaultdict(list)
        for collector, delta in arrived:
            if self._open.get(collector.job.request_id) is collector:  # Otherwise it was aborted.
                by_request[collector].append(delta)
        outputs = [output for collector, deltas in by_request.items() if (output := collector.add(deltas))]
        for output in outputs:
            if output.finished:
                del self._open[output.request_id]
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """End these requests. `step` returns nothing more for them."""
        self.engine.cancel([self._open.pop(id).job for id in self._open.keys() & _as_ids(request_ids)])

    def start_profile(self, profile_prefix: str | None = None) -> None:
        self.engine.start_profile(profile_prefix)

    def stop_profile(self) -> list[Path]:
        return self.engine.stop_profile()

    def do_log_stats(self) -> None:
        log.info("%s", self.engine.stats_logger.stats)

    def has_unfinished_requests(self) -> bool:
        return bool(self._open)


def _as_ids(ids: str | Iterable[str]) -> set[str]:
    return {ids} if isinstance(ids, str) else set(ids)
