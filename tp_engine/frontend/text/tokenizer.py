"""A model's tokenizer, which needs only the `tokenizers` library and not transformers."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import tokenizers

from tp_engine.checkpoints.tokenizers.files import DUMMY_PREFIX, TEMPLATES, tokenizer_files
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError
from tp_engine.frontend.text.windows import windows_of

BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's fallback for a character that it lacks.
REPLACEMENT_CHARACTER = "\ufffd"
SPACES = (" ", "\u2581")  # SentencePiece writes a space as U+2581.
LONG_TEXT = 10_000  # Characters.


class SpecialTokens(NamedTuple):
    """The special tokens that go before a text, between the two texts of a pair, and after the last."""

    before: list[int]
    between: list[int]
    after: list[int]
    between_in_first: int  # How many of `between` have the first text's token type.


class Tokenizer:
    """Converts text to token ids and back.

    Decoding goes through each token's bytes, so streamed and whole decoding give the same text.
    """

    def __init__(self, files: Mapping[str, str]) -> None:
        self._json = files["tokenizer.json"]
        self._backend = tokenizers.Tokenizer.from_str(self._json)
        self._backend.no_truncation()
        self._backend.no_padding()
        is_byte_level = "ByteLevel" in repr(self._backend.decoder)
        self._alphabet = _byte_level_alphabet() if is_byte_level else {}

        settings = json.loads(files.get("tokenizer_config.json", "{}"))
        self.named_tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
        self._has_dummy_prefix = settings.get(DUMMY_PREFIX, False)
        self.chat_templates = {use: files[name] for use, name in TEMPLATES.items() if name in files}
        self.has_chat_template = "default" in self.chat_templates

        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: id for id, token in added.items()}
        self._added_texts = {id: text for text, id in self.added_tokens.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.vocab_size: int = max(self._backend.get_vocab_size(False), max(added, default=-1) + 1)

        self.piece_bytes = cache(self._piece_bytes)
        self.piece = cache(self._piece)  # So that a million logprobs share their tokens' texts.
        self.whole_piece = cache(self._whole_piece)

    @property
    def eos_token_id(self) -> int | None:
        name = self.named_tokens.get("eos_token")
        return self.token_id(name) if isinstance(name, str) else None

    @cached_property
    def special_names(self) -> re.Pattern[str]:
        """Matches the name of any special token."""
        longest_first = sorted((self._added_texts[id] for id in self.special_ids), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def token_id(self, name: str) -> int | None:
        """The id of the token that the vocabulary calls `name`, such as <|im_end|>."""
        id: int | None = self._backend.token_to_id(name)
        return id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(chain.from_iterable(self.encode_in_runs(text, add_special_tokens)))

    def encode_in_runs(self, text: str, add_special_tokens: bool = True) -> Iterator[list[int]]:
        """Yield the ids of `encode` in chunks, using memory that does not grow with the text."""
        _check_unicode(text, "prompt")

        def encode(part: str) -> tokenizers.Encoding:
            if len(part) < LONG_TEXT:
                return self._backend.encode(part, add_special_tokens=add_special_tokens)
            # The batch call lets other threads run meanwhile.
            return self._backend.encode_batch_fast([part], add_special_tokens=add_special_tokens)[0]

        for window in windows_of(self._missing_prefix(text) + text, encode):
            yield window.encoding.ids[window.kept]

    def encode_batch(self, texts: list[str], field: str) -> list[list[int]]:
        """Encode short texts in parallel, with no special tokens added. `field` is their name in an error."""
        for text in texts:
            _check_unicode(text, field)
        texts = [self._missing_prefix(text) + text for text in texts]
        if len(texts) == 1 and len(texts[0]) < LONG_TEXT:  # Waking the library's threads would take longer.
            return [self._backend.encode(texts[0], add_special_tokens=False).ids]
        return [it.ids for it in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def special_tokens_around(self, is_pair: bool) -> SpecialTokens:
        """Find the special tokens that the tokenizer adds to a text, or to a pair of texts."""
        size = len(self._backend.encode("a", add_special_tokens=False))
        sample = self._backend.encode("a", "a" if is_pair else None)
        own = [place for place, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        between = slice(own[0] + size, own[-size]) if is_pair else slice(0)
        ids = sample.ids
        return SpecialTokens(
            ids[: own[0]], ids[between], ids[own[-1] + 1 :], sample.type_ids[between].count(0)
        )

    def text_offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """For each token of `encode(text)`, the index in `text` at which it starts."""
        prefix = self._missing_prefix(text)

        def encode(part: str) -> tokenizers.Encoding:
            return self._backend.encode_batch([part], add_special_tokens=add_special_tokens)[0]

        spans = (
            (window.start + start, window.start + end) if end else (0, 0)  # An added special token has none.
            for window in windows_of(prefix + text, encode)
            for start, end in window.encoding.offsets[window.kept]
        )
        starts = []
        covered = 0
        for start, end in spans:
            # Tokens that split a character all start at it. Other spans may leave out their spaces.
            shares_a_character = start < covered <= end
            starts.append(max(0, (start if shares_a_character else covered) - len(prefix)))
            covered = max(covered, end)
        return starts

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        shown = filter(self.is_text, ids) if skip_special_tokens else ids
        pieces = (self.text_bytes(id, first=index == 0) for index, id in enumerate(shown))
        return b"".join(pieces).decode(errors="replace")

    def _piece(self, id: int) -> str:
        return self.piece_bytes(id).decode(errors="replace")

    def is_text(self, id: int) -> bool:
        """False for special tokens, and for the ids that only pad a model's vocabulary."""
        return 0 <= id < self.vocab_size and id not in self.special_ids

    def text_bytes(self, id: int, first: bool) -> bytes:
        """Return a token's bytes in a text. SentencePiece drops the `first` one's leading space."""
        return self._spell(id, after="") if first else self.piece_bytes(id)

    def to_json(self) -> str:
        """Return the tokenizer.json for llguidance.

        llguidance decodes added tokens through the byte-level alphabet, so those it would misread are
        respelled.
        """
        misread = {id for text, id in self.added_tokens.items() if self._looks_byte_level(text)}
        misread -= self.special_ids
        if not misread:
            return self._json
        letters = {byte: letter for letter, byte in self._alphabet.items()}
        description = json.loads(self._json)
        for token in description["added_tokens"]:
            if token["id"] in misread:
                token["content"] = "".join(letters[byte] for byte in token["content"].encode())
            # Without this, ids shift when the vocabulary already has the new spelling.
            description["model"]["vocab"].setdefault(token["content"], token["id"])
        return json.dumps(description)

    def _looks_byte_level(self, text: str) -> bool:
        return not text.isascii() and all(letter in self._alphabet for letter in text)

    def _piece_bytes(self, id: int) -> bytes:
        """Return the bytes of any token, special or not, as it reads in the middle of a text."""
        return self._spell(id, after="a")

    def _whole_piece(self, id: int) -> str | None:
        """Return how a token reads within a text, or None if it is special or may split a character."""
        if not self.is_text(id):
            return None
        piece = self.piece(id)
        return None if REPLACEMENT_CHARACTER in piece else piece

    def _missing_prefix(self, text: str) -> str:
        """SentencePiece puts a space before every text, and `tokenizers` only before one that has none."""
        return " " if self._has_dummy_prefix and text.startswith(SPACES) else ""

    def _spell(self, id: int, after: str) -> bytes:
        """Return the bytes that a token decodes to when it follows the token `after`."""
        token = self._backend.id_to_token(id) if 0 <= id < self.vocab_size else None
        if token is None:
            return b""
        if self._alphabet and id in self._added_texts:  # It is plain text, not in the byte-level alphabet.
            return self._added_texts[id].encode()
        tokens = [after, token] if after else [token]
        decoder = self._backend.decoder
        decoded: str = decoder.decode(tokens) if decoder else " ".join(tokens)
        text = decoded[len(after) :]
        if REPLACEMENT_CHARACTER in text:  # A token that holds part of a character has no text of its own.
            if byte_token := BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(byte_token[1])
            if all(letter in self._alphabet for letter in token):
                return bytes(self._alphabet[letter] for letter in token)
        return text.encode()


def load_tokenizer(spec: ModelSpec) -> Tokenizer | None:
    """Load a model's tokenizer. Returns None if it has none, since it can still serve token ids."""
    files = tokenizer_files(spec)
    if "tokenizer.json" not in files:
        return None
    try:
        return _from_files(tuple(files.items()))
    except Exception as error:  # The `tokenizers` library raises plain Exceptions.
        raise InputError(f"The tokenizer in {spec.path} is damaged ({error}). Restore its files.") from error


@lru_cache(maxsize=2)  # A model's and its draft model's, which a start asks for more than once.
def _from_files(files: tuple[tuple[str, str], ...]) -> Tokenizer:
    return Tokenizer(dict(files))


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others, in order, as U+0100 and up."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    invisible_bytes = (byte for byte in range(256) if chr(byte) not in letters)
    return {letter: ord(letter) if ord(letter) < 256 else next(invisible_bytes) for letter in letters}


def _check_unicode(text: str, field: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"{field} must be a string, not {text!r:.60}.", field)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise InputError(
            f"{field} is not valid Unicode: {half!a} is half of a surrogate pair.", field
        ) from error
