"""The forms of a prompt, under vLLM's names. Each is a plain dictionary."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    """Raw text, with no chat template."""

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]  # {"image": an image or a list}, one for each mark.
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """Token ids, which are used as they are."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # Their text, which only comes back on the result.
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class EmbedsPrompt(TypedDict):
    """Embeddings in place of all the tokens, or of some."""

    prompt_embeds: Any  # [tokens, hidden], from NumPy or torch
    # For a prompt that mixes the two: each position's id, and whether it is used in place of the embedding.
    prompt_token_ids: NotRequired[list[int]]
    prompt_is_token_ids: NotRequired[list[bool]]
    cache_salt: NotRequired[str]


# Text, token ids, one of the forms above, or a mapping with `messages` and the other fields of ChatRequest.
PromptType = str | Sequence[int] | Mapping[str, Any]
