"""The scheduler's state for one sequence: its tokens, progress, block tables and prefix hashes."""

import struct
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tp_engine.declarations.buffers import Limits
from tp_engine.messages import Request, RowExtras, Span
from tp_engine.scheduler.edits import Bias, LogitEditor

if TYPE_CHECKING:
    from tp_engine.scheduler.step import Chunk

HASH_BYTES = 20  # Of a prefix hash.
GREEDY_BELOW = 1e-5  # Any temperature up to this means greedy sampling.


def _has_bit(mask: bytes, token: int) -> bool:
    """Whether a bitmask allows a token. The id may be out of range, since a config's EOS id can be."""
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)


class SharedPrompt:
    """A prompt that its `n` choices share, so that its tokens, hashes and logprobs are made only once."""

    def __init__(self, request: Request) -> None:
        self.tokens = array("i", request.tokens[: request.prompt_len])
        self.spans = request.spans
        # With M-RoPE: the images' offsets, and how far text's RoPE positions lag before and after each.
        self.rope_lags: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None
        self.images_end = next((span.end for span in reversed(self.spans) if span.image), 0)
        self._logit_bias = request.params.logit_bias
        # The prefix hashes of the prompt's full pages, by `Sequence.rope_offset`.
        self.hashes: defaultdict[int, list[bytes]] = defaultdict(list)
        # The first position whose prompt logprob has yet to be reported.
        self.score_from = request.score_from or request.prompt_len
        self.scorer = -1  # The id of the choice that was last admitted to compute the prompt logprobs.

    @cached_property
    def bias(self) -> Bias:
        """The `logit_bias` arrays. They are built on first use, so a waiting prompt holds no copy."""
        return Bias(self._logit_bias)

    @property
    def is_scored(self) -> bool:
        """Whether no prompt logprob remains to be computed."""
        return self.score_from >= len(self.tokens)

    def spans_in(self, start: int, end: int) -> tuple[Span, ...]:
        """The spans that overlap the positions from `start` up to `end`."""
        first = bisect_right(self.spans, start, key=lambda span: span.end)
        return self.spans[first : bisect_left(self.spans, end, key=lambda span: span.offset)]

    def scored_by(self, start: int, end: int) -> range:
        """The positions whose prompt logprobs are still needed and come from tokens `start` to `end`."""
        return range(max(start + 1, self.score_from), min(end + 1, len(self.tokens)))


