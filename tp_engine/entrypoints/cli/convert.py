"""Convert a Hugging Face model to a checkpoint with one file for each rank."""

import argparse
import logging
from dataclasses import fields
from pathlib import Path

from tp_engine.checkpoints.native.manifest import read_manifest
from tp_engine.checkpoints.overrides import Overrides
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions, check_number
from tp_engine.declarations.model import ModelSpec
from tp_engine.entrypoints.cli.options import add_engine_options, add_model, given_options
from tp_engine.entrypoints.cli.parser import add_flag
from tp_engine.errors import InputError
from tp_engine.frontend.models import make_options
from tp_engine.quantization.formats import FORMATS
from tp_engine.user_files.replacing import is_same_file

log = logging.getLogger(__name__)

# TensorRT-LLM's flags that ask for something else unless they have this value, and what to do instead.
FIXED = {
    "cp_size": (1, "Split the model with --tp_size."),
    "moe_tp_size": (-1, "Experts are split over all ranks: see --expert_parallel."),
    "moe_ep_size": (-1, "Experts are split over all ranks: see --expert_parallel."),
    "embedding_sharding_dim": (0, "The embedding is split by vocabulary rows."),
    "group_size": (32, "int4 has groups of 32."),
}
REFUSED = {
    "smoothquant": "Use --quantization int8 or fp8.",
    "per_token": "Use --quantization int8 or fp8.",
    "quant_ckpt_path": "Give a quantized model's Hugging Face folder as --model_dir.",
    "int8_kv_cache": "Run with --kv_cache_dtype fp8.",
    "fp8_kv_cache": "Run with --kv_cache_dtype fp8.",
    "meta_ckpt_dir": "Give the model's Hugging Face folder as --model_dir.",
}
ALWAYS_ON = ("use_parallel_embedding", "load_by_shard", "load_model_on_cpu")
WEIGHT_ONLY_PRECISIONS = ("int8", "int4")  # The first is the default.
ENGINE_OPTIONS = (
    "tp_size",
    "pp_size",
    "dtype",
    "quantization",
    "random_weights",
    *(field.name for field in fields(Overrides)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(
        parser, ["model_dir", "model"], "hub id, Hugging Face folder, GGUF file or converted checkpoint"
    )
    add_flag(parser, ["output_dir"], Path, "a new or empty folder, or a checkpoint to replace", required=True)
    add_flag(parser, ["use_weight_only"], bool, "quantize to --weight_only_precision")
    add_flag(parser, ["weight_only_precision"], str, "int8 (the default) or int4")
    add_flag(parser, ["use_fp8"], bool, "the same as --quantization fp8")
    add_flag(parser, ["workers"], int, "weights to convert at once (default: 1)", default=1)
    add_flag(parser, ["medusa_model_dir"], str, "Medusa heads to store with the model")
    for name, (value, _) in FIXED.items():
        parser.add_argument(f"--{name}", type=int, default=value, help=argparse.SUPPRESS)
    for name in (*REFUSED, *ALWAYS_ON):
        parser.add_argument(f"--{name}", nargs="?", const=True, help=argparse.SUPPRESS)
    add_engine_options(parser, only=ENGINE_OPTIONS)


def run(args: argparse.Namespace) -> int:
    for name, (value, advice) in FIXED.items():
        if getattr(args, name) != value:
            raise InputError(f"--{name} {getattr(args, name)} is not supported. {advice}")
    for name, advice in REFUSED.items():
        if getattr(args, name) is not None:
            raise InputError(f"--{name} is not supported. {advice}")
    check_number("workers", args.workers, 1, 1024, whole=True)
    given = given_options(args)
    options = make_options(given)
    tp_size = given.get("tp_size", 1)

    from tp_engine.checkpoints.native.convert import convert

    spec = resolve_model(
        options.model,
        dtype=options.dtype,
        quantization=_quantization(args, options),
        random_weights=options.random_weights,
        medusa=args.medusa_model_dir,
        draft_layer=True,
        overrides=Overrides.of(options),
    )
    if _holds_source(args.output_dir, spec) and not _only_reshards(spec):
        raise InputError(
            f"{args.output_dir} holds the model that is being converted, which would be lost. "
            "Choose another --output_dir."
        )
    manifest = convert(spec, args.output_dir, tp_size, args.workers)
    formats = ", ".join(
        filter(None, (spec.precision.published, spec.precision.quantization, spec.precision.dtype))
    )
    megabytes = sum(manifest.files.values()) / 1e6
    print(f"Wrote {args.output_dir}: tp_size {tp_size}, {formats}, {megabytes:,.1f} MB")
    if (options.pp_size or 1) > 1:
        log.warning("A checkpoint serves any number of stages. Give --pp_size to build, or when you run it.")
    return 0


def _holds_source(output_dir: Path, spec: ModelSpec) -> bool:
    """Whether the source checkpoint's shards are in `output_dir`, or are links to those."""
    shards = spec.path.glob("rank*.safetensors")
    return any(is_same_file(shard.resolve().parent, output_dir) for shard in shards)


def _only_reshards(spec: ModelSpec) -> bool:
    """Return whether the conversion only reshards, so that its output may replace its source.

    The new checkpoint then holds every value of the old one.
    """
    if spec.kind != "converted":
        return False
    stored = read_manifest(spec.path)
    replaces_heads = spec.medusa_path is not None and stored.arch.medusa_heads > 0
    replaces_text = spec.tokenizer_path is not None or spec.chat_template is not None
    return spec.precision == stored.precision and not (replaces_heads or replaces_text)


def _quantization(args: argparse.Namespace, options: EngineOptions) -> str | None:
    """Return the quantization that the flags ask for. They must all agree."""
    precision = args.weight_only_precision
    if precision not in (None, *WEIGHT_ONLY_PRECISIONS):
        raise InputError(f"--weight_only_precision {precision} is not supported. Use int8 or int4.")
    if precision and not args.use_weight_only:
        raise InputError("--weight_only_precision needs --use_weight_only. Add it, or use --quantization.")
    asked = {options.quantization} if args.quantization else set()
    if args.use_weight_only:
        asked.add(precision or WEIGHT_ONLY_PRECISIONS[0])
    if args.use_fp8:
        asked.add("fp8")
    if len(asked) > 1:
        raise InputError(
            "--quantization, --use_weight_only and --use_fp8 ask for different formats. Keep one."
        )
    # In TensorRT-LLM and MLC-LLM, these two spellings mean a scale for each channel.
    if (precision and FORMATS[precision].group) or args.quantization == "q4f16_ft":
        log.warning(
            "int4 has a scale for every 32 weights, which is much more accurate than one for each channel."
        )
    return next(iter(asked), options.quantization)
