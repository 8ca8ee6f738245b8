"""The reply of OpenAI's /v1/responses: an output item for each part of the transcript."""

import json
import secrets
from collections.abc import Mapping
from itertools import count
from typing import Any

from tp_engine.entrypoints.server.errors import ApiError
from tp_engine.entrypoints.server.json_text import without_nan
from tp_engine.entrypoints.server.protocols.response_tools import ClientTool, CustomInput
from tp_engine.entrypoints.server.reply import Json, Reply, ReplyContext, named_event
from tp_engine.frontend.chat.reply import Delta, Part, PartKind
from tp_engine.frontend.outputs import CompletionOutput

ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# An item's text is streamed in events of this type, with .delta or .done after it. A search has none.
TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class ResponseReply(Reply):
    """A response, or the numbered events that build one."""

    def __init__(
        self, context: ReplyContext, settings: Json, tools: Mapping[str, ClientTool], shows_reasoning: bool
    ) -> None:
        """Start the reply to one /v1/responses request.

        `settings` holds the request's fields that a response echoes. `tools` is keyed by function name.
        """
        super().__init__(context)
        self._settings = settings
        self._tools = tools
        self._shows_reasoning = shows_reasoning
        self._parts: list[Part] = []  # One for each output item.
        self._sequence_numbers = count()
        self._custom_input = CustomInput()  # Decodes the custom tool call that is being streamed.
        # A client may repeat its request id, and items from all of its requests meet in one conversation.
        self._item_key = secrets.token_hex(12)

    def opening(self) -> str:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def events(self, output: CompletionOutput, deltas: list[Delta]) -> str:
        events = []
        for part, text, opens_part in deltas:
            if not self._is_shown(part):
                continue
            if opens_part:
                events += [self._close_part(), self._open_part(part)]
            if self._item_type(part) == "custom_tool_call":
                text = self._custom_input.push(text)
            if text and self._item_type(part) in TEXT_EVENTS:
                events.append(self._text_event(part, "delta", delta=text))
        return "".join(events)

    def closing(self) -> str:
        events = "" if self._parts else self._open_part(Part(PartKind.CONTENT))
        events += self._close_part()
        response = self.whole()
        return events + self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> str:
        problem = {"code": "server_error", "message": str(error)}
        failed = self._event("failed", response=self._response("failed") | {"error": problem})
        # The official client raises only for an event that has the field `error`.
        event = {"type": "error", "sequence_number": next(self._sequence_numbers), "param": None}
        return failed + named_event(event | problem | error.body())

    def whole(self) -> Json:
        shown = list(filter(self._is_shown, self.parsers[0].transcript.parts))
        self._parts = shown or [Part(PartKind.CONTENT)]  # Clients expect a message, even for an empty reply.
        usage = self.usage()
        response = self._response("incomplete" if self._is_cut_short else "completed")
        response["output"] = [self._finished_item(index) for index in range(len(self._parts))]
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        }
        return response

    @property
    def _is_cut_short(self) -> bool:
        return self.choices[0].output.finish_reason in ("length", "abort")

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.context.request_id}",
            "object": "response",
            "created_at": self.created,
            "model": self.context.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [],
            "usage": None,
            "store": False,
            **self._settings,
        }

    def _is_shown(self, part: Part) -> bool:
        return self._shows_reasoning or part.kind is not PartKind.REASONING

    def _item_type(self, part: Part) -> str:
        if part.kind is PartKind.CALL:
            return self._tools[part.name].item_type
        return "reasoning" if part.kind is PartKind.REASONING else "message"

    def _item_id(self, index: int) -> str:
        return f"{ID_PREFIXES[self._item_type(self._parts[index])]}_{self._item_key}{index}"

    def _item(self, index: int, status: str, text: str | None) -> Json:
        """Build an output item. `text` is None before any of it has been streamed."""
        part = self._parts[index]
        item = {"id": self._item_id(index), "type": self._item_type(part), "status": status}
        if part.kind is PartKind.CALL:
            return item | {"call_id": part.id} | _call_fields(self._tools[part.name], text or "")
        content = [] if text is None else [_content(part, text)]
        if part.kind is PartKind.REASONING:
            return item | {"summary": [], "content": content}
        return item | {"role": "assistant", "content": content}

    def _finished_item(self, index: int) -> Json:
        part = self._parts[index]
        if part.kind is PartKind.CALL:
            is_whole = part.is_whole
        else:
            is_whole = not self._is_cut_short or self.parsers[0].transcript.parts[-1:] not in ([], [part])
        return self._item(index, "completed" if is_whole else "incomplete", part.text)

    def _open_part(self, part: Part) -> str:
        index = len(self._parts)
        self._parts.append(part)
        self._custom_input = CustomInput()
        events = self._event(
            "output_item.added", output_index=index, item=self._item(index, "in_progress", None)
        )
        if part.kind is not PartKind.CALL:
            events += self._part_event("content_part.added", content_index=0, part=_content(part, ""))
        return events

    def _close_part(self) -> str:
        if not self._parts:
            return ""
        index = len(self._parts) - 1
        part = self._parts[index]
        item = self._finished_item(index)
        match item:
            case {"type": "custom_tool_call" | "tool_search_call", "status": "incomplete"}:
                return ""  # Agents run whatever is done, and half of a patch or a script may well be valid.
            case {"type": "function_call"}:
                events = self._text_event(part, "done", name=item["name"], arguments=item["arguments"])
            case {"type": "custom_tool_call"}:
                events = self._text_event(part, "done", input=item["input"])
            case {"type": "tool_search_call"}:
                events = ""
            case _:
                events = self._text_event(part, "done", text=part.text)
                events += self._part_event("content_part.done", content_index=0, part=item["content"][0])
        return events + self._event("output_item.done", output_index=index, item=item)

    def _text_event(self, part: Part, stage: str, **fields: Any) -> str:
        if part.kind is not PartKind.CALL:
            fields["content_index"] = 0
        if part.kind is PartKind.CONTENT:
            fields["logprobs"] = []
        return self._part_event(f"{TEXT_EVENTS[self._item_type(part)]}.{stage}", **fields)

    def _part_event(self, kind: str, **fields: Any) -> str:
        index = len(self._parts) - 1
        return self._event(kind, item_id=self._item_id(index), output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(
            {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}
        )


def _call_fields(tool: ClientTool, arguments: str) -> Json:
    """Render a function call as a call to the client tool that the function stands for."""
    if tool.item_type == "tool_search_call":
        try:
            return {"execution": "client", "arguments": without_nan(json.loads(arguments))}
        except (ValueError, RecursionError):  # It has not begun, or was cut short.
            return {"execution": "client", "arguments": arguments}
    names = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.item_type == "custom_tool_call":
        return names | {"input": CustomInput().push(arguments)}
    return names | {"arguments": arguments}


def _content(part: Part, text: str) -> Json:
    if part.kind is PartKind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
