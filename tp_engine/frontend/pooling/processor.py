"""Validates a request to embed, classify or score, makes its jobs, and finishes their results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tp_engine.config.pooling import PoolingParams
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.pooling import Pooler
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import InputProcessor, Job
from tp_engine.frontend.pooling.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tp_engine.frontend.pooling.texts import Encoded, TextEncoder, cut_token_ids
from tp_engine.messages import Request, RequestParams

Vectors = NDArray[np.float32]
MIN_NORM = 1e-12
DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # The names that models give their documents' prompt.


class PoolingRequest(NamedTuple):
    """Some inputs, and what to compute for each. An input is a text, token ids or one of vLLM's prompts."""

    task: Literal["embed", "classify", "score"]
    inputs: Sequence[Any]  # For a score, these are the documents.
    params: PoolingParams
    queries: Sequence[Any] = ()  # For a score: one for all the documents, or one for each.
    cache_salt: str = ""


@dataclass(frozen=True)
class PoolingJobs:
    """The jobs of one request. Its methods give the results, once all the jobs have finished."""

    jobs: list[Job]
    pooler: Pooler
    params: PoolingParams
    width: int  # Of each job's result.
    queries: int = 0  # If an embedding model scores, this many first jobs are the queries.

    @property
    def prompt_tokens(self) -> int:
        return sum(len(job.prompt_token_ids) for job in self.jobs)

    def vectors(self) -> Vectors:
        """Return each job's embedding or probabilities, [jobs, width], or raise the first job's error."""
        for index, job in enumerate(self.jobs):
            if (choice := job.choices[0]).pooled is None:
                raise EngineError(f"Input {index} failed: {choice.output.error or 'it was cancelled'}")
        packed = b"".join(job.choices[0].pooled or b"" for job in self.jobs)
        vectors: Vectors = np.frombuffer(packed, np.float32).reshape(len(self.jobs), -1)
        vectors = vectors[:, : self.width]
        match self._activation():
            case "normalize":
                return _normalized(vectors)
            case "sigmoid":
                return np.exp(-np.logaddexp(0, -vectors))
            case "softmax":
                powers = np.exp(vectors - vectors.max(axis=1, keepdims=True))
                vectors = powers / powers.sum(axis=1, keepdims=True)
        return vectors

    def scores(self) -> list[float]:
        """Return each document's score: a reranker's own, or else the cosine of two embeddings."""
        vectors = self.vectors()
        if self.queries:
            queries, documents = np.split(_normalized(vectors), [self.queries])
            vectors = (queries * documents).sum(axis=1)
        return list(vectors.ravel().tolist())

    def embedding_outputs(self) -> list[EmbeddingRequestOutput]:
        return [
            EmbeddingRequestOutput(job.request_id, EmbeddingOutput(vector), *_usage(job))
            for job, vector in zip(self.jobs, self.vectors().tolist(), strict=True)
        ]

    def classification_outputs(self) -> list[ClassificationRequestOutput]:
        labels = self.pooler.labels
        return [
            ClassificationRequestOutput(
                job.request_id, ClassificationOutput(probs.tolist(), labels[probs.argmax()]), *_usage(job)
            )
            for job, probs in zip(self.jobs, self.vectors(), strict=True)
        ]

    def scoring_outputs(self) -> list[ScoringRequestOutput]:
        return [
            ScoringRequestOutput(job.request_id, ScoringOutput(score), *_usage(job))
            for job, score in zip(self.jobs[self.queries :], self.scores(), strict=True)
        ]

    def _activation(self) -> str | None:
        pooler, wanted = self.pooler, self.params.use_activation
        if not wanted:
            return pooler.activation if wanted is None else None
        if pooler.task == "embed":
            return "normalize"
        return pooler.activation or ("sigmoid" if len(pooler.labels) == 1 else "softmax")


def _usage(job: Job) -> tuple[list[int], int]:
    return job.prompt_token_ids, job.choices[0].output.cached_tokens


def _normalized(vectors: Vectors) -> Vectors:
    unit: Vectors = vectors / np.maximum(np.sqrt((vectors * vectors).sum(axis=1, keepdims=True)), MIN_NORM)
    return unit


