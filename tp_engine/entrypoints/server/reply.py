"""The base class for the replies of every API. It runs for each token, so it builds plain dictionaries."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from tp_engine.entrypoints.server.answer_tokens import AnswerTokens
from tp_engine.entrypoints.server.errors import ApiError
from tp_engine.entrypoints.server.json_text import to_json
from tp_engine.entrypoints.server.reply_size import ReplySize
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.frontend.chat.reply import Delta
from tp_engine.frontend.chat.tool_calls.parser import ReplyParser
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.outputs import CompletionOutput
from tp_engine.frontend.text import Tokenizer

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReplyContext:
    """What every reply is made from."""

    jobs: list[Job]
    size: ReplySize
    model: str
    request_id: str
    tokenizer: Tokenizer | None
    is_streamed: bool
    settings: ServerSettings


class Usage(NamedTuple):
    """Counts of tokens."""

    prompt: int
    cached: int  # The prompt tokens that hit the prefix cache.
    output: int
    reasoning: int  # The output tokens that are reasoning.


class Reply(ABC):
    """The answer to one HTTP request. It takes every output of its choices, and parses a chat's.

    A stream is `opening`, what `advance` returns, and `closing` or `failure`. Any other reply is `whole`.
    """

    def __init__(self, context: ReplyContext) -> None:
        self.context = context
        self.created = int(time.time())
        self.choices = [choice for job in context.jobs for choice in job.choices]
        for index, choice in enumerate(self.choices):
            choice.output.index = index  # Choices are numbered across all the prompts.
        self.parsers = [
            ReplyParser(job.reply_format) for job in context.jobs if job.reply_format for _ in job.choices
        ]
        self.answer_tokens: list[AnswerTokens] = []  # For each choice, if the reasoning is hidden.
        self.output_tokens = 0

    def advance(self, output: CompletionOutput) -> str:
        """Consume one delta of a choice, and return the events to stream for it, if any."""
        self.output_tokens += len(output.token_ids)
        deltas = []
        if self.parsers:
            is_last = output.finish_reason is not None
            deltas = self.parsers[output.index].push(output.text, len(output.token_ids), is_last)
        if self.answer_tokens:
            output = self.answer_tokens[output.index].push(output)
        return self.events(output, deltas) if self.context.is_streamed else ""

    def hide_reasoning_tokens(self) -> None:
        """Have only the answer's token ids and logprobs in the outputs that are rendered."""
        self.answer_tokens = list(map(AnswerTokens, self.parsers))

    def finished_output(self, choice: Choice) -> CompletionOutput:
        output = choice.output
        return self.answer_tokens[output.index].whole(output) if self.answer_tokens else output

    def usage(self) -> Usage:
        """Count the tokens that the request has used so far."""
        jobs = self.context.jobs
        return Usage(
            prompt=sum(len(job.prompt_token_ids) for job in jobs),
            # One of a prompt's choices computes what the others then find in the cache.
            cached=sum(min(choice.output.cached_tokens for choice in job.choices) for job in jobs),
            output=self.output_tokens,
            reasoning=sum(parser.reasoning_tokens for parser in self.parsers),
        )

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, output: CompletionOutput, deltas: list[Delta]) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...

    @abstractmethod
    def whole(self) -> Json:
        """Build the non-streaming body. It may hold iterators, which `json_text.py` writes as lists."""


def data_event(body: Json) -> str:
    return f"data: {to_json(body)}\n\n"


def named_event(body: Json) -> str:
    return f"event: {body['type']}\ndata: {to_json(body)}\n\n"
