"""The reply of Anthropic's /v1/messages: a content block for each part of the transcript."""

import json
from collections.abc import Collection
from typing import Any

from tp_engine.entrypoints.server.errors import ApiError
from tp_engine.entrypoints.server.json_text import without_nan
from tp_engine.entrypoints.server.reply import Json, Reply, ReplyContext, named_event
from tp_engine.frontend.chat.reply import Delta, Part, PartKind
from tp_engine.frontend.outputs import CompletionOutput

# The type of a part's deltas, and the field that holds their text.
DELTAS = {
    PartKind.REASONING: ("thinking_delta", "thinking"),
    PartKind.CONTENT: ("text_delta", "text"),
    PartKind.CALL: ("input_json_delta", "partial_json"),
}


class MessageReply(Reply):
    """A message, or the events that build one.

    A tool_use block has no way to say that it was cut short, and clients parse as much of its input as has
    come. So a call is sent only once it is whole, and one that never is gets left out.
    """

    def __init__(self, context: ReplyContext, reports_cache: bool, eager_tools: Collection[str]) -> None:
        """Start the reply to one /v1/messages request.

        `reports_cache` counts cached tokens separately, which Anthropic does only for a request that has
        cache_control. Calls to `eager_tools` are streamed as they are generated, at the client's request.
        """
        super().__init__(context)
        self._transcript = self.parsers[0].transcript
        self._reports_cache = reports_cache
        self._eager_tools = eager_tools
        self._blocks = 0  # The number of content blocks opened so far.
        self._held: list[Delta] = []  # The buffered deltas of an incomplete tool call.

    def opening(self) -> str:
        return _event("message_start", message=self._message())

    def events(self, output: CompletionOutput, deltas: list[Delta]) -> str:
        events = []
        for delta in deltas:
            if delta.opens_part:
                events.append(self._release_call())
            if delta.part.kind is PartKind.CALL and delta.part.name not in self._eager_tools:
                self._held.append(delta)
            else:
                events.append(self._delta_events(delta))
        events.append(self._release_call() if self._held and self._held[0].part.is_whole else "")
        # A long call must not look like a connection that has died.
        return "".join(events) or (_event("ping") if self._held else "")

    def _release_call(self) -> str:
        """Return the buffered tool call's events if it is complete, and empty the buffer either way."""
        held, self._held = self._held, []
        return "".join(self._delta_events(delta) for delta in held if delta.part.is_whole)

    def _delta_events(self, delta: Delta) -> str:
        part, text, opens_part = delta
        events = ""
        if opens_part:
            events = self._close_block()
            events += _event("content_block_start", index=self._blocks, content_block=_block(part, ""))
            self._blocks += 1
        if text:
            kind, field = DELTAS[part.kind]
            events += _event("content_block_delta", index=self._blocks - 1, delta={"type": kind, field: text})
        return events

    def closing(self) -> str:
        ending = _event("message_delta", delta=self._ending(), usage=self._usage())
        return self._close_block() + ending + _event("message_stop")

    def failure(self, error: ApiError) -> str:
        return named_event(error.anthropic_body())

    def whole(self) -> Json:
        parts = [part for part in self._transcript.parts if part.kind is not PartKind.CALL or part.is_whole]
        content = [_block(part, part.text) for part in parts]
        return self._message() | {"content": content} | self._ending()

    def _close_block(self) -> str:
        return _event("content_block_stop", index=self._blocks - 1) if self._blocks else ""

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.context.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.context.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        output = self.choices[0].output
        if output.finish_reason in ("length", "abort"):
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self._transcript.has_whole_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage()
        cached = usage.cached if self._reports_cache else 0
        return {
            "input_tokens": usage.prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _block(part: Part, text: str) -> Json:
    if part.kind is PartKind.REASONING:
        return {"type": "thinking", "thinking": text, "signature": ""}
    if part.kind is PartKind.CONTENT:
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": _input(text)}


def _input(arguments: str) -> Any:
    """Parse a call's arguments. Text that is not yet JSON gives {}, since `input` must be an object."""
    try:
        return without_nan(json.loads(arguments))
    except (ValueError, RecursionError):
        return {}


def _event(kind: str, **fields: Any) -> str:
    return named_event({"type": kind, **fields})