class PoolingProcessor:
    """Validates and tokenizes the requests for a pooling model. One bad input refuses its whole request."""

    def __init__(self, spec: ModelSpec, inputs: InputProcessor) -> None:
        self._spec = spec
        self._inputs = inputs

    def prepare(self, request: PoolingRequest, limits: Limits) -> PoolingJobs:
        pooler = self._checked_pooler(request)
        params, context = request.params, limits.max_seq_len
        queries = 0
        if request.task != "score":
            encoded = self._encode(request.inputs, params, context, "input")
        elif len(request.queries) not in (1, len(request.inputs)):
            counts = f"{len(request.queries)} queries for {len(request.inputs)} documents"
            raise InputError(f"There are {counts}. Give one query, or one for each document.", "queries")
        elif pooler.task == "classify":
            texts = _texts(request.queries, "query"), _texts(request.inputs, "documents")
            encoded = self._texts.pairs(*texts, params, context)
        else:
            queries = len(request.queries)
            for_documents = replace(params, prompt_name=None, instruction=None)
            encoded = self._encode(request.queries, self._prompting(params, ["query"]), context, "query")
            encoded += self._encode(
                request.inputs, self._prompting(for_documents, DOCUMENT_PROMPTS), context, "documents"
            )
        width = params.dimensions or pooler.width(self._spec.arch.hidden_size)
        return PoolingJobs(list(self._jobs(encoded, request)), pooler, params, width, queries)

    @cached_property
    def _texts(self) -> TextEncoder:
        assert self._spec.arch.pooler is not None
        return TextEncoder(self._spec.arch.pooler, self._inputs.tokenizer("input"))

    def _checked_pooler(self, request: PoolingRequest) -> Pooler:
        name, pooler = self._spec.name, self._spec.arch.pooler
        if pooler is None:
            raise InputError(
                f"{name} generates text, and cannot {request.task}. Load an embedding model, a reranker or a "
                "classifier.",
                "model",
            )
        if request.task != pooler.task and (request.task != "score" or len(pooler.labels) > 1):
            kind = "an embedding model" if pooler.task == "embed" else "a classifier"
            kind = "a reranker" if len(pooler.labels) == 1 else kind
            raise InputError(f"{name} is {kind}, and cannot {request.task}.", "model")
        if not request.inputs:
            field = "documents" if request.task == "score" else "input"
            raise InputError(f"{field} must not be empty.", field)
        width = pooler.width(self._spec.arch.hidden_size)
        if (dimensions := request.params.dimensions) and (pooler.task != "embed" or dimensions > width):
            limit = f"is at most {width}" if pooler.task == "embed" else "is only for embeddings"
            raise InputError(f"dimensions {limit} with {name}.", "dimensions")
        return pooler

    def _prompting(self, params: PoolingParams, names: Sequence[str]) -> PoolingParams:
        """Choose the first of these prompts that the model has, unless the request has chosen."""
        if params.prompt_name is not None or params.instruction is not None:
            return params
        return replace(params, prompt_name=next(filter(self._texts.has_prompt, names), None))

    def _encode(
        self, inputs: Sequence[Any], params: PoolingParams, context: int, field: str
    ) -> list[Encoded]:
        inputs = list(map(_unwrapped, inputs))
        if any(isinstance(it, str) for it in inputs):
            return self._texts.texts(_texts(inputs, field), params, context, field)
        if params.prompt_name is not None or params.instruction is not None:
            raise InputError("A prompt can be added only to texts, not to token ids.", field)
        return [
            cut_token_ids(self._inputs.token_ids(field, ids), params, context, index, field)
            for index, ids in enumerate(inputs)
        ]

    def _jobs(self, encoded: list[Encoded], request: PoolingRequest) -> Iterator[Job]:
        arch = self._spec.arch
        has_two_types = arch.encoder is not None and arch.encoder.token_types > 1
        params = RequestParams(priority=request.params.priority)
        salt = request.cache_salt.encode(errors="surrogatepass")
        for index, (tokens, pool_from, second_segment) in enumerate(encoded):
            if not tokens:
                raise InputError(f"Input {index} has no tokens.", "input")
            if max(tokens) >= arch.vocab_size:
                raise InputError(
                    f"Input {index} has a token that the tokenizer knows and the model lacks.", "input"
                )
            id, job_id = self._inputs.new_ids()
            for_leader = Request(
                id, tokens, len(tokens), len(tokens), params, seed=0, cache_salt=salt, group=job_id
            )
            for_leader.pool_from = pool_from
            for_leader.second_segment = second_segment if has_two_types else 0
            yield Job(None, tokens, [Choice(for_leader, index, detokenizer=None)], str(job_id))


def _unwrapped(prompt: Any) -> Any:
    """Return the text or the token ids in one of vLLM's TextPrompt or TokensPrompt."""
    if not isinstance(prompt, Mapping):
        return prompt
    if len(prompt) != 1 or not prompt.keys() & {"prompt", "prompt_token_ids"}:
        raise InputError(
            "A prompt for a pooling model has only `prompt`, or only `prompt_token_ids`.", "input"
        )
    return next(iter(prompt.values()))


def _texts(inputs: Sequence[Any], field: str) -> list[str]:
    texts = list(map(_unwrapped, inputs))
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"{field} must hold only texts, and it has a {type(text).__name__}.", field)
    return texts
