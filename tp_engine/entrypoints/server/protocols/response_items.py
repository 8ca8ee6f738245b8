"""Reads the input items of OpenAI's Responses API into a chat."""

from dataclasses import dataclass, field
from typing import Any

from tp_engine.config.request_fields import IgnoredFields, known_keys
from tp_engine.entrypoints.server.protocols.response_tools import TOOL_KEYS, ResponseTools, function_name
from tp_engine.entrypoints.server.reply import Json
from tp_engine.errors import InputError
from tp_engine.frontend.chat.tool_calls.call_writer import to_json
from tp_engine.frontend.text.chat import Message, content_of, text_of

NOTHING_IS_STORED = "This server stores no responses. Send the whole conversation as input each time."
# Where the calls of OpenAI's built-in tools keep what was asked, and what came of it.
BUILT_IN_ARGUMENTS = ("action", "operation", "queries", "code", "arguments")
BUILT_IN_RESULTS = ("output", "outputs", "results")

PART_KEYS = known_keys("type", "text", "refusal", "annotations", "logprobs", "image_url", "file_id", "detail")
ITEM_KEYS = known_keys(
    *("type", "id", "status", "role", "phase", "encrypted_content"),
    *("call_id", "name", "namespace", "input", "execution", *BUILT_IN_ARGUMENTS, *BUILT_IN_RESULTS),
    content=PART_KEYS,
    summary=PART_KEYS,
    tools=TOOL_KEYS,
)


@dataclass
class _AssistantTurn:
    """Collects the items of one earlier reply, which a chat template takes as one message."""

    reasoning_parts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def to_message(self) -> Message:
        message: Message = {"role": "assistant", "content": "".join(self.texts), "tool_calls": self.calls}
        if self.reasoning_parts:
            message["reasoning_content"] = "".join(self.reasoning_parts)
        return message


class ItemReader:
    """Converts one request's input items to chat messages, and registers the tools that they load."""

    def __init__(self, tools: ResponseTools, ignored: IgnoredFields) -> None:
        self._tools = tools
        self._ignored = ignored
        self._turns: list[Message | _AssistantTurn] = []
        self._has_replies = False

    def messages(self, instructions: str | None, items: object) -> list[Message]:
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list) or not items:
            raise InputError("input must be a string or a list of at least one item.", "input")
        if instructions:
            self._turns.append({"role": "system", "content": instructions})
        for index, item in enumerate(items):
            self._read(item, f"input[{index}]")
        return [turn if isinstance(turn, dict) else turn.to_message() for turn in self._turns]

    def _read(self, item: Any, where: str) -> None:
        match item:
            case {"role": "system" | "developer" | "user" as role, "content": content}:
                self._turns.append(
                    {"role": role, "content": content_of(content, f"{where}.content", "input")}
                )
            case {"role": "assistant", "content": content}:
                self._reply(is_call=False).texts.append(text_of(content, f"{where}.content", "input"))
            case {"type": "reasoning"}:
                content = item.get("content") or item.get("summary") or ""
                if reasoning := text_of(content, f"{where}.content", "input"):
                    self._reply(is_call=False).reasoning_parts.append(reasoning)
            case {"type": "additional_tools", "tools": tools} if self._has_replies:
                self._turns.append({"role": "system", "content": self._tools.load(tools)})
            case {"type": "additional_tools", "tools": tools}:
                self._tools.offer(tools)
            case {"type": "item_reference" | "compaction"}:
                raise InputError(
                    f"{where} refers to what another response holds. {NOTHING_IS_STORED}", "input"
                )
            case {"type": str(kind)} if kind.endswith("_call"):
                self._read_call(item, where)
            case {"type": str(kind)} if kind.endswith("_output"):
                self._read_output(item, where)
            case {"type": str(kind), "content": content} if kind != "message":  # Such as another agent's.
                self._turns.append(
                    {"role": "user", "content": content_of(content, f"{where}.content", "input")}
                )
            case {"type": str(kind)} if kind != "message":
                self._ignored.add(f"input[].{kind}")
            case _:
                raise InputError(
                    f"{where} must be a message with a role and content, or an item with a type.", "input"
                )

    def _read_call(self, item: Json, where: str) -> None:
        arguments: str | Json
        match item:
            case {"type": "function_call", "call_id": str(), "name": str(name), "arguments": str(given)}:
                arguments = given
            case {"type": "custom_tool_call", "call_id": str(), "name": str(name), "input": str(given)}:
                arguments = {"input": given}
            case {"type": "function_call" | "custom_tool_call" as kind}:
                needed = "arguments" if kind == "function_call" else "input"
                raise InputError(f"{where} must be a call with call_id, name and {needed}.", "input")
            case {"type": "tool_search_call", "arguments": dict() | str()}:
                name, arguments = "tool_search", item["arguments"]
            case _:  # A call to a built-in tool, from a conversation that was begun with another server.
                name = item.get("name") or item["type"].removesuffix("_call")
                arguments = {key: item[key] for key in BUILT_IN_ARGUMENTS if key in item}
        id = item.get("call_id") or item.get("id")
        function = {"name": function_name(name, item.get("namespace")), "arguments": arguments}
        self._reply(is_call=True).calls.append({"id": id, "type": "function", "function": function})
        if results := {key: item[key] for key in BUILT_IN_RESULTS if item.get(key)}:
            self._turns.append({"role": "tool", "tool_call_id": id, "content": to_json(results)})

    def _read_output(self, item: Json, where: str) -> None:
        content: str | list[Any]
        match item:
            case {"type": "tool_search_output", "tools": tools}:
                content = self._tools.load(tools)
            case {"type": "function_call_output" | "custom_tool_call_output"} | {"output": str()}:
                content = content_of(item.get("output"), f"{where}.output", "input")
            case {"output": {"type": "computer_screenshot", "image_url": str(url)}}:
                content = [{"type": "input_image", "image_url": url}]
            case _:
                content = to_json(item.get("output"))
        id = item.get("call_id") or item.get("id")
        self._turns.append({"role": "tool", "tool_call_id": id, "content": content})

    def _reply(self, is_call: bool) -> _AssistantTurn:
        """Return the assistant turn that the next item joins. An answer with no tool calls ends its turn."""
        self._has_replies = True
        last = self._turns[-1] if self._turns else None
        if isinstance(last, _AssistantTurn) and (is_call or last.calls or not last.texts):
            return last
        turn = _AssistantTurn()
        self._turns.append(turn)
        return turn
