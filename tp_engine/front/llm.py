"""The Python API: `LLM` for scripts, and `AsyncLLM` for event loops."""

import asyncio
import numbers
import tempfile
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue
from types import TracebackType
from typing import Any, Self
from weakref import WeakValueDictionary

from tqdm import tqdm

from tp_engine.checkpoints.tokenizer_files import tokenizer_files
from tp_engine.config import EngineOptions, SamplingParams
from tp_engine.config.vllm_names import own_options
from tp_engine.errors import InputError
from tp_engine.front.adapters import adapter_name
from tp_engine.front.budget import RequestBudget
from tp_engine.front.choice import Choice
from tp_engine.front.client import EngineClient
from tp_engine.front.input_processor import Job, Prompt
from tp_engine.front.models import make_options
from tp_engine.front.outputs import CompletionOutput, RequestOutput
from tp_engine.lora.request import LoRARequest
from tp_engine.user_files.temporary import temporary_folder

Messages = Sequence[Mapping[str, Any]]
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Params = SamplingParams | Sequence[SamplingParams] | None
Mail = deque[tuple[Callable[[Any], None], Any]]  # Values on their way to a loop, each with its receiver.
CHECKING_THREADS = 64  # So many that a request seldom waits for another's large schema to be checked.


class _Owner:
    """Owns an engine, from its start to `close`."""

    def __init__(self, model: Any, **options: Any) -> None:
        """The options are those of the command line. See `EngineOptions`."""
        if not isinstance(model, EngineOptions):
            model = make_options(own_options({"model": model, **options}))
        elif options:
            raise InputError(f"Give an EngineOptions or keywords such as {min(options)}, not both.")
        self.engine = EngineClient(model)

    def stats(self) -> dict[str, Any]:
        """What --stats writes."""
        return self.engine.journal.to_json()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as transformers has it, with `encode`, `decode` and `apply_chat_template`."""
        return self._transformers_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """A new SamplingParams with the model's own settings. Its length is left to the engine."""
        return replace(SamplingParams(**self.engine.spec.sampling_defaults), max_tokens=None)

    def close(self) -> None:
        self.engine.close()

    def _with_adapter(
        self, params: SamplingParams | None, request: LoRARequest | None
    ) -> SamplingParams | None:
        if request is None:
            return params
        if not isinstance(request, LoRARequest):
            raise InputError(f"lora_request must be a LoRARequest, not {type(request).__name__}.")
        return replace(params or SamplingParams(), lora=adapter_name(request, self.engine.spec.adapters))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    @cached_property
    def _transformers_tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        if self.engine.tokenizer is None:
            raise InputError(f"{self.engine.spec.name} has no tokenizer files.")
        with tempfile.TemporaryDirectory(dir=temporary_folder()) as folder:
            for name, text in tokenizer_files(self.engine.spec).items():
                Path(folder, name).write_text(text, encoding="utf-8")
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        if len(self.engine.tokenizer.chat_templates) > 1:
            tokenizer.chat_template = dict(self.engine.tokenizer.chat_templates)
        return tokenizer


def _as_list(prompts: Any) -> list[Prompt]:
    """One prompt may itself be a list, of token ids."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if not isinstance(prompts, Iterable):
        raise InputError(
            f"prompts must be a prompt or a list of them, not {type(prompts).__name__}.", "prompt"
        )
    items = list(prompts)
    if items and (isinstance(items[0], numbers.Integral) or getattr(items[0], "ndim", None) == 0):
        return [items]
    return items


def _for_each_prompt(name: str, values: Any, count: int) -> list[Any]:
    if not isinstance(values, Sequence):
        return [values] * count
    if len(values) != count:
        raise InputError(f"There are {count} prompts but {len(values)} {name}.")
    return list(values)


class LLM(_Owner):
    """Starts its own ranks, or uses mpirun's. There, ranks but the first exit in the constructor."""

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        try:
            self.engine.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        priority: Sequence[int] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """Results in the prompts' order. A bad prompt raises InputError before any is started."""
        batch = _as_list(prompts)
        params = _for_each_prompt("sampling_params", sampling_params, len(batch))
        if priority is not None:
            pairs = zip(params, _for_each_prompt("priorities", priority, len(batch)), strict=True)
            params = [replace(own or SamplingParams(), priority=rank) for own, rank in pairs]
        if lora_request is not None:
            adapters = zip(params, _for_each_prompt("lora_requests", lora_request, len(batch)), strict=True)
            params = [self._with_adapter(own, request) for own, request in adapters]
        distinct = {id(own): own for own in params}
        checked = {key: self.engine.check_params(own) for key, own in distinct.items()}
        jobs = [
            self.engine.prepare(prompt, checked[id(own)]) for prompt, own in zip(batch, params, strict=True)
        ]
        finished: SimpleQueue[Choice] = SimpleQueue()
        choices = [choice for job in jobs for choice in job.choices]
        self.engine.submit(jobs, on_finish=finished.put)
        try:
            for _ in tqdm(choices, "generating", unit="seq", disable=None if use_tqdm else True):
                finished.get()
        finally:
            self.engine.cancel(jobs)
        return [job.result() for job in jobs]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        tools: Messages | None = None,
        lora_request: LoRARequests = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list of them. `options` are those of `ChatRequest`."""
        conversations = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        prompts = [{**options, "messages": turns, "tools": tools} for turns in conversations]
        return self.generate(prompts, sampling_params, use_tqdm, lora_request=lora_request)

    def stream(
        self, prompt: Prompt | Job, sampling_params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """Each choice's new tokens and text as they come. Leaving the loop cancels the request."""
        job = prompt if isinstance(prompt, Job) else self.engine.prepare(prompt, sampling_params)
        deltas: SimpleQueue[CompletionOutput] = SimpleQueue()
        self.engine.submit([job], on_delta=deltas.put)
        try:
            for _ in job.choices:
                while not (delta := deltas.get()).finish_reason:
                    yield delta
                yield delta
        finally:
            self.engine.cancel([job])


