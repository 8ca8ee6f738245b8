"""Where vLLM's users look for these."""

from tp_engine.entrypoints.cli.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
