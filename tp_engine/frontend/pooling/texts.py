"""Turns texts, and pairs of a query and a document, into the token ids that a pooling model reads."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tp_engine.config.pooling import PoolingParams
from tp_engine.declarations.pooling import Pooler
from tp_engine.errors import InputError
from tp_engine.frontend.prompts import TooLong
from tp_engine.frontend.text import Tokenizer
from tp_engine.frontend.text.tokenizer import SpecialTokens

# Only the start of a text is tokenized at first: this many characters for each token that could be kept.
CHARACTERS_PER_TOKEN = 16
CUT_WORD_TOKENS = 128  # The last tokens of such a start may differ from those of the whole text.
TEXTS_AT_ONCE = 256
NO_SPECIAL_TOKENS = SpecialTokens([], [], [], 0)

# The question that Qwen3-Reranker was trained to answer. Without it, its scores are near random.
QWEN_TASK = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
QWEN_AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class Encoded(NamedTuple):
    """One sequence for a pooling model."""

    tokens: list[int]
    pool_from: int = 0  # The first position that is pooled.
    second_segment: int = 0  # The first position of token type 1, or 0 if there is none.


class TextEncoder:
    """Adds a model's prompts and special tokens to texts, and truncates or refuses those that are too long.

    Truncation drops the end of a text and keeps the special tokens, since a model may pool the last of them.
    """

    def __init__(self, pooler: Pooler, tokenizer: Tokenizer) -> None:
        self._pooler = pooler
        self._tokenizer = tokenizer
        self._around_text = tokenizer.special_tokens_around(is_pair=False)

    def texts(self, texts: Sequence[str], params: PoolingParams, context: int, field: str) -> list[Encoded]:
        """Encode single texts. `field` is their name in an error."""
        prompt = self._prompt(params)
        around = self._around_text if params.add_special_tokens else NO_SPECIAL_TOKENS
        pool_from = 0
        if prompt and not self._pooler.includes_prompt:
            pool_from = len(around.before) + len(self._leading_tokens([prompt], context, field)[0])
        texts = [prompt + text for text in texts] if prompt else texts
        sequences = self._between(around, texts, params, context, field)
        return [Encoded(tokens, min(pool_from, max(0, len(tokens) - 1))) for tokens in sequences]

    def pairs(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams, context: int
    ) -> list[Encoded]:
        """Encode each document with its query, or with the only query. The longer of the two is cut first."""
        repeats = len(documents) // len(queries)
        if self._pooler.answer_ids:
            return self._questions(queries, documents, params, context)
        around = self._around_pair if params.add_special_tokens else NO_SPECIAL_TOKENS
        room = _room(around, params, context)
        prompt = self._prompt(params)
        firsts = self._leading_tokens([prompt + query for query in queries], context, "query") * repeats
        encoded = []
        for index, second in enumerate(self._leading_tokens(documents, context, "documents")):
            first = firsts[index]
            if len(first) + len(second) > room:
                _check_may_truncate(params, context, f"The query with document {index}", "documents")
                shorter = min(len(first), len(second), room // 2)
                kept = room - shorter if len(first) > len(second) else shorter
                first, second = first[:kept], second[: room - kept]
            tokens = [*around.before, *first, *around.between, *second, *around.after]
            encoded.append(Encoded(tokens, 0, len(around.before) + len(first) + around.between_in_first))
        return encoded

    def has_prompt(self, name: str) -> bool:
        return name in dict(self._pooler.prompts)

    @cached_property
    def _around_pair(self) -> SpecialTokens:
        return self._tokenizer.special_tokens_around(is_pair=True)

    def _questions(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams, context: int
    ) -> list[Encoded]:
        """Encode pairs as the question that Qwen3-Reranker answers."""
        before, after = self._tokenizer.encode_batch([QWEN_BEFORE, QWEN_AFTER], "query")
        most = CHARACTERS_PER_TOKEN**2 * context  # So that a huge query is not copied for each document.
        task = (self._prompt(params) or QWEN_TASK)[:most]
        encoded: list[Encoded] = []
        for index, document in enumerate(documents):
            query = queries[index % len(queries)][:most]
            text = f"<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}"
            around = SpecialTokens(before, [], after, 0)
            encoded += map(Encoded, self._between(around, [text], params, context, "documents", index))
        return encoded

    def _prompt(self, params: PoolingParams) -> str:
        if params.instruction is not None:
            return params.instruction
        prompts = dict(self._pooler.prompts)
        name = self._pooler.default_prompt if params.prompt_name is None else params.prompt_name
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InputError(f"The model has no prompt named {name!r:.60}. It has {known}.", "prompt_name")
        return "" if name is None else prompts[name]

    def _between(
        self,
        around: SpecialTokens,
        texts: Sequence[str],
        params: PoolingParams,
        context: int,
        field: str,
        first_index: int = 0,
    ) -> list[list[int]]:
        room = _room(around, params, context)
        sequences = []
        for index, tokens in enumerate(self._leading_tokens(texts, context, field), first_index):
            if len(tokens) > room:
                _check_may_truncate(params, context, f"Text {index} of {field}", field)
            sequences.append([*around.before, *tokens[:room], *around.after])
        return sequences

    def _leading_tokens(self, texts: Sequence[str], context: int, field: str) -> list[list[int]]:
        """Return each text's tokens, as far as one more than the context holds. The rest is never read."""
        wanted = context + CUT_WORD_TOKENS
        size = CHARACTERS_PER_TOKEN * wanted
        leading = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            batch = texts[start : start + TEXTS_AT_ONCE]
            for text, tokens in zip(batch, self._encode([text[:size] for text in batch], field), strict=True):
                read = size
                while read < len(text) and len(tokens) < wanted:
                    read *= 4
                    (tokens,) = self._encode([text[:read]], field)
                leading.append(tokens[: context + 1])
        return leading

    def _encode(self, texts: list[str], field: str) -> list[list[int]]:
        return self._tokenizer.encode_batch(
            list(map(str.lower, texts)) if self._pooler.lowercases else texts, field
        )


def cut_token_ids(tokens: list[int], params: PoolingParams, context: int, index: int, field: str) -> Encoded:
    """Fit token ids to the context. They are taken as they are, with no prompt and no special tokens."""
    room = _room(NO_SPECIAL_TOKENS, params, context)
    if len(tokens) > room:
        _check_may_truncate(params, context, f"Item {index} of {field}", field)
    return Encoded(tokens[:room])


def _room(around: SpecialTokens, params: PoolingParams, context: int) -> int:
    """Return how many tokens of text a sequence may have beside its special tokens."""
    limit = context if params.truncate_prompt_tokens in (None, -1) else params.truncate_prompt_tokens
    assert limit is not None
    special = len(around.before) + len(around.between) + len(around.after)
    if not special < limit <= context:
        raise InputError(
            f"truncate_prompt_tokens must be above the model's {special} special tokens, and at most its "
            f"context of {context}. With -1, a text is cut to the context.",
            "truncate_prompt_tokens",
        )
    return limit - special


def _check_may_truncate(params: PoolingParams, context: int, subject: str, field: str) -> None:
    if params.truncate_prompt_tokens is None:
        raise TooLong(
            f"{subject} is too long. This model's maximum context length is {context} tokens. "
            "Split it, or give truncate_prompt_tokens=-1 to drop its end.",
            field,
        )
