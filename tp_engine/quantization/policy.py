"""Which format each matrix gets when the engine itself quantizes a model."""

from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision
from tp_engine.quantization.formats import FORMATS, GROUPED_INT8, INT8, WeightFormat


def rounded_precision(arch: Architecture, dtype: str, quantization: str | None) -> Precision:
    """Every exception to the plain meaning of `quantization` is listed by name.

    So a manifest means the same whatever these choices become.
    """
    formats: dict[str, WeightFormat] = {}
    if quantization == "int8":
        formats |= _in_groups(arch, dtype)
    if quantization == "int4":
        formats |= _most_sensitive(arch)
    if quantization and arch.delta_nets:
        formats |= _decay_and_strength(arch, dtype)
    return Precision(dtype, quantization, formats=formats)


def _in_groups(arch: Architecture, dtype: str) -> dict[str, WeightFormat]:
    """A scale for each 32 columns leaves a third of the error of a scale for each row."""
    by_row = [weight for weight in Shard(arch, Precision(dtype, "int8")).weights if weight.format == INT8]
    return {part.source: GROUPED_INT8 for weight in by_row for part in weight.parts}


def _most_sensitive(arch: Architecture) -> dict[str, WeightFormat]:
    """The head and the V projections keep 8 bits: a byte buys the most accuracy there."""
    head = "model.embed_tokens" if arch.tied else "lm_head"
    values = [f"model.layers.{layer}.self_attn.v_proj" for layer in range(len(arch.layers))]
    return {f"{module}.weight": INT8 for module in (head, *values)}


def _decay_and_strength(arch: Architecture, dtype: str) -> dict[str, WeightFormat]:
    """A delta net's are never rounded: their matrices are tiny, and their errors add up."""
    modules = [f"model.layers.{layer}.linear_attn" for layer in range(len(arch.layers))]
    return {f"{module}.in_proj_{it}.weight": FORMATS[dtype] for module in modules for it in "ab"}
