"""The request of OpenAI's /v1/responses. Nothing is stored, so each request holds its whole conversation."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import PrivateAttr

from tp_engine.config.request_fields import KnownKeys, known_keys
from tp_engine.entrypoints.server.bodies import GenerationBody, Strict
from tp_engine.entrypoints.server.generation import Generation
from tp_engine.entrypoints.server.json_text import without_nan
from tp_engine.entrypoints.server.protocols.choices import StreamOptions
from tp_engine.entrypoints.server.protocols.response_events import ResponseReply
from tp_engine.entrypoints.server.protocols.response_items import ITEM_KEYS, NOTHING_IS_STORED, ItemReader
from tp_engine.entrypoints.server.protocols.response_tools import TOOL_KEYS, ClientTool, ResponseTools
from tp_engine.entrypoints.server.reply import ReplyContext
from tp_engine.errors import InputError
from tp_engine.frontend.chat.known_keys import SCHEMA_KEYS
from tp_engine.frontend.chat.response_format import schema_params
from tp_engine.frontend.chat.templates import KEEP_ALL_REASONING

NEED_STATE = ("previous_response_id", "conversation", "prompt", "background")


class Reasoning(Strict):
    """The request's `reasoning` settings."""

    effort: str | None = None
    # The reasoning itself is returned, so there is no summary.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None  # With `all_turns`, the model sees its reasoning from earlier turns too.


class Text(Strict):
    """The request's `text` settings, which give the answer's format."""

    format: dict[str, Any] | None = None
    verbosity: str = "medium"  # No open model has such a setting.


class ResponsesBody(GenerationBody):
    """A conversation, as a list of items."""

    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {"top_logprobs": [0]}
    IGNORED: ClassVar[Mapping[str, list[Any]]] = {
        "store": [False],
        "truncation": ["disabled"],
        "context_management": [[]],
    }
    NESTED_KEYS: ClassVar[KnownKeys] = known_keys(
        input=ITEM_KEYS,
        tools=TOOL_KEYS,
        tool_choice=known_keys("type", "name", "namespace", "mode", "tools"),
        text=known_keys("verbosity", format=known_keys("type", *SCHEMA_KEYS)),
    )
    PARAMETERS: ClassVar[Mapping[str, str]] = {
        "prompt": "input",
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "json_schema": "text.format",
        "response_format": "text.format",
    }
    UNSUPPORTED_SAMPLING = frozenset({"n", "prompt_logprobs", "max_tokens"})

    input: Any
    instructions: str | None = None
    max_output_tokens: Any = None
    tools: list[dict[str, Any]] = []  # noqa: RUF012
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None  # It counts the calls of built-in tools, and there are none.
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[str] = []  # noqa: RUF012
    stream_options: StreamOptions = StreamOptions()
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    _client_tools: dict[str, ClientTool] = PrivateAttr()

    @classmethod
    def from_fields(cls, given: dict[str, Any]) -> Self:
        for name in NEED_STATE:
            if given.pop(name, None):
                raise InputError(f"{name} is not supported. {NOTHING_IS_STORED}", name)
        return super().from_fields(given)

    def generation(self) -> Generation:
        if "message.output_text.logprobs" in self.include:
            raise InputError("Responses have no logprobs here. Use /v1/chat/completions.", "include")
        if self.text.verbosity != "medium":
            self.ignored.add("text.verbosity")
        tools = ResponseTools(self.tools, self.ignored)
        self._client_tools = tools.by_function
        messages = ItemReader(tools, self.ignored).messages(self.instructions, self.input)
        switches = KEEP_ALL_REASONING if self.reasoning.context == "all_turns" else {}
        chat = {
            "messages": messages,
            **tools.catalog.chat_fields(),
            "tool_choice": tools.chat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": switches | (self.chat_template_kwargs or {}),
            "mm_processor_kwargs": self.mm_processor_kwargs,
        }
        format = self.text.format
        if format and format.get("type") == "json_schema":
            format = {"type": "json_schema", "json_schema": format}
        params = self.sampling_params(max_tokens=self.max_output_tokens, **schema_params(format))
        return Generation([chat], params, self.cache_salt)

    def reply(self, context: ReplyContext) -> ResponseReply:
        repeated = (
            "instructions",
            "max_output_tokens",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "metadata",
        )
        settings = {name: getattr(self, name) for name in repeated}
        settings |= {name: self._sampling.get(name) for name in ("temperature", "top_p")}
        settings["text"] = {"format": self.text.format or {"type": "text"}}
        settings["reasoning"] = {"effort": self.reasoning.effort, "summary": None}
        return ResponseReply(context, without_nan(settings), self._client_tools, self.include_reasoning)
