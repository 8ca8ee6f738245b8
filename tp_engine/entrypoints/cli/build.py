"""Record limits for a checkpoint, check them against the memory plan, and compile the kernels."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tp_engine.checkpoints.native.built_engine import engine_output, write_engine
from tp_engine.config import EngineOptions, SamplingParams, check_number
from tp_engine.config.options import AUX_DRAFTERS
from tp_engine.declarations.model import ModelSpec
from tp_engine.entrypoints.cli.options import add_engine_options, given_options
from tp_engine.entrypoints.cli.parser import add_flag, user_path
from tp_engine.entrypoints.llm import LLM
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.models import check_files, make_options, with_built_options

LONGEST_CHECK_PROMPT = 128  # Tokens.
# TensorRT-LLM's switches for what the engine always does.
ALWAYS_ON = (
    "context_fmha",
    "paged_kv_cache",
    "use_paged_context_fmha",
    "remove_input_padding",
    "use_fused_mlp",
)
# TensorRT-LLM's plugins. Each is given a type, which must be the one that the engine computes in.
PLUGINS = ("gemm_plugin", "gpt_attention_plugin", "nccl_plugin")
FIXED = {"max_beam_width": "1", "kv_cache_type": "paged"}
# What an engine folder records. The other options describe one run, and apply only to the check made here.
RECORDED = (
    "tp_size",
    "pp_size",
    "pp_partition",
    "kv_cache_dtype",
    "max_batch_size",
    "max_num_tokens",
    "max_seq_len",
    "tokens_per_block",
    "kv_cache_free_gpu_mem_fraction",
    "gpu_memory_utilization",
    "max_tokens_in_paged_kvcache",
    "kv_cache_memory_bytes",
    "max_logprobs",
    "device_memory",
    "kv_host_cache_bytes",
    "enable_kv_cache_reuse",
    "enable_chunked_context",
    "scheduler_policy",
    "speculative",
    "num_draft_tokens",
    "expert_parallel",
    "hf_overrides",
    "generation_config",
    "override_generation_config",
    "download_dir",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint_dir", dest="model", help="the output of convert, or any model")
    add_flag(parser, ["output_dir"], Path, "the engine's folder; no weights are copied", required=True)
    parser.add_argument("--max_input_len", type=int, help="with --max_output_len, gives max_seq_len")
    parser.add_argument("--max_output_len", type=int)
    parser.add_argument("--workers", type=int, help="accepted; every rank compiles at once")
    for name in ALWAYS_ON:
        add_flag(parser, [name], bool, "always on")
    for name in (*PLUGINS, *FIXED):
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    add_engine_options(parser)


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    given = with_built_options(given_options(args) | _length_option(args))
    options = make_options(given)
    # An engine that is built again from itself keeps what it had recorded, so it need not be protected.
    check_files(options, [engine_output(args.output_dir)], reads=[args.config])
    with LLM(options) as llm:
        _check_engine(llm, args)
        spec = llm.engine.spec
        plan = llm.engine.plan

    write_engine(spec, args.output_dir, _recorded(options, given, spec))
    print(f"Wrote {args.output_dir}: {plan.summary()}")
    return 0


def _recorded(options: EngineOptions, given: Collection[str], spec: ModelSpec) -> dict[str, Any]:
    """Return the options to store in the engine folder, in a form that any working directory can use."""
    recorded = {name: getattr(options, name) for name in RECORDED if name in given}
    if options.speculative in ("draft", *AUX_DRAFTERS):
        recorded |= {"speculative": options.speculative, "draft_model": options.draft_model}
    if spec.tokenizer_path:
        recorded["tokenizer"] = str(spec.tokenizer_path)
    if spec.chat_template:
        recorded["chat_template"] = spec.chat_template
    for name in ("draft_model", "generation_config", "download_dir"):
        if recorded.get(name) not in (None, "auto", "vllm") and user_path(recorded[name]).exists():
            recorded[name] = str(user_path(recorded[name]).resolve())
    return recorded


def _check_flags(args: argparse.Namespace) -> None:
    for name in ALWAYS_ON:
        if getattr(args, name) is False:
            raise InputError(
                f"--{name} cannot be disabled: the engine always works that way. Leave the flag out."
            )
    for name, value in FIXED.items():
        if getattr(args, name) not in (None, value):
            raise InputError(f"--{name} {getattr(args, name)} is not supported, only {value}.")
    for name in ("max_input_len", "max_output_len", "workers"):
        check_number(name, getattr(args, name), 1, whole=True)


def _length_option(args: argparse.Namespace) -> dict[str, Any]:
    """Derive max_seq_len from --max_input_len and --max_output_len, if they determine it."""
    max_seq_len = given_options(args).get("max_seq_len")
    if args.max_input_len and args.max_output_len:
        total = args.max_input_len + args.max_output_len
        if max_seq_len not in (None, total):
            raise InputError(
                f"--max_seq_len is not --max_input_len plus --max_output_len, {total}. Drop one."
            )
        return {"max_seq_len": total}
    if args.max_output_len and max_seq_len is None:
        raise InputError("--max_output_len needs --max_input_len. Or give their sum as --max_seq_len.")
    return {}


def _check_engine(llm: LLM, args: argparse.Namespace) -> None:
    limits = llm.engine.plan.limits
    dtype = llm.engine.spec.precision.dtype
    if (args.max_input_len or 0) > limits.max_seq_len:
        raise InputError(f"--max_input_len is more than max_seq_len, {limits.max_seq_len}.")
    for name in PLUGINS:
        if getattr(args, name) not in (None, "auto", dtype):
            raise InputError(
                f"--{name} {getattr(args, name)} does not match the model's {dtype}. "
                "Use auto, or set --dtype."
            )
    # The warm-up runs on padding. This is a real prompt, through the scheduler.
    length = max(1, min(limits.max_num_tokens, limits.max_seq_len - 1, LONGEST_CHECK_PROMPT))
    for result in llm.generate([[0] * length, [0]], SamplingParams(max_tokens=1), use_tqdm=False):
        if error := result.outputs[0].error:
            raise EngineError(error)
