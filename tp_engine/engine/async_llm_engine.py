"""Where vLLM's users look for AsyncLLMEngine."""

from tp_engine.entrypoints.vllm_engines import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
