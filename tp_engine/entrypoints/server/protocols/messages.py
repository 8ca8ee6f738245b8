"""The request of Anthropic's /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from tp_engine.config.request_fields import KnownKeys, known_keys
from tp_engine.entrypoints.server.bodies import Body, GenerationBody, Strict
from tp_engine.entrypoints.server.generation import Generation
from tp_engine.entrypoints.server.protocols.message_blocks import (
    BLOCK_KEYS,
    MESSAGE_KEYS,
    TOOL_KEYS,
    MessagesReader,
)
from tp_engine.entrypoints.server.protocols.message_events import MessageReply
from tp_engine.entrypoints.server.reply import ReplyContext
from tp_engine.errors import InputError
from tp_engine.frontend.chat.templates import KEEP_ALL_REASONING


class Thinking(Strict):
    """Whether the model thinks before it answers."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # The last counts as disabled.
    budget_tokens: int | None = None  # It counts only with the type enabled.
    display: str | None = None


class OutputFormat(Strict):
    """A schema for the answer, which is always strict."""

    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    """How hard to think, and what form the answer has."""

    effort: str | None = None
    format: OutputFormat | None = None


class ToolChoice(Strict):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> Any:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ConversationBody(Body):
    """The fields that /v1/messages and /v1/messages/count_tokens share."""

    PARAMETERS: ClassVar[Mapping[str, str]] = {
        "prompt": "messages",
        "stop": "stop_sequences",
        "thinking_token_budget": "thinking.budget_tokens",
        "json_schema": "output_config.format",
    }
    NESTED_KEYS: ClassVar[KnownKeys] = known_keys(messages=MESSAGE_KEYS, system=BLOCK_KEYS, tools=TOOL_KEYS)

    messages: list[dict[str, Any]] = Field(min_length=1)
    system: Any = None
    tools: list[dict[str, Any]] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The earlier place of output_config.format.
    cache_control: dict[str, Any] | None = None
    context_management: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self) -> dict[str, Any]:
        reader = MessagesReader(self.tools, self.ignored)
        messages = reader.system_turns(self.system)
        for index, message in enumerate(self.messages):
            messages += reader.turns(message, f"messages[{index}]")
        is_begun = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        is_off = self.thinking is not None and self.thinking.type in ("disabled", "between_tools")
        return {
            "messages": messages,
            **reader.catalog.chat_fields(),
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": "none" if is_off else self.output_config.effort,
            "enable_thinking": None if self.thinking is None else not is_off,
            "chat_template_kwargs": self._reasoning_switches() | (self.chat_template_kwargs or {}),
            "continue_final_message": is_begun,
        }

    def _reasoning_switches(self) -> dict[str, bool]:
        """Translate `context_management.edits` into chat template variables.

        Templates drop earlier reasoning themselves, unless told to keep it. Other edits are ignored.
        """
        edits = (self.context_management or {}).get("edits") or []
        switches = {}
        for edit in edits if isinstance(edits, list) else [None]:
            match edit:
                case {"type": str(kind), **rest} if kind.startswith("clear_thinking"):
                    switches = KEEP_ALL_REASONING if rest.get("keep") in ("all", {"type": "all"}) else {}
                case {"type": str(kind)}:
                    self.ignored.add(f"context_management.edits[].{kind}")
                case _:
                    raise InputError(
                        "context_management.edits must be a list of objects, each with a type.",
                        "context_management",
                    )
        return switches


class MessagesBody(GenerationBody, ConversationBody):
    """A conversation to reply to. A final assistant message is continued."""

    UNSUPPORTED_SAMPLING = frozenset({"n", "prompt_logprobs", "stop"})

    max_tokens: Any
    stop_sequences: list[str] | None = None

    def generation(self) -> Generation:
        format = self.output_config.format or self.output_format
        thinking = self.thinking
        params = self.sampling_params(
            max_tokens=self.max_tokens,
            thinking_token_budget=thinking.budget_tokens if thinking and thinking.type == "enabled" else None,
            stop=self.stop_sequences,
            json_schema=format.definition if format else None,
        )
        return Generation([self.chat()], params, self.cache_salt)

    def reply(self, context: ReplyContext) -> MessageReply:
        eager_tools = {
            str(tool.get("name")) for tool in self.tools if tool.get("eager_input_streaming") is True
        }
        return MessageReply(context, self._uses_cache_control(), eager_tools)

    def _uses_cache_control(self) -> bool:
        lists = [self.system, self.tools, *(message.get("content") for message in self.messages)]
        blocks = [block for blocks in lists if isinstance(blocks, list) for block in blocks]
        is_in_block = any(isinstance(block, dict) and block.get("cache_control") for block in blocks)
        return is_in_block or self.cache_control is not None
