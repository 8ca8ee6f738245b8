"""Decides the format of every matrix: from the files' tensors, from a config alone, or as the user asks."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from tp_engine.checkpoints.entry import AnyEntry, PackedEntry
from tp_engine.checkpoints.gguf.files import is_gguf
from tp_engine.checkpoints.quantized.scheme import Scheme
from tp_engine.config import PUBLISHED_QUANTIZATIONS
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision, Role, Weight, expert_name
from tp_engine.errors import InputError
from tp_engine.layers.specs import MlpAndMoESpec
from tp_engine.quantization.encodings import kernel_format
from tp_engine.quantization.formats import WeightFormat
from tp_engine.quantization.policy import rounded_precision

FormatOf = Callable[[Weight, str], WeightFormat | None]  # Takes a declared name. None is not quantized.


def stored_precision(
    arch: Architecture, dtype: str, method: str, tensors: Mapping[str, AnyEntry]
) -> Precision:
    """Derive each matrix's format from the files. `tensors` must be checked, and have declared names."""
    packed = {name: entry for name, entry in tensors.items() if isinstance(entry, PackedEntry)}
    formats = {name: entry.format for name, entry in packed.items() if entry.format.is_quantized}
    matrices = _matrices(arch)
    kept_apart: list[str] = []
    if any(entry.column_order for entry in packed.values()):
        for weight in matrices:
            for single in weight.each():
                names = [part.source for part in single.parts if part.source in formats]
                if len({packed[name].column_order for name in names}) < 2:
                    continue
                if weight.experts:  # An expert's gate and up must be one matrix.
                    del formats[names[0]]
                else:
                    kept_apart += names
    precision = _tabulate(matrices, dtype, method, lambda _, name: formats.get(name), experts_differ=True)
    return replace(precision, kept_apart=tuple(kept_apart))


def configured_precision(arch: Architecture, dtype: str, scheme: Scheme) -> Precision:
    """Predict each matrix's format from the quantization config alone, for a model without its weights."""
    scale_type = "float16" if scheme.method in ("gptq", "awq", "auto-round") else dtype
    # Gemma 4 publishes its experts and its router beside its MLP, so a pattern for `mlp` does not cover them.
    is_beside_mlp = any(isinstance(block, MlpAndMoESpec) for block in arch.blocks())

    def format_of(weight: Weight, name: str) -> WeightFormat | None:
        assert weight.columns is not None
        if is_beside_mlp:
            name = name.replace(".mlp.experts.", ".experts.").replace(".mlp.gate.", ".router.proj.")
        # Quantizers take the indexer's key projection for an ordinary linear layer.
        is_linear = weight.role is Role.MATRIX or name.endswith(".indexer.wk.weight")
        encoding = scheme.encoding_of(name.removesuffix(".weight"), is_linear)
        return kernel_format(encoding, weight.columns.width, scale_type) if encoding else None

    experts_differ = any(rule.modules.tells_experts_apart for rule in scheme.rules)
    return _tabulate(_matrices(arch), dtype, scheme.method, format_of, experts_differ)


def _matrices(arch: Architecture) -> list[Weight]:
    """Return the matrices that may come quantized.

    That excludes Medusa heads, which are never published quantized, and MLA's kv_b_proj and a vision
    tower, which are always dequantized.
    """
    whole = Shard(replace(arch, medusa_heads=0, vision=None), Precision("float32"))
    return [weight for weight in whole.weights if weight.columns and weight.role is not Role.BY_HEAD]


def _tabulate(
    matrices: list[Weight], dtype: str, method: str, format_of: FormatOf, experts_differ: bool
) -> Precision:
    """Build the Precision.

    A layer's experts get one entry for their commonest format, and each exception gets its own.
    """
    formats: dict[str, WeightFormat] = {}
    odd_experts: dict[str, dict[int, WeightFormat | None]] = {}
    for weight in matrices:
        experts = weight.experts if weight.experts and experts_differ else (0,)
        for part in weight.parts:
            by_expert = {expert: format_of(weight, expert_name(part.source, expert)) for expert in experts}
            ((usual, _),) = Counter(by_expert.values()).most_common(1)
            if usual is not None:
                formats[part.source] = usual
            if odd := {expert: format for expert, format in by_expert.items() if format != usual}:
                odd_experts[part.source] = odd
    if not formats and not odd_experts:
        return Precision(dtype)
    return Precision(dtype, published=method, formats=formats, odd_experts=odd_experts)


def with_quantization(spec: ModelSpec, asked: str | None) -> ModelSpec:
    """Apply --quantization, which may also just name what the model already is."""
    stored = spec.precision
    method = "gguf" if is_gguf(spec.path) else stored.published
    if asked is None or _agrees(asked, stored, method):
        return spec
    current = stored.quantization or stored.published
    if asked in PUBLISHED_QUANTIZATIONS:
        actual = f"is quantized with {current}" if current else "is not quantized"
        raise InputError(
            f"--quantization {asked} names a published format, and {spec.name} {actual}. "
            "Leave the option out: a model's files say what they hold."
        )
    if current and spec.kind != "random":
        raise InputError(
            f"{spec.name} is already quantized to {current}, and cannot become {asked}. "
            f"Leave out --quantization, or convert the original model with --quantization {asked}."
        )
    rounded = rounded_precision(spec.arch, stored.dtype, asked)
    return replace(spec, precision=replace(rounded, kv_scales=stored.kv_scales))


def _agrees(asked: str, stored: Precision, method: str | None) -> bool:
    if asked == stored.quantization or method in PUBLISHED_QUANTIZATIONS.get(asked, ()):
        return True
    return stored.published is not None and {format.codes for format in stored.formats.values()} == {asked}
