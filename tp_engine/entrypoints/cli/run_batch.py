"""Offline batch inference: submits a request file to the engine, and records each result."""

import re
import unicodedata
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, fields
from queue import SimpleQueue
from typing import Any

from tqdm import tqdm

from tp_engine.config import SamplingParams
from tp_engine.config.request_fields import (
    NO_EFFECT,
    UNSUPPORTED,
    IgnoredFields,
    Unsupported,
    known_keys,
    refuse_unsupported,
    rename_guided_forms,
)
from tp_engine.entrypoints.cli.batch_lines import (
    TOKEN_ID_LISTS,
    adapter_for,
    failed_batch_line,
    is_batch_line,
    read_batch_line,
)
from tp_engine.entrypoints.cli.options import LENGTH_NAMES, sampling_params
from tp_engine.entrypoints.cli.request_files import RequestFile
from tp_engine.entrypoints.cli.result_files import Result, ResultFile
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import InputError
from tp_engine.frontend.chat.known_keys import CONSTRAINT_KEYS, CONVERSATION_KEYS
from tp_engine.frontend.chat.request import ChatRequest
from tp_engine.frontend.chat.response_format import schema_params
from tp_engine.frontend.chat.tool_types import without_hosted_tools
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.client import EngineClient
from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.outputs import CompletionOutput
from tp_engine.user_files.records import whole_numbers

OPEN_SEQUENCES = 4096  # Enough to keep any batch full, however long the file.
SENT_TOGETHER = 256  # The engine starts on these while the next are checked.

PROMPT_KEYS = {"prompt": "prompt", "messages": "messages", "input_ids": "prompt_token_ids"}
SAMPLING_KEYS = [
    field.name for field in fields(SamplingParams) if field.name not in ("prompt_logprobs", "output_kind")
]
CHAT_KEYS = [field.name for field in fields(ChatRequest) if field.name != "messages"]
KEYS = known_keys(
    "id", "model", "cache_salt", *PROMPT_KEYS, *LENGTH_NAMES, *SAMPLING_KEYS, *CHAT_KEYS, *NO_EFFECT
)
KEYS = {**KEYS, **CONVERSATION_KEYS, **CONSTRAINT_KEYS}
UNSUPPORTED_KEYS = {name: field for name, field in UNSUPPORTED.items() if name not in KEYS} | dict.fromkeys(
    ("prompt_logprobs", "top_logprobs", "echo", "best_of"),
    Unsupported("Use one of OpenAI's batch lines.", ()),
)
TOKEN_ID = re.compile("[0-9]{1,10}")
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass
class OpenRequest:
    """A request that the engine is working on."""

    index: int
    jobs: list[Job]
    result: Callable[[], Result]  # Call it once every choice has finished.
    ignored: IgnoredFields
    unfinished_choices: int = 0


def answer_all(
    engine: EngineClient,
    requests: RequestFile,
    results: ResultFile,
    defaults: dict[str, Any],
    settings: ServerSettings,
) -> None:
    """Run every request that has no result yet, and write its result.

    `defaults` holds the sampling flags, which apply wherever a request does not set the field itself.
    """
    with tqdm(
        desc="generating", total=len(requests), initial=len(results.done), unit="req", disable=None
    ) as progress:

        def record(index: int, result: Result) -> None:
            results.add(index, result)
            progress.update()

        to_do = deque(index for index in range(len(requests)) if index not in results.done)
        _Feeder(engine, requests, defaults, settings, record).run(to_do)
    if engine.error:
        raise engine.error


class _Feeder:
    """Keeps the engine's queue full, and records each request once all of its choices have finished."""

    def __init__(
        self,
        engine: EngineClient,
        requests: RequestFile,
        defaults: dict[str, Any],
        settings: ServerSettings,
        record: Callable[[int, Result], None],
    ) -> None:
        self._engine = engine
        self._requests = requests
        self._defaults = defaults
        self._settings = settings
        self._record = record
        self._open: dict[int, OpenRequest] = {}  # By the id of each unfinished choice.
        self._finished: SimpleQueue[Choice] = SimpleQueue()

    def run(self, to_do: deque[int]) -> None:
        while True:
            has_room = len(self._open) < OPEN_SEQUENCES
            if to_do and has_room and not self._engine.error and self._finished.empty():
                self._submit_some(to_do)
            elif self._open:
                self._collect_one()
            else:
                return

    def _submit_some(self, to_do: deque[int]) -> None:
        jobs: list[Job] = []
        while to_do and len(jobs) < SENT_TOGETHER and len(self._open) < OPEN_SEQUENCES:
            request = self._prepare(to_do.popleft())
            if request is None:
                continue
            jobs += request.jobs
            for job in request.jobs:
                for choice in job.choices:
                    choice.on_finish = self._finished.put
                    self._open[choice.id] = request
                    request.unfinished_choices += 1
        self._engine.submit(jobs)

    def _collect_one(self) -> None:
        request = self._open.pop(self._finished.get().id)
        request.unfinished_choices -= 1
        if request.unfinished_choices == 0:
            result = request.result()
            if request.ignored:
                request.ignored.warn()
                result["ignored_fields"] = request.ignored.names
            self._record(request.index, result)

    def _prepare(self, index: int) -> OpenRequest | None:
        """Parse, validate and tokenize one request. If it is invalid, record its error and return None."""
        request: dict[str, Any] = {}
        batch_id = f"{index}-{self._requests.hash(index)}"
        try:
            request = self._requests.parse(index)
            if is_batch_line(request):
                batch_request = read_batch_line(
                    self._engine, request, batch_id, self._defaults, self._settings
                )
                return OpenRequest(index, batch_request.jobs, batch_request.result, batch_request.ignored)
            ignored = IgnoredFields()
            job = _job(self._engine, request, self._defaults, self._settings, ignored)
        except (InputError, RecursionError) as error:
            problem = f"{self._requests.place(index)}: {error}"
            if is_batch_line(request):
                self._record(index, failed_batch_line(batch_id, request.get("custom_id"), problem))
            else:
                output = CompletionOutput(0, finish_reason="error", error=problem)
                self._record(index, _result(request.get("id"), [output]))
            return None
        id = request.get("id")
        return OpenRequest(index, [job], lambda: _result(id, job.result().outputs), ignored)


