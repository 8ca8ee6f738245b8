"""A tensor-parallel LLM inference engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tp_engine.config import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tp_engine.config.compat.vllm_python import MISSING_NAMES
from tp_engine.config.pooling import PoolingParams
from tp_engine.errors import EngineError, InputError
from tp_engine.inputs import EmbedsPrompt, PromptType, TextPrompt, TokensPrompt
from tp_engine.lora.request import LoRARequest

if TYPE_CHECKING:
    from tp_engine.entrypoints.llm import LLM, AsyncLLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EmbedsPrompt",
    "EngineArgs",
    "EngineError",
    "FlexibleArgumentParser",
    "InputError",
    "LLMEngine",
    "LoRARequest",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# These load on first use, so that a rank or `--help` does not pay for them.
_MODULE_OF = {
    "LLM": "entrypoints.llm",
    "AsyncLLM": "entrypoints.llm",
    "AsyncLLMEngine": "entrypoints.vllm_engines",
    "LLMEngine": "entrypoints.vllm_engines",
    "CompletionOutput": "frontend.outputs",
    "RequestOutput": "frontend.outputs",
    "ClassificationOutput": "frontend.pooling.outputs",
    "ClassificationRequestOutput": "frontend.pooling.outputs",
    "EmbeddingOutput": "frontend.pooling.outputs",
    "EmbeddingRequestOutput": "frontend.pooling.outputs",
    "PoolingRequestOutput": "frontend.pooling.outputs",
    "ScoringOutput": "frontend.pooling.outputs",
    "ScoringRequestOutput": "frontend.pooling.outputs",
    "AsyncEngineArgs": "entrypoints.cli.engine_args",
    "EngineArgs": "entrypoints.cli.engine_args",
    "FlexibleArgumentParser": "entrypoints.cli.engine_args",
}


def __getattr__(name: str) -> Any:
    if name in MISSING_NAMES:  # `from ... import` would drop the message of an AttributeError.
        raise ImportError(f"tp_engine has no {name}. {MISSING_NAMES[name]}")
    if name in ("logprobs", "outputs", "sampling_params"):  # vLLM has these loaded with its package.
        return import_module(f"tp_engine.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'tp_engine' has no attribute {name!r}")
    return getattr(import_module(f"tp_engine.{_MODULE_OF[name]}"), name)
