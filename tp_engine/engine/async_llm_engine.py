"""Re-exports AsyncLLMEngine at the import path that vLLM uses."""

from tp_engine.entrypoints.vllm_engines import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
