"""vLLM's options, for the command line and for `LLM(...)`. docs/migrating.md shows this table.

Each is turned into options of ours, accepted because it cannot change an answer, or refused with the
reason. Those that are only another name for one of ours are the `aliases` in options.py.
"""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from tp_engine.config.options import EngineOptions
from tp_engine.config.values import plain_bool, plain_object
from tp_engine.errors import InputError

log = logging.getLogger(__name__)
Options = dict[str, Any]  # By the names of EngineOptions' fields.

OWN_NAMES = {
    name: field.name
    for field in fields(EngineOptions)
    for name in (field.name, *field.metadata.get("aliases", ()))
}
DTYPE_SPELLINGS = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}
# A small letter is a power of 1,000, and a capital a power of 1,024.
COUNT_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
SPECULATIVE_METHODS = {"ngram": "ngram", "[ngram]": "ngram", "draft_model": "draft", "medusa": "medusa"}
MTP_METHOD = re.compile(r"(\w+_)?mtp")  # vLLM also takes one name for each family, such as deepseek_mtp.
# How vLLM finds or places its drafts, which changes no output.
SPECULATIVE_TUNING = {"prompt_lookup_max", "prompt_lookup_min", "draft_tensor_parallel_size", "enforce_eager"}


@dataclass(frozen=True)
class VllmOption:
    """One row of the table."""

    names: tuple[str, ...]
    type: type  # What the command line reads.
    effect: str  # Shown in the docs, and as the reason when a value is refused.
    translate: Callable[[Any], Options] | None = None
    allowed: tuple[Any, ...] | None = None  # Any other value is refused.

    def to_options(self, name: str, value: Any) -> Options:
        if self.type is bool:
            value = plain_bool(name, value)
        if self.allowed is not None and value not in self.allowed:
            raise InputError(f"{name} {value!r:.60} is not supported. {self.effect}.")
        return self.translate(value) if self.translate else {}


def _speculation(value: Any) -> Options:
    settings = plain_object("speculative_config", value)
    model = settings.pop("model", None)
    if model in ("ngram", "[ngram]"):
        settings.setdefault("method", model)
        model = None
    method = str(settings.pop("method", None) or ("draft_model" if model else "mtp"))
    speculative = "mtp" if MTP_METHOD.fullmatch(method) else SPECULATIVE_METHODS.get(method)
    if speculative is None:
        raise InputError(
            f"speculative_config's method {method!r:.60} is not supported. "
            "Use ngram, draft_model, medusa or mtp."
        )
    length = settings.pop("num_speculative_tokens", None)
    if unknown := settings.keys() - SPECULATIVE_TUNING:
        raise InputError(
            f"speculative_config's {min(unknown)!r:.60} is not supported. "
            "It takes method, model and num_speculative_tokens."
        )
    options = {"speculative": speculative, "draft_model": model, "num_draft_tokens": length}
    return {name: value for name, value in options.items() if value is not None}


def _tokenizer_mode(mode: str) -> Options:
    if mode == "mistral":
        log.warning("Prompts are written by the model's chat template, which may differ from mistral-common.")
    return {}


def _accepted(names: str, type: type, why: str) -> list[VllmOption]:
    return [VllmOption((name,), type, f"Accepted: {why}") for name in names.split()]


def _only(names: str, allowed: tuple[Any, ...], why: str) -> VllmOption:
    """An option that is accepted with the values that describe this engine."""
    return VllmOption(tuple(names.split()), type(allowed[0]) if allowed else str, why, allowed=allowed)


