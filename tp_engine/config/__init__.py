"""What users can set: the engine's options, and how a request is sampled."""

from tp_engine.config.options import (
    DEFAULT_MAX_LOGPROBS,
    DTYPES,
    MAX_DRAFT_TOKENS,
    PUBLISHED_QUANTIZATIONS,
    QUANTIZATIONS,
    EngineOptions,
    Fault,
    resolve_quantization,
)
from tp_engine.config.sampling import MAX_CHOICES, RequestOutputKind, SamplingParams
from tp_engine.config.structured_outputs import StructuredOutputsParams
from tp_engine.config.values import check_number, parse_bytes

__all__ = [
    "DEFAULT_MAX_LOGPROBS",
    "DTYPES",
    "MAX_CHOICES",
    "MAX_DRAFT_TOKENS",
    "PUBLISHED_QUANTIZATIONS",
    "QUANTIZATIONS",
    "EngineOptions",
    "Fault",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "check_number",
    "parse_bytes",
    "resolve_quantization",
]
