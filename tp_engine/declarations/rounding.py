"""Which format each matrix gets when the engine itself quantizes a model."""

from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.formats import FORMATS, INT8
from tp_engine.declarations.weights import Precision


def rounded_precision(arch: Architecture, dtype: str, quantization: str | None) -> Precision:
    """Under int4, the head and the V projections keep 8 bits: a byte buys the most accuracy there.

    A delta net's decay and strength are never rounded: their matrices are tiny, and their errors add up.
    All are listed by name, so that a manifest means the same whatever this choice becomes.
    """
    formats = {}
    if quantization and arch.delta_nets:
        for layer in range(len(arch.layers)):
            formats |= {
                f"model.layers.{layer}.linear_attn.in_proj_{it}.weight": FORMATS[dtype] for it in "ab"
            }
    if quantization != "int4":
        return Precision(dtype, quantization, formats=formats)
    head = "model.embed_tokens" if arch.tied else "lm_head"
    values = [f"model.layers.{layer}.self_attn.v_proj" for layer in range(len(arch.layers))]
    return Precision(
        dtype, quantization, formats=formats | {f"{module}.weight": INT8 for module in (head, *values)}
    )
