"""The streaming reasoning and tool-call parser, which splits a reply into reasoning, content and calls.

Whatever the parser takes for a call, the grammar has constrained to its schema: both use
`ReplyFormat.openings`, and both read only the reply's text. Text that only looks like the start of a call
stays text, and a reply may end anywhere.
"""

import re
from collections.abc import Iterable
from functools import partial

from tp_engine.frontend.chat.reply import Delta, Opening, PartKind, ReplyFormat, Transcript, TrimmedText
from tp_engine.frontend.chat.tool_calls.arguments import read_arguments, read_json
from tp_engine.frontend.chat.tool_calls.formats import HARMONY_THINK, Slot, has_name_first, pieces_of
from tp_engine.frontend.chat.tool_calls.harmony import read_messages
from tp_engine.frontend.chat.tool_calls.scanner import SPACE, EndOfText, Reading, Scanner
from tp_engine.structured_output.schemas import ALL_TYPES

LINE_BREAKS = re.compile(r"\n*")


class ReplyParser:
    """Parses one choice's reply incrementally. The result does not depend on how the text is chunked."""

    def __init__(self, reply: ReplyFormat) -> None:
        self.transcript = Transcript()
        self.reasoning_tokens = 0  # The marks around the reasoning count too.
        self._reply = reply
        self._scanner = Scanner()
        self._steps = self._read()
        self._tokens = 0

    @property
    def decided(self) -> int:
        """The number of characters that are parsed and can no longer be backtracked over."""
        return self._scanner.decided

    def push(self, text: str, tokens: int = 0, is_last: bool = False) -> list[Delta]:
        """Parse the next `text`, which came from so many `tokens`, and return the new deltas."""
        was_thinking = self.transcript.is_thinking
        self._tokens += tokens
        self._scanner.feed(text, is_last)
        next(self._steps, None)
        if was_thinking or self.transcript.is_thinking:
            self.reasoning_tokens = self._tokens  # The reasoning comes first.
        return self.transcript.take_deltas()

    def _read(self) -> Reading[None]:
        try:
            if self._reply.reasoning_format is HARMONY_THINK:
                yield from read_messages(self._scanner, self._reply, self.transcript)
            else:
                has_reasoning = yield from self._read_reasoning()
                yield from self._read_answer(has_reasoning)
        except EndOfText:
            return

    def _read_reasoning(self) -> Reading[bool]:
        """Read the reasoning if the reply begins with some, and say whether it did."""
        reply = self._reply
        if reply.reasoning_format is None or reply.starts_in_answer:
            return False
        if not reply.starts_in_reasoning and not (
            yield from self._scanner.skip((Slot.GAP, reply.reasoning_format.open))
        ):
            return False
        self.transcript.is_thinking = True
        reasoning = TrimmedText(self.transcript, PartKind.REASONING, follows_mark=True)
        close = reply.reasoning_format.close
        marks = (close, *filter(None, reply.openings)) if reply.functions else (close,)
        while (mark := (yield from self._scanner.until(marks, reasoning.write))) != close:
            yield from self._read_calls_in_reasoning(mark, close, reasoning)
        self.transcript.is_thinking = False
        return True

    def _read_calls_in_reasoning(self, mark: str, close: str, reasoning: TrimmedText) -> Reading[None]:
        """Read what follows an opening mark within the reasoning.

        Whole calls that end the reply are calls, whether or not the reasoning is closed after them. If the
        model goes on, they were only drafts, and they stay reasoning.
        """
        scanner = self._scanner
        openings = self._reply.openings
        drafts = Transcript()
        reader = _CallReader(scanner, self._reply, drafts)
        start = scanner.checkpoint()
        try:
            next_mark: str | None = mark
            while next_mark and (yield from reader.read(openings[next_mark])):
                yield from scanner.run(SPACE)
                next_mark = yield from scanner.accept_any(filter(None, openings))
            if next_mark is None:
                before_close = scanner.checkpoint()
                if (yield from scanner.accept(close)):
                    yield from scanner.run(SPACE)  # It raises EndOfText if the answer is empty.
                scanner.rewind(before_close)
        except EndOfText:
            if drafts.has_whole_calls:
                for call in drafts.tool_calls[: None if self._reply.may_call_several else 1]:
                    self.transcript.add_call(call.name, call.arguments, self._reply)
                raise
            scanner.rewind(start)
            reasoning.write(mark)
            yield from scanner.rest(reasoning.write)
        reasoning.write(mark + scanner.taken_since(start))
        scanner.commit(start)

    def _read_answer(self, follows_reasoning: bool) -> Reading[None]:
        reply = self._reply
        if follows_reasoning or (reply.answer_is_constrained and reply.may_think):
            yield from self._scanner.run(LINE_BREAKS)
        self.transcript.answer_edges.append(self._scanner.offset)
        write_content = partial(self.transcript.write, PartKind.CONTENT)
        if reply.tools is None:
            yield from self._scanner.rest(write_content)
            return
        # With tool_choice none, a call that the model spells out is read and left out.
        reader = _CallReader(self._scanner, reply, self.transcript if reply.functions else Transcript())
        follows_call = yield from self._read_leading_calls(reader)
        if reply.answer_is_constrained and not follows_call:
            yield from self._scanner.rest(write_content)
        yield from self._read_text_and_calls(reader, follows_call)

    def _read_leading_calls(self, reader: "_CallReader") -> Reading[bool]:
        """Read calls that only count as such at the start of the answer, and say whether there were any."""
        for opening in self._reply.openings.values():
            is_leading = not opening.mark or (self._reply.answer_is_constrained and not opening.is_bare)
            if is_leading and (yield from self._scanner.skip((opening.mark,))):
                if (yield from reader.read(opening)):
                    return True
                self.transcript.write(PartKind.CONTENT, opening.mark)
        return False

    def _read_text_and_calls(self, reader: "_CallReader", follows_call: bool) -> Reading[None]:
        openings = self._reply.openings
        marks = tuple(filter(None, openings))
        content = TrimmedText(self.transcript, PartKind.CONTENT, follows_mark=follows_call)
        last_character = ""

        def write(text: str) -> None:
            nonlocal last_character
            last_character = text[-1:] or last_character
            content.write(text)

        while True:
            last_character = ""
            try:
                mark = yield from self._scanner.until(marks, write)
            except EndOfText:
                if not follows_call:
                    content.flush()
                raise
            if (yield from reader.read(openings[mark], follows_backtick=last_character == "`")):
                follows_call = True
                content = TrimmedText(self.transcript, PartKind.CONTENT, follows_mark=True)
            else:
                content.write(mark)


