"""Validates a prompt and its sampling parameters, and turns them into requests for the ranks.

All validation happens here in the frontend, so bad input never reaches a rank.
"""

import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from typing import Any

import msgspec
import numpy as np

from tp_engine.config import EngineOptions, SamplingParams
from tp_engine.declarations.adapters import BASE_MODEL
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.chat.tool_calls.parser import AnswerSplitter, parse_reply
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.grammar_builder import BuiltGrammar
from tp_engine.frontend.grammars import GrammarCache, with_argument_types
from tp_engine.frontend.images.reader import check_resized_size
from tp_engine.frontend.outputs import RequestOutput
from tp_engine.frontend.prompts import (
    Prompt,
    PromptReader,
    Reading,
    ReadPrompt,
    TooLong,
    split_cache_salt,
    too_long_message,
)
from tp_engine.frontend.text import Detokenizer, Tokenizer
from tp_engine.frontend.workers import WorkerPool
from tp_engine.messages import Request, RequestParams

__all__ = ["CheckedParams", "InputProcessor", "Job", "Prompt", "TooLong", "why_it_cannot_fit"]

BARRED_BIAS = -100.0


@dataclass(frozen=True)
class Job:
    """A validated request with its `n` choices, ready to submit."""

    prompt: str | None
    prompt_token_ids: list[int]
    choices: list[Choice]
    request_id: str
    reply_format: ReplyFormat | None = None  # Only chat requests have one.

    @property
    def open_choices(self) -> list[Choice]:
        return [choice for choice in self.choices if not choice.output.finish_reason]

    def result(self) -> RequestOutput:
        """Return the outputs so far. A finished chat is parsed into reasoning, content and tool calls."""
        outputs = [choice.output for choice in self.choices]
        if self.reply_format is not None:
            for output in outputs:
                if output.finished() and output.content is None:
                    output.read_from(parse_reply(self.reply_format, output.text))
                    if self.reply_format.answer_is_constrained and not output.tool_calls:
                        output.text = output.content or ""  # So that the text fits its schema.
        return RequestOutput(
            self.prompt, self.prompt_token_ids, outputs, self.request_id, finished=not self.open_choices
        )


@dataclass(kw_only=True)
class CheckedParams:
    """Sampling parameters that have been checked against the model.

    The prompts that are prepared with them share these objects, which can be as large as the vocabulary.
    """

    params: SamplingParams  # A copy, with the model's defaults.
    for_leader: RequestParams
    stop_ids: frozenset[int]
    stop_and_eos_ids: frozenset[int]
    allowed_tokens: bytes | None
    bad_words: list[list[int]]
    adapter: int
    adapter_load: int
    grammar: BuiltGrammar | None = None  # For prompts that are not chats, once one has been prepared.

    @property
    def adapter_key(self) -> str:
        """What tells the adapter from all others, including those that had its id before."""
        return f"{self.adapter}.{self.adapter_load}" if self.adapter_load else str(self.adapter)


def why_it_cannot_fit(prompt_len: int, max_len: int, limits: Limits, options: EngineOptions) -> str | None:
    """Return the error message for a sequence that exceeds the engine's limits, or None if it fits."""
    if max_len > limits.max_seq_len:
        size = f"{max_len} tokens > {limits.max_seq_len} maximum, with {max_len - prompt_len} for the output"
        return too_long_message(size, limits.max_seq_len)
    if not options.enable_chunked_context and prompt_len > limits.max_num_tokens:
        return (
            f"The prompt is too long: {prompt_len} tokens > {limits.max_num_tokens} maximum, which is "
            "max_num_tokens. Raise it, or turn chunked context on."
        )
    return None


