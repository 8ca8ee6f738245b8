"""The request body and the reply of OpenAI's chat completions API, /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

from pydantic import Field

from tp_engine.config.request_fields import IgnoredFields, KnownKeys
from tp_engine.entrypoints.server.bodies import Strict
from tp_engine.entrypoints.server.generation import Generation
from tp_engine.entrypoints.server.protocols.choices import ChoicesBody, ChoicesReply
from tp_engine.entrypoints.server.protocols.response_tools import CustomInput
from tp_engine.entrypoints.server.reply import Json, ReplyContext
from tp_engine.errors import InputError
from tp_engine.frontend.chat.known_keys import CONVERSATION_KEYS
from tp_engine.frontend.chat.reply import Delta, PartKind, ToolCall, Transcript
from tp_engine.frontend.chat.tool_types import without_hosted_tools
from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.outputs import CompletionOutput

ROLES = ("system", "developer", "user", "assistant", "tool")
# A reply has both fields. vLLM's clients read the first, while older ones and DeepSeek's read the second.
REASONING_FIELDS = ("reasoning", "reasoning_content")


class ChatFields(Strict):
    """The fields that go to `ChatRequest` as they are."""

    messages: list[dict[str, Any]] = Field([])
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def chat(self, ignored: IgnoredFields) -> dict[str, Any]:
        for index, message in enumerate(self.messages):
            if message.get("role") not in ROLES:
                where = f"messages[{index}].role"
                raise InputError(f"{where} must be one of {', '.join(ROLES)}.", where)
        fields = {name: getattr(self, name) for name in ChatFields.model_fields}
        if isinstance(self.tools, list):
            fields["tools"] = without_hosted_tools(self.tools, ignored)
        return fields


class ChatBody(ChoicesBody, ChatFields):
    """The body of a chat completion request, like vLLM's `ChatCompletionRequest`."""

    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {"echo": [False], "best_of": [1]}
    NESTED_KEYS: ClassVar[KnownKeys] = {**ChoicesBody.NESTED_KEYS, **CONVERSATION_KEYS}

    max_tokens: Any = None
    max_completion_tokens: Any = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    return_prompt_text: bool = False

    def parameters(self) -> Mapping[str, str]:
        names = {"prompt": "messages", "json_schema": "response_format", "logprobs": "top_logprobs"}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names

    def generation(self) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if self.max_tokens not in (None, limit):
            raise InputError("Give max_tokens or max_completion_tokens, not both.", "max_tokens")
        params = self.sampling_params(
            max_tokens=limit,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )
        return Generation([self.chat(self.ignored)], params, self.cache_salt)

    def reply(self, context: ReplyContext) -> "ChatReply":
        return ChatReply(context, self)


class ChatReply(ChoicesReply):
    """Builds a chat completion. Each choice is one whole message, or a stream of that message's deltas."""

    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, context: ReplyContext, body: ChatBody) -> None:
        super().__init__(context, body)
        self._reasoning_fields = REASONING_FIELDS if body.include_reasoning else ()
        self._custom_tools = {
            tool["custom"]["name"] for tool in body.tools or () if tool.get("type") == "custom"
        }
        # The streamed input of each custom tool call, by the choice's index and the call's number.
        self._custom_inputs: dict[tuple[int, int], CustomInput] = defaultdict(CustomInput)
        if not body.include_reasoning and (body.logprobs or body.return_token_ids):
            self.hide_reasoning_tokens()
        tokens = context.jobs[0].prompt_token_ids
        if body.return_token_ids:
            self.prompt_fields["prompt_token_ids"] = tokens
        if body.return_prompt_text and context.tokenizer:
            self.prompt_fields["prompt_text"] = context.tokenizer.decode(tokens, skip_special_tokens=False)

    def opening(self) -> str:
        """Open every choice in order, which the stream helper of OpenAI's client requires."""
        return "".join(self.events(CompletionOutput(index), []) for index in range(len(self.choices)))

    def whole(self) -> Json:
        """Build the body, with the prompt's logprobs at the top level as in vLLM: a chat has one prompt."""
        self.gives_prompt_logprobs_in_choices = False
        return super().whole() | self.prompt_logprobs(self.choices[0].output)

    def choice(self, output: CompletionOutput, deltas: list[Delta], job: Job, is_first: bool) -> Json:
        transcript = self.parsers[output.index].transcript
        message = self._delta(output.index, deltas) if self.context.is_streamed else self._message(transcript)
        if is_first:
            message["role"] = "assistant"
        choice = {
            "delta" if self.context.is_streamed else "message": message,
            "logprobs": self._logprobs(output),
        }
        if output.finish_reason == "stop" and transcript.has_whole_calls:
            return choice | {"finish_reason": "tool_calls"}
        return choice

    def only_text(self, output: CompletionOutput, deltas: list[Delta]) -> tuple[Hashable, str] | None:
        """Return (key, text) if the chunk only adds text to an open part, so that its JSON can be reused."""
        if not deltas:
            return None, ""
        part, text, opens_part = deltas[0]
        if len(deltas) > 1 or opens_part or part.name in self._custom_tools:
            return None
        return id(part), text  # The transcript keeps every part alive.

    def _message(self, transcript: Transcript) -> Json:
        message: Json = {"content": transcript.content}
        if transcript.parts and not message["content"]:
            message["content"] = None
        if reasoning := transcript.reasoning:
            message |= dict.fromkeys(self._reasoning_fields, reasoning)
        if calls := transcript.tool_calls:
            message["tool_calls"] = list(map(self._whole_call, calls))
        return message

    def _whole_call(self, call: ToolCall) -> Json:
        if call.name not in self._custom_tools:
            return call.to_json()
        custom = {"name": call.name, "input": CustomInput().push(call.arguments)}
        return {"id": call.id, "type": "custom", "custom": custom}

    def _delta(self, choice: int, deltas: list[Delta]) -> Json:
        message: Json = {}
        for part, text, opens_part in deltas:
            if part.kind is PartKind.CALL:
                kind, fields = "function", {"arguments": text}
                if part.name in self._custom_tools:
                    kind, fields = "custom", {"input": self._custom_inputs[choice, part.number].push(text)}
                call: Json = {"index": part.number, kind: fields}
                if opens_part:
                    call |= {"id": part.id, "type": kind}
                    fields["name"] = part.name
                message.setdefault("tool_calls", []).append(call)
                continue
            for name in ("content",) if part.kind is PartKind.CONTENT else self._reasoning_fields:
                message[name] = message.get(name, "") + text
        return message or {"content": ""}

    def _logprobs(self, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        scored = (
            self._scored(token, score.value) | {"top_logprobs": [self._scored(*top) for top in score.top]}
            for token, score in zip(output.token_ids, output.logprobs, strict=True)
        )
        return {"content": scored, "refusal": None}

    def _scored(self, token: int, value: float) -> Json:
        return {
            "token": self.token_name(token),
            "logprob": value,
            "bytes": list(self.token_bytes(token)) or None,
        }
