"""The frontend's state of one sequence: its tokens, text and logprobs so far.

This is all that a new world needs to resume the sequence after the ranks were lost.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from msgspec.structs import replace

from tp_engine import messages
from tp_engine.frontend.outputs import CompletionOutput
from tp_engine.frontend.text import Detokenizer
from tp_engine.logprobs import Logprob, PositionLogprobs
from tp_engine.messages import Request


@dataclass(slots=True)
class History:
    """What happened to a choice on its way, for the log and the metrics. Times are from time.monotonic."""

    submitted_at: float = 0.0
    scheduled_at: float = 0.0  # When it first joined a batch, or 0 if it has not.
    preemptions: int = 0
    recoveries: int = 0  # The failed steps and lost worlds that held it up.


class Choice:
    """One of a request's `n` sequences, which detokenizes its tokens as they arrive.

    Only the supervisor's thread changes it. Other threads read `output` once it is finished, or get deltas.
    """

    def __init__(
        self, request: Request, index: int, detokenizer: Detokenizer | None, eos_ids: Collection[int] = ()
    ) -> None:
        self.request = request
        self.id = request.id
        self.output = CompletionOutput(
            index,
            logprobs=None if request.params.logprobs is None else [],
            prompt_logprobs=None if request.params.prompt_logprobs is None else [None],
            cumulative_logprob=None if request.params.logprobs is None else 0.0,
        )
        self.on_delta: Callable[[CompletionOutput], None] | None = None
        self.on_finish: Callable[[Choice], None] | None = None
        self.first_token_at = 0.0  # Both times are from time.monotonic.
        self.finished_at = 0.0
        self.history = History()
        self.pooled: bytes | None = (
            None  # A pooling model's result, float32 [width]. It is set before `finish`.
        )
        self._detokenizer = detokenizer
        self._eos_ids = eos_ids
        self._pieces: list[str] = []

    def resumed(self) -> Request:
        """Return the request that makes a new world continue from the tokens and prompt logprobs so far."""
        scored = len(self.output.prompt_logprobs or ())
        if not self.output.token_ids and not scored:
            return self.request
        tokens = self.request.tokens + self.output.token_ids
        return replace(self.request, tokens=tokens, score_from=scored or None)

    def add_prompt_scores(self, scores: list[messages.Logprob]) -> None:
        """Append the logprobs of the prompt's next tokens."""
        if (so_far := self.output.prompt_logprobs) is not None:
            tokens = self.request.tokens[len(so_far) : len(so_far) + len(scores)]
            so_far += map(self._by_token_id, tokens, scores)

    def add(self, token: int, score: messages.Logprob | None) -> bool:
        """Append a committed token, and return whether it completes a stop string."""
        output = self.output
        if not output.token_ids:
            self.first_token_at = time.monotonic()
        output.token_ids.append(token)
        new_logprobs = []
        if score and output.logprobs is not None:
            new_logprobs = [self._by_token_id(token, score)]
            output.logprobs += new_logprobs
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + score.value

        text = ""
        detokenizer = self._detokenizer
        if detokenizer and (token not in self.request.stop_ids or detokenizer.include_stop_str_in_output):
            text = detokenizer.push(token)
            self._pieces.append(text)
        if self.on_delta:
            self.on_delta(self._delta(text, [token], new_logprobs))
        return detokenizer is not None and detokenizer.stopped

    def finish(self, reason: str, error: str | None = None) -> None:
        """Flush the detokenizer, set the finish reason and run the callbacks."""
        self.finished_at = time.monotonic()
        rest = self._detokenizer.flush() if self._detokenizer else ""
        output = self.output
        output.text = "".join(self._pieces) + rest
        output.error = error
        if reason == "stop":
            output.stop_reason = self._stop_reason()
        output.finish_reason = reason  # Last, since other threads take it to mean that the rest is set.
        if self.on_delta:
            self.on_delta(self._delta(rest, [], []))
        if self.on_finish:
            self.on_finish(self)

    def _by_token_id(self, token: int, score: messages.Logprob) -> PositionLogprobs:
        """Convert one position's scores to vLLM's mapping from token id to Logprob.

        Tokens that tie are ranked by their order in the top-k list, so no two share a rank.
        """
        ranked = [(token, score.value, max(score.rank, len(score.top) + 1))]
        ranked += ((id, value, rank) for rank, (id, value) in enumerate(score.top, 1))
        tokenizer = self._detokenizer.tokenizer if self._detokenizer else None
        position = PositionLogprobs()
        position.top_count = len(score.top)
        for id, value, rank in ranked:
            text = tokenizer.piece(id) if tokenizer else None
            position[id] = Logprob(value, rank, text)
        return position

    def _stop_reason(self) -> str | int | None:
        if self._detokenizer and self._detokenizer.stopped:
            return self._detokenizer.stop_reason
        last = self.output.token_ids[-1] if self.output.token_ids else None
        return last if last in self.request.stop_ids and last not in self._eos_ids else None

    def _delta(self, text: str, tokens: list[int], logprobs: list[PositionLogprobs]) -> CompletionOutput:
        output = self.output
        is_first = len(output.token_ids) == len(tokens)
        return CompletionOutput(  # This runs for every token, and keywords would double its cost.
            output.index,
            text,
            tokens,
            None if output.logprobs is None else logprobs,
            output.finish_reason,
            output.error,
            output.cached_tokens,
            output.prompt_logprobs if is_first else None,
            output.stop_reason,
            output.cumulative_logprob,
        )
