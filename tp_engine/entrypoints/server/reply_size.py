"""Holds a reply to its request's budget. A short request can ask for a reply of many gigabytes.

The size is estimated from counts of tokens, so it is known before any of the reply is made.
"""

from typing import NamedTuple

from tp_engine.config import SamplingParams
from tp_engine.entrypoints.server.json_text import json_pieces
from tp_engine.errors import InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.input_processor import Job

BYTES_PER_TOKEN = 8
BYTES_PER_LOGPROB = 96
LARGE_REPLY_BYTES = 2**18  # A larger reply, or part of a stream, is written in pieces.


class ReplySize(NamedTuple):
    """A reply's estimated size in bytes, and its limit."""

    prompts: int  # Each choice counts its prompt, which it may echo and which its sequence holds a copy of.
    per_output_token: int
    limit: int

    @classmethod
    def checked(cls, jobs: list[Job], params: SamplingParams, limit: int) -> "ReplySize":
        """Estimate a reply's size, and raise InputError if it is certain to exceed the limit.

        Otherwise the limit is enforced as the reply grows.
        """
        prompt_tokens = params.n * sum(len(job.prompt_token_ids) for job in jobs)
        requests = [choice.request for job in jobs for choice in job.choices]
        counts = requests[0].params  # Here a count of -1 has become the size of the vocabulary.
        size = cls(prompt_tokens * _token_bytes(counts.prompt_logprobs), _token_bytes(counts.logprobs), limit)
        fewest_tokens = len(requests) * params.min_tokens
        if not (requests[0].stop_ids or params.stop_strings):
            fewest_tokens = sum(request.max_len - request.prompt_len for request in requests)
        size.check(fewest_tokens)
        return size

    def after(self, output_tokens: int) -> int:
        """Estimate the reply's size in bytes once it has this many output tokens."""
        return self.prompts + output_tokens * self.per_output_token

    def check(self, output_tokens: int) -> None:
        check_reply_size(self.after(output_tokens), self.limit)


def json_within(body: object, budget: RequestBudget) -> bytes:
    """Serialize a reply that has no size estimate, enforcing the limit as it is written."""
    text = bytearray()
    for piece in json_pieces(body):
        text += piece.encode()
        check_reply_size(len(text), budget.reply_bytes)
    return bytes(text)


def check_reply_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"The reply would take at least {size:,} bytes, but the limit is {limit:,} (a server's "
            "--max_reply_size). Ask for fewer prompts, choices, tokens or logprobs in one request."
        )


def _token_bytes(top_logprobs: int | None) -> int:
    return BYTES_PER_TOKEN + (0 if top_logprobs is None else (1 + top_logprobs) * BYTES_PER_LOGPROB)
