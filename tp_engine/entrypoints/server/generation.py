"""The protocol-neutral request that every API's body is translated to, and its conversion to engine jobs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tp_engine.config import SamplingParams
from tp_engine.entrypoints.llm import AsyncLLM
from tp_engine.entrypoints.server.errors import ApiError
from tp_engine.entrypoints.server.reply_size import ReplySize
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import InputError
from tp_engine.frontend.api_processes.remote import RemoteEngine
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.client import EngineClient
from tp_engine.frontend.input_processor import Job, Prompt, TooLong

# What the server runs its requests on, in the supervisor's process or in an API process.
ServedLLM = AsyncLLM | RemoteEngine
ServedEngine = EngineClient | RemoteEngine


@dataclass(frozen=True)
class Generation:
    """One or more prompts that share their SamplingParams."""

    prompts: list[Prompt | None]  # None is the start of a document.
    params: SamplingParams
    cache_salt: str = ""

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.params.n

    def for_model(self, name: str | None, settings: ServerSettings) -> "Generation":
        """Select the LoRA adapter that the request names as its model, if it names one."""
        if name is None or name in settings.served_model_name:
            return self
        return replace(self, params=replace(self.params, lora=name))

    def prepare(
        self, engine: ServedEngine, settings: ServerSettings, tenant: str, budget: RequestBudget
    ) -> tuple[list[Job], ReplySize]:
        """Tokenize and check every prompt. Nothing starts, so one bad prompt refuses the whole request."""
        salt = f"{tenant} {self.cache_salt}"
        params = engine.check_params(self.params)
        jobs = []
        for prompt in self.prompts:
            if prompt is None:
                prompt = _start_of_document(engine)
            elif isinstance(prompt, Mapping):
                prompt = settings.with_chat_defaults(prompt)
            jobs.append(engine.prepare(prompt, params, salt, budget))
        return jobs, ReplySize.checked(jobs, self.params, budget.reply_bytes)


def _start_of_document(engine: ServedEngine) -> list[int]:
    """Return the prompt for a request that has none: the BOS token, or else EOS.

    A model with no BOS token was trained on documents that each follow the EOS of another.
    """
    tokenizer = engine.tokenizer
    return (tokenizer.encode("") if tokenizer else []) or list(engine.spec.eos_ids[:1])


@contextmanager
def refusals_in_terms_of(parameters: Mapping[str, str]) -> Iterator[None]:
    """Turn the engine's refusals into the API's. `parameters` has the API's names for the engine's fields."""
    try:
        yield
    except RecursionError as error:
        raise ApiError(400, "The request nests its JSON too deeply.") from error
    except InputError as error:
        message = str(error)
        param = error.field
        if param is not None and param in parameters:
            if message.startswith(param):
                message = parameters[param] + message.removeprefix(param)
            param = parameters[param]
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        raise ApiError(400, message, param, code) from error
