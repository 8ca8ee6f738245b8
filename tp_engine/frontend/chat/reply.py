"""The format of a chat reply, and the reasoning, content and tool calls that it is parsed into.

A "mark" is a delimiter that the model writes, such as `<think>` or `<tool_call>`.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from tp_engine.frontend.chat.tool_calls.formats import HARMONY, ReasoningFormat, ToolFormat, has_name_first
from tp_engine.frontend.chat.tools import Function

# Until a call's name has come, llguidance follows the schemas of all the functions at once.
MAX_PROPERTIES_BEFORE_NAME = 200
MAX_CALL_PATTERNS = 800  # Summed over the functions.


class Opening(NamedTuple):
    """One way to begin tool calls: an opening mark, and the patterns for the rest of the first call."""

    mark: str  # If it is empty, these calls can only begin the answer.
    patterns: tuple[str, ...]
    is_bare: bool = False  # The call stands alone, outside a section.


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """All that the grammar and the parser need to know about one request's replies."""

    reasoning_format: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # The prompt has opened the reasoning.
    starts_in_answer: bool = False  # The prompt has closed it, or has begun the answer.
    tools: ToolFormat | None = None  # None if the request has no tools.
    functions: Mapping[str, Function] = field(default_factory=dict)  # Those that may be called, by name.
    must_call: bool = False
    may_call_several: bool = False
    answer_is_constrained: bool = False  # By a schema or a grammar. A mark within it is then only text.
    earlier_calls: int = 0  # In the conversation.

    @property
    def may_think(self) -> bool:
        """Whether the reply can contain reasoning."""
        return self.reasoning_format is not None and not self.starts_in_answer

    @property
    def restricts_calls(self) -> bool:
        """Whether the tools need a grammar.

        gpt-oss needs one even if no function may be called, since no single token of its can be suppressed
        instead.
        """
        return bool(self.functions) or self.tools is HARMONY

    @cached_property
    def call_patterns(self) -> tuple[str, ...]:
        """The ways to write a call, or the commonest of them if there are many functions."""
        assert self.tools is not None
        patterns = self.tools.calls
        listed = [function.schema.get("properties") for function in self.functions.values()]
        if sum(1 + len(keys) for keys in listed if isinstance(keys, dict)) > MAX_PROPERTIES_BEFORE_NAME:
            patterns = tuple(filter(has_name_first, patterns))
        return patterns[: max(1, MAX_CALL_PATTERNS // max(1, len(self.functions)))]

    @cached_property
    def openings(self) -> dict[str, Opening]:
        """Every way to begin tool calls, by its mark. The grammar and the parser both use this table."""
        assert self.tools is not None
        first_calls = tuple(self.tools.start + pattern for pattern in self.call_patterns)
        unmarked = tuple(f"~{pattern}" for pattern in filter(has_name_first, first_calls))
        openings = [Opening(mark, first_calls if mark else unmarked) for mark in self.tools.openers]
        if mark := self.tools.bare_opener:
            rests = tuple(pattern.removeprefix(mark) for pattern in self.call_patterns)
            openings.append(Opening(mark, rests, is_bare=True))
        return {opening.mark: opening for opening in openings}

    @property
    def has_unmarked_strict_calls(self) -> bool:
        """Whether a strict tool may be called with no opener, where the answer could stand instead."""
        is_strict = any(function.is_strict for function in self.functions.values())
        return is_strict and not self.must_call and self.tools is not HARMONY and "" in self.openings

    def requiring_opener(self) -> "ReplyFormat":
        """Return the same format, except that text is a tool call only after an opening mark."""
        assert self.tools is not None
        return replace(self, tools=replace(self.tools, openers=tuple(filter(None, self.tools.openers))))

    def new_call_id(self, name: str, calls_in_reply: int) -> str:
        assert self.tools is not None
        number = self.earlier_calls + calls_in_reply
        return self.tools.call_id.format(random=secrets.token_hex(12), name=name, number=number)


class PartKind(Enum):
    """The kinds of part in a reply."""

    REASONING = auto()
    CONTENT = auto()
    CALL = auto()


@dataclass(eq=False)
class Part:
    """A span of a reply: reasoning, content or one tool call. A call's text is its arguments as JSON."""

    kind: PartKind
    pieces: list[str] = field(default_factory=list)
    name: str = ""  # Only tool calls use this field and those below.
    id: str = ""
    number: int = 0  # The call's index in the reply.
    is_whole: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Delta(NamedTuple):
    """New text for one part. Once a later part has had a delta, an earlier one gets no more."""

    part: Part
    text: str
    opens_part: bool


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made."""

    id: str
    name: str
    arguments: str  # JSON, unless the reply was cut short.

    def to_json(self) -> dict[str, Any]:
        """Return the call in OpenAI's format, which a later request's messages also accept."""
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


class Transcript:
    """The parser's output: a reply's parts so far, and the deltas that have not been streamed yet."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.is_thinking = False  # Whether the text so far ends within the reasoning.
        # The offsets in the reply's text at which the answer begins. gpt-oss's may also end and begin again.
        self.answer_edges: list[int] = []
        self._calls = 0
        self._unsent: list[tuple[Part, int, bool]] = []  # A part, its first new piece, and whether it is new.

    @property
    def content(self) -> str:
        return self._text(PartKind.CONTENT)

    @property
    def reasoning(self) -> str:
        return self._text(PartKind.REASONING)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(part.id, part.name, part.text) for part in self.parts if part.kind is PartKind.CALL]

    @property
    def has_whole_calls(self) -> bool:
        calls = [part for part in self.parts if part.kind is PartKind.CALL]
        return bool(calls) and calls[-1].is_whole

    def write(self, kind: PartKind, text: str) -> None:
        """Append text to the last part if it is of this kind, or else to a new part."""
        if not text:
            return
        if not self.parts or self.parts[-1].kind is not kind:
            self._open(Part(kind))
        part = self.parts[-1]
        if not self._unsent:
            self._unsent.append((part, len(part.pieces), False))
        part.pieces.append(text)

    def write_arguments(self, text: str) -> None:
        self.write(PartKind.CALL, text)

    def open_call(self, name: str, reply: ReplyFormat) -> Part:
        call = Part(PartKind.CALL, name=name, id=reply.new_call_id(name, self._calls), number=self._calls)
        self._calls += 1
        self._open(call)
        return call

    def add_call(self, name: str, arguments: str, reply: ReplyFormat) -> None:
        """Add a call that is already whole."""
        self.open_call(name, reply).is_whole = True
        self.write_arguments(arguments)

    def take_deltas(self) -> list[Delta]:
        """Return what has been written since the last call."""
        deltas = [Delta(part, "".join(part.pieces[start:]), is_new) for part, start, is_new in self._unsent]
        self._unsent.clear()
        return deltas

    def _open(self, part: Part) -> None:
        self.parts.append(part)
        self._unsent.append((part, 0, True))

    def _text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind is kind)


class TrimmedText:
    """Writes text to a transcript, dropping the white space that only separates it from marks."""

    def __init__(self, transcript: Transcript, kind: PartKind, follows_mark: bool) -> None:
        self._transcript = transcript
        self._kind = kind
        self._is_at_start = follows_mark
        self._held: list[str] = []  # White space, which is dropped if a mark comes next.

    def write(self, text: str) -> None:
        if self._is_at_start:
            text = text.lstrip("\n")
            self._is_at_start = not text
        if words := text.rstrip():
            self.flush()
            self._transcript.write(self._kind, words)
        if len(words) < len(text):
            self._held.append(text[len(words) :])

    def flush(self) -> None:
        if self._held:
            self._transcript.write(self._kind, "".join(self._held))
            self._held.clear()
