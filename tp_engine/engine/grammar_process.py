"""The process in which the leader's grammars are compiled and followed, on llguidance.

llguidance holds Python's global lock while it reads a vocabulary or takes a token, and either can outlast
many steps. So this is a process and not a thread. In here each grammar has a thread of its own.
"""

import json
import os
import re
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from tp_engine.processes import become_expendable, cap_memory, data_bytes

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

IDLE_GRAMMARS = 16  # This many that no request uses stay compiled.
MAX_ERROR_CHARACTERS = 300
BRACKETED = re.compile("<[!-~]*>")  # Only visible ASCII is spelled alike in added tokens and in pieces.
# The cap on memory, beyond what the vocabulary takes. Each sequence has its own copy of a grammar's tables.
MAX_BYTES = 2**30
MAX_BYTES_PER_SEQUENCE = 8 * 2**20
STACK_BYTES = 16 * 2**20  # For each grammar's thread. The worker that checked the grammar usually had half.
NICENESS = 5  # On a CPU, a slow grammar should not take a core from the model.


class Setup(Struct):
    """The first message."""

    tokenizer_json: str
    vocab_size: int  # The model's, which may be more or less than the tokenizer's.
    eos_ids: tuple[int, ...]


class Open(Struct, tag=True):
    """Begin to follow a grammar for these sequences."""

    grammar: str
    ids: list[int]


class Ask(Struct, tag=True):
    """Asks for a sequence's next masks. It has at most one question open."""

    id: int
    tokens: list[int]  # The output since the last question.
    drafts: list[int]


class Close(Struct, tag=True):
    """The sequence has ended."""

    id: int


class Answer(Struct):
    """Every question gets one answer. They come in the order that they are ready."""

    id: int
    # What may come next, and after each draft that the grammar accepts. Empty if the text is over.
    masks: list[bytes]
    error: str | None = None
    seconds: float = 0.0  # From the question's arrival.


def short_error(error: str) -> str:
    """llguidance's errors may quote the whole grammar."""
    text = " ".join(error.removesuffix("<non-verbose/>").split())
    if text == "NoExtensionBias":
        return "no text can match it"
    return text if len(text) <= MAX_ERROR_CHARACTERS else text[:MAX_ERROR_CHARACTERS] + "..."


class Vocabularies:
    """llguidance takes any added token in angle brackets, such as <think>, for a special one, which no text
    can hold. Here such a token is text, except for a grammar that names it as a special token."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._as_text = make_vocabulary(setup)

    def compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._as_text, grammar, log_level=0, limits=limits)
        if "unknown special token" not in matcher.get_error():
            return matcher
        with self._lock:
            vocabulary = self._as_special
        return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)

    @cached_property
    def _as_special(self) -> "LLTokenizer":
        return make_vocabulary(self._setup, added_as_text=False)


def make_vocabulary(setup: Setup, added_as_text: bool = True) -> "LLTokenizer":
    from llguidance import LLTokenizer

    description = json.loads(setup.tokenizer_json)
    pieces = description["model"]["vocab"]  # A map to ids, or for Unigram a list.
    added = description["added_tokens"]
    # A mask may have more bits than the model has rows. The sampler reads only the first.
    size = max(setup.vocab_size, len(pieces), *(token["id"] + 1 for token in added))
    if added_as_text and isinstance(pieces, dict):
        description["added_tokens"] = []
        for token in added:
            pieces.setdefault(token["content"], token["id"])  # Or the ids of the added tokens would shift.
            is_text = not token["special"] and token["id"] not in setup.eos_ids
            if not (is_text and BRACKETED.fullmatch(token["content"])):
                description["added_tokens"].append(token)
    return LLTokenizer(json.dumps(description), n_vocab=size, eos_token=list(setup.eos_ids) or None)


class Grammar:
    """One grammar, compiled once, and the state of each sequence that follows it."""

    def __init__(self, text: str, vocabularies: Vocabularies) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.users = 0
        self._compiled = self.thread.submit(vocabularies.compile, text)
        self._matchers: dict[int, LLMatcher] = {}

    def answer(self, ask: Ask) -> Answer:
        if ask.id not in self._matchers:
            self._matchers[ask.id] = self._compiled.result().deep_copy()
        matcher = self._matchers[ask.id]
        for token in ask.tokens:  # One at a time, so that other grammars get their turns.
            matcher.consume_token(token)
        is_complete = bool(ask.tokens) and matcher.is_stopped()
        masks = [] if is_complete else [matcher.compute_bitmask()]
        if matcher.is_error():
            return Answer(ask.id, [], short_error(matcher.get_error()))
        if masks and ask.drafts:
            masks += _masks_after(ask.drafts, matcher.deep_copy())
        return Answer(ask.id, masks)

    def forget(self, id: int) -> None:
        self._matchers.pop(id, None)


def _masks_after(drafts: list[int], matcher: "LLMatcher") -> list[bytes]:
    """A draft that would complete the text is left out, since no token is sampled after it."""
    masks = []
    for draft in drafts:
        if not matcher.consume_token(draft) or matcher.is_stopped():
            break
        mask = matcher.compute_bitmask()
        if matcher.is_error():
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
        """The cap never falls, since the allocator may keep what has been freed."""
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
