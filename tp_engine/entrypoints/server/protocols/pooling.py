"""OpenAI's embeddings API, and vLLM's routes for reranking, scoring and classification."""

import base64
import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from tp_engine.config.pooling import PoolingParams
from tp_engine.entrypoints.server.bodies import Body
from tp_engine.entrypoints.server.reply import Json
from tp_engine.errors import InputError
from tp_engine.frontend.pooling.processor import PoolingJobs, PoolingRequest

BYTES_PER_NUMBER = 24
BYTES_PER_BASE64_NUMBER = 6


class PoolingBody(Body):
    """The body of any request to a pooling model."""

    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {
        "messages": [],
        "truncation_side": ["right"],
        "embed_dtype": ["float32"],
        "endianness": ["native", "little"],
        "max_tokens_per_query": [0],
        "max_tokens_per_doc": [0],
    }

    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str = Field("", max_length=256)
    user: str | None = None  # It has no effect.

    @abstractmethod
    def request(self) -> PoolingRequest:
        """Translate the body into the engine's request."""

    @abstractmethod
    def results(self, done: PoolingJobs, request_id: str) -> Json:
        """Return the fields of the reply that this route does not share with the others."""

    def reply_bytes(self, prepared: PoolingJobs) -> int:
        """Estimate the size of the numbers in the reply."""
        return len(prepared.jobs) * (1 if prepared.queries else prepared.width) * self._bytes_per_number()

    def _bytes_per_number(self) -> int:
        return BYTES_PER_NUMBER

    def reply(self, done: PoolingJobs, model: str, request_id: str) -> Json:
        usage = {"prompt_tokens": done.prompt_tokens, "total_tokens": done.prompt_tokens}
        return {**self.results(done, request_id), "model": model, "usage": usage}

    def _params(self, **more: Any) -> PoolingParams:
        names = PoolingParams.__dataclass_fields__.keys() & PoolingBody.model_fields.keys()
        return PoolingParams(**{name: getattr(self, name) for name in names} | more)


def _listed(id: str, data: Iterable[Json]) -> Json:
    return {"id": id, "object": "list", "created": int(time.time()), "data": data}


def _each(inputs: str | list[Any]) -> list[Any]:
    """Return a list of inputs. A list of token ids is one input."""
    return [inputs] if isinstance(inputs, str) or (inputs and isinstance(inputs[0], int)) else inputs


class EmbeddingsBody(PoolingBody):
    """The body of /v1/embeddings."""

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None  # vLLM's earlier name for `use_activation`.

    def request(self) -> PoolingRequest:
        normalizes = self.normalize if self.use_activation is None else self.use_activation
        params = self._params(dimensions=self.dimensions, use_activation=normalizes)
        return PoolingRequest("embed", _each(self.input), params)

    def results(self, done: PoolingJobs, request_id: str) -> Json:
        def encoded(vector: Any) -> Any:
            if self.encoding_format == "float":
                return vector.tolist()
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        vectors = enumerate(done.vectors())
        data = ({"index": index, "object": "embedding", "embedding": encoded(it)} for index, it in vectors)
        return _listed(f"embd-{request_id}", data)

    def _bytes_per_number(self) -> int:
        return BYTES_PER_NUMBER if self.encoding_format == "float" else BYTES_PER_BASE64_NUMBER


class ClassifyBody(PoolingBody):
    """The body of /classify."""

    input: str | list[Any]

    def request(self) -> PoolingRequest:
        return PoolingRequest("classify", _each(self.input), self._params())

    def results(self, done: PoolingJobs, request_id: str) -> Json:
        outputs = (it.outputs for it in done.classification_outputs())
        data = [
            {"index": index, "label": it.label, "probs": it.probs, "num_classes": it.num_classes}
            for index, it in enumerate(outputs)
        ]
        return _listed(f"classify-{request_id}", data)


class ScoreBody(PoolingBody):
    """The body of /v1/score. vLLM has had several names for its two lists of texts."""

    queries: str | list[str] | None = None
    documents: str | list[str] | None = None
    items: str | list[str] | None = None
    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_1: str | list[str] | None = None
    data_2: str | list[str] | None = None

    def request(self) -> PoolingRequest:
        queries = self._one_of("queries", "text_1", "data_1")
        return PoolingRequest(
            "score", self._one_of("documents", "text_2", "data_2", "items"), self._params(), queries
        )

    def results(self, done: PoolingJobs, request_id: str) -> Json:
        data = [{"index": index, "object": "score", "score": it} for index, it in enumerate(done.scores())]
        return _listed(f"score-{request_id}", data)

    def _one_of(self, *names: str) -> list[Any]:
        given = [value for name in names if (value := getattr(self, name)) is not None]
        if len(given) != 1:
            raise InputError(f"Give exactly one of {', '.join(names)}.", names[0])
        return _each(given[0])


class RerankBody(PoolingBody):
    """The body of /v1/rerank, which is also Jina's and Cohere's."""

    query: str
    documents: str | list[Any]  # Each is a text, or an object with its `text`.
    top_n: int = Field(0, ge=0)  # 0 means all.
    return_documents: bool = True

    def request(self) -> PoolingRequest:
        return PoolingRequest("score", self._texts(), self._params(), [self.query])

    def results(self, done: PoolingJobs, request_id: str) -> Json:
        scores = done.scores()
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best_first]
        if self.return_documents:
            texts = self._texts()
            for result in results:
                result["document"] = {"text": texts[result["index"]]}
        return {"id": f"rerank-{request_id}", "results": results}

    def _texts(self) -> list[Any]:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return [it.get("text") if isinstance(it, dict) else it for it in documents]


POOLING_ROUTES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/classify": ClassifyBody,
    **dict.fromkeys(("/score", "/v1/score"), ScoreBody),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RerankBody),
}
