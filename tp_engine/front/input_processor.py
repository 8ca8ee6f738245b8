"""Check a prompt and its parameters, and turn them into choices. Nothing bad gets as far as a rank."""

import itertools
import random
from dataclasses import dataclass, replace
from hashlib import blake2b

import msgspec

from tp_engine.chat.parser import parse_reply
from tp_engine.chat.reply import ReplyFormat
from tp_engine.config import EngineOptions, SamplingParams
from tp_engine.declarations.adapters import BASE_MODEL
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError
from tp_engine.front.choice import Choice
from tp_engine.front.grammars import request_grammar
from tp_engine.front.outputs import RequestOutput
from tp_engine.front.prompts import Prompt, PromptReader, ReadPrompt, TooLong, too_long_message
from tp_engine.messages import Request, RequestParams
from tp_engine.text import Detokenizer, Tokenizer

__all__ = ["InputProcessor", "Job", "Prompt", "TooLong", "why_it_cannot_fit"]

BARRED_BIAS = -100.0


@dataclass(frozen=True)
class Job:
    """A checked request, ready to submit."""

    prompt: str | None
    prompt_token_ids: list[int]
    choices: list[Choice]
    request_id: str
    reply_format: ReplyFormat | None = None  # A chat's.

    @property
    def open_choices(self) -> list[Choice]:
        return [choice for choice in self.choices if not choice.output.finish_reason]

    def result(self) -> RequestOutput:
        outputs = [choice.output for choice in self.choices]
        if self.reply_format is not None:
            for output in outputs:
                if output.finished() and output.content is None:
                    output.read_from(parse_reply(self.reply_format, output.text))
                    if self.reply_format.answer_is_constrained and not output.tool_calls:
                        output.text = output.content or ""  # So that the text fits its schema.
        return RequestOutput(self.prompt, self.prompt_token_ids, outputs, self.request_id)


