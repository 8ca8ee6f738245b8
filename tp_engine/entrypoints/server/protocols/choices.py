"""What OpenAI's completions and chat completions share: their parameters, and a reply made of choices."""

import json
import secrets
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import replace
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar

from tp_engine.config import SamplingParams
from tp_engine.config.request_fields import KnownKeys
from tp_engine.entrypoints.server.bodies import GenerationBody, Strict
from tp_engine.entrypoints.server.errors import ApiError
from tp_engine.entrypoints.server.json_text import OneByOne, json_pieces, to_json
from tp_engine.entrypoints.server.reply import Json, Reply, ReplyContext, data_event
from tp_engine.entrypoints.server.reply_size import LARGE_REPLY_BYTES
from tp_engine.errors import InputError
from tp_engine.frontend.chat.known_keys import RESPONSE_FORMAT_KEYS
from tp_engine.frontend.chat.reply import Delta
from tp_engine.frontend.chat.response_format import schema_params
from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.outputs import CompletionOutput
from tp_engine.logprobs import PositionLogprobs

DONE = "data: [DONE]\n\n"


class StreamOptions(Strict):
    """What a stream reports beside its text."""

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # Padding, which is never sent.


class ChoicesBody(GenerationBody):
    """The parameters that both routes have."""

    IGNORED: ClassVar[Mapping[str, list[Any]]] = {"store": [False], "verbosity": ["medium"]}
    NESTED_KEYS: ClassVar[KnownKeys] = {"response_format": RESPONSE_FORMAT_KEYS}

    stream_options: StreamOptions = StreamOptions()
    response_format: Any = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # None leaves it to the server's flag.
    prompt_logprobs: int | None = None

    def sampling_params(self, **own: Any) -> SamplingParams:
        if self.stream_options.include_usage and not self.stream:
            raise InputError("stream_options needs stream to be true.", "stream_options")
        return super().sampling_params(**schema_params(self.response_format), **own)


class ChoicesReply(Reply):
    """A list of choices, or a chunk for each new token of each."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, context: ReplyContext, body: ChoicesBody) -> None:
        super().__init__(context)
        self._jobs = [job for job in context.jobs for _ in job.choices]  # For each choice.
        self._options = body.stream_options
        if context.settings.enable_force_include_usage:
            self._options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._names_tokens_by_id = body.return_tokens_as_token_ids
        if self._names_tokens_by_id is None:
            self._names_tokens_by_id = context.settings.return_tokens_as_token_ids
        self._includes_ids = body.return_token_ids or context.tokenizer is None
        self._includes_prompt_logprobs = body.prompt_logprobs is not None
        self.gives_prompt_logprobs_in_choices = True
        self.prompt_fields: Json = {}  # At the top level of a whole reply, or of a stream's first chunk.
        self._begun: set[int] = set()
        self._head = {
            "id": f"{self.id_prefix}-{context.request_id}",
            "object": self.chunk_kind if context.is_streamed else self.whole_kind,
            "created": self.created,
            "model": context.model,
        }
        self._chunk_start = data_event(self._head).removesuffix("}\n\n") + ', "choices": ['
        has_logprobs = self.choices[0].output.logprobs is not None
        self._has_only_text = not (has_logprobs or self._includes_ids or self._options.continuous_usage_stats)
        self._frames: dict[tuple[int, Hashable], list[str]] = {}  # By choice and kind of chunk.
        self._mark = secrets.token_hex()  # It stands for the text, and no request can guess it.

    def opening(self) -> str:
        return ""

    def events(self, output: CompletionOutput, deltas: list[Delta]) -> str:
        """Most chunks differ only in their text, so the JSON around that is rendered once for each kind."""
        is_usual = self._has_only_text and output.finish_reason is None and output.index in self._begun
        if not is_usual or output.prompt_logprobs or (found := self.only_text(output, deltas)) is None:
            return self._chunk(output, deltas)
        kind, text = found
        frame = self._frames.get((output.index, kind))
        if frame is None:
            marked = self._chunk(
                replace(output, text=self._mark), [it._replace(text=self._mark) for it in deltas]
            )
            frame = self._frames[output.index, kind] = marked.split(to_json(self._mark))
        return encode_basestring_ascii(text).join(frame)

    @abstractmethod
    def only_text(self, output: CompletionOutput, deltas: list[Delta]) -> tuple[Hashable, str] | None:
        """Return the kind of a chunk and its text, if chunks of that kind differ in nothing else."""

    def _chunk(self, output: CompletionOutput, deltas: list[Delta]) -> str:
        usage = ""
        prompt = "" if self._begun or not self.prompt_fields else f", {to_json(self.prompt_fields)[1:-1]}"
        if self._options.continuous_usage_stats:
            usage = f', "usage": {json.dumps(self._usage())}'
        elif self._options.include_usage:
            usage = ', "usage": null'
        is_large = output.index not in self._begun and self.context.size.prompts > LARGE_REPLY_BYTES
        choice = self._render(output, deltas)
        text = "".join(json_pieces(choice)) if is_large else to_json(choice)
        return f"{self._chunk_start}{text}]{prompt}{usage}}}\n\n"

    def closing(self) -> str:
        if not self._options.include_usage:
            return DONE
        return data_event(self._head | {"choices": [], "usage": self._usage()}) + DONE

    def failure(self, error: ApiError) -> str:
        return data_event(error.body()) + DONE

    def whole(self) -> Json:
        choices = OneByOne(lambda choice: self._render(self.finished_output(choice), []), self.choices)
        return self._head | {"choices": choices, "usage": self._usage()} | self.prompt_fields

    @abstractmethod
    def choice(self, output: CompletionOutput, deltas: list[Delta], job: Job, is_first: bool) -> Json:
        """The fields that are this API's own, for all of a choice or for what is new in it."""

    def _render(self, output: CompletionOutput, deltas: list[Delta]) -> Json:
        job = self._jobs[output.index]
        is_first = output.index not in self._begun
        self._begun.add(output.index)
        choice: Json = {"index": output.index, "finish_reason": output.finish_reason}
        choice |= self.choice(output, deltas, job, is_first)
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if self._includes_ids:
            choice["token_ids"] = output.token_ids
            if is_first:
                choice["prompt_token_ids"] = job.prompt_token_ids
        if self.gives_prompt_logprobs_in_choices:
            choice |= self.prompt_logprobs(output)
        return choice

    def prompt_logprobs(self, output: CompletionOutput) -> Json:
        """The field that scores a choice's prompt, if it was asked for."""
        if not (self._includes_prompt_logprobs and output.prompt_logprobs):
            return {}
        return {"prompt_logprobs": map(self._by_token_id, output.prompt_logprobs)}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    def _by_token_id(self, position: PositionLogprobs | None) -> Json | None:
        """Render one position's logprobs in vLLM's format, keyed by token id."""
        if position is None:
            return None
        return {
            str(id): {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": self._spelling(id)}
            for id, entry in position.items()
        }

    def token_bytes(self, token: int) -> bytes:
        tokenizer = self.context.tokenizer
        return tokenizer.piece_bytes(token) if tokenizer else b""

    def token_name(self, token: int) -> str:
        return f"token_id:{token}" if self._names_tokens_by_id else self._spelling(token)

    def _spelling(self, token: int) -> str:
        """Return a token's text, or a distinct placeholder if it is empty or not valid UTF-8."""
        piece = self.token_bytes(token)
        try:
            return piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
