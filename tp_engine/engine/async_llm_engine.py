"""Where vLLM's users look for AsyncLLMEngine."""

from tp_engine.front.vllm_engines import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
