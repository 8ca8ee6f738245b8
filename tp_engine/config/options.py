"""The engine's options, declared once for the command line and for Python."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tp_engine.config.kv_events import parse_kv_events
from tp_engine.config.values import (
    MAX_INT32,
    check_number,
    parse_bytes,
    plain_bool,
    plain_float,
    plain_int,
    plain_object,
    plain_str,
    plain_strings,
)
from tp_engine.errors import InputError

DTYPES = ("float32", "float16", "bfloat16")
# vLLM's names for published formats, and the methods that each agrees with. They only confirm the files.
PUBLISHED_QUANTIZATIONS = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), ("compressed-tensors",)),
    **dict.fromkeys(("modelopt_mxfp8", "mxfp8"), ("modelopt", "mxfp8")),
    **dict.fromkeys(("auto-round", "inc"), ("auto-round",)),
    "moe_wna16": ("awq", "gptq"),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "gguf": ("gguf",),
}
# Each spelling of --quantization, and the (quantization, dtype) that it stands for.
QUANTIZATIONS: dict[str, tuple[str | None, str]] = {
    "int8": ("int8", "auto"),
    "int4": ("int4", "auto"),
    "fp8": ("fp8", "auto"),
    "q4f16_1": ("int4", "float16"),
    "q4f16_ft": ("int4", "float16"),
    "e4m3_e4m3_f16": ("fp8", "float16"),
    "q0f16": (None, "float16"),
    "q0bf16": (None, "bfloat16"),
    "q0f32": (None, "float32"),
    **{name: (name, "auto") for name in PUBLISHED_QUANTIZATIONS},
}
MAX_DRAFT_TOKENS = 15
AUX_DRAFTERS = ("eagle3", "dflash")  # The speculative methods that read auxiliary hidden states.
MAX_REPLICAS = 256
DEFAULT_MAX_LOGPROBS = 20
DEFAULT_MAX_IMAGES = 999


@dataclass(frozen=True)
class Fault:
    """One fault to inject, as given to --inject_fault."""

    kind: str
    rank: int = 0
    layer: int | None = None
    collective: int | None = None  # An index into the step's list of collectives.
    step: int | None = None
    rate: float | None = None
    token: int | None = None
    replica: int | None = None

    @classmethod
    def parse(cls, spec: str) -> "Fault":
        kinds: dict[str, Any] = {"kind": str, "rate": float}
        kinds |= dict.fromkeys(("rank", "layer", "collective", "step", "token", "replica"), int)
        try:
            pairs = (item.split("=") for item in re.split(r"[,\s]+", spec.strip()))
            fault = cls(**{key: kinds[key](value) for key, value in pairs})
        except (KeyError, TypeError, ValueError):
            fault = cls("")
        triggers = [fault.step, fault.rate, fault.token]
        if fault.kind not in ("error", "oom", "nan", "hang", "kill") or triggers.count(None) != 2:
            raise InputError(
                f"inject_fault {spec!r} is not valid. Give kind=error|oom|nan|hang|kill, rank=N, optionally "
                "replica=N and layer=N or collective=N, and one of step=N, rate=P or token=ID, "
                "such as kind=error,rank=1,step=5."
            )
        for name in ("rank", "layer", "collective", "step", "rate", "token", "replica"):
            check_number(f"inject_fault's {name}", getattr(fault, name), 0, 1 if name == "rate" else math.inf)
        return fault

    def applies_to(self, replica: int) -> bool:
        """Return whether this fault is injected in the given replica.

        A fault that names no replica applies to all of them, except that one at a numbered step applies only
        to the first, so that it happens once in a job.
        """
        if self.replica is None:
            return self.step is None or replica == 0
        return self.replica == replica


def option(default: Any, help: str, **details: Any) -> Any:
    """An engine option. Details: `type`, `choices`, `range` (low, high) and `aliases` (other flag names)."""
    return field(default=default, metadata={"help": help, **details})


def count_option(help: str, high: int = MAX_INT32, **details: Any) -> Any:
    """Declare an option that is a positive integer, or None by default."""
    return option(None, help, type=int, range=(1, high), **details)


@dataclass(kw_only=True)
class EngineOptions:
    """The options of every command and of `LLM(...)`. The command line is generated from these fields."""

    model: str = option("", "hub id, folder, GGUF file, checkpoint or built engine", aliases=["engine_dir"])
    revision: str | None = option(None, "the model's branch, tag or commit on the hub")
    download_dir: str | None = option(None, "where hub models are kept (default: the hub's own cache)")
    hf_token: str | None = field(
        default=None,
        repr=False,
        metadata={"help": "for private hub models (default: $HF_TOKEN or the login)"},
    )
    hf_overrides: Mapping[str, Any] | None = option(None, "values to change in config.json", type=dict)
    language_model_only: bool = option(False, "load no vision tower, and take no images", type=bool)
    tokenizer: str | None = option(None, "a folder or hub id whose tokenizer to use (default: the model's)")
    tokenizer_revision: str | None = option(None, "the tokenizer's branch, tag or commit on the hub")
    chat_template: str | None = option(None, "a Jinja file, or its text (default: the tokenizer's)")
    reasoning_parser: str | None = option(None, "the format of reasoning (default: found from the template)")
    generation_config: str = option(
        "auto", "defaults for sampling: auto is the model's, vllm is neutral, and a folder gives its own"
    )
    override_generation_config: Mapping[str, Any] | None = option(None, "defaults to change", type=dict)
    seed: int | None = option(
        None, "seeds the requests that have no seed, in their order", type=int, range=(-(2**63), 2**64 - 1)
    )
    logprobs_mode: str = option(
        "raw_logprobs",
        "processed_logprobs are from after penalties, masks, temperature, top_k, top_p and min_p",
        choices=("raw_logprobs", "processed_logprobs"),
    )
    max_logprobs: int = option(
        DEFAULT_MAX_LOGPROBS,
        "the most top logprobs that a request may ask for; -1 is the whole vocabulary",
        type=int,
        range=(-1, MAX_INT32),
    )

    allowed_media_domains: Sequence[str] = option(
        (), "hosts from which image URLs are fetched (default: none)", type=list, each="HOST"
    )
    limit_mm_per_prompt: Mapping[str, Any] | None = option(
        None, 'the most images in a prompt, such as {"image": 4} (default: 999)', type=object
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        None, 'how images are resized, such as {"max_pixels": 1000000}', type=dict
    )

    tp_size: int | None = count_option(
        "ranks in each stage (default: from mpirun, else the checkpoint's, else 1)",
        aliases=["tensor_parallel_size", "tensor_parallel_shards", "tp"],
    )
    dp_size: int = option(
        1,
        "replicas of the model behind one front, each with ranks of its own",
        type=int,
        range=(1, MAX_REPLICAS),
        aliases=["data_parallel_size", "dp"],
    )
    pp_size: int | None = count_option(
        "pipeline stages, each with tp_size ranks (default: 1)",
        aliases=["pipeline_parallel_size", "pipeline_parallel_stages", "pp"],
    )
    pp_partition: str | None = option(None, "the layers in each stage, such as 17,15 (default: balanced)")
    expert_parallel: bool | None = option(
        None,
        "give each rank whole experts, and not a slice of each (default: whichever balances the ranks)",
        type=bool,
        aliases=["enable_expert_parallel", "ep"],
    )
    device: str = option("auto", "where the model runs", choices=("auto", "cuda", "cpu"))
    kernels: str = option("auto", "triton on the CPU interprets the GPU kernels", choices=("auto", "triton"))
    collectives: str = option(
        "auto",
        "torch is NCCL on GPUs and gloo on CPUs; auto takes it if each rank has a GPU of its own",
        choices=("auto", "mpi", "torch"),
    )
    disable_custom_all_reduce: bool = option(
        False, "keep all-reduces on NCCL, and try no custom kernel", type=bool
    )
    dtype: str = option("auto", "the weights' type; auto keeps the checkpoint's", choices=("auto", *DTYPES))
    kv_cache_dtype: str = option(
        "auto",
        "auto follows dtype, but on a CPU it is float16 for bfloat16",
        choices=("auto", *DTYPES, "fp8"),
    )
    quantization: str | None = option(
        None,
        "int8, int4 or fp8 quantizes the weights; a published format, such as awq, needs no flag",
        choices=tuple(QUANTIZATIONS),
        aliases=["q"],
    )
    random_weights: bool = option(False, "time a model from its config.json alone", type=bool)

    max_batch_size: int | None = count_option("most sequences in a step", aliases=["max_num_seqs"])
    max_num_tokens: int | None = count_option(
        "most tokens in a step", aliases=["max_num_batched_tokens", "prefill_chunk_size"]
    )
    max_seq_len: int | None = count_option("most tokens in a sequence", aliases=["max_model_len"])
    tokens_per_block: int | None = count_option(
        "tokens in a KV page, a power of two", 1024, aliases=["block_size"]
    )
    kv_cache_free_gpu_mem_fraction: float | None = option(
        None, "share of the memory left after loading that the KV pool takes", type=float, range=(0.001, 1)
    )
    gpu_memory_utilization: float | None = option(
        None,
        "share of the device's whole memory that the engine may use",
        type=float,
        range=(0.001, 1),
        aliases=["device_memory_utilization"],
    )
    max_tokens_in_paged_kvcache: int | None = count_option("most tokens in the KV pool")
    kv_cache_memory_bytes: int | None = option(None, "the size of each rank's KV pool", type=parse_bytes)
    device_memory: int | None = option(None, "memory to plan for, such as 24GiB", type=parse_bytes)
    kv_events_config: Mapping[str, Any] | None = option(
        None, "publish the prefix cache's changes over ZeroMQ, for a router", type=dict
    )
    kv_host_cache_bytes: int = option(0, "host memory, a rank, for evicted prefix pages", type=parse_bytes)

    enable_kv_cache_reuse: bool = option(
        True, "reuse the KV pages of common prefixes", type=bool, aliases=["enable_prefix_caching"]
    )
    enable_chunked_context: bool = option(
        True, "split long prompts across steps", type=bool, aliases=["enable_chunked_prefill"]
    )
    scheduler_policy: str = option(
        "max_utilization",
        "when pages run short, preempt and recompute; or reserve them at admission",
        choices=("max_utilization", "guaranteed_no_evict"),
    )
    overlap_steps: bool | None = option(
        None, "plan a step while the last runs (default: on GPUs)", type=bool, aliases=["async_scheduling"]
    )
    enforce_eager: bool = option(False, "use no CUDA graphs", type=bool)

    startup_check: bool | None = option(
        None, "prove the kernels and graphs on this machine at a first start (default: on)", type=bool
    )
    startup_check_timeout: float = option(
        120.0,
        "seconds after which a kernel or a collective in that check is hung",
        type=float,
        range=(1, 1e6),
    )
    kernel_selection: str | None = option(None, "a file from doctor that pins each kernel's implementation")

    lora_modules: Sequence[str] = option(
        (), "LoRA adapters that requests may choose", type=list, each="NAME=PATH"
    )

    speculative: str | None = option(
        None,
        "how to draft tokens (default: mtp if the model has the layer and it fits, or else ngram)",
        choices=("none", "ngram", "draft", "medusa", "mtp", *AUX_DRAFTERS),
    )
    draft_model: str | None = option(None, "the draft model, an EAGLE-3 or DFlash drafter, or Medusa heads")
    num_draft_tokens: int | None = count_option("fix the draft length (default: adapt)", MAX_DRAFT_TOKENS)

    step_timeout: float = option(300.0, "seconds after which a step is hung", type=float, range=(0.1, 1e6))
    heartbeat_timeout: float = option(
        5.0, "seconds after which a rank that is silent and not working is lost", type=float, range=(2, 1e6)
    )
    on_rank_loss: str = option(
        "restart", "what to do when a rank dies", choices=("restart", "shrink", "exit")
    )
    spare_world: bool | None = option(
        None, "keep ranks asleep that take over from lost ones (default: in serve)", type=bool
    )
    keep_memory: bool = option(
        True, "with a spare world, let the weights and the KV cache outlive a lost rank", type=bool
    )
    hostfile: str | None = option(None, "passed to mpirun")
    mpirun_args: str = option("", "more arguments for mpirun")
    stats: str | None = option(None, "write statistics to this JSON file at exit")
    profiler_dir: str | None = option(
        None, "allow profiling, and write each rank's Chrome trace to this folder"
    )
    profiler_delay_steps: int = option(
        0, "steps to skip before a profile begins", type=int, range=(0, MAX_INT32)
    )
    profiler_max_steps: int = option(
        100, "steps after which a profile ends by itself", type=int, range=(1, 10_000)
    )
    enable_nvtx: bool = option(
        False,
        "mark steps, layers and blocks for Nsight Systems",
        type=bool,
        aliases=["enable_layerwise_nvtx_tracing"],
    )
    inject_fault: Sequence[str] = option((), "a drill, such as kind=error,rank=1,step=5", type=list)

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if value is None:
                setattr(self, declared.name, declared.default)
            else:
                setattr(self, declared.name, _plain_option(declared.name, value, declared.metadata))
        if not self.model:
            raise InputError("Give a model: a hub id, a Hugging Face folder, a checkpoint or a built engine.")
        if self.tokens_per_block and self.tokens_per_block.bit_count() != 1:
            raise InputError(f"tokens_per_block must be a power of two, not {self.tokens_per_block}.")
        self.max_images = _max_images(self.limit_mm_per_prompt or {})
        if urls := [host for host in self.allowed_media_domains if re.search(r"[/*]|^[^:]*:\d+$", host)]:
            raise InputError(
                f"allowed_media_domains takes whole host names, with no scheme or port, not {urls[0]!r:.60}."
            )
        self.kv_events = parse_kv_events(self.kv_events_config)
        self.faults = [Fault.parse(spec) for spec in self.inject_fault]
        if any((fault.replica or 0) >= self.dp_size for fault in self.faults):
            raise InputError(f"inject_fault needs a replica below dp_size, which is {self.dp_size}.")
        self.depths = _parse_partition(self.pp_partition) if self.pp_partition else ()
        if self.depths:
            if self.pp_size not in (None, len(self.depths)):
                raise InputError(
                    f"pp_partition has {len(self.depths)} stages, but pp_size is {self.pp_size}."
                )
            self.pp_size = len(self.depths)
        self.quantization, self.dtype = resolve_quantization(self.quantization, self.dtype)
        if self.draft_model and self.speculative is None:
            self.speculative = "draft"
        if self.speculative in ("draft", *AUX_DRAFTERS) and not self.draft_model:
            raise InputError(f"speculative {self.speculative} needs a draft_model.")
        if self.draft_model and self.speculative not in ("draft", "medusa", *AUX_DRAFTERS):
            raise InputError(f"speculative {self.speculative} has no use for a draft_model.")

    def most_logprobs(self, vocab_size: int) -> int:
        """`max_logprobs`, as a number of tokens of this vocabulary."""
        return vocab_size if self.max_logprobs == -1 else self.max_logprobs


def _max_images(limits: Mapping[str, Any]) -> int:
    """Read the image count of `limit_mm_per_prompt`. No other kind of media is taken, whatever its limit."""
    limit = limits.get("image", DEFAULT_MAX_IMAGES)
    count = limit.get("count", DEFAULT_MAX_IMAGES) if isinstance(limit, Mapping) else limit
    return plain_int("limit_mm_per_prompt's image", count, 0, MAX_INT32)


def _parse_partition(text: str) -> tuple[int, ...]:
    counts = re.split(r"[,\s]+", text.strip("[], \t\r\n"))
    if not all(re.fullmatch(r"[1-9][0-9]{0,5}", count) for count in counts):
        raise InputError(
            f"pp_partition must give each stage 1 or more layers, as in 17,15, not {text!r:.60}."
        )
    return tuple(map(int, counts))


def _plain_option(name: str, value: Any, details: Mapping[str, Any]) -> Any:
    """The value as the built-in type that `details` declares."""
    kind = details.get("type", str)
    if kind is bool:
        return plain_bool(name, value)
    if kind is int:
        return plain_int(name, value, *details["range"])
    if kind is float:
        return plain_float(name, value, *details["range"])
    if kind is object and isinstance(value, str):  # vLLM's older spelling, such as image=4,video=0.
        pairs = (item.strip().partition("=") for item in value.split(","))
        value = {key: int(count) if re.fullmatch("[0-9]{1,9}", count) else count for key, _, count in pairs}
        if not all(isinstance(count, int) for count in value.values()):
            raise InputError(f'{name} must be a JSON object, such as {{"image": 4}}.', name)
    if kind in (dict, object):
        return plain_object(name, value)
    if kind is list and "each" in details and isinstance(value, Mapping):
        value = [f"{key}={path}" for key, path in value.items()]
    if kind is list:
        return plain_strings(name, value, most=1000, longest=1000)
    if kind is parse_bytes:
        return parse_bytes(value)
    if "choices" in details and not (isinstance(value, str) and value in details["choices"]):
        raise InputError(f"{name} must be one of {', '.join(details['choices'])}, not {value!r:.60}.")
    return plain_str(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def resolve_quantization(spelling: str | None, dtype: str) -> tuple[str | None, str]:
    """Turn any spelling of a quantization into ours, with the dtype that it implies."""
    quantization, implied = QUANTIZATIONS[spelling] if spelling else (None, "auto")
    if "auto" not in (dtype, implied) and dtype != implied:
        raise InputError(f"quantization {spelling} means dtype {implied}, but dtype is {dtype}. Drop one.")
    return quantization, implied if dtype == "auto" else dtype