class _CallReader:
    """Parses tool calls into a transcript.

    A call is recognized by its head, which is everything before its arguments.
    """

    def __init__(self, scanner: Scanner, reply: ReplyFormat, transcript: Transcript) -> None:
        assert reply.tools is not None
        self._scanner = scanner
        self._reply = reply
        self._format = reply.tools
        self._transcript = transcript

    def read(self, opening: Opening, follows_backtick: bool = False) -> Reading[bool]:
        """Read the calls that follow an opening mark. If there is none, consume nothing and return False."""
        # A reply that ends after a section's opener was cut short. Without one, its last words may be prose.
        may_be_prose = opening.is_bare or not opening.mark or follows_backtick
        if not (yield from self._read_call(opening.patterns, may_be_prose)):
            return False
        separator = self._format.separator
        if separator is not None and not opening.is_bare:
            later_calls = [separator + pattern for pattern in self._reply.call_patterns]
            while (yield from self._read_call(later_calls)):
                pass
        yield from self._scanner.attempt(pieces_of(self._format.end))
        return True

    def _read_call(self, patterns: Iterable[str], may_be_prose: bool = False) -> Reading[bool]:
        for pattern in patterns:
            head, tail = self._format.head_and_tail(pattern)
            start = self._scanner.checkpoint()
            try:
                slots = yield from self._scanner.match(pieces_of(head))
                is_call = slots is not None and self._may_call(slots) and (yield from self._sees_arguments())
            except EndOfText:
                if not may_be_prose:
                    raise
                slots, is_call = None, False
            if slots is None or not is_call:
                self._scanner.rewind(start)
                continue
            self._scanner.commit(start)
            if has_name_first(pattern):
                yield from self._read_after_name(slots[Slot.NAME])
            else:
                yield from self._read_before_name(tail)
            return True
        return False

    def _may_call(self, slots: dict[Slot, str]) -> bool:
        functions = self._reply.functions
        name = slots.get(Slot.NAME)
        return name is None or (name in functions if functions else bool(name))

    def _sees_arguments(self) -> Reading[bool]:
        for mark in self._format.first_marks:
            if (yield from self._scanner.sees(mark)):
                return True
        return False

    def _read_after_name(self, name: str) -> Reading[None]:
        function = self._reply.functions.get(name)
        types_of = function.types_of if function else lambda _: ALL_TYPES
        call = self._transcript.open_call(name, self._reply)
        emit = self._transcript.write_arguments
        yield from read_arguments(self._scanner, self._format.arguments, types_of, emit)
        call.is_whole = True
        # Patterns with the same head may end in different ways.
        for pattern in self._reply.call_patterns:
            _, tail = self._format.head_and_tail(pattern)
            if (yield from self._scanner.attempt(pieces_of(tail))) is not None:
                break

    def _read_before_name(self, tail: str) -> Reading[None]:
        """Read a call whose arguments come before its name.

        Only a format whose arguments are JSON can have the name last.
        """
        arguments: list[str] = []
        yield from read_json(self._scanner, arguments.append)
        slots = yield from self._scanner.attempt(pieces_of(tail))
        if slots and self._may_call(slots):
            self._transcript.add_call(slots[Slot.NAME], "".join(arguments), self._reply)


def parse_reply(reply: ReplyFormat, text: str) -> Transcript:
    """Parse a whole reply at once."""
    parser = ReplyParser(reply)
    parser.push(text, is_last=True)
    return parser.transcript


class AnswerSplitter:
    """Labels streamed text as answer or not, without changing it, so that stop strings skip the reasoning."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._parser = ReplyParser(reply)
        self._answer_can_end = reply.reasoning_format is HARMONY_THINK
        self._held: list[str] = []
        self._released = 0  # Characters.
        self._edges_passed = 0

    @property
    def is_in_reasoning(self) -> bool:
        return self._parser.transcript.is_thinking

    def push(self, text: str, is_last: bool = False) -> list[tuple[str, bool]]:
        """Add text, and return the spans that are now decided, each with whether it belongs to the answer."""
        if self._is_in_answer and not self._answer_can_end:
            return [(text, True)]
        self._parser.push(text, is_last=is_last)
        self._held.append(text)
        edges = self._parser.transcript.answer_edges[self._edges_passed :]
        if not edges and not is_last and self._parser.decided == self._released:
            return []

        held = "".join(self._held)
        stretches = []
        start = 0
        for edge in edges:
            stretches.append((held[start : edge - self._released], self._is_in_answer))
            start = edge - self._released
            self._edges_passed += 1
        is_all_decided = is_last or (self._is_in_answer and not self._answer_can_end)
        end = len(held) if is_all_decided else self._parser.decided - self._released
        stretches.append((held[start:end], self._is_in_answer))
        self._held = [held[end:]]
        self._released += end
        return [stretch for stretch in stretches if stretch[0]]

    @property
    def _is_in_answer(self) -> bool:
        return self._edges_passed % 2 == 1