def _job(
    engine: EngineClient,
    request: dict[str, Any],
    defaults: dict[str, Any],
    settings: ServerSettings,
    ignored: IgnoredFields,
) -> Job:
    """Build the job for a line in our own request format, as opposed to OpenAI's batch format."""
    refuse_unsupported(request, UNSUPPORTED_KEYS)
    rename_guided_forms(request)
    ignored.remove_unknown(request, KEYS)
    adapter = adapter_for(request.get("model"), engine, settings, ignored)
    if adapter and request.setdefault("lora", adapter) != adapter:
        raise InputError("model and lora name different adapters")
    prompt = {ours: whole_numbers(request[key]) for key, ours in PROMPT_KEYS.items() if key in request}
    if len(prompt) != 1:
        raise InputError("give exactly one of prompt, messages and input_ids")
    chat = {key: request[key] for key in CHAT_KEYS if key in request}
    if chat and "messages" not in prompt:
        raise InputError(f"{min(chat)} goes with messages")
    if "messages" in prompt:
        _check_spelling_of_roles(prompt["messages"])
        if isinstance(chat.get("tools"), list):
            chat["tools"] = without_hosted_tools(chat["tools"], ignored)
        prompt = settings.with_chat_defaults(prompt | chat)
    return engine.prepare(
        prompt, sampling_params(defaults | _sampling_settings(request)), request.get("cache_salt", "")
    )


def _check_spelling_of_roles(messages: object) -> None:
    """Refuse a misspelled standard role, such as "User", which the model was never trained on.

    Any other role passes, because a chat template may define roles of its own.
    """
    for message in messages if isinstance(messages, list) else ():
        role = str(message.get("role")) if isinstance(message, dict) else ""
        usual = re.sub(r"\W", "", unicodedata.normalize("NFKC", role)).lower()
        if usual != role and usual in USUAL_ROLES:
            raise InputError(f"the role {role!r:.60} must be written as {usual!r}")


def _sampling_settings(request: dict[str, Any]) -> dict[str, Any]:
    settings = {key: request[key] for key in SAMPLING_KEYS if key in request and key not in LENGTH_NAMES}
    lengths = [request[key] for key in LENGTH_NAMES if key in request]
    if any(length != lengths[0] for length in lengths):
        raise InputError(f"give only one of {', '.join(LENGTH_NAMES)}")
    if lengths:
        settings["max_new_tokens"] = lengths[0]
    constraint = schema_params(request.get("response_format"))
    if both := constraint.keys() & settings.keys():
        raise InputError(f"give response_format or {min(both)}, not both")
    settings |= constraint
    for key in settings.keys() & TOKEN_ID_LISTS:
        settings[key] = whole_numbers(settings[key])
    if isinstance(biases := settings.get("logit_bias"), dict):  # JSON's keys are strings.
        settings["logit_bias"] = {int(id) if TOKEN_ID.fullmatch(id) else id: biases[id] for id in biases}
    return settings


def _result(id: object, outputs: list[CompletionOutput]) -> Result:
    """Build a request's result from its first choice, or from its first failed choice if there is one.

    A request with several choices also lists them all under `choices`.
    """
    shown = next((output for output in outputs if output.error is not None), outputs[0])
    result = {"id": id, **_choice(shown)}
    if len(outputs) > 1:
        result["choices"] = [_choice(output) for output in outputs]
    return result


def _choice(output: CompletionOutput) -> Result:
    choice: Result = {
        "text": output.text,
        "output_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "error": output.error,
        "cached_tokens": output.cached_tokens,
    }
    if output.reasoning is not None or output.tool_calls:
        choice["content"] = output.content
        choice["reasoning"] = output.reasoning
        choice["tool_calls"] = [call.to_json() for call in output.tool_calls]
    if output.logprobs is not None:
        choice["logprobs"] = [logprob.value for logprob in output.logprobs]
    return choice
