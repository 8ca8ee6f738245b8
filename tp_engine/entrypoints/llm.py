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
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

from tqdm import tqdm

from tp_engine.checkpoints.tokenizers.files import tokenizer_files
from tp_engine.config import EngineOptions, SamplingParams
from tp_engine.config.compat.vllm_names import own_options
from tp_engine.config.compat.vllm_python import MISSING_METHODS
from tp_engine.config.pooling import PoolingParams
from tp_engine.config.request_fields import UNSUPPORTED, refuse_unsupported
from tp_engine.entrypoints.admin import AdminMethods, AsyncAdminMethods
from tp_engine.errors import InputError
from tp_engine.frontend.adapters import adapter_name
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.client import EngineClient
from tp_engine.frontend.input_processor import Job, Prompt
from tp_engine.frontend.models import make_options
from tp_engine.frontend.outputs import CompletionOutput, RequestOutput
from tp_engine.frontend.pooling.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    ScoringRequestOutput,
)
from tp_engine.frontend.pooling.processor import PoolingJobs, PoolingRequest
from tp_engine.frontend.streaming import Shortcut, stream_batches
from tp_engine.lora.request import LoRARequest
from tp_engine.user_files.temporary import temporary_folder

Messages = Sequence[Mapping[str, Any]]
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Params = SamplingParams | Sequence[SamplingParams] | None
Mail = deque[tuple[Callable[[Any], None], Any]]  # Values on their way to a loop, each with its receiver.
CHECKING_THREADS = 64  # So many that a request seldom waits for another's large schema to be checked.


class EngineOwner:
    """The base class of the Python entry points. It starts an `EngineClient` and owns it until `close`."""

    def __init__(self, model: Any, **options: Any) -> None:
        """Start the engine from a model and keyword options, or from an `EngineOptions`."""
        if not isinstance(model, EngineOptions):
            model = make_options(own_options({"model": model, **options}))
        elif options:
            raise InputError(f"Give an EngineOptions or keywords such as {min(options)}, not both.")
        self.engine = EngineClient(model)

    @classmethod
    def from_engine_args(
        cls, engine_args: Any, *, usage_context: object = None, stat_loggers: object = None
    ) -> Self:
        """Start an engine from an `EngineArgs`. `usage_context` has no effect, since no usage is reported."""
        if stat_loggers:
            raise InputError("stat_loggers is not supported. Read the statistics with `stats`.")
        return cls(**vars(engine_args))

    def stats(self) -> dict[str, Any]:
        """Return the engine's statistics, in the form that --stats writes."""
        return self.engine.stats_logger.to_json()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as transformers has it, with `encode`, `decode` and `apply_chat_template`."""
        return self._transformers_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """A new SamplingParams with the model's own settings. Its length is left to the engine."""
        return replace(SamplingParams(**self.engine.spec.sampling_defaults), max_tokens=None)

    def close(self) -> None:
        self.engine.close()

    def _wait_until_ready(self) -> None:
        try:
            self.engine.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def _request_params(
        self,
        params: SamplingParams | None,
        priority: int | None = None,
        lora_request: LoRARequest | None = None,
        tokenization: Mapping[str, Any] | None = None,
    ) -> SamplingParams:
        """Merge vLLM's separate priority, LoRA and tokenization arguments into the SamplingParams."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        changes = _tokenization_params(tokenization) if tokenization else {}
        if priority is not None:
            changes["priority"] = priority
        if lora_request is not None:
            if not isinstance(lora_request, LoRARequest):
                raise InputError(f"lora_request must be a LoRARequest, not {type(lora_request).__name__}.")
            changes["lora"] = adapter_name(lora_request, self.engine.spec.adapters)
        return replace(params, **changes) if changes else params

    if not TYPE_CHECKING:  # A type checker would take any attribute for valid.

        def __getattr__(self, name: str) -> Any:
            why = f" {MISSING_METHODS[name]}" if name in MISSING_METHODS else ""
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{why}")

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


def _tokenization_params(tokenization: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's `tokenization_kwargs`, as fields of SamplingParams."""
    given = {name: value for name, value in tokenization.items() if value is not None}
    refuse_unsupported(given, {"truncation_side": UNSUPPORTED["truncation_side"]})
    if given.pop("truncation", False) not in (False, "do_not_truncate"):
        given["truncate_prompt_tokens"] = given.pop("max_length", -1)
    if unknown := given.keys() - {"add_special_tokens", "truncate_prompt_tokens"}:
        raise InputError(
            f"tokenization_kwargs cannot have {min(unknown)!r:.60}. It takes add_special_tokens, "
            "truncate_prompt_tokens, and truncation with its max_length."
        )
    return given


