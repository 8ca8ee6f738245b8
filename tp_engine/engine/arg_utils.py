"""Re-exports the engine's argument classes at the import path that vLLM uses."""

from tp_engine.entrypoints.cli.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
