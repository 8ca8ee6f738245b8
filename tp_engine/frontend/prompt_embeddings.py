"""Validates `prompt_embeds`, and cuts them into the spans that a request carries."""

from hashlib import blake2b
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tp_engine.errors import InputError
from tp_engine.messages import Span


class PromptEmbeddings(NamedTuple):
    """The input embeddings that a user gave for a prompt, and the positions that use them."""

    rows: NDArray[np.float32]  # [tokens, hidden]
    is_used: NDArray[np.bool_]  # [tokens]. The other positions use their token ids.

    @classmethod
    def read(cls, value: Any, hidden_size: int) -> Self:
        """Validate and copy an array or a tensor, all of whose rows are used."""
        problem = InputError(
            f"prompt_embeds must be finite numbers of shape [tokens, {hidden_size}].", "prompt_embeds"
        )
        if hasattr(value, "detach"):  # A tensor, which may be on a GPU or of a type that NumPy lacks.
            value = value.detach().float().cpu().numpy()
        try:
            rows = np.array(value, np.float32)
        except (TypeError, ValueError, OverflowError) as error:
            raise problem from error
        if rows.shape[1:] != (hidden_size,) or not rows.size or not np.isfinite(rows).all():
            raise problem
        return cls(rows, np.ones(len(rows), bool))

    def unless(self, is_token_id: Any) -> Self:
        """Return the embeddings, used only where the user's `prompt_is_token_ids` is false."""
        flags = is_token_id.tolist() if hasattr(is_token_id, "tolist") else is_token_id
        has_length = isinstance(flags, list | tuple) and len(flags) == len(self.rows)
        if not has_length or not all(isinstance(flag, bool | np.bool_) for flag in flags):
            raise InputError(
                f"prompt_is_token_ids must be a list of {len(self.rows)} booleans, one for each position.",
                "prompt_is_token_ids",
            )
        return self._replace(is_used=~np.array(flags, bool))

    def last(self, count: int) -> Self:
        return self._replace(rows=self.rows[-count:], is_used=self.is_used[-count:])

    def spans(self, page_size: int) -> tuple[Span, ...]:
        """Return a span for each run of used rows within a page.

        A span's hash covers all of it, so longer spans would keep two prompts from sharing the pages before
        the point where their embeddings differ.
        """
        changes = np.flatnonzero(np.diff(self.is_used)) + 1
        edges = sorted({*changes.tolist(), *range(0, len(self.rows), page_size), len(self.rows)})
        spans = []
        for start, end in pairwise(edges):
            if self.is_used[start]:
                payload = self.rows[start:end].tobytes()
                spans.append(Span(start, end - start, blake2b(payload, digest_size=20).digest(), payload))
        return tuple(spans)
