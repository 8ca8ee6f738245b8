"""The settings of a request to an embedding model, a reranker or a classifier."""

from dataclasses import dataclass

from tp_engine.config.values import check_number
from tp_engine.errors import InputError


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How to prepare texts and finish their results, as in vLLM. The defaults come from the model's files."""

    dimensions: int | None = None  # Keep only an embedding's first values. They are normalized afterwards.
    # Whether to normalize an embedding, or to turn a classifier's logits into probabilities.
    use_activation: bool | None = None
    # Keep at most this many of a text's first tokens, or with -1 as many as fit. Otherwise more is an error.
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None  # Which of the model's prompts, such as "query", goes before each text.
    instruction: str | None = None  # A text to put there instead. For Qwen3-Reranker, it describes the task.
    add_special_tokens: bool = True
    priority: int = 0

    def __post_init__(self) -> None:
        check_number("dimensions", self.dimensions, 1, whole=True)
        if self.truncate_prompt_tokens != -1:
            check_number("truncate_prompt_tokens", self.truncate_prompt_tokens, 1, whole=True)
        check_number("priority", self.priority, -(2**63), 2**63 - 1, whole=True)
        kinds = {"use_activation": bool, "add_special_tokens": bool, "prompt_name": str, "instruction": str}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind | None):
                raise InputError(f"{name} must be a {kind.__name__}, not {getattr(self, name)!r:.60}.", name)
        if self.prompt_name is not None and self.instruction is not None:
            raise InputError("Give prompt_name or instruction, not both.", "instruction")
