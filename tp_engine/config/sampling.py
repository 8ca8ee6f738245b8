"""How a request is sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

from tp_engine.config.keywords import with_vllm_keywords
from tp_engine.config.request_fields import UNSUPPORTED, Unsupported
from tp_engine.config.structured_outputs import (
    StructuredOutputsParams,
    plain_schema,
    plain_structured_outputs,
)
from tp_engine.config.values import (
    MAX_INT32,
    plain_bool,
    plain_float,
    plain_int,
    plain_str,
    plain_strings,
    plain_token_ids,
)
from tp_engine.errors import InputError

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 128
MAX_BAD_WORD_LENGTH = 256
MAX_BANNED_STOP_IDS = 1024
MAX_REQUEST_ID_LENGTH = 256
CONSTRAINTS = ("structured_outputs", "json_schema", "grammar")

# The lowest and highest value of each number that may also be None.
OPTIONAL_INTEGERS = {
    "top_k": (-1, MAX_INT32),
    "seed": (-(2**63), 2**64 - 1),
    "thinking_token_budget": (-1, 2**63 - 1),
    "truncate_prompt_tokens": (-1, MAX_INT32),
    "logprobs": (-1, MAX_INT32),
    "prompt_logprobs": (-1, MAX_INT32),
}
OPTIONAL_FLOATS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}
# The keywords of vLLM's SamplingParams that are no fields here. The first kind changes no answer.
VLLM_ACCEPTED = (
    *("spaces_between_special_tokens", "flat_logprobs", "stream_interval", "skip_clone"),
    *("skip_reading_prefix_cache", "output_text_buffer_length", "routed_experts_prompt_start"),
)
VLLM_UNSUPPORTED = {
    **{name: UNSUPPORTED[name] for name in ("watermarking", "repetition_detection", "logprob_token_ids")},
    "extra_args": UNSUPPORTED["vllm_xargs"],
    "prompt_logprob_token_ids": UNSUPPORTED["logprob_token_ids"],
    "prompt_logprob_start": Unsupported("prompt_logprobs scores the whole prompt."),
    "trace_decode_token_ids": Unsupported("Score those tokens as a prompt, with prompt_logprobs."),
}


class RequestOutputKind(Enum):
    """What the outputs of `AsyncLLMEngine` and `LLMEngine` hold."""

    CUMULATIVE = 0  # Each has all of the text so far.
    DELTA = 1  # Each has only what is new.
    FINAL_ONLY = 2  # There is one, at the end.


@with_vllm_keywords(accepted=VLLM_ACCEPTED, unsupported=VLLM_UNSUPPORTED)
@dataclass(kw_only=True)
class SamplingParams:
    """A request's sampling parameters, with vLLM's names.

    A field that is None takes its value from the model's generation_config.json, or else a neutral one.
    Values are validated and copied here, and again when a request is made, so changing this object later
    cannot affect a running request.
    """

    n: int = 1
    max_tokens: int | None = None  # None runs to the end of text, or of the context.
    min_tokens: int = 0  # Until this many, nothing that would stop the text is sampled.
    thinking_token_budget: int | None = None  # The reasoning is closed after this many. -1 is no limit.
    truncate_prompt_tokens: int | None = None  # Keep this many of the prompt's last. -1 keeps all that fit.
    add_special_tokens: bool | None = None  # By default text gets them, and a chat template writes its own.
    temperature: float | None = None  # 0 is greedy.
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 are off.
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None  # Counts the prompt too; the other two count the output only.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None  # No other token is written.
    bad_words: Sequence[str] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True  # False leaves the text empty.
    logprobs: int | None = None  # Report each output token's, and this many of the likeliest. -1 is all.
    prompt_logprobs: int | None = None  # The same for the prompt.
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    json_schema: Mapping[str, Any] | None = None  # Short for the `json` of structured_outputs.
    grammar: str | None = None  # Short for its `grammar`.
    strict_schema: bool = True  # Refuse a schema that cannot be enforced in full. Else enforce what can be.
    lora: str | None = None  # The name of one of the engine's lora_modules.
    priority: int = 0  # Lower goes first.
    request_id: str | None = None  # Comes back on the result.
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_logit_bias()
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "detokenize"):
            setattr(self, name, plain_bool(name, getattr(self, name)))
        self._check_stops()
        self._check_constraint()
        if self.add_special_tokens is not None:
            self.add_special_tokens = plain_bool("add_special_tokens", self.add_special_tokens)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = tuple(plain_token_ids("allowed_token_ids", self.allowed_token_ids))
            if not self.allowed_token_ids:
                raise InputError("allowed_token_ids must have at least one id.", "allowed_token_ids")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise InputError("output_kind must be a RequestOutputKind.", "output_kind")
        if self.bad_words is not None:
            self.bad_words = plain_strings("bad_words", self.bad_words, MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH)
        if self.lora is not None:
            self.lora = plain_str("lora", self.lora)
        if self.request_id is not None:
            self.request_id = plain_str("request_id", self.request_id)
            if len(self.request_id) > MAX_REQUEST_ID_LENGTH:
                raise InputError(
                    f"request_id has more than {MAX_REQUEST_ID_LENGTH} characters.", "request_id"
                )

    @classmethod
    def from_optional(cls, **settings: Any) -> Self:
        """The same as the constructor, except that any setting that is None takes its default."""
        return cls(**{name: value for name, value in settings.items() if value is not None})

    def clone(self) -> Self:
        return replace(self)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def is_constrained(self) -> bool:
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    @property
    def is_constrained_to_json(self) -> bool:
        form = self.structured_outputs
        if isinstance(form, StructuredOutputsParams):
            return form.json is not None or bool(form.json_object)
        return self.json_schema is not None

    @property
    def has_structural_tag(self) -> bool:
        form = self.structured_outputs
        return isinstance(form, StructuredOutputsParams) and form.structural_tag is not None

    def _check_numbers(self) -> None:
        self.n = plain_int("n", self.n, 1, MAX_CHOICES)
        if self.max_tokens is not None:
            fewest = 1 if self.prompt_logprobs is None else 0
            self.max_tokens = plain_int("max_tokens", self.max_tokens, fewest)
        most = MAX_INT32 if self.max_tokens is None else self.max_tokens
        self.min_tokens = plain_int("min_tokens", self.min_tokens, 0, most)
        self.priority = plain_int("priority", self.priority, -(2**63), 2**63 - 1)
        self.presence_penalty = plain_float("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = plain_float("frequency_penalty", self.frequency_penalty, -2, 2)
        for name, (low, high) in OPTIONAL_INTEGERS.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, plain_int(name, value, low, high))
        for name, bounds in OPTIONAL_FLOATS.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, plain_float(name, value, *bounds))
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if self.truncate_prompt_tokens == 0:
            raise InputError("truncate_prompt_tokens must be -1, or at least 1.", "truncate_prompt_tokens")

    def _check_logit_bias(self) -> None:
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping):
            raise InputError("logit_bias must map token ids to numbers.", "logit_bias")
        ids = plain_token_ids("logit_bias", list(self.logit_bias))
        biases = [plain_float("logit_bias", bias, -100, 100) for bias in self.logit_bias.values()]
        self.logit_bias = dict(zip(ids, biases, strict=True))

    def _check_stops(self) -> None:
        if self.stop is not None:
            stops = plain_strings("stop", self.stop, MAX_STOPS, MAX_STOP_LENGTH)
            self.stop = stops[0] if isinstance(self.stop, str) else stops
            if stops and not self.detokenize:
                raise InputError("stop needs the text, so it cannot go with detokenize false.", "stop")
        given_ids = () if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = tuple(plain_token_ids("stop_token_ids", given_ids))
        if self.min_tokens and len(self.stop_token_ids) > MAX_BANNED_STOP_IDS:
            raise InputError(
                f"min_tokens takes at most {MAX_BANNED_STOP_IDS} stop_token_ids.", "stop_token_ids"
            )

    def _check_constraint(self) -> None:
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"Give {given[0]} or {given[1]}, not both.", given[1])
        if self.structured_outputs is not None:
            self.structured_outputs = plain_structured_outputs(self.structured_outputs)
        self.strict_schema = plain_bool("strict_schema", self.strict_schema)
        if self.json_schema is not None:
            self.json_schema = plain_schema("json_schema", self.json_schema)
        if self.grammar is not None:
            self.grammar = plain_str("grammar", self.grammar)
