"""Builds a GGUF model's tokenizer.

The header holds the vocabulary, but only names the pre-tokenizer, so the known pre-tokenizers' patterns are
listed here.
"""

import json
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tp_engine.checkpoints.cache import cached
from tp_engine.checkpoints.gguf.container import GgufModel, Strings
from tp_engine.checkpoints.gguf.header import Header
from tp_engine.errors import InputError

PREFIX = "tokenizer.ggml."
SPACE = "\u2581"  # SentencePiece's.
NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
TEMPLATE_KEYS = {"default": "chat_template", "tool_use": "chat_template.tool_use"}
# A header names one or two of a model's end-of-text ids. As in llama.cpp, the others are known by name, even
# where a converter has typed them as normal text.
END_NAMES = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "[e~[", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>"),
    # A code model that fills in the middle of a file has finished when it pads, or begins another file.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>"),
)
END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# The patterns that the models' own tokenizers split text by.
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CJK = "[\u4e00-\u9fa5\u3040-\u30ff]+"
DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
)


def _by_letters(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{CONTRACTION}|{LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


def _by_case(ending: str, digits: int) -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


class Splitting(NamedTuple):
    """The pre-tokenizer that a value of tokenizer.ggml.pre names."""

    patterns: tuple[str, ...]  # Each splits the pieces of the one before.
    keeps_known_words: bool = False  # A piece that is in the vocabulary is one token, whatever the merges.
    adds_bos: bool = False  # The default, if the header does not say.
    composes: bool = False  # Text is first normalized to NFC.


SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 olmo": Splitting((GPT2,)),
        "smollm refact starcoder": Splitting((r"\p{N}", GPT2)),
        "llama-bpe llama3 llama-v3": Splitting((_by_letters(3),), keeps_known_words=True, adds_bos=True),
        "smaug-bpe glm4": Splitting((_by_letters(3),), keeps_known_words=True),
        "dbrx chatglm-bpe": Splitting((_by_letters(3),)),
        "qwen2 deepseek-r1-qwen": Splitting((_by_letters(1),), composes=True),
        "qwen35": Splitting((_by_letters(1, r"\p{L}\p{M}"),), composes=True),
        "tekken pixtral": Splitting((_by_case("", 1),), keeps_known_words=True, adds_bos=True),
        "gpt-4o": Splitting((_by_case(f"{CONTRACTION}?", 3),), keeps_known_words=True),
        "minimax-m2": Splitting((_by_case(f"{CONTRACTION}?", 3),), composes=True),
        "deepseek-v3": Splitting((r"\p{N}{1,3}", CJK, DEEPSEEK_WORDS)),
    }.items()
    for name in names.split()
}


