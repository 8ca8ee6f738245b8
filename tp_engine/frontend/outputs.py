"""The results of a request, under vLLM's names."""

from dataclasses import dataclass, field

from tp_engine.frontend.chat.reply import ToolCall, Transcript
from tp_engine.logprobs import PositionLogprobs


@dataclass(slots=True)
class CompletionOutput:
    """The output of one choice. In a stream it is a delta: only what was added since the last one."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # The token that ends the text is included.
    logprobs: list[PositionLogprobs] | None = None  # For each token.
    finish_reason: str | None = None  # stop, length, error or cancelled
    error: str | None = None
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
    # For each prompt token; the first has none. A stream gives these once, with the choice's first output.
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    stop_reason: str | int | None = None  # The stop string or the id in stop_token_ids that ended it.
    cumulative_logprob: float | None = None  # Of all the choice's tokens so far, if logprobs are asked for.
    # A chat's `text` is also parsed into these fields, as the server does. Streamed deltas have only `text`.
    content: str | None = None
    reasoning: str | None = None  # None if there was no reasoning.
    tool_calls: list[ToolCall] = field(default_factory=list)

    def read_from(self, transcript: Transcript) -> None:
        """Set `content`, `reasoning` and `tool_calls` from a parsed chat reply."""
        self.content = transcript.content
        self.reasoning = transcript.reasoning or None
        self.tool_calls = transcript.tool_calls

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """A request's prompt, and an output for each of its choices."""

    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    request_id: str = ""
    finished: bool = True  # Whether every choice has ended.
    metrics: None = None  # vLLM's timings of a request, which are not kept.

    @property
    def prompt_logprobs(self) -> list[PositionLogprobs | None] | None:
        return self.outputs[0].prompt_logprobs

    @property
    def num_cached_tokens(self) -> int:
        return self.outputs[0].cached_tokens
