"""vLLM's way of choosing an adapter in Python."""

from dataclasses import dataclass

from tp_engine.config.keywords import with_vllm_keywords
from tp_engine.config.request_fields import Unsupported


@with_vllm_keywords(
    accepted=("base_model_name", "is_3d_lora_weight"),
    unsupported={"load_inplace": Unsupported("Call remove_lora and then add_lora to read an adapter again.")},
)
@dataclass(frozen=True)
class LoRARequest:
    """Picks one of the engine's adapters by its name or else by its path, or describes one to `add_lora`."""

    lora_name: str
    lora_int_id: int = 0  # Accepted, and not used.
    lora_path: str = ""