def _pooling_params(
    pooling_params: PoolingParams | None = None,
    tokenization_kwargs: Mapping[str, Any] | None = None,
    **fields: Any,
) -> PoolingParams:
    """Merge the ways in which a call can give the settings of a pooling request."""
    params = PoolingParams() if pooling_params is None else pooling_params
    if not isinstance(params, PoolingParams):
        raise InputError(f"pooling_params must be one PoolingParams, not {type(params).__name__}.")
    fields = _tokenization_params(tokenization_kwargs or {}) | fields
    fields = {name: value for name, value in fields.items() if value is not None}
    if unknown := fields.keys() - vars(params).keys():
        raise InputError(f"There is no setting {min(unknown)!r:.60}. These are: {', '.join(vars(params))}.")
    return replace(params, **fields) if fields else params


def _as_list(prompts: Any) -> list[Prompt]:
    """Normalize `prompts` to a list of prompts. A list of token ids counts as one prompt."""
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
    """Repeat a single value for every prompt, or check that a sequence has one for each."""
    if not isinstance(values, Sequence):
        return [values] * count
    if len(values) != count:
        raise InputError(f"There are {count} prompts but {len(values)} {name}.")
    return list(values)


class LLM(EngineOwner, AdminMethods):
    """The synchronous API for offline inference, like vLLM's `LLM`.

    The constructor starts the ranks and waits for them. Under the user's own mpirun it uses those ranks, and
    every rank but rank 0 exits inside the constructor.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self._wait_until_ready()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        priority: Sequence[int] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Generate a completion for each prompt, and return the results in the prompts' order.

        An invalid prompt raises InputError before any request starts.
        """
        batch = _as_list(prompts)
        given = SamplingParams() if sampling_params is None else sampling_params
        params = _for_each_prompt("sampling_params", given, len(batch))
        priorities = _for_each_prompt("priorities", priority, len(batch))
        adapters = _for_each_prompt("lora_requests", lora_request, len(batch))
        params = [
            self._request_params(own, own_priority, adapter, tokenization_kwargs)
            for own, own_priority, adapter in zip(params, priorities, adapters, strict=True)
        ]
        distinct = {id(own): own for own in params}
        checked = {key: self.engine.check_params(own) for key, own in distinct.items()}
        jobs = [
            self.engine.prepare(prompt, checked[id(own)]) for prompt, own in zip(batch, params, strict=True)
        ]
        self._run(jobs, "generating" if use_tqdm else None)
        return [job.result() for job in jobs]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        tools: Messages | None = None,
        lora_request: LoRARequests = None,
        *,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        **options: Any,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list of them. `options` are those of `ChatRequest`."""
        if chat_template_content_format not in ("auto", "string", "openai"):  # The template is probed for it.
            raise InputError("chat_template_content_format must be auto, string or openai.")
        conversations = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        prompts = [{**options, "messages": turns, "tools": tools} for turns in conversations]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm,
            priority=priority,
            lora_request=lora_request,
            tokenization_kwargs=tokenization_kwargs,
        )

    def embed(self, prompts: Any, *, use_tqdm: bool = True, **settings: Any) -> list[EmbeddingRequestOutput]:
        """Embed a text or a list of texts, and return the results in their order.

        `settings` are vLLM's `pooling_params` and `tokenization_kwargs`, or the fields of `PoolingParams`.
        """
        request = PoolingRequest("embed", _as_list(prompts), _pooling_params(**settings))
        return self._pool(request, use_tqdm).embedding_outputs()

    def classify(
        self, prompts: Any, *, use_tqdm: bool = True, **settings: Any
    ) -> list[ClassificationRequestOutput]:
        """Return the probability of each label for each text. `settings` are as in `embed`."""
        request = PoolingRequest("classify", _as_list(prompts), _pooling_params(**settings))
        return self._pool(request, use_tqdm).classification_outputs()

    def score(
        self, queries: Any, documents: Any, /, *, use_tqdm: bool = True, **settings: Any
    ) -> list[ScoringRequestOutput]:
        """Score each document against one query, or against its own. `settings` are as in `embed`.

        A reranker reads the two together, and an embedding model gives the cosine of their embeddings.
        """
        request = PoolingRequest("score", _as_list(documents), _pooling_params(**settings), _as_list(queries))
        return self._pool(request, use_tqdm).scoring_outputs()

    def _pool(self, request: PoolingRequest, use_tqdm: bool) -> PoolingJobs:
        prepared = self.engine.prepare_pooling(request)
        self._run(prepared.jobs, "pooling" if use_tqdm and len(prepared.jobs) > 1 else None)
        return prepared

    def _run(self, jobs: list[Job], activity: str | None) -> None:
        """Run jobs to their end. If the `activity` is named, a terminal shows its progress."""
        finished: SimpleQueue[Choice] = SimpleQueue()
        choices = [choice for job in jobs for choice in job.choices]
        self.engine.submit(jobs, on_finish=finished.put)
        try:
            for _ in tqdm(choices, activity, unit="seq", disable=None) if activity else choices:
                finished.get()
        finally:
            self.engine.cancel(jobs)

    def get_world_size(self, include_dp: bool = True) -> int:
        """The number of ranks: those of all the replicas, or of one."""
        replicas = self.engine.options.dp_size if include_dp else 1
        return len(self.engine.plan.ranks) * replicas

    def start_profile(self, profile_prefix: str | None = None) -> None:
        """Profile the steps that follow, in every rank. It needs the option `profiler_dir`."""
        self.engine.start_profile(profile_prefix)

    def stop_profile(self) -> list[Path]:
        """End the profile, and return the path of each rank's Chrome trace."""
        return self.engine.stop_profile()

    def stream(
        self, prompt: Prompt | Job, sampling_params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """Yield each choice's new tokens and text as they arrive. Leaving the loop cancels the request."""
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


class AsyncLLM(EngineOwner, AsyncAdminMethods):
    """The asyncio API, which the HTTP server uses too.

    The constructor returns while the ranks are still loading, and requests wait until they are ready.
    """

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
            budget.abandon()  # If the task was cancelled, this ends the work on its schema.

    async def generate(
        self, prompt: Prompt | Job, sampling_params: SamplingParams | None = None
    ) -> RequestOutput:
        """Run one request to its end. Cancelling the task cancels the request."""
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

    def stream_batches(
        self, jobs: Sequence[Job], shortcut: Shortcut | None = None
    ) -> AsyncGenerator[list[CompletionOutput], None]:
        """Run the jobs on one replica, and yield all the deltas that have arrived since the last yield."""
        return stream_batches(self.engine, jobs, shortcut, self._forwarder)

    async def start_profile(self, profile_prefix: str | None = None) -> None:
        """As `LLM.start_profile`."""
        await asyncio.to_thread(self.engine.start_profile, profile_prefix)

    async def stop_profile(self) -> list[Path]:
        """As `LLM.stop_profile`."""
        return await asyncio.to_thread(self.engine.stop_profile)

    def _forwarder(self, deliver: Callable[[Any], None]) -> Callable[[Any], None]:
        """Wrap `deliver` so that the supervisor's thread can call it and it runs on this event loop.

        Values are queued, so that the loop is woken once for all of a step's outputs.
        """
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