class InputProcessor:
    """Validates and tokenizes requests.

    Its results hold only plain values that it has copied, so the caller cannot change them afterwards.
    """

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer | None,
        options: EngineOptions,
        workers: WorkerPool | None = None,
    ) -> None:
        self.spec = spec
        self.options = options
        self._tokenizer = tokenizer
        workers = workers or WorkerPool()
        self._reader = PromptReader(spec, tokenizer, workers, options)
        self._grammars = GrammarCache(self._reader, workers)
        self._sequence_ids = itertools.count()
        self._job_ids = itertools.count()
        self._seeds = random.SystemRandom() if options.seed is None else random.Random(str(options.seed))

    def tokenizer(self, needed_for: str) -> Tokenizer:
        return self._reader.tokenizer(needed_for)

    def token_ids(self, field: str, values: object) -> list[int]:
        return self._reader.token_ids(field, values)

    def new_ids(self) -> tuple[int, int]:
        """Return an unused id for a sequence, and one for its job."""
        return next(self._sequence_ids), next(self._job_ids)

    def chat_text(self, chat: Mapping[str, Any], budget: RequestBudget) -> str:
        return self._reader.chat_text(chat, budget)

    def check_params(self, params: SamplingParams) -> CheckedParams:
        """Validate the sampling parameters once, for any number of prompts."""
        if self.spec.arch.pooler:
            raise InputError(
                f"{self.spec.name} generates no text. Use it to embed, score or classify.",
                "model",
            )
        params = self._with_defaults(params)
        if params.stop_strings:
            self.tokenizer("stop")
        self._reader.token_ids("logit_bias", list(params.logit_bias or ()))
        values: dict[str, Any] = {"processed_logprobs": self.options.logprobs_mode == "processed_logprobs"}
        values |= {
            name: getattr(params, name) for name in RequestParams.__struct_fields__ if name not in values
        }
        values |= {name: self._top_count(name, values[name]) for name in ("logprobs", "prompt_logprobs")}
        stop_ids = frozenset(self._reader.token_ids("stop_token_ids", params.stop_token_ids))
        adapter, adapter_load = self._adapter_ids(params.lora)
        return CheckedParams(
            params=params,
            for_leader=RequestParams(**{name: value for name, value in values.items() if value is not None}),
            stop_ids=stop_ids,
            stop_and_eos_ids=stop_ids | frozenset(self.spec.eos_ids),
            allowed_tokens=self._allowed_tokens(params),
            bad_words=self._bad_words(params),
            adapter=adapter,
            adapter_load=adapter_load,
        )

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | CheckedParams,
        limits: Limits,
        cache_salt: str = "",
        budget: RequestBudget | None = None,
    ) -> Job:
        """Tokenize and validate one prompt, and build its grammar and its choices.

        The prompts of one request share a `budget`. Without one, this prompt gets a budget of its own.
        """
        budget = budget or RequestBudget()
        budget.check_wanted()
        checked = params if isinstance(params, CheckedParams) else self.check_params(params)
        if not isinstance(cache_salt, str):
            raise InputError("cache_salt must be a string.", "cache_salt")
        prompt, own_salt = split_cache_salt(prompt)
        read = self._read(prompt, checked.params, limits, budget, cache_salt + own_salt)
        template = self._request(read, checked, limits, cache_salt + own_salt)
        reply_format = read.chat.reply if read.chat else None
        shown_ids = frozenset(read.chat.mark_tokens.values() if read.chat else ())
        if grammar := self._grammar(read, checked, budget):
            template.grammar = grammar.text
            if not grammar.only_counts:
                template.stop_ids = checked.stop_and_eos_ids
                shown_ids |= grammar.shown_ids
            reply_format = reply_format and with_argument_types(reply_format, grammar)
        new_detokenizer = partial(
            self._detokenizer, self._text_before(read), checked.params, shown_ids, reply_format
        )
        return self._job(read, template, checked.params, reply_format, new_detokenizer)

    def _grammar(
        self, read: ReadPrompt, checked: CheckedParams, budget: RequestBudget
    ) -> BuiltGrammar | None:
        """Return the grammar for a prompt, if it needs one.

        For a chat, or with a thinking_token_budget, the grammar depends on the prompt. All other prompts with
        these parameters share one.
        """
        if read.chat:
            return self._grammars.get(checked.params, read.chat, budget)
        if checked.params.thinking_token_budget is not None:
            return self._grammars.get(checked.params, self._reader.as_continued(read), budget)
        checked.grammar = checked.grammar or self._grammars.get(checked.params, None, budget)
        return checked.grammar

    def _job(
        self,
        read: ReadPrompt,
        template: Request,
        params: SamplingParams,
        reply_format: ReplyFormat | None,
        new_detokenizer: Callable[[], Detokenizer | None],
    ) -> Job:
        """Make the `n` choices from the `template` request, each with its own id and seed."""
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        job_id = next(self._job_ids)
        choices: list[Choice] = []
        for index in range(params.n):
            request = msgspec.structs.replace(
                template,
                id=next(self._sequence_ids),
                seed=int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=8).digest()),
                prompt_id=job_id,
                group=job_id,
            )
            choice = Choice(request, index, new_detokenizer(), self.spec.eos_ids)
            if choices:  # The choices share one list of prompt logprobs.
                choice.output.prompt_logprobs = choices[0].output.prompt_logprobs
            choices.append(choice)
        request_id = str(job_id) if params.request_id is None else params.request_id
        return Job(read.text, list(read.tokens), choices, request_id, reply_format)

    def _with_defaults(self, params: SamplingParams) -> SamplingParams:
        """Return a validated copy, with the model's sampling defaults for what the caller left unset."""
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        defaults = {
            name: value
            for name, value in self.spec.sampling_defaults.items()
            if name != "max_tokens" and getattr(params, name) is None
        }
        return replace(params, **defaults)

    def _read(
        self, prompt: Prompt, params: SamplingParams, limits: Limits, budget: RequestBudget, cache_salt: str
    ) -> ReadPrompt:
        if isinstance(prompt, Mapping) and "messages" in prompt:
            prompt = {"reasoning_parser": self.options.reasoning_parser, **prompt}
        keep = params.truncate_prompt_tokens
        if keep == -1:
            room_for_output = 1 if params.max_tokens is None else params.max_tokens
            keep = limits.max_seq_len - room_for_output
            if keep < 1:
                raise InputError(
                    f"max_tokens takes the whole context of {limits.max_seq_len} tokens, so a "
                    "truncate_prompt_tokens of -1 would keep nothing of the prompt.",
                    "max_tokens",
                )
        reading = Reading(
            limits.max_seq_len, keep, params.is_constrained, params.add_special_tokens, budget, cache_salt
        )
        read = self._reader.read(prompt, reading)
        if params.is_constrained_to_json and read.chat and read.chat.continues_answer:
            raise InputError(
                "A final assistant message cannot be continued (continue_final_message, or a prefill) under "
                "a JSON schema or json_object, because the JSON would begin again. Leave out one of the two.",
                "messages",
            )
        if params.has_structural_tag and read.chat and read.chat.reply.functions:
            # The tag says where calls may stand, so the parser looks for them everywhere.
            reply = replace(read.chat.reply, answer_is_constrained=False)
            return read._replace(chat=replace(read.chat, reply=reply))
        return read

    def _request(self, read: ReadPrompt, checked: CheckedParams, limits: Limits, cache_salt: str) -> Request:
        """Build the request that all the choices have in common, still without its grammar."""
        params = checked.params
        if read.embeddings is not None and params.prompt_logprobs is not None:
            raise InputError(
                "A prompt of embeddings has no tokens to give prompt_logprobs for.", "prompt_logprobs"
            )
        if read.embeddings is not None and limits.kv_dtype == "fp8" and self.spec.arch.attends_without_a_norm:
            raise InputError(
                f"{self.spec.name} has no norm before its attention, so prompt_embeds could exceed the range "
                "of an fp8 KV cache. Leave out --kv_cache_dtype fp8.",
                "prompt_embeds",
            )
        if read.image_spans:
            check_resized_size(read.image_spans, params.n, "n")
            if checked.adapter and self.spec.adapters[checked.adapter - 1].adapts_tower:
                raise InputError(
                    f"The adapter {params.lora} changes the vision tower, which the engine cannot adapt, "
                    "so it takes only text. Merge it into the model with PEFT's merge_and_unload.",
                    "lora",
                )
        max_len = self._max_len(len(read.tokens), params, limits)
        return Request(
            id=-1,
            tokens=read.tokens,
            prompt_len=len(read.tokens),
            max_len=max_len,
            params=self._barring(read.chat.barred_ids, checked.for_leader)
            if read.chat
            else checked.for_leader,
            seed=0,
            stop_ids=checked.stop_ids if params.ignore_eos else checked.stop_and_eos_ids,
            adapter=checked.adapter,
            adapter_load=checked.adapter_load,
            adapter_name=params.lora if checked.adapter else None,
            # A LoRA adapter changes the keys and values, so each adapter has its own cached prefixes.
            cache_salt=str.encode(f"{checked.adapter_key} {cache_salt}", errors="surrogatepass"),
            ends_with_user_turn=read.chat is not None and read.chat.ends_with_user_turn,
            spans=read.image_spans if read.embeddings is None else read.embeddings.spans(limits.page_size),
            allowed_tokens=checked.allowed_tokens,
            bad_words=checked.bad_words,
        )

    def _adapter_ids(self, name: str | None) -> tuple[int, int]:
        """Return the id and the `load_id` of the adapter with this name."""
        if name is None:
            return BASE_MODEL, 0
        adapters = enumerate(self.spec.adapters, start=1)
        ids = {adapter.name: (number, adapter.load_id) for number, adapter in adapters if adapter.name}
        if name not in ids:
            raise InputError(
                f"There is no adapter named {name!r:.200}. This engine has {', '.join(ids) or 'none'}: "
                "give each when it starts, as lora_modules NAME=PATH, or load it with add_lora.",
                "lora",
            )
        return ids[name]

    def _max_len(self, prompt_len: int, params: SamplingParams, limits: Limits) -> int:
        """Return the total length at which the sequence ends. `max_tokens` is clipped to the context."""
        room = max(1, limits.max_seq_len - prompt_len)
        wanted = params.max_tokens
        if wanted is None:
            wanted = int(self.spec.sampling_defaults.get("max_tokens") or room)
        wanted = max(min(wanted, room), params.min_tokens)
        if self.spec.token_limit is not None:
            wanted = min(wanted, self.spec.token_limit)
        if problem := why_it_cannot_fit(prompt_len, prompt_len + wanted, limits, self.options):
            if prompt_len + wanted > self.spec.arch.max_positions:
                problem = f"{problem} {self.spec.arch.length_limit_reason}".rstrip()
            raise TooLong(problem, "min_tokens" if wanted > room else "prompt")
        return prompt_len + wanted

    def _barring(self, barred_ids: frozenset[int], params: RequestParams) -> RequestParams:
        """Add a large negative logit bias for each barred token, unless the user gave it a bias."""
        barred = {id: BARRED_BIAS for id in sorted(barred_ids) if id < self.spec.arch.vocab_size}
        return msgspec.structs.replace(params, logit_bias=barred | params.logit_bias) if barred else params

    def _top_count(self, name: str, wanted: int | None) -> int | None:
        """Return how many top tokens `logprobs` or `prompt_logprobs` asks for. -1 means all."""
        if wanted is None:
            return None
        vocab_size = self.spec.arch.vocab_size
        count = vocab_size if wanted == -1 else wanted
        most = self.options.most_logprobs(vocab_size)
        if count > most:
            raise InputError(
                f"{name} asks for {count} tokens, but the engine's max_logprobs is {most}.", name
            )
        return min(count, vocab_size)

    def _allowed_tokens(self, params: SamplingParams) -> bytes | None:
        """Return `allowed_token_ids` as a packed bitmask over the vocabulary."""
        if params.allowed_token_ids is None:
            return None
        is_allowed = np.zeros(self.spec.arch.vocab_size, bool)
        is_allowed[self._reader.token_ids("allowed_token_ids", params.allowed_token_ids)] = True
        return np.packbits(is_allowed, bitorder="little").tobytes()

    def _bad_words(self, params: SamplingParams) -> list[list[int]]:
        """Tokenize each bad word twice: with and without a leading space."""
        spellings = (space + word.lstrip() for word in params.bad_words or () for space in ("", " "))
        runs = (self.tokenizer("bad_words").encode(text, add_special_tokens=False) for text in spellings)
        return [run for run in runs if run and max(run) < self.spec.arch.vocab_size]

    def _text_before(self, read: ReadPrompt) -> list[int]:
        """Return the prompt's first non-special token, if it has one.

        It tells the detokenizer that the output continues a text, so that a leading space is kept.
        """
        if self._tokenizer is None or read.chat:  # A reply starts a text of its own.
            return []
        return list(itertools.islice(filter(self._tokenizer.is_text, read.tokens), 1))

    def _detokenizer(
        self,
        text_before: list[int],
        params: SamplingParams,
        shown_ids: frozenset[int],
        reply: ReplyFormat | None,
    ) -> Detokenizer | None:
        if self._tokenizer is None or not params.detokenize:
            return None
        return Detokenizer(
            self._tokenizer,
            text_before,
            params.stop_strings,
            skip_special_tokens=params.skip_special_tokens,
            include_stop_str_in_output=params.include_stop_str_in_output,
            min_tokens=params.min_tokens,
            keep_leading_space=params.is_constrained,
            shown_ids=shown_ids,
            answer_finder=AnswerSplitter(reply)
            if params.stop_strings and reply and reply.may_think
            else None,
        )
