"""Resolves the user's arguments to an engine's options, model, draft model and world size."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tp_engine.checkpoints.hf.generation_config import with_generation_config
from tp_engine.checkpoints.native.built_engine import BuiltEngine, is_built_engine
from tp_engine.checkpoints.overrides import Overrides
from tp_engine.checkpoints.quantized.precision import with_quantization
from tp_engine.checkpoints.resolve import (
    published_drafter_method,
    resolve_model,
    stored_tp_size,
    with_drafter,
)
from tp_engine.config import QUANTIZATIONS, EngineOptions
from tp_engine.config.options import AUX_DRAFTERS
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.own_drafters import DraftModelSpec
from tp_engine.declarations.shard import check_tp_size
from tp_engine.declarations.stages import WorldShape, check_pp_size
from tp_engine.declarations.vision import VisionSpec
from tp_engine.errors import InputError
from tp_engine.frontend.adapters import resolve_adapters
from tp_engine.frontend.chat.request import check_parser_names
from tp_engine.frontend.images.families import IMAGE_FAMILIES
from tp_engine.frontend.text import load_tokenizer
from tp_engine.layers.base import ExpertSplit
from tp_engine.user_files.replacing import FileKind, Output, check_outputs

STATISTICS = FileKind("statistics that tp-engine wrote", rb'\{\s*"steps": \d+,.*"failed_steps": \d+')
SPECULATION_OPTIONS = ("speculative", "draft_model", "num_draft_tokens")
READ_OPTIONS = ("model", "draft_model", "tokenizer", "chat_template", "generation_config", "hostfile")
COMPARED_TOKENS = 500  # The size of the sample by which two vocabularies are compared.


def make_options(given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> EngineOptions:
    """Merge the sources of options into EngineOptions.

    The `given` options override those that a built engine has recorded, which override a command's
    `defaults`.
    """
    return EngineOptions(**_overlay(defaults or {}, with_built_options(given)))


def with_built_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `given` options on top of the recorded ones, if the model is a built engine."""
    folder = Path(str(given.get("model", ""))).expanduser()
    return _overlay(BuiltEngine.read(folder).all_options() if is_built_engine(folder) else {}, given)