def why_it_cannot_fit(prompt_len: int, max_len: int, limits: Limits, options: EngineOptions) -> str | None:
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
    """The one place where a request is checked. What leaves it holds only plain values of its own."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer | None, options: EngineOptions) -> None:
        self.spec = spec
        self.options = options
        self._tokenizer = tokenizer
        self._reader = PromptReader(spec, tokenizer)
        self._sequence_ids = itertools.count()
        self._job_ids = itertools.count()
        self._seeds = random.SystemRandom() if options.seed is None else random.Random(str(options.seed))

    def tokenizer(self, needed_for: str) -> Tokenizer:
        return self._reader.tokenizer(needed_for)

    def prepare(self, prompt: Prompt, params: SamplingParams, limits: Limits, cache_salt: str = "") -> Job:
        params = self._with_defaults(params)
        read = self._read(prompt, params, limits)
        if params.stop_strings:
            self.tokenizer("stop")
        template = self._request(read, params, limits, cache_salt)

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
            choice = Choice(request, index, self._detokenizer(read, params), self.spec.eos_ids)
            if choices:  # One choice scores the prompt for all.
                choice.output.prompt_logprobs = choices[0].output.prompt_logprobs
            choices.append(choice)
        request_id = str(job_id) if params.request_id is None else params.request_id
        return Job(read.text, list(read.tokens), choices, request_id, read.chat.reply if read.chat else None)

    def _with_defaults(self, params: SamplingParams) -> SamplingParams:
        """A checked copy, with the model's own settings where the caller gave none."""
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        defaults = {
            name: value
            for name, value in self.spec.sampling_defaults.items()
            if name != "max_tokens" and getattr(params, name) is None
        }
        return replace(params, **defaults)

    def _read(self, prompt: Prompt, params: SamplingParams, limits: Limits) -> ReadPrompt:
        keep = params.truncate_prompt_tokens
        if keep is None:
            return self._reader.read(prompt, limits.max_seq_len, params.is_constrained)
        if keep == -1:
            room_for_output = 1 if params.max_tokens is None else params.max_tokens
            keep = limits.max_seq_len - room_for_output
            if keep < 1:
                raise InputError(
                    f"max_tokens takes the whole context of {limits.max_seq_len} tokens, so a "
                    "truncate_prompt_tokens of -1 would keep nothing of the prompt.",
                    "max_tokens",
                )
        return self._reader.read(prompt, max_seq_len=None, is_constrained=params.is_constrained).last(keep)

    def _request(self, read: ReadPrompt, params: SamplingParams, limits: Limits, cache_salt: str) -> Request:
        """All that the request's choices have in common."""
        if read.embeddings is not None and params.prompt_logprobs is not None:
            raise InputError(
                "A prompt of embeddings has no tokens to give prompt_logprobs for.", "prompt_logprobs"
            )
        if not isinstance(cache_salt, str):
            raise InputError("cache_salt must be a string.", "cache_salt")
        max_len = self._max_len(len(read.tokens), params, limits)
        request_params = self._request_params(params, read.chat.barred_ids if read.chat else frozenset())
        stop_ids = frozenset(self._reader.token_ids("stop_token_ids", params.stop_token_ids))
        grammar = request_grammar(params, read.chat, self._reader)
        if grammar is not None or not params.ignore_eos:
            stop_ids |= frozenset(self.spec.eos_ids)
        adapter = self._adapter_number(params.lora)
        return Request(
            id=-1,
            tokens=read.tokens,
            prompt_len=len(read.tokens),
            max_len=max_len,
            params=request_params,
            seed=0,
            stop_ids=stop_ids,
            adapter=adapter,
            # An adapter changes the keys and values, so it shares pages with no other.
            cache_salt=str.encode(f"{adapter} {cache_salt}", errors="surrogatepass"),
            embeddings=None if read.embeddings is None else read.embeddings.tobytes(),
            grammar=grammar,
            bad_words=self._bad_words(params),
        )

    def _adapter_number(self, name: str | None) -> int:
        if name is None:
            return BASE_MODEL
        names = [adapter.name for adapter in self.spec.adapters]
        if name not in names:
            raise InputError(
                f"There is no adapter named {name!r:.200}. This engine has {', '.join(names) or 'none'}: "
                "give each when it starts, as lora_modules NAME=PATH.",
                "lora",
            )
        return 1 + names.index(name)

    def _max_len(self, prompt_len: int, params: SamplingParams, limits: Limits) -> int:
        """The length at which the sequence ends. The end of the context cuts `max_tokens` short."""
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

    def _request_params(self, params: SamplingParams, barred_ids: frozenset[int]) -> RequestParams:
        self._reader.token_ids("logit_bias", list(params.logit_bias or ()))
        values = {name: getattr(params, name) for name in RequestParams.__struct_fields__}
        if barred := [id for id in sorted(barred_ids) if id < self.spec.arch.vocab_size]:
            values["logit_bias"] = dict.fromkeys(barred, BARRED_BIAS) | dict(params.logit_bias or {})
        return RequestParams(**{name: value for name, value in values.items() if value is not None})

    def _bad_words(self, params: SamplingParams) -> list[list[int]]:
        """Each word's tokens, as it begins a text and as it follows a space."""
        spellings = (space + word.lstrip() for word in params.bad_words or () for space in ("", " "))
        runs = (self.tokenizer("bad_words").encode(text, add_special_tokens=False) for text in spellings)
        return [run for run in runs if run and max(run) < self.spec.arch.vocab_size]

    def _detokenizer(self, read: ReadPrompt, params: SamplingParams) -> Detokenizer | None:
        if self._tokenizer is None:
            return None
        return Detokenizer(
            self._tokenizer,
            () if read.chat else read.tokens,  # A reply starts a text of its own.
            params.stop_strings,
            skip_special_tokens=params.skip_special_tokens,
            include_stop_str_in_output=params.include_stop_str_in_output,
            min_tokens=params.min_tokens,
            keep_leading_space=params.is_constrained,
            shown_ids=frozenset(read.chat.mark_tokens.values()) if read.chat else frozenset(),
        )