class TokenType(IntEnum):
    """The values of tokenizer.ggml.token_type."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def has_vocabulary(file: GgufModel) -> bool:
    return Header(file, PREFIX).get("model", str, "none") not in ("none", "no_vocab")


def end_of_text_ids(file: GgufModel) -> list[int]:
    header = Header(file, PREFIX)
    ids = [header.optional(f"{kind}_token_id", int) for kind in END_KEYS]
    if has_vocabulary(file):
        by_name = header.strings("tokens").indices_of(END_NAMES)
        if "<|return|>" in by_name:  # In gpt-oss, <|end|> closes a message in the middle of a turn.
            by_name.pop("<|end|>", None)
        ids += sorted(by_name.values())
    return [id for id in dict.fromkeys(ids) if id is not None]


def chat_templates(file: GgufModel) -> dict[str, str]:
    header = Header(file, "tokenizer.")
    return {use: template for use, key in TEMPLATE_KEYS.items() if (template := header.optional(key, str))}


def converted_tokenizer(file: GgufModel) -> dict[str, str]:
    """Return the contents of the equivalent tokenizer.json and tokenizer_config.json."""
    inputs = [repr(file.metadata.get("general.architecture")).encode()]
    for key, value in file.metadata.items():
        if key.startswith(PREFIX):
            inputs += [key.encode(), _as_bytes(value)]
    return cached(inputs, [Path(__file__)], lambda: _convert(file))


def _as_bytes(value: object) -> bytes:
    if isinstance(value, Strings):
        return bytes(value.raw)
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()


def _token_types(header: Header, count: int) -> list[int]:
    if not header.has("token_type"):
        return [TokenType.NORMAL] * count
    return list(header.numbers("token_type", count).tolist())


def _convert(file: GgufModel) -> dict[str, str]:
    header = Header(file, PREFIX)
    tokens = list(header.strings("tokens"))
    types = _token_types(header, len(tokens))
    for id in header.strings("tokens").indices_of(END_NAMES).values():
        if types[id] == TokenType.NORMAL:
            types[id] = TokenType.CONTROL
    ids = {name: header.optional(f"{key}_token_id", int) for name, key in NAMED_TOKENS.items()}
    named = {name: tokens[id] for name, id in ids.items() if id is not None and 0 <= id < len(tokens)}
    vocabulary = _vocabulary(tokens, types)

    kind = header.get("model", str)
    try:
        if kind == "gpt2":
            splitting = _splitting(header)
            tokenizer = _byte_level(header, vocabulary, splitting)
            adds_bos = splitting.adds_bos
        elif kind in ("llama", "gemma4"):
            tokenizer = _sentencepiece(header, vocabulary, len(tokens), named.get("unk_token"))
            adds_bos = True
        else:
            raise InputError(f"Its tokenizer is of the kind {kind!r:.60}, and not gpt2, llama or gemma4.")
        strips_spaces = kind == "llama" and Header(file, "general.").get("architecture", str) == "phi3"
        tokenizer.add_tokens(_added_tokens(vocabulary, types, strips_spaces))
        # Gemma 4 needs its BOS, though early conversions say otherwise. llama.cpp overrides them too.
        adds_bos = kind == "gemma4" or header.get("add_bos_token", bool, adds_bos)
        _mark_ends(tokenizer, header, named, adds_bos)
    except InputError:
        raise
    except Exception as error:  # The `tokenizers` library raises plain Exceptions.
        raise InputError(f"Its tokenizer is damaged ({error!s:.160}).") from error
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **named}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings, indent=1)}


def _vocabulary(tokens: list[str], types: list[int]) -> dict[str, int]:
    """Map tokens to ids, leaving out the unused padding at the end. A repeated token keeps its first id."""
    count = len(tokens)
    while count and types[count - 1] == TokenType.UNUSED:
        count -= 1
    vocabulary: dict[str, int] = {}
    for id, token in enumerate(tokens[:count]):
        vocabulary[f"[PAD{id}]" if token in vocabulary or not token else token] = id
    return vocabulary


def _added_tokens(vocabulary: dict[str, int], types: list[int], strips_spaces: bool) -> list[AddedToken]:
    """Return the tokens that are matched whole in a text. Most of Phi-3's absorb the spaces after them."""
    added = []
    for token, id in vocabulary.items():
        if types[id] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED):
            is_special = types[id] != TokenType.USER_DEFINED
            rstrip = strips_spaces and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=is_special, normalized=False, rstrip=rstrip))
    return added


def _mark_ends(tokenizer: Tokenizer, header: Header, named: dict[str, str], adds_bos: bool) -> None:
    """Make the tokenizer add a BOS token if `adds_bos`, and an EOS token if the header asks for one."""
    template = ["$A"]
    if adds_bos and "bos_token" in named:
        template.insert(0, "bos_token")
    if header.get("add_eos_token", bool, False) and "eos_token" in named:
        template.append("eos_token")
    marks = [
        {"id": name, "ids": [tokenizer.token_to_id(named[name])], "tokens": [named[name]]}
        for name in template
        if name in named
    ]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=marks)


def _splitting(header: Header) -> Splitting:
    name = header.get("pre", str, "default")
    if name not in SPLITTINGS:
        raise InputError(f"Its tokenizer splits text by a rule that is not known ({PREFIX}pre {name!r:.60}).")
    return SPLITTINGS[name]


def _listed_merges(header: Header) -> list[tuple[str, str]]:
    """Parse the header's BPE merges, each of which is two tokens with a space between them."""
    cuts = ((merge, merge.index(" ", 1)) for merge in header.strings("merges"))
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _known_merges(merges: list[tuple[str, str]], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Drop the merges whose tokens are not in the vocabulary. llama.cpp's converter respells some added
    tokens, and those are matched before any merge anyway.
    """
    return [pair for pair in merges if all(token in vocabulary for token in (*pair, "".join(pair)))]


def _byte_level(header: Header, vocabulary: dict[str, int], splitting: Splitting) -> Tokenizer:
    merges = _known_merges(_listed_merges(header), vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.keeps_known_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(header: Header, vocabulary: dict[str, int], count: int, unknown: str | None) -> Tokenizer:
    if header.get("model", str) == "gemma4":
        merges = _listed_merges(header)
    else:
        # SentencePiece joins whichever neighbours make the token with the best score.
        scores = header.numbers("scores", count).tolist()
        best_first = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        merges = [
            (it[:cut], it[cut:]) for it in best_first for cut in range(1, len(it)) if it[:cut] in vocabulary
        ]
    merges = _known_merges(merges, vocabulary)
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if header.get("add_space_prefix", bool, True):
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer
