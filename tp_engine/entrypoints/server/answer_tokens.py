"""Keeps the reasoning out of a reply's token ids and logprobs, for `include_reasoning: false`."""

from bisect import bisect_right
from collections import deque
from dataclasses import replace

from tp_engine.frontend.chat.tool_calls.parser import ReplyParser
from tp_engine.frontend.outputs import CompletionOutput


class AnswerTokens:
    """Filters one choice's tokens down to those that start inside its answer.

    A token is held back until the reply parser has decided which part its text belongs to.
    """

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._characters = 0
        self._undecided: deque[tuple[int, CompletionOutput]] = deque()  # Each with its offset in the text.
        self._kept: list[CompletionOutput] = []

    def push(self, output: CompletionOutput) -> CompletionOutput:
        """Take an output that the parser has just read, and return a copy with the tokens to show."""
        self._undecided.append((self._characters, output))
        self._characters += len(output.text)
        known = len(self._kept)
        while self._undecided and (output.finished() or self._undecided[0][0] < self._parser.decided):
            offset, earlier = self._undecided.popleft()
            if bisect_right(self._parser.transcript.answer_edges, offset) % 2:
                self._kept.append(earlier)
        return _with_tokens_of(self._kept[known:], output)

    def whole(self, output: CompletionOutput) -> CompletionOutput:
        """A copy of the finished choice with only its answer's tokens."""
        return _with_tokens_of(self._kept, output)


def _with_tokens_of(parts: list[CompletionOutput], output: CompletionOutput) -> CompletionOutput:
    token_ids = [token for part in parts for token in part.token_ids]
    logprobs = [position for part in parts for position in part.logprobs or ()]
    return replace(output, token_ids=token_ids, logprobs=None if output.logprobs is None else logprobs)