class Sequence:
    """One choice of a request, as the scheduler tracks it. It corresponds to vLLM's `Request`.

    Its tokens change only at commit, and `computed <= planned` always holds.
    """

    def __init__(self, request: Request, prompt: SharedPrompt | None = None) -> None:
        params = request.params
        self.request = request
        self.id = request.id
        self.prompt = prompt or SharedPrompt(request)
        self.group = (params.priority, request.id if request.group is None else request.group)
        self.tokens = self.prompt.tokens + array("i", request.tokens[request.prompt_len :])
        self.is_new = len(self.tokens) == request.prompt_len  # Until it is first admitted.
        self.is_over = False
        self.images_end = self.prompt.images_end  # The position after its last image, or 0 without any.
        self.may_reuse = True  # False once its cached pages have been suspected of making steps fail.
        self.rope_offset = 0  # What is added to a token's position to give its RoPE position.
        self.rope_limit = sys.maxsize  # With more tokens, it needs another offset and must recompute its KV.

        self.computed = 0  # The tokens whose KV is committed: vLLM's `num_computed_tokens`.
        self.planned = 0  # What `computed` will be once the steps in flight commit, not counting drafts.
        self.pending: Chunk | None = None  # Its latest chunk in flight, if that samples a token.
        self.drafts: list[int] = []  # Guesses at what follows `tokens`.
        self.later_drafts: list[int] = []  # Guesses at what follows the token that `pending` samples.
        self.drafted = 0  # The tokens whose KV the draft model has computed.

        # `CacheCoordinator` and its managers maintain these fields while the sequence runs.
        self.tables: list[array[int]] = []  # A block table for each cache group.
        self.table_row = -1  # Where the ranks keep their copies of those.
        self.table_changes: list[tuple[int, int, int]] = []  # (table, start, stop): entries not yet sent.
        self.capacity = 0  # Positions below this have the pages that they need in every table.
        self.commit_due = 0  # The paged caches have nothing to commit until `computed` has reached this.
        self.cached_pages = 0  # The number of leading pages that have been added to the prefix cache.

        # With a grammar: the bitmasks for the next token and after each draft. Another process makes them.
        self.has_grammar = request.grammar is not None
        self.masks: list[bytes] = []
        self.has_asked_for_masks = False
        self.has_slow_masks = False  # If so, no step is launched that would have to wait for one.

        temperature = params.temperature if params.temperature > GREEDY_BELOW else 0
        self.settings = struct.pack(  # As in ROW_SETTINGS.
            "fffiQ", temperature, params.top_p, params.min_p, params.top_k, request.seed
        )
        self._has_edits = bool(
            params.has_penalties or params.logit_bias or params.min_tokens or request.bad_words
        )
        has_mask = self.has_grammar or request.allowed_tokens is not None
        self.has_extras = self._has_edits or has_mask or params.logprobs is not None
        # Whether a token can be sampled only once the one before it is known on the host.
        self.needs_history = params.has_penalties or self.has_grammar or bool(request.bad_words)
        self._editor: LogitEditor | None = None
        self._hashes: list[bytes] = []
        # How many tokens past a page's end its hash covers. A drafter's KV at the page's last position may
        # depend on the first token of the next page.
        self.hash_overlap = 0

    @property
    def remaining(self) -> int:
        """The number of known tokens that no step has been planned for."""
        return len(self.tokens) - self.planned

    def apply_limits(self, limits: Limits) -> None:
        """Set what the model decides: the RoPE offset and limit at the present length, and the hash overlap.

        LongRoPE rotates all of a long sequence by other frequencies, whose rows follow the short ones'.
        """
        threshold = limits.long_rope_after
        is_long = 0 < threshold < len(self.tokens)
        self.rope_offset = threshold if is_long else 0
        self.rope_limit = threshold if threshold and not is_long else sys.maxsize
        self.hash_overlap = int(limits.hashes_next_token)
        self._hashes = []

    def hashable_pages(self, page_size: int) -> int:
        """Return the number of leading pages for which every token that the hash covers is known."""
        return (len(self.tokens) - self.hash_overlap) // page_size

    def page_hashes(self, count: int, page_size: int) -> list[bytes]:
        """The prefix hashes (vLLM's block hashes) of at least the first `count` pages.

        The hashes are chained, so each covers the request's cache salt and every token up to its page's end.
        """
        if len(self._hashes) < count:
            shared = self.prompt.hashes[self.rope_offset]
            in_prompt = (self.request.prompt_len - self.hash_overlap) // page_size
            self._hash_pages(shared, min(count, in_prompt), page_size)
            self._hashes += shared[len(self._hashes) :]
            self._hash_pages(self._hashes, count, page_size)
        return self._hashes

    def extras(self, drafts: list[int], position: int) -> RowExtras:
        """The mask, logit edits and logprob settings for sampling the token at `position`, after `drafts`."""
        params = self.request.params
        extras = RowExtras(top_logprobs=params.logprobs)
        if params.processed_logprobs and params.logprobs is not None:
            extras.processed_with = params
        extras.allowed = self.request.allowed_tokens
        if self.has_grammar:
            extras.allowed = self._within_allowed_tokens(self.masks[len(drafts)])
        if self._has_edits:
            self._editor = self._editor or LogitEditor(self.request, self.prompt.bias, self.tokens)
            extras.edits = self._editor.edits(self.tokens, drafts, position)
        return extras

    def may_write(self, token: int) -> bool:
        """Whether allowed_token_ids permits this token.

        A stop token is always permitted, so that the text can end where a grammar allows none of those ids.
        """
        allowed = self.request.allowed_tokens
        return allowed is None or _has_bit(allowed, token) or token in self.request.stop_ids

    def _within_allowed_tokens(self, grammar_mask: bytes) -> bytes:
        """The tokens that both the grammar and allowed_token_ids allow.

        If there are none, the text ends where the grammar lets it. Otherwise the grammar's own mask stands,
        since a row needs some token, and `may_write` then turns that token down.
        """
        allowed = self.request.allowed_tokens
        if allowed is None:
            return grammar_mask
        both = np.frombuffer(allowed, np.uint8) & np.frombuffer(grammar_mask, np.uint8, len(allowed))
        if not both.any():
            for token in self.request.stop_ids:
                if _has_bit(grammar_mask[: len(both)], token):
                    both[token // 8] |= 1 << token % 8
        return both.tobytes() if both.any() else grammar_mask

    def _hash_pages(self, hashes: list[bytes], count: int, page_size: int) -> None:
        """Extend `hashes` to `count` pages. Each is a hash of its parent's hash and the page's contents."""
        for page in range(len(hashes), count):
            before = hashes[-1] if hashes else self._root_hash()
            start = page * page_size
            digest = blake2b(before, digest_size=HASH_BYTES)
            end = start + page_size + self.hash_overlap
            digest.update(self.tokens[start:end])
            if self.prompt.spans:
                for span in self.prompt.spans_in(start, end):
                    digest.update(struct.pack("qq", span.offset, span.length) + span.content_hash)
            hashes.append(digest.digest())

    def _root_hash(self) -> bytes:
        """The parent hash of the first page.

        Keys are cached after RoPE, so sequences with different RoPE offsets must share no page.
        """
        return blake2b(self.request.cache_salt, person=self.rope_offset.to_bytes(8)).digest()
