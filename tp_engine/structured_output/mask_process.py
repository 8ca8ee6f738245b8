"""The grammar process, which compiles grammars with llguidance and computes token masks for the leader.

llguidance holds the GIL while it loads a vocabulary or consumes a token, and either can take longer than many
steps. That is why this is a process and not a thread. Within it, each grammar has its own thread.
"""

import json
import os
import re
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from tp_engine.processes import become_expendable, cap_memory, data_bytes

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

IDLE_GRAMMARS = 16  # The number of unused grammars that stay compiled.
MAX_ERROR_CHARACTERS = 300
MAX_ITEMS_IN_ROW = 10_000  # Earley items: the rules in progress at one position in the text.
MAX_ITEMS_FOR_MASK = 500_000
MAX_LEXER_FUEL = 600_000  # For one mask.
HEADER_START = "// tp_engine: "
BRACKETED = re.compile("<[!-~]*>")  # Only visible ASCII is spelled alike in added tokens and in pieces.
# The cap on memory, beyond what the vocabulary takes. Each sequence has its own copy of a grammar's tables.
MAX_BYTES = 2**30
MAX_BYTES_PER_SEQUENCE = 8 * 2**20
STACK_BYTES = 16 * 2**20  # For each grammar's thread. The worker that checked the grammar usually had half.
NICENESS = 5  # On a CPU, a slow grammar should not take a core from the model.


class Setup(Struct):
    """The first message to the grammar process, which gives it the vocabulary."""

    tokenizer_json: str
    vocab_size: int  # The model's, which may be more or less than the tokenizer's.
    eos_ids: tuple[int, ...]


class Open(Struct, tag=True):
    """Tells the grammar process to start matching these sequences against a grammar."""

    grammar: str
    ids: list[int]


class Ask(Struct, tag=True):
    """Requests a sequence's next token masks. A sequence has at most one request outstanding."""

    id: int
    tokens: list[int]  # The tokens committed since the last Ask.
    drafts: list[int]


class Close(Struct, tag=True):
    """Tells the grammar process that a sequence has ended."""

    id: int


class Answer(Struct):
    """The reply to one `Ask`. Replies are sent as they become ready, so they may be out of order."""

    id: int
    # The masks for the next token and after each accepted draft token. Empty if the text is complete.
    masks: list[bytes]
    error: str | None = None
    seconds: float = 0.0  # The time since the Ask arrived.


class ReasoningBudget(Struct, frozen=True):
    """A thinking_token_budget, which the grammar enforces because only it knows where reasoning ends.

    The rules allow `end_token` within the reasoning, and force the closing mark after it. The model never
    samples that token. It is fed to the matcher once the reasoning has `tokens` tokens.
    """

    tokens: int
    end_token: int  # The id after the tokenizer's last.


class Header(Struct, frozen=True, omit_defaults=True):
    """Settings for matching a grammar that its rules cannot express, kept in a comment on its first line."""

    # Special tokens that are shown in the reply, such as the marks of a call. The grammar reads their text.
    text_tokens: tuple[int, ...] = ()
    budget: ReasoningBudget | None = None
    # The rules are only there for the budget. Wherever they would let the text end, any token may come.
    only_counts: bool = False

    def added_to(self, grammar: str) -> str:
        return f"{HEADER_START}{msgspec.json.encode(self).decode()}\n{grammar}"

    @classmethod
    def of(cls, grammar: str) -> "Header":
        if not grammar.startswith(HEADER_START):
            return cls()
        return msgspec.json.decode(grammar.removeprefix(HEADER_START).partition("\n")[0], type=cls)


def short_error(error: str) -> str:
    """Shorten an error from llguidance for the user.

    llguidance's errors may quote the whole grammar.
    """
    text = " ".join(error.removesuffix("<non-verbose/>").split())
    if text == "NoExtensionBias":
        return "no text can match it"
    return text if len(text) <= MAX_ERROR_CHARACTERS else text[:MAX_ERROR_CHARACTERS] + "..."


