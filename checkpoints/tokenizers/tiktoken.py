"""Converts Kimi's tokenizer, which is published as tiktoken ranks and some code, without running the code.

That code splits text by KIMI_PATTERN, and reserves ids for special tokens after the ranks.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from tp_engine.checkpoints.gguf.tokenizer import CONTRACTION, LEAD, SPACES

KIMI_CODE = "tokenization_kimi."
RESERVED_IDS = 256
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = "|".join(
    (
        r"\p{Han}+",
        f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?",
        f"{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        SPACES,
    )
)


def converted_tiktoken(ranks_file: bytes, config_file: bytes) -> dict[str, bytes]:
    """Return a tokenizer.json, and a tokenizer_config.json that refers to no remote code."""
    config = json.loads(config_file)
    if KIMI_CODE not in str(config.pop("auto_map", "")):
        raise ValueError("a tiktoken.model does not say how text is split, and only Kimi's rule is known")
    lines = (line.split() for line in ranks_file.splitlines() if line.strip())
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("the ranks in tiktoken.model have gaps or repeats")
    named = config.pop("added_tokens_decoder", {})
    if min(map(int, named), default=len(ranks)) != len(ranks):
        raise ValueError(f"tiktoken.model has {len(ranks)} ranks, and the special tokens do not follow them")

    tokenizer = tokenizer_of_ranks(ranks, KIMI_PATTERN)
    tokenizer.add_tokens([_reserved(id, named) for id in range(len(ranks), len(ranks) + RESERVED_IDS)])
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


def tokenizer_of_ranks(
    ranks: Mapping[bytes, int], pattern: str, first_tokens: Sequence[str] = ()
) -> Tokenizer:
    """Build the BPE tokenizer that equals tiktoken's, which merges the pair whose token has the lowest rank.

    A token's rank is its id. `first_tokens` take the ids below the lowest rank.
    """
    letters = bytes_to_unicode()
    vocabulary = {"".join(letters[byte] for byte in token): rank for token, rank in ranks.items()}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    vocabulary |= {token: id for id, token in enumerate(first_tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _reserved(id: int, named: Mapping[str, Any]) -> AddedToken:
    entry = named.get(str(id), {"content": f"<|reserved_token_{id}|>"})
    return AddedToken(entry["content"], special=entry.get("special", True), normalized=False)
