"""Which format each matrix gets when the engine itself quantizes a model."""

from dataclasses import replace

from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.aux_drafter import SOURCE_PREFIX
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision, Role
from tp_engine.quantization.formats import FORMATS, GROUPED_INT8, INT8, WeightFormat


def rounded_precision(arch: Architecture, dtype: str, quantization: str | None) -> Precision:
    """Choose each matrix's format for `--quantization`.

    Every exception to the plain meaning of `quantization` is listed by name, so a manifest keeps its meaning
    if this policy changes.
    """
    formats: dict[str, WeightFormat] = {}
    # An encoder is bound by arithmetic, which is faster with one scale for each row.
    if quantization == "int8" and not arch.encoder:
        formats |= _in_groups(arch, dtype)
    if quantization == "int4":
        formats |= _most_sensitive(arch)
    if quantization and arch.delta_nets:
        formats |= _delta_net_gates(arch, dtype)
    if quantization and arch.pooler:  # Its layers are tiny, and their errors would go straight to the result.
        formats |= {f"{dense.module}.weight": FORMATS[dtype] for dense in arch.pooler.dense}
    return Precision(dtype, quantization, formats=formats)


def with_drafters_formats(arch: Architecture, precision: Precision) -> Precision:
    """Choose the formats of an EAGLE-3 or a DFlash drafter's matrices.

    A draft costs the reading of these weights and cannot change the output, so a 16-bit model's drafter is
    rounded to int8. `fc` is never rounded, because it reads residual streams that have huge outliers.
    """
    formats: dict[str, WeightFormat] = {}
    if precision.dtype != "float32" and precision.quantization in (None, "int8"):
        weights = Shard(arch, Precision(precision.dtype)).weights
        sources = (part.source for it in weights if it.role in (Role.MATRIX, Role.HEAD) for part in it.parts)
        formats = {source: GROUPED_INT8 for source in sources if source.startswith(SOURCE_PREFIX)}
    formats[f"{SOURCE_PREFIX}fc.weight"] = FORMATS[precision.dtype]
    return replace(precision, formats=precision.formats | formats)


def _in_groups(arch: Architecture, dtype: str) -> dict[str, WeightFormat]:
    """Give int8 matrices a scale per 32 columns, which has a third of the error of a scale per row."""
    by_row = [weight for weight in Shard(arch, Precision(dtype, "int8")).weights if weight.format == INT8]
    return {part.source: GROUPED_INT8 for weight in by_row for part in weight.parts}


def _most_sensitive(arch: Architecture) -> dict[str, WeightFormat]:
    """Keep the LM head and the V projections in int8, where the extra bits buy the most accuracy."""
    head = "model.embed_tokens" if arch.tied or arch.pooler else "lm_head"
    values = [f"model.layers.{layer}.self_attn.v_proj" for layer in range(len(arch.layers))]
    return {f"{module}.weight": INT8 for module in (head, *values)}


def _delta_net_gates(arch: Architecture, dtype: str) -> dict[str, WeightFormat]:
    """Leave Gated DeltaNet's decay and beta projections unquantized.

    They are tiny, and their errors accumulate in the state.
    """
    modules = [f"model.layers.{layer}.linear_attn" for layer in range(len(arch.layers))]
    return {f"{module}.in_proj_{it}.weight": FORMATS[dtype] for module in modules for it in "ab"}
