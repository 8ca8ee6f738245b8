"""The planner's entry point: it makes a plan, explains what that gave up, and suggests settings that fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tp_engine.config import EngineOptions
from tp_engine.declarations.aux_drafter import SOURCE_PREFIX
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.parameters import count_parameters
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision
from tp_engine.planner.fit import Fitter, balanced_fitter
from tp_engine.planner.footprint import Device
from tp_engine.planner.plan import MemoryPlan, show_bytes
from tp_engine.quantization.formats import FORMATS, INT4, INT8
from tp_engine.quantization.policy import rounded_precision

USER_LIMITS = (
    "max_num_tokens",
    "max_batch_size",
    "max_seq_len",
    "kv_cache_free_gpu_mem_fraction",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
)
SUGGESTED_FORMATS = (INT8, INT4)
SUGGESTED_TP_SIZES = (2, 3, 4, 6, 8, 16, 32)


def plan_memory(
    spec: ModelSpec, draft: ModelSpec | None, options: EngineOptions, devices: Sequence[Device]
) -> MemoryPlan:
    """Make the memory plan for one rank on each device, with advice for the user."""
    fitter = balanced_fitter(spec, draft, options, devices)
    plan = fitter.fit()
    advice = list(_what_was_given_up(plan, spec, options))
    if plan.fits and plan.shape.pp_size == 1 and spec.arch.draft_layer and not fitter.spec.arch.draft_layer:
        advice.append("The MTP layer is left out, for lack of room. --speculative mtp loads it all the same.")
    if not plan.fits or plan.offload.has_layers:
        better = [
            _suggestion(change, other)
            for change, other in _alternatives(fitter)
            if other.fits and not (plan.fits and other.offload.has_layers)
        ]
        advice += better
        if not plan.fits and not better:
            advice.append(
                "No tp_size or quantization fits in this memory: it needs more, or a smaller model."
            )
    own = Shard(replace(spec.arch, draft_layer=None), spec.precision)  # As a model's size is published.
    return replace(plan, advice=tuple(advice), parameters=count_parameters(own))


def _what_was_given_up(plan: MemoryPlan, spec: ModelSpec, options: EngineOptions) -> Iterator[str]:
    rank = plan.tightest
    if not plan.fits:
        largest = max(rank.terms, key=rank.terms.__getitem__)
        yield (
            f"A rank needs at least {show_bytes(rank.total)} and has {show_bytes(rank.budget)}. "
            f"The largest term is {largest}, at {show_bytes(rank.terms[largest])}."
        )
        return
    wanted = options.max_seq_len or spec.arch.default_context
    if plan.limits.max_seq_len < wanted:
        full = "one step" if spec.arch.needs_whole_prompts else "the KV pool"
        yield f"max_seq_len is {plan.limits.max_seq_len}, not {wanted}, because {full} holds no more."
    pool = rank.terms["KV pool"] + rank.terms.get("recurrent states", 0)
    if (options.kv_cache_memory_bytes or 0) > rank.budget - rank.total + pool:
        yield f"The KV pool has {show_bytes(pool)}, less than kv_cache_memory_bytes, because no more is free."
    if not plan.offload:
        return
    layers = len(spec.arch.layers)
    parts = []
    if plan.offload.embedding:
        parts.append("the embedding table")
    if plan.offload.expert_layers:
        parts.append(f"the experts of {len(plan.offload.expert_layers)} of {layers} layers")
    if plan.offload.layers:
        parts.append(f"{len(plan.offload.layers)} of {layers} layers")
    yield (
        f"The weights take {show_bytes(rank.terms['weights'] + rank.offloaded_bytes)} a rank, which with "
        f"the buffers and KV pool is more than the {show_bytes(rank.budget)} available. "
        f"Offloading {' and '.join(parts)} to host memory makes it fit, at a cost in speed."
    )


def _suggestion(change: str, plan: MemoryPlan) -> str:
    offload = "with offload" if plan.offload.has_layers else "with no layer offloaded"
    return f"{change} fits {offload}, at max_seq_len {plan.limits.max_seq_len}."


def _fewest_bits(precision: Precision) -> int:
    """The bits of the model's smallest format, which holds most of the weights if formats are mixed."""
    own = (format for source, format in precision.formats.items() if not source.startswith(SOURCE_PREFIX))
    formats = (FORMATS[precision.quantization or precision.dtype], *own)
    return min(format.bits for format in formats)


def _alternatives(asked: Fitter) -> Iterator[tuple[str, MemoryPlan]]:
    """Yield other settings to suggest, each with its plan.

    Each changes one thing, and also drops the user's limits if it would not fit otherwise.
    """
    spec = asked.spec
    devices = asked.devices
    options = asked.options
    given: dict[str, Any] = {name: None for name in USER_LIMITS if getattr(options, name)}
    relaxed = replace(options, **given)
    flags = ", ".join(f"--{name}" for name in given)

    def attempt(change: str, spec: ModelSpec, devices: Sequence[Device]) -> tuple[str, MemoryPlan]:
        fitter = balanced_fitter(spec, asked.draft, options, devices)
        plan = fitter.fit()
        if plan.fits or not given:
            return change, plan
        return f"{change} without {flags}", fitter.with_limits(relaxed).fit()

    if given:
        yield f"Leaving out {flags}", asked.with_limits(relaxed).fit()

    if spec.arch.vision:
        yield attempt("--language_model_only", replace(spec, arch=spec.arch.without_vision("")), devices)

    precision = spec.precision
    of_what = " of the original model" if precision.quantization or precision.published else ""
    for format in SUGGESTED_FORMATS:
        if format.bits < _fewest_bits(precision):
            quantized = replace(spec, precision=rounded_precision(spec.arch, precision.dtype, format.name))
            yield attempt(f"--quantization {format.name}{of_what}", quantized, devices)

    if devices[0].kind != "cuda":
        return
    smallest = min(devices, key=lambda device: device.free)
    stages = len(asked.depths)
    for size in SUGGESTED_TP_SIZES:
        if len(devices) < size * stages and size <= spec.arch.max_tp_size:
            change, plan = attempt(f"--tp_size {size}", spec, [smallest] * size * stages)
            if plan.fits and not plan.offload.has_layers:
                yield change, plan
                return
