"""A cache of structured-output grammars, which builds the missing ones in a worker process."""

import logging
import pickle
import threading
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import NamedTuple

from tp_engine.config import SamplingParams, StructuredOutputsParams
from tp_engine.errors import InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.chat.processor import ChatPrompt
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.grammar_builder import AddedTokens, BuiltGrammar, GrammarSource, build_grammar
from tp_engine.frontend.prompts import PromptReader
from tp_engine.frontend.workers import WorkerFailure, WorkerPool
from tp_engine.packages import require

log = logging.getLogger("tp_engine")
CACHED_GRAMMARS = 64  # An agent sends the same tools with every turn.
MAX_CACHED_TYPES_BYTES = 4 * 2**20  # For one grammar.
BYTES_PER_ARGUMENT = 300
MAX_LOGGED_CHARACTERS = 20_000


class _Refusal(NamedTuple):
    """The message and field of a cached InputError.

    The error itself is not cached, because its traceback would keep the request alive.
    """

    message: str
    field: str | None


@dataclass
class _CacheEntry:
    """A cached grammar or refusal. The lock makes concurrent requests build it only once."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    outcome: BuiltGrammar | _Refusal | None = None


class GrammarCache:
    """A thread-safe LRU cache of the grammars for one tokenizer.

    The frontend only pickles and hashes a grammar's source. All costly work happens in a worker.
    """

    def __init__(self, reader: PromptReader, workers: WorkerPool) -> None:
        self._reader = reader
        self._workers = workers
        self._entry_for = lru_cache(CACHED_GRAMMARS)(lambda _digest: _CacheEntry())

    def get(
        self, params: SamplingParams, chat: ChatPrompt | None, budget: RequestBudget
    ) -> BuiltGrammar | None:
        """Return the validated grammar that constrains a request's output, or None if it needs none."""
        source = _source_of(params, chat)
        if source is None:
            return None
        try:
            pickled = pickle.dumps(source)
        except RecursionError as error:
            raise InputError(f"{source.blamed_field} is nested too deeply.", source.blamed_field) from error
        entry = self._entry_for(blake2b(pickled).digest())
        outcome = entry.outcome
        if outcome is None:
            with budget.while_waiting(), budget.holding(entry.lock):
                outcome = entry.outcome or self._build(source, pickled, budget)
                entry.outcome = outcome if _is_worth_keeping(outcome) else None
        if isinstance(outcome, _Refusal):
            raise InputError(*outcome)
        return outcome

    def _build(self, source: GrammarSource, pickled: bytes, budget: RequestBudget) -> BuiltGrammar | _Refusal:
        self._reader.tokenizer(source.field)
        require(source.field, "llguidance")
        seconds = budget.grammar_cpu_seconds
        try:
            built = self._workers.run(
                build_grammar, pickled, self._added_tokens, budget=budget, cpu_seconds=seconds
            )
        except InputError as error:
            return _Refusal(str(error), error.field)
        except WorkerFailure as failure:
            refusal = _Refusal(f"{source.blamed_field} cannot be used: it {failure}.", source.blamed_field)
            log.warning("refused a request: %s", refusal.message)
            return refusal
        if built.omissions:
            log.warning("%s", " ".join(built.omissions)[:MAX_LOGGED_CHARACTERS])
        return built

    @cached_property
    def _added_tokens(self) -> bytes:
        tokenizer = self._reader.tokenizer("grammar")
        return pickle.dumps(AddedTokens(tokenizer.added_tokens, tokenizer.vocab_size))


def _is_worth_keeping(outcome: BuiltGrammar | _Refusal) -> bool:
    """Return whether the outcome is small enough to cache.

    A grammar's text has a limit, but a table of its arguments' types can be as large as the request.
    """
    if isinstance(outcome, _Refusal):
        return True
    keys = (key for types in outcome.argument_types.values() for key in types.listed)
    return sum(BYTES_PER_ARGUMENT + len(key) for key in keys) <= MAX_CACHED_TYPES_BYTES


def with_argument_types(reply: ReplyFormat, grammar: BuiltGrammar) -> ReplyFormat:
    """Return the reply format with the tool argument types that the worker found.

    The parser then needs to expand no schema. If the grammar requires an opening mark before each tool call,
    so does the result.
    """
    if grammar.requires_opener:
        reply = reply.requiring_opener()
    if not grammar.argument_types:
        return reply
    functions = {
        name: replace(function, argument_types=grammar.argument_types[name])
        for name, function in reply.functions.items()
    }
    return replace(reply, functions=functions)


def _source_of(params: SamplingParams, chat: ChatPrompt | None) -> GrammarSource | None:
    """Collect everything that a request's grammar depends on, or return None if it needs no grammar."""
    reply = chat.reply if chat else ReplyFormat()
    budget = params.thinking_token_budget if reply.may_think else None
    name, form = _constraint_of(params) or (
        "tools" if reply.restricts_calls else "thinking_token_budget",
        None,
    )
    if form is None and budget is None and not reply.restricts_calls:
        return None
    same_on_every_turn = replace(reply, earlier_calls=0)
    marks = chat.mark_tokens if chat else {}
    return GrammarSource(name, form, params.strict_schema, same_on_every_turn, marks, budget)


def _constraint_of(params: SamplingParams) -> tuple[str, StructuredOutputsParams] | None:
    """Return the name of the field that constrains the output and its constraint, or None."""
    if params.json_schema is not None:
        return "json_schema", StructuredOutputsParams(json=params.json_schema)
    if params.grammar is not None:
        return "grammar", StructuredOutputsParams(grammar=params.grammar)
    if isinstance(params.structured_outputs, StructuredOutputsParams):
        return "structured_outputs", params.structured_outputs
    return None
