"""What a request changes in its logits: penalties, biases and banned tokens."""

from array import array
from collections.abc import Iterable
from copy import copy

import numpy as np

from tp_engine.messages import LogitEdits, Request

# Added to a banned token's logit. It is finite, so a grammar that allows nothing else still gets its way.
BANNED = -1e30
SPARE_ENTRIES = 256  # The arrays grow by this many at a time.


class Bias:
    """A request's `logit_bias` as arrays, which its choices share."""

    def __init__(self, logit_bias: dict[int, float]) -> None:
        self.ids = np.fromiter(logit_bias, np.int64)
        self.addends = np.fromiter(logit_bias.values(), np.float32)


class LogitEditor:
    """One sequence's edits, kept up to date token by token. No step reads the context again.

    It has an entry for each token id that is biased or has been seen. Those that it starts with are in order
    of id, and later ones are appended, so that a token costs the same in any context.
    """

    def __init__(self, request: Request, bias: Bias, tokens: "array[int]") -> None:
        params = request.params
        self._request = request
        self._counted = len(tokens)  # The leading tokens that the entries account for.

        history = np.array(tokens if params.has_penalties else [], np.int64)
        output = history[request.prompt_len :]
        counts_prompt = params.repetition_penalty != 1 and request.embeddings is None
        seen = np.flatnonzero(np.bincount(history if counts_prompt else output))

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
        self._later_places: dict[int, int] = {}  # By id.

    def edits(self, tokens: "array[int]", drafts: list[int], position: int) -> LogitEdits:
        """For the token at `position`, which follows `tokens` and then `drafts`."""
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
                place = editor._place_of(token)
                editor._addends[place] = BANNED
        size = editor._size
        return LogitEdits(editor._ids[:size], editor._penalties[:size], editor._addends[:size])

    @property
    def _size(self) -> int:
        return len(self._first_ids) + len(self._later_places)

    def _count(self, output: Iterable[int]) -> None:
        params = self._request.params
        for token in output:
            place = self._place_of(token)
            count = self._counts.item(place) + 1
            self._counts[place] = count
            self._penalties[place] = params.repetition_penalty
            self._addends[place] = -(params.frequency_penalty * count + params.presence_penalty)
            if token in params.logit_bias:
                self._addends[place] += np.float32(params.logit_bias[token])

    def _banned(self, tokens: "array[int]", drafts: list[int], position: int) -> set[int]:
        request = self._request
        banned: set[int] = set()
        if position - request.prompt_len < request.params.min_tokens:
            banned |= request.stop_ids
        for *start, last in request.bad_words:
            recent = tokens[max(request.prompt_len, len(tokens) - len(start)) :].tolist() + drafts
            if not start or recent[-len(start) :] == start:
                banned.add(last)
        return banned

    def _place_of(self, token: int) -> int:
        """A token that has no entry gets one that changes nothing."""
        if token in self._later_places:
            return self._later_places[token]
        place = int(self._first_ids.searchsorted(token))
        if place < len(self._first_ids) and self._first_ids.item(place) == token:
            return place
        place = self._size
        if place == len(self._ids):
            self._grow()
        self._ids[place] = token
        self._later_places[token] = place
        return place

    def _grow(self) -> None:
        self._ids = np.concatenate([self._ids, np.zeros(SPARE_ENTRIES, np.int64)])
        self._counts = np.concatenate([self._counts, np.zeros(SPARE_ENTRIES, np.int64)])
        self._penalties = np.concatenate([self._penalties, np.ones(SPARE_ENTRIES, np.float32)])
        self._addends = np.concatenate([self._addends, np.zeros(SPARE_ENTRIES, np.float32)])
        self._first_ids = self._ids[: len(self._first_ids)]

    def _copy(self) -> "LogitEditor":
        twin = copy(self)
        twin._ids = self._ids.copy()
        twin._later_places = self._later_places.copy()
        twin._counts = self._counts.copy()
        twin._penalties = self._penalties.copy()
        twin._addends = self._addends.copy()
        return twin
