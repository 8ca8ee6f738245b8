"""Gets each request its grammar from a worker process, and remembers the recent ones."""

import logging
import pickle
import threading
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from hashlib import blake2b

from tp_engine.chat.processor import ChatPrompt
from tp_engine.chat.reply import ReplyFormat
from tp_engine.config import SamplingParams, StructuredOutputsParams
from tp_engine.errors import InputError
from tp_engine.front.budget import RequestBudget
from tp_engine.front.grammar_builder import AddedTokens, BuiltGrammar, GrammarSource, build_grammar
from tp_engine.front.prompts import PromptReader
from tp_engine.front.workers import WorkerFailure, WorkerPool
from tp_engine.packages import require

log = logging.getLogger("tp_engine")
CACHED_GRAMMARS = 64  # An agent sends the same tools with every turn.
MAX_LOGGED_CHARACTERS = 2000


@dataclass
class _CacheEntry:
    """A grammar or its refusal. Requests that need it at the same time take turns, so one builds it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    grammar: BuiltGrammar | None = None
    refusal: tuple[str, str | None] | None = None  # An InputError's message and field.

    @property
    def is_empty(self) -> bool:
        return self.grammar is None and self.refusal is None


class GrammarCache:
    """Serves one tokenizer, on any thread. In the front, a grammar costs only a pickle and its hash."""

    def __init__(self, reader: PromptReader, workers: WorkerPool) -> None:
        self._reader = reader
        self._workers = workers
        self._entry_for = lru_cache(CACHED_GRAMMARS)(lambda _digest: _CacheEntry())

    def get(
        self, params: SamplingParams, chat: ChatPrompt | None, budget: RequestBudget
    ) -> BuiltGrammar | None:
        """The checked grammar that holds a request's output, if it has one."""
        source = _source_of(params, chat)
        if source is None:
            return None
        try:
            pickled = pickle.dumps(source)
        except RecursionError as error:
            raise InputError(f"{source.blamed_field} is nested too deeply.", source.blamed_field) from error
        entry = self._entry_for(blake2b(pickled).digest())
        if entry.is_empty:
            with budget.while_waiting(), budget.holding(entry.lock):
                if entry.is_empty:
                    self._build(entry, source, pickled, budget)
        if entry.refusal:
            raise InputError(*entry.refusal)
        return entry.grammar

    def _build(
        self, entry: _CacheEntry, source: GrammarSource, pickled: bytes, budget: RequestBudget
    ) -> None:
        self._reader.tokenizer(source.field)
        require(source.field, "llguidance")
        try:
            entry.grammar = self._workers.run(
                build_grammar,
                pickled,
                self._added_tokens,
                budget=budget,
                cpu_seconds=budget.grammar_cpu_seconds,
            )
        except InputError as error:
            entry.refusal = (str(error), error.field)
        except WorkerFailure as failure:
            entry.refusal = (f"{source.blamed_field} cannot be used: it {failure}.", source.blamed_field)
            log.warning("refused a request: %s", entry.refusal[0])
        else:
            if omissions := " ".join(entry.grammar.omissions):
                log.warning("%s", omissions[:MAX_LOGGED_CHARACTERS])

    @cached_property
    def _added_tokens(self) -> bytes:
        tokenizer = self._reader.tokenizer("grammar")
        return pickle.dumps(AddedTokens(tokenizer.added_tokens, tokenizer.vocab_size))


def with_argument_types(reply: ReplyFormat, grammar: BuiltGrammar) -> ReplyFormat:
    """The reply's format with the types that the worker found, so that the parser expands no schema."""
    if not grammar.argument_types:
        return reply
    functions = {
        name: replace(function, argument_types=grammar.argument_types[name])
        for name, function in reply.functions.items()
    }
    return replace(reply, functions=functions)


def _source_of(params: SamplingParams, chat: ChatPrompt | None) -> GrammarSource | None:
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
    """The field that constrains the output, if any, and what it asks for."""
    if params.json_schema is not None:
        return "json_schema", StructuredOutputsParams(json=params.json_schema)
    if params.grammar is not None:
        return "grammar", StructuredOutputsParams(grammar=params.grammar)
    if isinstance(params.structured_outputs, StructuredOutputsParams):
        return "structured_outputs", params.structured_outputs
    return None
