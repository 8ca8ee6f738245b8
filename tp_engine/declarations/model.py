"""Everything that is known about a model before its weights are read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tp_engine.declarations.adapters import Adapter
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.weights import Precision
from tp_engine.quantization.encodings import Encoding


@dataclass(frozen=True)
class ModelSpec:
    """The front resolves this once and sends it to the ranks, so they need not import transformers."""

    name: str  # As the user gave it.
    kind: Literal["published", "converted", "random"]
    path: Path  # The folder with the weights and any tokenizer files, or the first GGUF file.
    arch: Architecture
    precision: Precision  # What to run in, which may differ from what is stored.
    encodings: tuple[Encoding, ...] = ()  # What the quantized matrices of a published folder may have.
    tp_size: int = 1  # Of the stored shards.
    eos_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # By SamplingParams' field names.
    token_limit: int | None = None  # No request gets more output tokens.
    tokenizer_path: Path | None = None  # A folder whose tokenizer takes the place of the model's.
    chat_template: str | None = None  # In place of the tokenizer's.
    adapters: tuple[Adapter, ...] = ()
    medusa_path: Path | None = None  # Heads that are published apart from the model.
    conversion_id: str | None = None  # Tells this conversion's shards from any other's.
    random_weights: bool = False  # Also true of a checkpoint that was converted from random weights.
