"""vLLM's way of choosing an adapter in Python."""

from dataclasses import dataclass

from tp_engine.config.keywords import with_vllm_keywords
from tp_engine.config.request_fields import Unsupported


@with_vllm_keywords(
    accepted=("base_model_name", "is_3d_lora_weight"),
    unsupported={"load_inplace": Unsupported("An adapter is read once, when the engine starts.")},
)
@dataclass(frozen=True)
class LoRARequest:
    """Picks one of the adapters that the engine was started with, by its name or else by its path."""

    lora_name: str
    lora_int_id: int = 0  # Accepted, and not used.
    lora_path: str = ""
