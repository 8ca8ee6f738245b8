"""Where vLLM's users look for these."""

from tp_engine.frontend.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
