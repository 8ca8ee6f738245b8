"""Incremental detokenization, which never releases text that it would have to take back."""

import codecs
from collections.abc import Collection, Sequence
from typing import Protocol

from tp_engine.frontend.text.stop_strings import StopStrings
from tp_engine.frontend.text.tokenizer import Tokenizer


class AnswerFinder(Protocol):
    """Separates a chat reply's answer from its reasoning, since stop strings apply only to the answer."""

    @property
    def is_in_reasoning(self) -> bool: ...

    def push(self, text: str, is_last: bool = False) -> list[tuple[str, bool]]:
        """Add text, and return the spans that are now decided, each with whether it belongs to the answer."""


class Detokenizer:
    """The incremental detokenizer of one sequence.

    Its deltas add up to all the text after the prompt, cut at the first stop string.

    With no prompt the tokens begin a text, so the space that SentencePiece puts before a text is dropped.
    `keep_leading_space` keeps it, as a grammar has counted it. `shown_ids` are special tokens that are
    written out even with `skip_special_tokens`, such as those that mark a tool call. The first
    `min_tokens` tokens complete no stop string. With an `answer_finder`, neither does the reasoning.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stops: tuple[str, ...] = (),
        *,
        skip_special_tokens: bool = True,
        include_stop_str_in_output: bool = False,
        min_tokens: int = 0,
        keep_leading_space: bool = False,
        shown_ids: Collection[int] = (),
        answer_finder: AnswerFinder | None = None,
    ) -> None:
        self.include_stop_str_in_output = include_stop_str_in_output
        self.tokenizer = tokenizer
        self._shown_ids = shown_ids if skip_special_tokens else tokenizer.special_ids
        self._stops = StopStrings(stops, tokenizer, include_stop_str_in_output) if stops else None
        self._answer_finder = answer_finder
        self._at_start = not keep_leading_space and not any(map(tokenizer.is_text, prompt_ids))
        self._partial_character = b""
        self._tokens_until_stops = min_tokens

    @property
    def stop_reason(self) -> str | None:
        """The stop string that has ended the text, if one has."""
        return self._stops.found if self._stops else None

    @property
    def stopped(self) -> bool:
        return self._stops is not None and self._stops.found is not None

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that is now safe to show."""
        if self._stops:
            self._stops.are_ignored = self._tokens_until_stops > 0
            self._tokens_until_stops -= 1
        text = self.tokenizer.whole_piece(token_id)
        if text is None or self._at_start or self._partial_character:
            if not self.tokenizer.is_text(token_id) and token_id not in self._shown_ids:
                return self._push_hidden(token_id)
            text = self._decode(token_id)
        return self._up_to_stop(self._stops, text) if self._stops else text

    def flush(self) -> str:
        """Return the text that is still held back. Call it once no more tokens will come."""
        text = self._partial_character.decode(errors="replace")
        self._partial_character = b""
        if self._stops is None:
            return text
        return self._up_to_stop(self._stops, text, is_last=True) + self._stops.flush()

    def _push_hidden(self, token_id: int) -> str:
        if self._stops is None or (self._answer_finder and self._answer_finder.is_in_reasoning):
            return ""
        return self._stops.push_hidden(self.tokenizer.piece(token_id))

    def _up_to_stop(self, stops: StopStrings, text: str, is_last: bool = False) -> str:
        if self._answer_finder is None:
            return stops.push(text)
        released = ""
        for stretch, is_answer in self._answer_finder.push(text, is_last):
            if stops.found is None:
                released += stops.push(stretch) if is_answer else stops.flush() + stretch
        return released

    def _decode(self, token_id: int) -> str:
        """Return the characters that this token completes, and keep the bytes of an unfinished one."""
        data = self._partial_character + self.tokenizer.text_bytes(token_id, first=self._at_start)
        text, bytes_used = codecs.utf_8_decode(data, "replace")
        self._partial_character = data[bytes_used:]
        self._at_start = False
        return text