def _overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `upper` over `lower`, dropping the options of `lower` that would contradict it."""
    dropped: list[str] = []
    if _speculation_method(upper, lower.get("speculative")) != lower.get("speculative"):
        dropped += SPECULATION_OPTIONS
    _, implied_dtype = QUANTIZATIONS.get(str(upper.get("quantization")), (None, "auto"))
    if implied_dtype != "auto":
        dropped.append("dtype")
    return {name: value for name, value in lower.items() if name not in dropped} | dict(upper)


def _speculation_method(given: Mapping[str, Any], otherwise: str | None) -> str | None:
    """Return the speculative decoding method that `given` names or implies, or else `otherwise`."""
    if given.get("speculative"):
        return str(given["speculative"])
    if given.get("draft_model") and otherwise != "medusa":
        return "draft"
    if given.get("num_draft_tokens") and otherwise == "none":
        return "ngram"
    return otherwise


def stats_output(path: str) -> Output:
    return Output("--stats", Path(path).expanduser(), STATISTICS)


def check_files(
    options: EngineOptions, outputs: Iterable[Output] = (), reads: Iterable[Path | None] = ()
) -> None:
    """Check that the engine's and a command's output files may be written, given the files they read."""
    own_outputs = [stats_output(options.stats)] if options.stats else []
    own_reads = [getattr(options, name) for name in READ_OPTIONS]
    check_outputs([*outputs, *own_outputs], [*reads, *own_reads])


def world_size(options: EngineOptions, external_size: int | None = None) -> int:
    """Return the number of ranks in one replica, which is tp_size * pp_size.

    `external_size` is the number of ranks that the user's own mpirun has started, if any.
    """
    pp_size = options.pp_size or 1
    if not external_size:
        return (options.tp_size or stored_tp_size(options.model)) * pp_size
    if (options.tp_size or external_size // pp_size) * pp_size != external_size:
        sizes = {"tp_size": options.tp_size, "pp_size": options.pp_size}
        given = " and ".join(f"{name} is {size}" for name, size in sizes.items() if size)
        raise InputError(f"{given}, but mpirun started {external_size} ranks. Make them agree.")
    return external_size


def resolve(
    options: EngineOptions, ranks: int, config_only: bool = False
) -> tuple[EngineOptions, ModelSpec, ModelSpec | None]:
    """Resolve the model for a world of `ranks` ranks, and check the options against it.

    Returns the options to send to the ranks, the model, and the draft model if there is one.
    """
    shape = WorldShape.of(ranks, options.pp_size)
    check_parser_names(None, options.reasoning_parser)
    for_drafter = Overrides(
        download_dir=options.download_dir, hf_token=options.hf_token, language_model_only=True
    )
    options = _with_drafters_method(options, for_drafter)
    mtp_is_optional = options.speculative is None and shape.pp_size == 1  # The planner may leave it out.
    spec = resolve_model(
        options.model,
        dtype=options.dtype,
        quantization=options.quantization,
        random_weights=options.random_weights,
        medusa=options.draft_model if options.speculative == "medusa" else None,
        draft_layer=None if mtp_is_optional else options.speculative == "mtp",
        config_only=config_only,
        overrides=Overrides.of(options),
    )
    spec = with_generation_config(spec, options.generation_config, options.override_generation_config or {})
    if spec.arch.pooler:
        _check_pooling_options(options, spec)
    if options.speculative in AUX_DRAFTERS and options.draft_model:
        weightless = config_only or spec.kind == "random"
        spec = with_drafter(spec, str(options.speculative), options.draft_model, weightless, for_drafter)
        _check_aux_drafter(options, spec, shape)
    _check_against_model(options, spec, shape)
    spec = replace(spec, adapters=resolve_adapters(options, spec))
    if vision := spec.arch.vision:
        spec = replace(spec, arch=replace(spec.arch, vision=_with_image_limit(vision, options)))
    if options.expert_parallel is not None:
        split: ExpertSplit = "expert" if options.expert_parallel else "tensor"
        spec = replace(spec, arch=spec.arch.with_expert_split(split, shape.tp_size))
    if not config_only:
        spec = _with_tokenizers_eos(spec)
    if options.speculative != "medusa":  # Heads that came with the model are neither loaded nor planned for.
        spec = replace(spec, arch=replace(spec.arch, medusa_heads=0))
    for_ranks = replace(options, hf_token=None)  # Ranks download nothing, and may be on other hosts.
    if options.speculative != "draft" or not options.draft_model:
        return for_ranks, spec, None
    draft = resolve_model(
        options.draft_model,
        random_weights=options.random_weights,
        config_only=config_only,
        overrides=for_drafter,
    )
    if draft.arch.recurrent_layers:
        raise InputError(
            f"{draft.name} cannot be a draft model, since it has recurrent layers (delta nets or Mamba-2). "
            "Choose another method with --speculative."
        )
    if not config_only and not _same_tokens(spec, draft):
        raise InputError(f"{draft.name} cannot draft for {spec.name}: they have different tokenizers.")
    is_quantized = draft.precision.quantization or draft.precision.published
    if draft.precision.dtype != "float32" and not is_quantized and draft.kind != "converted":
        # A draft costs the reading of these weights, and in int8 it is accepted as often.
        draft = with_quantization(draft, "int8")
    spec = replace(spec, arch=spec.arch.with_drafter(DraftModelSpec(spec.arch.vocab_size)))
    return for_ranks, spec, draft


def _with_image_limit(vision: VisionSpec, options: EngineOptions) -> VisionSpec:
    """Return the tower with the largest image that the options ask for and allow."""
    asked = IMAGE_FAMILIES[vision.kind].patches_asked_for(vision, options.mm_processor_kwargs or {})
    vision = replace(vision, max_patches=max(vision.max_patches, asked))
    if vision.bidirectional != "none" and options.max_num_tokens:
        return vision.within(options.max_num_tokens)
    return vision


def _with_drafters_method(options: EngineOptions, overrides: Overrides) -> EngineOptions:
    """Switch from `draft` to the method of the `draft_model`, if that is an EAGLE-3 or a DFlash drafter."""
    if options.speculative != "draft" or not options.draft_model:
        return options
    method = published_drafter_method(options.draft_model, overrides)
    if method not in (None, *AUX_DRAFTERS):
        raise InputError(
            f"{options.draft_model} is a drafter for {method!s:.40}, which is not supported. "
            f"These are: {', '.join(AUX_DRAFTERS)}."
        )
    return replace(options, speculative=method) if method else options


def _check_pooling_options(options: EngineOptions, spec: ModelSpec) -> None:
    if options.speculative not in (None, "none") or options.num_draft_tokens:
        raise InputError(f"{spec.name} generates no text, so it cannot use speculative decoding.")
    if options.lora_modules:
        raise InputError(
            f"{spec.name} is a pooling model, and cannot take lora_modules. Merge the adapter first."
        )


def _check_aux_drafter(options: EngineOptions, spec: ModelSpec, shape: WorldShape) -> None:
    if shape.pp_size > 1:
        raise InputError(
            f"--speculative {options.speculative} does not work with pp_size above 1. "
            "Choose --speculative ngram."
        )
    heads = min(attention.heads for attention in spec.arch.draft_attentions)
    if shape.tp_size > heads:
        raise InputError(
            f"tp_size {shape.tp_size} is impossible: the drafter has {heads} query heads "
            "and each rank needs one."
        )
    limit = spec.arch.drafter.draft_limit if spec.arch.drafter else None
    if limit and (options.num_draft_tokens or 0) > limit:
        raise InputError(
            f"num_draft_tokens is {options.num_draft_tokens}, but the blocks of {options.draft_model} hold "
            f"at most {limit} drafts."
        )


def _check_against_model(options: EngineOptions, spec: ModelSpec, shape: WorldShape) -> None:
    layers = len(spec.arch.layers)
    check_tp_size(spec.arch, shape.tp_size)
    check_pp_size(layers, shape.pp_size)
    if options.depths and sum(options.depths) != layers:
        raise InputError(f"pp_partition adds up to {sum(options.depths)} layers, but the model has {layers}.")
    ranks = shape.tp_size * shape.pp_size
    layers += len(spec.arch.draft_layers)
    for fault in options.faults:
        if fault.rank >= ranks or (fault.layer or 0) >= layers:
            raise InputError(f"inject_fault needs a rank below {ranks} and a layer below {layers}.")
    if options.speculative == "medusa" and not spec.arch.medusa_heads:
        raise InputError(f"{spec.name} has no Medusa heads. Give their folder as --draft_model.")
    if options.speculative == "mtp":
        _check_draft_layer(spec, shape)
    if options.num_draft_tokens and options.speculative == "none":
        raise InputError("num_draft_tokens has no effect with speculative none.")


def _check_draft_layer(spec: ModelSpec, shape: WorldShape) -> None:
    if spec.arch.draft_layer is None:
        raise InputError(
            f"{spec.name} has no draft layer, which --speculative mtp needs. The original files of "
            "DeepSeek V3, GLM-4.5, Qwen3-Next and Qwen3.5 have one, and converting them again keeps it. "
            "Or choose --speculative ngram."
        )
    if shape.pp_size > 1:
        raise InputError("--speculative mtp does not work with pp_size above 1. Choose --speculative ngram.")


def _with_tokenizers_eos(spec: ModelSpec) -> ModelSpec:
    """Add the tokenizer's EOS token to the model's.

    Some models name the token that ends a turn only in their tokenizer's files.
    """
    tokenizer = load_tokenizer(spec)
    eos_id = tokenizer.eos_token_id if tokenizer else None
    if eos_id is None or eos_id in spec.eos_ids or eos_id >= spec.arch.vocab_size:
        return spec
    return replace(spec, eos_ids=(*spec.eos_ids, eos_id))


def _same_tokens(target: ModelSpec, draft: ModelSpec) -> bool:
    """Return whether two models have the same tokenizer, judging by a sample of their vocabularies."""
    ours = load_tokenizer(target)
    theirs = load_tokenizer(draft)
    if not ours or not theirs:
        return target.arch.vocab_size == draft.arch.vocab_size
    # The ends of a vocabulary are left out, since models of one family differ in their special tokens.
    shared = min(ours.vocab_size, theirs.vocab_size)
    sampled_ids = range(shared // 10, shared * 9 // 10, 1 + shared // COMPARED_TOKENS)
    return all(ours.piece_bytes(id) == theirs.piece_bytes(id) for id in sampled_ids)