def parser_limits() -> "LLParserLimits":
    """llguidance's limits, with room for thousands of tools and for long strings with bounds."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=MAX_ITEMS_IN_ROW,
        step_max_items=MAX_ITEMS_FOR_MASK,
        step_lexer_fuel=MAX_LEXER_FUEL,
        verbose_errors=False,
    )


class Vocabularies:
    """Compiles grammars against one of two views of the vocabulary.

    llguidance treats any added token in angle brackets, such as <think>, as a special token that no text can
    match. By default such a token is text here. The other view is for grammars that name it as a special
    token.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._as_text = make_vocabulary(setup)

    def compile(self, grammar: str) -> "Matcher":
        from llguidance import LLMatcher

        limits = parser_limits()
        vocabulary = self._as_text
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        if "unknown special token" in matcher.get_error():
            with self._lock:
                vocabulary = self._as_special
            matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        header = Header.of(grammar)
        spellings = {
            token: vocabulary.greedy_tokenize(vocabulary.decode_str([token]))
            for token in header.text_tokens
            if vocabulary.is_special_token(token)
        }
        for token in spellings.keys() & self._setup.eos_ids:
            spellings[token].append(token)  # It also ends the text, so nothing may be left to write.
        return Matcher(matcher, vocabulary, header, spellings)

    @cached_property
    def _as_special(self) -> "LLTokenizer":
        return make_vocabulary(self._setup, added_as_text=False)


def make_vocabulary(setup: Setup, added_as_text: bool = True) -> "LLTokenizer":
    """Load the tokenizer for llguidance. With `added_as_text`, added tokens such as <think> match text."""
    from llguidance import LLTokenizer

    description = json.loads(setup.tokenizer_json)
    pieces = description["model"]["vocab"]  # A map to ids, or for Unigram a list.
    added = description["added_tokens"]
    # A mask may have more bits than the model has rows. The sampler reads only the first.
    # The id after the tokenizer's last serves as `ReasoningBudget.end_token`.
    size = max(setup.vocab_size, len(pieces) + 1, *(token["id"] + 2 for token in added))
    if added_as_text and isinstance(pieces, dict):
        description["added_tokens"] = []
        for token in added:
            pieces.setdefault(token["content"], token["id"])  # Or the ids of the added tokens would shift.
            is_text = not token["special"] and token["id"] not in setup.eos_ids
            if not (is_text and BRACKETED.fullmatch(token["content"])):
                description["added_tokens"].append(token)
    return LLTokenizer(json.dumps(description), n_vocab=size, eos_token=list(setup.eos_ids) or None)