class AsyncLLM(_Owner):
    """The constructor returns while the ranks load. Requests wait for them."""

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self._checkers = ThreadPoolExecutor(CHECKING_THREADS, "request check")
        # A loop's entry lasts only as long as one of its requests does.
        self._mail: WeakValueDictionary[asyncio.AbstractEventLoop, Mail] = WeakValueDictionary()

    async def __aenter__(self) -> Self:
        try:
            await asyncio.to_thread(self.engine.wait_until_ready)
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def prepare(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, cache_salt: str = ""
    ) -> Job:
        """Tokenize and check a request off the event loop, or raise InputError. It does not start yet."""
        loop = asyncio.get_running_loop()
        budget = RequestBudget()
        try:
            return await loop.run_in_executor(
                self._checkers, self.engine.prepare, prompt, sampling_params, cache_salt, budget
            )
        finally:
            budget.is_abandoned = True  # If the task was cancelled, this ends the work on its schema.

    async def generate(
        self, prompt: Prompt | Job, sampling_params: SamplingParams | None = None
    ) -> RequestOutput:
        """Cancelling the task cancels the request."""
        job = prompt if isinstance(prompt, Job) else await self.prepare(prompt, sampling_params)
        finished: asyncio.Queue[Choice] = asyncio.Queue()
        self.engine.submit([job], on_finish=self._forwarder(finished.put_nowait))
        try:
            for _ in job.choices:
                await finished.get()
        finally:
            self.engine.cancel([job])
        return job.result()

    async def stream(
        self, prompt: Prompt | Job, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[CompletionOutput, None]:
        """As `LLM.stream`. Closing the generator cancels the request."""
        job = prompt if isinstance(prompt, Job) else await self.prepare(prompt, sampling_params)
        async with aclosing(self.stream_batches([job])) as batches:
            async for batch in batches:
                for delta in batch:
                    yield delta

    async def stream_batches(self, jobs: Sequence[Job]) -> AsyncGenerator[list[CompletionOutput], None]:
        """All that the jobs have added since the reader last looked. A slow reader holds nothing up."""
        deltas: asyncio.Queue[CompletionOutput] = asyncio.Queue()
        self.engine.submit(jobs, on_delta=self._forwarder(deltas.put_nowait), on_one_replica=True)
        unfinished = sum(len(job.choices) for job in jobs)
        try:
            while unfinished:
                batch = [await deltas.get()]
                while not deltas.empty():
                    batch.append(deltas.get_nowait())
                unfinished -= len([delta for delta in batch if delta.finished()])
                yield batch
        finally:
            self.engine.cancel(jobs)

    def _forwarder(self, deliver: Callable[[Any], None]) -> Callable[[Any], None]:
        """Carries values from the supervisor's thread to this loop, waking it once for a whole step's."""
        loop = asyncio.get_running_loop()
        mail = self._mail.setdefault(loop, deque())

        def hand_out() -> None:
            while mail:
                receiver, value = mail.popleft()
                receiver(value)

        def forward(value: Any) -> None:
            mail.append((deliver, value))
            if len(mail) == 1:
                with suppress(RuntimeError):  # The loop has closed, so no one is waiting.
                    loop.call_soon_threadsafe(hand_out)

        return forward
