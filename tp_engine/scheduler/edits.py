"""Logits processors as sparse edits: penalties, `logit_bias`, `min_tokens` and `bad_words`."""

from array import array
from collections.abc import Iterable
from copy import copy

import numpy as np
from numpy.typing import NDArray

from tp_engine.messages import LogitEdits, Request

# Added to a banned token's logit. It is finite, so the token is still chosen if a grammar allows no other.
BANNED = -1e30
SPARE_ENTRIES = 256  # The arrays grow by this many at a time.


class Bias:
    """A request's `logit_bias` as arrays, which its choices share."""

    def __init__(self, logit_bias: dict[int, float]) -> None:
        self.ids = np.fromiter(logit_bias, np.int64)
        self.addends = np.fromiter(logit_bias.values(), np.float32)


class LogitEditor:
    """Maintains one sequence's logit edits incrementally, so that no step rereads the context.

    It has an entry for each token id that is biased or has been seen. The initial entries are sorted by id
    and later ones are appended, so a new token costs the same at any context length.
    """

    def __init__(self, request: Request, bias: Bias, tokens: "array[int]") -> None:
        params = request.params
        self._request = request
        self._counted = len(tokens)  # The leading tokens that the entries account for.

        history = np.array(tokens if params.has_penalties else [], np.int64)
        output = history[request.prompt_len :]
        seen = np.flatnonzero(
            np.bincount(_without_spans(history, request) if params.repetition_penalty != 1 else output)
        )

        self._ids = np.flatnonzero(np.bincount(np.concatenate([seen, bias.ids])))
        self._counts = np.bincount(self._ids.searchsorted(output), minlength=len(self._ids))  # In the output.
        self._penalties = np.ones(len(self._ids), np.float32)
        self._penalties[self._ids.searchsorted(seen)] = params.repetition_penalty
        penalties = params.frequency_penalty * self._counts + np.where(
            self._counts > 0, params.presence_penalty, 0
        )
        self._addends = np.asarray(-penalties, np.float32)
        self._addends[self._ids.searchsorted(bias.ids)] += bias.addends
        self._first_ids = self._ids
        self._later_indices: dict[int, int] = {}  # By id.

    def edits(self, tokens: "array[int]", drafts: list[int], position: int) -> LogitEdits:
        """The edits for sampling the token at `position`, which follows `tokens` and then `drafts`."""
        has_penalties = self._request.params.has_penalties
        if has_penalties:
            self._count(tokens[self._counted :])
            self._counted = len(tokens)
        editor = self
        banned = self._banned(tokens, drafts, position)
        if banned or (has_penalties and drafts):
            editor = self._copy()
            editor._count(drafts if has_penalties else ())
            for token in banned:
                index = editor._index_of(token)
                editor._addends[index] = BANNED
        size = editor._size
        return LogitEdits(editor._ids[:size], editor._penalties[:size], editor._addends[:size])

    @property
    def _size(self) -> int:
        return len(self._first_ids) + len(self._later_indices)

    def _count(self, output: Iterable[int]) -> None:
        """Update the penalties for these new output tokens."""
        params = self._request.params
        for token in output:
            index = self._index_of(token)
            count = self._counts.item(index) + 1
            self._counts[index] = count
            self._penalties[index] = params.repetition_penalty
            self._addends[index] = -(params.frequency_penalty * count + params.presence_penalty)
            if token in params.logit_bias:
                self._addends[index] += np.float32(params.logit_bias[token])

    def _banned(self, tokens: "array[int]", drafts: list[int], position: int) -> set[int]:
        """The tokens that `min_tokens` and `bad_words` forbid at this position."""
        request = self._request
        banned: set[int] = set()
        if position - request.prompt_len < request.params.min_tokens:
            banned |= request.stop_ids
        for *start, last in request.bad_words:
            recent = tokens[max(request.prompt_len, len(tokens) - len(start)) :].tolist() + drafts
            if not start or recent[-len(start) :] == start:
                banned.add(last)
        return banned

    def _index_of(self, token: int) -> int:
        """The index of a token's entry. A token that has none gets a new entry that changes nothing."""
        if token in self._later_indices:
            return self._later_indices[token]
        index = int(self._first_ids.searchsorted(token))
        if index < len(self._first_ids) and self._first_ids.item(index) == token:
            return index
        index = self._size
        if index == len(self._ids):
            self._grow()
        self._ids[index] = token
        self._later_indices[token] = index
        return index

    def _grow(self) -> None:
        self._ids = np.concatenate([self._ids, np.zeros(SPARE_ENTRIES, np.int64)])
        self._counts = np.concatenate([self._counts, np.zeros(SPARE_ENTRIES, np.int64)])
        self._penalties = np.concatenate([self._penalties, np.ones(SPARE_ENTRIES, np.float32)])
        self._addends = np.concatenate([self._addends, np.zeros(SPARE_ENTRIES, np.float32)])
        self._first_ids = self._ids[: len(self._first_ids)]

    def _copy(self) -> "LogitEditor":
        clone = copy(self)
        clone._ids = self._ids.copy()
        clone._later_indices = self._later_indices.copy()
        clone._counts = self._counts.copy()
        clone._penalties = self._penalties.copy()
        clone._addends = self._addends.copy()
        return clone


def _without_spans(tokens: NDArray[np.int64], request: Request) -> NDArray[np.int64]:
    """Return the tokens without the placeholders that stand for the request's spans."""
    is_token = np.ones(len(tokens), bool)
    for span in request.spans:
        is_token[span.offset : span.end] = False
    return tokens[is_token]
