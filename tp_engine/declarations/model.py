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
    """A resolved model: its location, architecture, precision and generation defaults.

    The front end resolves it once and sends it to the ranks, so they need not import transformers.
    """

    name: str  # As the user gave it.
    kind: Literal["published", "converted", "random"]
    path: Path  # The folder with the weights and any tokenizer files, or the first GGUF file.
    arch: Architecture
    precision: Precision  # The precision to run in, which may differ from the stored one.
    encodings: tuple[Encoding, ...] = ()  # The encodings that a pre-quantized folder's matrices may have.
    tp_size: int = 1  # The tp_size that a converted checkpoint was sharded for.
    eos_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # By SamplingParams' field names.
    token_limit: int | None = None  # A cap on the output tokens of every request.
    tokenizer_path: Path | None = None  # A folder whose tokenizer takes the place of the model's.
    chat_template: str | None = None  # Overrides the tokenizer's template.
    adapters: tuple[Adapter, ...] = ()
    medusa_path: Path | None = None  # Medusa heads that are published separately from the model.
    drafter_path: Path | None = None  # The folder of an EAGLE-3 or a DFlash drafter.
    conversion_id: str | None = None  # Tells this conversion's shards from any other's.
    random_weights: bool = False  # Also true of a checkpoint that was converted from random weights.
