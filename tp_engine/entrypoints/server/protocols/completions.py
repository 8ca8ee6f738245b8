"""OpenAI's /v1/completions."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self

from tp_engine.entrypoints.server.generation import Generation
from tp_engine.entrypoints.server.protocols.choices import ChoicesBody, ChoicesReply
from tp_engine.entrypoints.server.reply import Json, ReplyContext
from tp_engine.errors import InputError
from tp_engine.frontend.chat.reply import Delta
from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.outputs import CompletionOutput
from tp_engine.frontend.text import Detokenizer, Tokenizer
from tp_engine.logprobs import PositionLogprobs


class CompletionBody(ChoicesBody):
    """One prompt or several, as text or as token ids."""

    PARAMETERS: ClassVar[Mapping[str, str]] = {"input_ids": "prompt", "json_schema": "response_format"}

    prompt: Any = None
    max_tokens: Any = 16
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None
    add_special_tokens: bool = True

    @classmethod
    def from_fields(cls, given: dict[str, Any]) -> Self:
        if "prompt" not in given:
            raise InputError("prompt is missing.", "prompt")
        return super().from_fields(given)

    def generation(self) -> Generation:
        prompt_logprobs = self.prompt_logprobs
        # The engine takes max_tokens 0 only from a request that scores its prompt.
        if self.echo and (self.logprobs is not None or self.max_tokens == 0):
            counts = (self.logprobs or 0, prompt_logprobs or 0)
            prompt_logprobs = -1 if -1 in counts else max(counts)
        params = self.sampling_params(
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=prompt_logprobs,
            add_special_tokens=self.add_special_tokens,
        )
        if self.best_of not in (None, 1, params.n):
            raise InputError("best_of is supported only when it equals n.", "best_of")
        return Generation(self._prompts(), params, self.cache_salt)

    def reply(self, context: ReplyContext) -> "CompletionReply":
        return CompletionReply(context, self)

    def _prompts(self) -> list[Any]:
        if self.prompt is None:
            return [None]
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = self.prompt if is_several else [self.prompt]
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise InputError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
        return list(prompts)


class CompletionReply(ChoicesReply):
    """The reply of /v1/completions. Each choice is raw text, which starts with its prompt under `echo`."""

    id_prefix = "cmpl"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, context: ReplyContext, body: CompletionBody) -> None:
        super().__init__(context, body)
        self._echo = body.echo
        self._adds_special_tokens = body.add_special_tokens
        self._offsets: dict[int, _Offsets] = {}  # By choice.

    def only_text(self, output: CompletionOutput, deltas: list[Delta]) -> tuple[Hashable, str]:
        return None, output.text

    def choice(self, output: CompletionOutput, deltas: list[Delta], job: Job, is_first: bool) -> Json:
        text = self._prompt_text(job) + output.text if self._echo and is_first else output.text
        return {"text": text, "logprobs": self._logprobs(output, job, is_first)}

    def _logprobs(self, output: CompletionOutput, job: Job, is_first: bool) -> Json | None:
        if output.logprobs is None:
            return None
        if is_first:
            start = len(self._prompt_text(job))
            self._offsets[output.index] = _Offsets(self.context.tokenizer, job.prompt_token_ids, start)
        tokens = output.token_ids
        scores: list[PositionLogprobs | None] = list(output.logprobs)
        offsets = self._offsets[output.index].place(tokens)
        if self._echo and is_first:
            tokens = job.prompt_token_ids + tokens
            scores = (output.prompt_logprobs or []) + scores
            offsets = self._prompt_offsets(job) + offsets
        return {
            "tokens": map(self.token_name, tokens),
            "token_logprobs": [None if score is None else score.value for score in scores],
            "top_logprobs": map(self._top, tokens, scores),
            "text_offset": offsets,
        }

    def _prompt_text(self, job: Job) -> str:
        tokenizer = self.context.tokenizer
        return job.prompt or (tokenizer.decode(job.prompt_token_ids) if tokenizer else "")

    def _prompt_offsets(self, job: Job) -> list[int]:
        tokenizer = self.context.tokenizer
        if job.prompt and tokenizer:  # Its text shows the special tokens that were typed in it.
            return tokenizer.text_offsets(job.prompt, self._adds_special_tokens)[-len(job.prompt_token_ids) :]
        return _Offsets(tokenizer, before=[], start=0).place(job.prompt_token_ids)

    def _top(self, token: int, score: PositionLogprobs | None) -> dict[str, float] | None:
        """Return the top logprobs and the sampled token's. Of two with one text, the likelier is kept."""
        if score is None:
            return None
        top: dict[str, float] = {}
        for id, value in (*score.top, (token, score.value)):
            top.setdefault(self.token_name(id), value)
        return top


class _Offsets:
    """Says where each token starts, in characters from the start of the prompt."""

    def __init__(self, tokenizer: Tokenizer | None, before: list[int], start: int) -> None:
        self._detokenizer = Detokenizer(tokenizer, before) if tokenizer else None
        self._next = start

    def place(self, tokens: Sequence[int]) -> list[int]:
        starts = []
        for token in tokens:
            starts.append(self._next)
            if self._detokenizer:
                self._next += len(self._detokenizer.push(token))
        return starts