@dataclass
class Matcher:
    """One sequence's grammar state: llguidance's matcher, extended with what the `Header` asks for."""

    inner: "LLMatcher"
    vocabulary: "LLTokenizer"
    header: Header
    spellings: dict[int, list[int]]  # For each of the header's special tokens, its text in ordinary ones.
    reasoning_tokens: int = 0

    def copy(self) -> "Matcher":
        return replace(self, inner=self.inner.deep_copy())

    def consume(self, token: int) -> bool:
        """Advance by a token, and return whether the grammar allows it."""
        self._end_reasoning_if_due()  # After a restart, tokens come with no mask between them.
        if self.reasoning_tokens or self._is_in_reasoning():
            self.reasoning_tokens += 1
        if self._allows_any_token():
            return self.inner.consume_tokens(self._as_free_text(token))
        if token in self.spellings and not self._allows([token]):
            return self.inner.consume_tokens(self.spellings[token])
        return self.inner.consume_token(token)

    def mask(self) -> bytes:
        """Return the bitmask of the tokens that may come next."""
        self._end_reasoning_if_due()
        mask = self.inner.compute_bitmask()
        if self._allows_any_token():
            return b"\xff" * len(mask)
        allowed = [token for token, spelling in self.spellings.items() if self._allows(spelling)]
        budget = self.header.budget
        if not allowed and budget is None:
            return mask
        bits = bytearray(mask)
        for token in allowed:
            bits[token // 8] |= 1 << token % 8
        if budget is not None:
            bits[budget.end_token // 8] &= ~(1 << budget.end_token % 8)
        return bytes(bits)

    def _end_reasoning_if_due(self) -> None:
        """Force the reasoning to close if its budget is spent.

        The grammar does not allow that within a character or a tool call, so it then happens afterwards.
        """
        budget = self.header.budget
        if budget is not None and self.reasoning_tokens >= budget.tokens and self._is_in_reasoning():
            self.inner.consume_token(budget.end_token)

    def _is_in_reasoning(self) -> bool:
        return self.header.budget is not None and self._allows([self.header.budget.end_token])

    def _allows_any_token(self) -> bool:
        return self.header.only_counts and self.inner.is_accepting()

    def _as_free_text(self, token: int) -> list[int]:
        """Return stand-in tokens that free text accepts. Only the marks matter, and they are ASCII."""
        if self.vocabulary.is_special_token(token) and token not in self.spellings:
            return []
        text = self.vocabulary.decode_str([token]).encode("ascii", "replace").decode()
        return self.vocabulary.greedy_tokenize(text)

    def _allows(self, tokens: list[int]) -> bool:
        return self.inner.validate_tokens(tokens) == len(tokens)


class Grammar:
    """One grammar, compiled once, and the state of each sequence that follows it."""

    def __init__(self, text: str, vocabularies: Vocabularies) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.users = 0
        self._compiled = self.thread.submit(vocabularies.compile, text)
        self._matchers: dict[int, Matcher] = {}

    def answer(self, ask: Ask) -> Answer:
        """Advance a sequence's matcher, and compute its next mask and one after each draft token."""
        if ask.id not in self._matchers:
            self._matchers[ask.id] = self._compiled.result().copy()
        matcher = self._matchers[ask.id]
        for token in ask.tokens:  # One at a time, so that other grammars get their turns.
            matcher.consume(token)
        is_complete = bool(ask.tokens) and matcher.inner.is_stopped()
        masks = [] if is_complete else [matcher.mask()]
        if matcher.inner.is_error():
            return Answer(ask.id, [], short_error(matcher.inner.get_error()))
        if masks and ask.drafts:
            masks += _masks_after(ask.drafts, matcher.copy())
        return Answer(ask.id, masks)

    def forget(self, id: int) -> None:
        self._matchers.pop(id, None)


def _masks_after(drafts: list[int], matcher: Matcher) -> list[bytes]:
    """Return the mask after each draft token that the grammar accepts.

    A draft token that would complete the text is left out, since no token is sampled after it.
    """
    masks = []
    for draft in drafts:
        if not matcher.consume(draft) or matcher.inner.is_stopped():
            break
        mask = matcher.mask()
        if matcher.inner.is_error():
            break
        masks.append(mask)
    return masks


class GrammarServer:
    """Reads the leader's messages, and hands each to its grammar's thread."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._vocabularies = Vocabularies(msgspec.msgpack.decode(connection.recv_bytes(), type=Setup))
        self._grammars: dict[str, Grammar] = {}  # By text, least recently opened first.
        self._grammar_of: dict[int, Grammar] = {}  # By sequence.
        self._base_bytes = 2 * data_bytes()  # A grammar may call for the second vocabulary.
        self._cap_bytes = 0

    def run(self) -> None:
        decoder = msgspec.msgpack.Decoder(list[Open | Ask | Close])
        while True:
            for message in decoder.decode(self._connection.recv_bytes()):
                match message:
                    case Open(text, ids):
                        self._open(text, ids)
                    case Ask(id):
                        self._grammar_of[id].thread.submit(self._answer, message, time.perf_counter())
                    case Close(id):
                        grammar = self._grammar_of.pop(id)
                        grammar.users -= 1
                        grammar.thread.submit(grammar.forget, id)

    def _open(self, text: str, ids: list[int]) -> None:
        self._raise_cap(len(self._grammars) + 1, len(self._grammar_of) + len(ids))
        grammar = self._grammars.pop(text, None) or Grammar(text, self._vocabularies)
        grammar.users += len(ids)
        self._grammars[text] = grammar
        self._grammar_of.update(dict.fromkeys(ids, grammar))
        idle = [text for text, grammar in self._grammars.items() if not grammar.users]
        for unused in idle[:-IDLE_GRAMMARS]:
            self._grammars.pop(unused).thread.shutdown(wait=False)

    def _raise_cap(self, grammars: int, sequences: int) -> None:
        """Raise the memory limit to suit so many grammars and sequences.

        The limit never falls, since the allocator may keep what has been freed.
        """
        allowed = self._base_bytes + MAX_BYTES + grammars * STACK_BYTES + sequences * MAX_BYTES_PER_SEQUENCE
        self._cap_bytes = max(self._cap_bytes, allowed)
        cap_memory(self._cap_bytes)

    def _answer(self, ask: Ask, asked_at: float) -> None:
        grammar = self._grammar_of.get(ask.id)  # None if its request has ended meanwhile.
        try:
            answer = grammar.answer(ask) if grammar else Answer(ask.id, [])
        except MemoryError:  # Another grammar may have taken the memory. The leader finds out which.
            os.abort()
        except BaseException as error:  # A panic in Rust is no Exception.
            answer = Answer(ask.id, [], short_error(repr(error)))
        answer.seconds = time.perf_counter() - asked_at
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(answer))


def main() -> None:
    """Serve until the leader closes the socket, and then exit without waiting for the threads."""
    threading.stack_size(STACK_BYTES)
    try:
        GrammarServer(Connection(become_expendable(NICENESS).detach())).run()
    except (EOFError, OSError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
