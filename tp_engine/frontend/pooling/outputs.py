"""The results of `LLM.embed`, `LLM.classify` and `LLM.score`, under vLLM's names."""

from dataclasses import dataclass
from typing import Generic, TypeVar

Output = TypeVar("Output")


@dataclass(slots=True)
class EmbeddingOutput:
    """The embedding of one text."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    """The probability of each label for one text, and the likeliest label's name."""

    probs: list[float]
    label: str

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    """How well one document matches its query. More is better."""

    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[Output]):
    """The result for one text, or for one pair of texts."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """A result of `LLM.embed`."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """A result of `LLM.classify`."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """A result of `LLM.score`."""
