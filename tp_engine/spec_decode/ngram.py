"""Prompt lookup: find where a sequence's last few tokens occurred before, and propose what followed them.

It runs on the host, and needs no pass of its own.
"""

from array import array

from tp_engine.config import MAX_DRAFT_TOKENS
from tp_engine.messages import INT32_BYTES

# The most drafts for each length of match. A short match is weak evidence of a long quotation.
DRAFTS_BY_MATCH = {2: 2, 3: 4, 4: 8, 8: MAX_DRAFT_TOKENS}
LONG_MATCH_DRAFTS = DRAFTS_BY_MATCH[4]  # A match that gives this many drafts counts as long.
# The chance that a draft is accepted, before any has been tried.
SHORT_MATCH_PRIOR = 0.5
LONG_MATCH_PRIOR = 0.75


def continuation(tokens: "array[int]", unknown: int = 0) -> list[int]:
    """Guess the tokens that follow `tokens` and then `unknown` others.

    With overlap, the token that the step in flight is sampling is unknown. It is taken to continue the match
    too, so the next drafts can be chosen without waiting for it.
    """
    text = tokens.tobytes()
    start = 0
    length = 0
    for matched, match_limit in DRAFTS_BY_MATCH.items():
        position = _last_earlier_match(text, matched)
        if position is None:
            break
        start = position + matched
        length = unknown + match_limit
    following = tokens[start : start + length].tolist()
    # A match near the end means that the text is looping, so the drafts repeat the loop.
    return (following * length)[unknown:length]


def _last_earlier_match(text: bytes, tokens: int) -> int | None:
    """The position at which the text's last `tokens` tokens occurred before."""
    ending = text[-INT32_BYTES * tokens :]
    search_end = len(text) - 1
    while (offset := text.rfind(ending, 0, search_end)) >= 0:
        if offset % INT32_BYTES == 0:
            return offset // INT32_BYTES
        search_end = offset + len(ending) - 1  # The bytes matched across token edges.
    return None