TABLE = (
    VllmOption(
        ("speculative_config",),
        dict,
        "Sets `speculative`, `draft_model` and `num_draft_tokens`. Methods: ngram, draft_model, medusa, mtp",
        translate=_speculation,
    ),
    VllmOption(
        ("load_format",),
        str,
        "`dummy` sets `random_weights`. Otherwise weights are read from safetensors, GGUF or PyTorch files",
        translate=lambda format: {"random_weights": True} if format == "dummy" else {},
        allowed=("auto", "dummy", "hf", "safetensors", "fastsafetensors", "gguf", "pt", "mistral"),
    ),
    VllmOption(
        ("rope_scaling",),
        dict,
        "That key of `hf_overrides`",
        translate=lambda value: {"hf_overrides": {"rope_scaling": plain_object("rope_scaling", value)}},
    ),
    VllmOption(
        ("rope_theta",),
        float,
        "That key of `hf_overrides`",
        translate=lambda value: {"hf_overrides": {"rope_theta": value}},
    ),
    *_accepted("trust_remote_code", bool, "a model's own code is never run, with it or without"),
    *_accepted("compilation_config", str, "graphs are captured for a fixed ladder of shapes"),
    *_accepted("max_cudagraph_capture_size", int, "graphs are captured for a fixed ladder of shapes"),
    *_accepted("max_seq_len_to_capture", int, "graphs are captured for a fixed ladder of shapes"),
    *_accepted("cpu_offload_gb", float, "weights that do not fit are offloaded anyway"),
    *_accepted("swap_space", float, "a preempted request is computed again, not swapped"),
    *_accepted("disable_log_stats use_tqdm_on_load", bool, "it changes no answer"),
    *_accepted("attention_backend guided_decoding_backend model_impl", str, "it changes no answer"),
    *_accepted("enable_lora", bool, "adapters need no switch or limits"),
    *_accepted("max_loras max_lora_rank max_cpu_loras", int, "adapters need no switch or limits"),
    *_accepted("language_model_only", bool, "only the text model is loaded"),
    *_accepted(
        "limit_mm_per_prompt mm_encoder_tp_mode mm_processor_cache_type", str, "only the text model is loaded"
    ),
    _only("distributed_executor_backend", ("mp", "ray", "uni"), "Ranks are started by mpirun"),
    _only("scheduling_policy", ("fcfs", "priority"), "Requests go by their priority, and then in order"),
    _only("task runner", ("auto", "generate"), "The engine only generates text"),
    VllmOption(
        ("tokenizer_mode",),
        str,
        "The tokenizer and the template are read from transformers' files, and `mistral` gets a warning",
        translate=_tokenizer_mode,
        allowed=("auto", "hf", "slow", "mistral"),
    ),
    _only("config_format", ("auto", "hf", "mistral"), "The model is read from transformers' files"),
    _only("logprobs_mode", ("raw_logprobs",), "Logprobs are from before temperature and penalties"),
)
# Those that only `serve` takes. The rest of its flags are the fields of ServerSettings, under vLLM's names.
SERVER_TABLE = (
    _only("enable_auto_tool_choice", (True,), "A model may always choose a tool"),
    _only("enable_reasoning", (True,), "A thought is always told apart from the answer"),
    _only("response_role", ("assistant",), "A reply's role is always assistant"),
    _only("chat_template_content_format", ("auto", "string"), "A template gets content as one string"),
    *_accepted("enable_log_requests", bool, "the access log has each request, and never its prompt"),
    *_accepted("max_log_len", int, "the access log has each request, and never its prompt"),
    *_accepted("enable_prompt_tokens_details enable_request_id_headers", bool, "replies always have these"),
    *_accepted("disable_fastapi_docs disable_frontend_multiprocessing", bool, "it changes no answer"),
    *_accepted("api_server_count", int, "it changes no answer"),
)
VLLM_OPTIONS = {name: option for option in TABLE for name in option.names}


def _dtype(value: Any) -> Any:
    return DTYPE_SPELLINGS.get(value, value) if isinstance(value, str) else value


def _count(value: Any) -> Any:
    """32k is 32,000 and 32K is 32,768. Anything else is left for EngineOptions to check."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgKMG]?)", value) if isinstance(value, str) else None
    return round(float(match[1]) * COUNT_SUFFIXES[match[2]], 3) if match else value


def _length(value: Any) -> Any:
    return None if str(value) in ("-1", "auto") else _count(value)


def _quantization(value: Any) -> Any:
    return None if value in ("none", "None") else value


# Our options whose values vLLM spells in more ways. None leaves the choice to the engine.
RESPELLINGS: dict[str, Callable[[Any], Any]] = {
    "dtype": _dtype,
    "kv_cache_dtype": _dtype,
    "quantization": _quantization,
    "max_seq_len": _length,
    "max_num_tokens": _count,
}


def own_options(given: Mapping[str, Any]) -> Options:
    """From any of the names and spellings to EngineOptions' own. A value of None counts as not given."""
    options: Options = {}
    set_by: dict[str, str] = {}
    for name, value in given.items():
        for own_name, own_value in _translate(name, value).items():
            earlier = options.get(own_name, own_value)
            if own_name == "hf_overrides":
                own_value = plain_object(own_name, earlier) | plain_object(own_name, own_value)
            elif own_name in options and earlier != own_value:
                raise InputError(f"{set_by[own_name]} and {name} disagree about {own_name}. Drop one.")
            options[own_name] = own_value
            set_by[own_name] = name
    return options


def _translate(name: str, value: Any) -> Options:
    if name not in OWN_NAMES and name not in VLLM_OPTIONS:
        known = ", ".join(field.name for field in fields(EngineOptions))
        raise InputError(f"There is no option {name}. The options are vLLM's usual ones, and: {known}.")
    if value is None:
        return {}
    if name in VLLM_OPTIONS:
        return VLLM_OPTIONS[name].to_options(name, value)
    own_name = OWN_NAMES[name]
    return {own_name: RESPELLINGS[own_name](value) if own_name in RESPELLINGS else value}
