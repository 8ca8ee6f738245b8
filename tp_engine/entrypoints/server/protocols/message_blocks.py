"""Reads the messages, content blocks and tools of Anthropic's API into a chat."""

import re
from collections.abc import Iterable
from itertools import chain, groupby
from typing import Any

from tp_engine.config.request_fields import IgnoredFields, known_keys
from tp_engine.entrypoints.server.protocols.catalog import ToolCatalog, function_of
from tp_engine.entrypoints.server.reply import Json
from tp_engine.errors import InputError
from tp_engine.frontend.chat.tool_calls.call_writer import to_json
from tp_engine.frontend.text.chat import Message, is_image_part, part_text

# Claude Code begins its system prompt with this line for Anthropic's billing. It can hold a hash that changes
# with every request, and then no request would find its prefix in the cache.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

_ANY_BLOCK_KEYS = (
    *("type", "text", "citations", "cache_control", "source", "title", "context", "content", "tool_name"),
    *("url", "page_age", "stdout", "stderr", "return_code", "error_code", "tool_references"),  # Hosted tools.
)
BLOCK_KEYS = known_keys(
    *_ANY_BLOCK_KEYS,
    *("thinking", "signature", "data", "tool"),
    *("id", "name", "input", "caller", "server_name", "tool_use_id", "is_error"),
    content=known_keys(*_ANY_BLOCK_KEYS),
)
MESSAGE_KEYS = known_keys("role", content=BLOCK_KEYS)
TOOL_KEYS = known_keys(
    *("type", "name", "description", "input_schema", "strict"),
    *("cache_control", "defer_loading", "eager_input_streaming"),
)


class MessagesReader:
    """Converts one Anthropic request's system prompt, messages and tools to chat messages."""

    def __init__(self, tools: list[Json], ignored: IgnoredFields) -> None:
        self.catalog = ToolCatalog()
        self._ignored = ignored
        # A search that runs on the server is left out, and then nothing could load a deferred tool.
        has_hosted_search = any(str(tool.get("type")).startswith("tool_search_tool") for tool in tools)
        for tool in tools:
            self._offer(tool, is_deferred=tool.get("defer_loading") is True and not has_hosted_search)

    def system_turns(self, system: Any) -> list[Message]:
        text = self._system_text(system or "", "system", "system")
        return [{"role": "system", "content": text}] if text else []

    def turns(self, message: Json, where: str) -> list[Message]:
        """Convert one message to chat messages. Each tool result becomes a `tool` message of its own."""
        role, content = message.get("role"), message.get("content")
        if role == "system":
            text = self._system_text(content or "", f"{where}.content", "messages")
            return [{"role": "system", "content": text}] if text else []
        if role not in ("user", "assistant") or not isinstance(content, str | list):
            raise InputError(
                f"{where} must have the role user, assistant or system, and content.", "messages"
            )
        if not content or isinstance(content, str):
            return [{"role": role, "content": content or ""}]
        order: Iterable[int] = range(len(content))
        if role == "user":  # Results come before the user's words.
            results = (index for index, block in enumerate(content) if _is_result(block))
            words = (index for index, block in enumerate(content) if not _is_result(block))
            order = chain(results, words)
        blocks = ((content[index], f"{where}.content[{index}]") for index in order)
        turns = []
        for are_results, run in groupby(blocks, key=lambda placed: _is_result(placed[0])):
            if are_results:
                turns += [self._result(block, place) for block, place in run]
            else:
                turns.append(self._spoken_turn(role, run))
        return turns

    def _offer(self, tool: Json, is_deferred: bool) -> None:
        """Register a client tool, and report any other type as ignored.

        The other types run on Anthropic's servers, or have a schema that only Claude knows.
        """
        if (tool.get("type") or "custom") == "custom":
            self.catalog.offer(function_of(tool, "input_schema"), is_deferred)
        else:
            self._ignored.add(f"tools[].{tool['type']}")

    def _system_text(self, content: Any, where: str, field: str) -> str:
        parts = self._parts(content, where, field)
        texts = (BILLING_HEADER.sub("", part_text(part, where, field)) for part in parts)
        return "\n".join(filter(None, texts))

    def _spoken_turn(self, role: str, blocks: Iterable[tuple[Any, str]]) -> Message:
        parts: list[str | Json] = []
        reasoning_parts, calls = [], []
        for block, place in blocks:
            match role, block:
                case "assistant", {"type": "thinking", "thinking": str(reasoning)}:
                    reasoning_parts.append(reasoning)
                case "assistant", {"type": "redacted_thinking"}:
                    pass  # Only the model that wrote it can read it.
                case "assistant", {
                    "type": "tool_use" | "server_tool_use" | "mcp_tool_use",
                    "id": str(id),
                    "name": str(name),
                    "input": dict(arguments),
                }:
                    function = {"name": name, "arguments": arguments}
                    calls.append({"id": id, "type": "function", "function": function})
                case _, {"type": "thinking" | "tool_use" | "tool_result" as kind}:
                    raise InputError(
                        f"{place} is a {kind} block that lacks a field or has the wrong role.", "messages"
                    )
                case _:
                    parts += self._block_parts(block, place, "messages")
        turn: Message = {"role": role, "content": _content(parts)}
        if reasoning_parts:
            turn["reasoning_content"] = "".join(reasoning_parts)
        if calls:
            turn["tool_calls"] = calls
        return turn

    def _result(self, block: Json, place: str) -> Message:
        content = block.get("content") or ""
        if block["type"] == "tool_result":
            parts = self._parts(content, f"{place}.content", "messages")
        else:  # The result of a hosted tool, from a conversation that was begun with another server.
            parts = [to_json(content)]
        result = _content(parts)
        if block.get("is_error"):
            result = f"Error: {result}" if isinstance(result, str) else ["Error:", *result]
        return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}

    def _parts(self, content: Any, where: str, field: str) -> list[str | Json]:
        if isinstance(content, str):
            return [content]
        if not isinstance(content, list):
            raise InputError(f"{where} must be a string or a list of blocks.", field)
        blocks = (self._block_parts(block, f"{where}[{index}]", field) for index, block in enumerate(content))
        return list(chain.from_iterable(blocks))

    def _block_parts(self, block: Any, place: str, field: str) -> list[str | Json]:
        """Return a content block's texts and images."""
        match block:
            case (
                {"type": "document", "source": {"type": "text", "data": content}}
                | {"type": "document", "source": {"type": "content", "content": content}}
                | {"type": "search_result", "content": content}
            ):
                labels = [name for name in ("title", "source", "context") if isinstance(block.get(name), str)]
                lines = [f"{name.capitalize()}: {block[name]}" for name in labels]
                return [*lines, *self._parts(content, f"{place}.content", field)] or [""]
        return [block if is_image_part(block) else self._text(block, place, field)]

    def _text(self, block: Any, place: str, field: str) -> str:
        """Render a content block as text. A block that refers to a deferred tool also loads that tool."""
        match block:
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"name": str(name)},
            }:
                return self.catalog.load(name)
            case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                self._offer(dict(tool), is_deferred=True)
                return self.catalog.load(name)
            case {"type": "compaction", "content": str() | None as summary}:
                return summary or ""
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                return f"The function {name} can no longer be called."
        return part_text(block, place, field)


def _content(parts: list[str | Json]) -> str | list[str | Json]:
    """Return a chat message's content, which is one text unless it has images."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _is_result(block: Any) -> bool:
    match block:
        case {"type": str(kind), "tool_use_id": str()}:
            return kind.endswith("tool_result")
    return False
