"""Every supported family, by config.json's `model_type`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tp_engine.declarations.architecture import LayerSpec
from tp_engine.declarations.draft_layer import DraftModules
from tp_engine.models import deepseek, deepseek_v4, dense, gemma, mamba2, moe, qwen3_next
from tp_engine.models.common import Config
from tp_engine.models.mtp import deepseek_draft, qwen_draft


@dataclass(frozen=True)
class Family:
    """A model family: the functions that turn its config into an Architecture."""

    model_class: str  # As config.json names it under "architectures".
    layer: Callable[[Config, int], LayerSpec]
    # Returns the fields of the Architecture that differ from Llama's.
    settings: Callable[[Config], dict[str, Any]] = lambda _: {}
    partial_rotary: bool = False  # Whether `partial_rotary_factor` has any effect in it.
    # The settings in the tables of unread_settings.py that it reads, though its config class lacks them.
    also_known: tuple[str, ...] = ()
    draft: Callable[[Config], DraftModules | None] = lambda _: None
    norm_eps_setting: str = "rms_norm_eps"


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, whose text model is described under `text_config`."""

    model_class: str
    text_type: str
    other_text_types: tuple[str, ...] = ()  # The others that the `model_type` in `text_config` may name.

    @property
    def text_types(self) -> tuple[str, ...]:
        return (self.text_type, *self.other_text_types)


def _hybrid(model_class: str) -> Family:
    return Family(
        model_class, qwen3_next.hybrid, qwen3_next.hybrid_settings, partial_rotary=True, draft=qwen_draft
    )


QUERY_SCALE = ("llama_4_scaling_beta",)
FAMILIES = {
    "llama": Family("LlamaForCausalLM", dense.llama),
    "mistral": Family("MistralForCausalLM", dense.llama),
    "ministral3": Family("Ministral3ForCausalLM", dense.ministral3, also_known=QUERY_SCALE),
    "qwen2": Family("Qwen2ForCausalLM", dense.qwen2),
    "qwen3": Family("Qwen3ForCausalLM", dense.qwen3),
    "qwen2_5_vl_text": Family("Qwen2_5_VLForConditionalGeneration", dense.qwen2),
    "qwen3_vl_text": Family("Qwen3VLForConditionalGeneration", dense.qwen3),
    "phi3": Family("Phi3ForCausalLM", dense.llama, partial_rotary=True),
    "olmo2": Family("Olmo2ForCausalLM", dense.olmo2),
    "smollm3": Family("SmolLM3ForCausalLM", dense.smollm3),
    "granite": Family("GraniteForCausalLM", dense.granite, dense.granite_settings),
    "gemma2": Family("Gemma2ForCausalLM", gemma.gemma2, gemma.gemma_settings),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3, gemma.gemma_settings),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        gemma.gemma4,
        gemma.gemma4_settings,
        partial_rotary=True,
        also_known=("per_layer_config",),
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM",
        gemma.gemma4,
        gemma.gemma4_settings,
        partial_rotary=True,
        also_known=("per_layer_config",),
    ),
    "mixtral": Family("MixtralForCausalLM", moe.mixtral),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", moe.qwen2_moe),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", moe.qwen3_moe),
    "qwen3_vl_moe_text": Family("Qwen3VLMoeForConditionalGeneration", moe.qwen3_moe),
    "minimax_m2": Family("MiniMaxM2ForCausalLM", moe.minimax_m2, partial_rotary=True),
    "granitemoe": Family("GraniteMoeForCausalLM", moe.granitemoe, dense.granite_settings),
    "gpt_oss": Family("GptOssForCausalLM", moe.gpt_oss),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        moe.glm4_moe,
        moe.deepseek_settings,
        partial_rotary=True,
        draft=deepseek_draft,
    ),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", deepseek.deepseek_v2),
    "mistral4": Family("Mistral4ForCausalLM", deepseek.mistral4, partial_rotary=True, also_known=QUERY_SCALE),
    "glm4_moe_lite": Family(
        "Glm4MoeLiteForCausalLM", deepseek.deepseek_v3, moe.deepseek_settings, draft=deepseek_draft
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM", deepseek.deepseek_v3, moe.deepseek_settings, draft=deepseek_draft
    ),
    "deepseek_v32": Family(
        "DeepseekV32ForCausalLM",
        deepseek.deepseek_v32,
        moe.deepseek_settings,
        also_known=("rope_interleave",),
        draft=deepseek_draft,
    ),
    "deepseek_v4": Family(
        "DeepseekV4ForCausalLM", deepseek_v4.deepseek_v4, deepseek_v4.settings, partial_rotary=True
    ),
    "glm_moe_dsa": Family(
        "GlmMoeDsaForCausalLM",
        deepseek.glm_moe_dsa,
        deepseek.shared_indexer_settings,
        also_known=("rope_interleave",),
        draft=deepseek_draft,
    ),
    "qwen3_next": _hybrid("Qwen3NextForCausalLM"),
    "qwen3_5_text": _hybrid("Qwen3_5ForCausalLM"),
    "qwen3_5_moe_text": _hybrid("Qwen3_5MoeForCausalLM"),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        mamba2.nemotron_h,
        mamba2.nemotron_settings,
        norm_eps_setting="layer_norm_epsilon",
    ),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", mamba2.granite4, mamba2.granite4_settings),
}
# Model types that transformers does not know, and that have another family's architecture.
ALIASES = {"kimi_k2": "deepseek_v3"}
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "idefics3": Wrapper("Idefics3ForConditionalGeneration", "llama", ("mistral", "qwen2")),
    "smolvlm": Wrapper("SmolVLMForConditionalGeneration", "llama", ("mistral", "qwen2")),
    "kimi_k25": Wrapper("KimiK25ForConditionalGeneration", "deepseek_v3"),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", ("ministral3", "mistral4")),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text"),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}
# The tensors of a multimodal model's vision and audio encoders. Those that no `VisionSpec` uses are ignored.
TOWERS = (
    r"(model\.)?(vision_tower|visual|audio_tower|multi_modal_projector|mm_projector|embed_vision|embed_audio"
    r"|vision_embedder|vision_model|connector)\..*"
)
