"""Tiny random models of every family, saved by transformers, for tests to compare against."""

import json
from pathlib import Path
from typing import Any

# No size divides evenly by 2, 3 and 4 alike, and the MLP's is not a whole number of int4 groups.
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 100,
    "vocab_size": 301,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SPECIAL_TOKENS = ["<|turn|>", "<s>", "</s>"]  # Ids 0 to 2. The 256 bytes follow, and then MERGES.
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "r e", "in g", "l l", "Ã ©", "â Ĥ", "Ċ Ċ", '" :']
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def _rope(kind: str, **settings: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


_ORIGINAL = {"original_max_position_embeddings": 16}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}

# Sizes that divide by nothing: 25 query heads, 5 KV heads, 7 experts, and no whole int4 groups.
_ODD = {"num_attention_heads": 25, "num_key_value_heads": 5, "hidden_size": 100, "intermediate_size": 116}
_NO_HEAD_DIM = _ODD | {"hidden_size": 200, "head_dim": 8}  # For families whose heads always fill the width.
_GRANITE = _NO_HEAD_DIM | {
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}
_QWEN_EXPERTS = _ODD | {
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 52,
}
_GEMMA = _ODD | {
    "tie_word_embeddings": True,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
}
_GEMMA3 = _GEMMA | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    },
}
_GEMMA4 = _GEMMA | {
    "global_head_dim": 32,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
    },
}
_LATENT = {
    "hidden_size": 80,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "head_dim": 8,
    "q_lora_rank": 40,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "rms_norm_eps": 1e-3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 7,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
}
# With few heads many scores would be exactly zero, and transformers breaks ties in no fixed way.
_INDEXER = {"index_n_heads": 11, "index_head_dim": 16, "index_topk": 9}
_HYBRID = _ODD | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 10,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    **_rope("default", partial_rotary_factor=0.25),
}
_QWEN3_5 = _HYBRID | _rope(
    "default", partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True
)
_HYBRID_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 52,
    "shared_expert_intermediate_size": 70,
}
_QWEN_VISION = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 100,
        "num_position_embeddings": 4,
        "patch_size": 2,
    },
    "image_token_id": 297,
    "video_token_id": 298,
    "vision_start_token_id": 299,
    "vision_end_token_id": 300,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QUERY_SCALE = _rope(
    "yarn", factor=32.0, mscale=1.0, mscale_all_dim=0.7, llama_4_scaling_beta=0.3, **_ORIGINAL
)
_QWEN3_VL = _rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True)
# What a multimodal wrapper has beside its text model.
WRAPPERS = {
    "gemma3": {
        "vision_config": {
            **_VISION,
            "image_size": 8,
            "patch_size": 2,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 4,
        "boi_token_index": 298,
        "eoi_token_index": 299,
        "image_token_index": 300,
    },
    "gemma4": {"vision_config": None, "audio_config": None},
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        "audio_config": None,
    },
    "kimi_k25": {
        "vision_config": {**_VISION, "patch_size": 2, "pos_emb_height": 3, "pos_emb_width": 3},
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    },
    "mistral3": {
        "vision_config": {
            **_VISION,
            "model_type": "pixtral",
            "head_dim": 8,
            "image_size": 8,
            "patch_size": 2,
        },
        "image_token_index": 300,
        "tie_word_embeddings": False,
    },
    "qwen2_5_vl": _QWEN_VISION,
    "qwen3_vl": _QWEN_VISION,
    "qwen3_vl_moe": _QWEN_VISION,
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
}

# Keywords for tiny_model. Windows and original RoPE lengths are at most 16 tokens.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "llama-biases-tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-linear-mha": {"num_key_value_heads": 6, **_rope("linear", factor=4.0)},
    "llama-dynamic": _rope("dynamic", factor=2.0),
    "llama3": {
        "vocab_size": 128_256,
        "hidden_size": 24,
        **_rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    },
    "mistral": {"family": "mistral", "sliding_window": 7},
    "mistral3": {"family": "mistral3", "model_type": "ministral3", **_ODD, **_QUERY_SCALE},
    "qwen2": {"family": "qwen2", **_WINDOWS},
    "qwen2-yarn": {"family": "qwen2", **_rope("yarn", factor=32.0, **_ORIGINAL)},
    "qwen3": {"family": "qwen3", "head_dim": 32, "hidden_size": 80, "tie_word_embeddings": True},
    "qwen2_5_vl": {"family": "qwen2_5_vl", **_WINDOWS, **_rope("default", mrope_section=[4, 2, 2])},
    "qwen3_vl": {"family": "qwen3_vl", **_ODD, **_QWEN3_VL},
    "gemma2": {
        "family": "gemma2",
        "head_dim": 32,
        "sliding_window": 7,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 5.0,
        "tie_word_embeddings": True,
    },
    "phi3": {"family": "phi3", "sliding_window": 11},
    "phi3-longrope": {
        "family": "phi3",
        **_ORIGINAL,
        **_rope(
            "longrope",
            factor=32.0,
            partial_rotary_factor=0.75,
            short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            long_factor=[1.0, 1.5, 2.0, 4.0, 8.0, 16.0],
        ),
    },
    "olmo2": {"family": "olmo2", **_NO_HEAD_DIM},
    "olmo2-one-kv-head": {"family": "olmo2", "num_key_value_heads": 1},
    "smollm3": {"family": "smollm3", **_NO_HEAD_DIM, "no_rope_layers": [1, 0], "tie_word_embeddings": True},
    "granite": {"family": "granite", **_GRANITE},
    "gemma3": {"family": "gemma3", **_GEMMA3},
    "gemma3_text": {"family": "gemma3_text", **_GEMMA3},
    "gemma4": {
        "family": "gemma4",
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "pad_token_id": 0,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 301,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_text": {
        "family": "gemma4_text",
        **_GEMMA4,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 52,
    },
    "gemma4_unified": {
        "family": "gemma4_unified",
        "pad_token_id": 0,
        **_GEMMA4,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
    },
    "mixtral": {"family": "mixtral", **_ODD, "num_local_experts": 7, "num_experts_per_tok": 2},
    "qwen2_moe": {"family": "qwen2_moe", **_QWEN_EXPERTS, "shared_expert_intermediate_size": 70},
    "qwen3_moe": {"family": "qwen3_moe", **_QWEN_EXPERTS, "norm_topk_prob": True},
    "qwen3_vl_moe": {"family": "qwen3_vl_moe", **_QWEN_EXPERTS, **_QWEN3_VL},
    "minimax_m2": {
        "family": "minimax_m2",
        **_ODD,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        **_rope("default", partial_rotary_factor=0.5),
    },
    "granitemoe": {
        "family": "granitemoe",
        **_GRANITE,
        "intermediate_size": 52,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
    },
    "gpt_oss": {
        "family": "gpt_oss",
        **_ODD,
        "hidden_size": 160,
        "intermediate_size": 160,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "sliding_window": 7,
        "swiglu_limit": 1.5,
        **_rope("yarn", factor=32.0, beta_fast=32.0, beta_slow=1.0, truncate=False, **_ORIGINAL),
    },
    "glm4_moe": {
        "family": "glm4_moe",
        **_ODD,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "n_routed_experts": 35,
        "n_group": 5,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
        **_rope("default", partial_rotary_factor=0.5),
    },
    "deepseek_v2": {
        "family": "deepseek_v2",
        **_LATENT,
        "q_lora_rank": None,
        "n_routed_experts": 15,
        "topk_method": "group_limited_greedy",
        "n_group": 5,
        "topk_group": 2,
        "routed_scaling_factor": 4.0,
        **_rope("yarn", factor=32.0, mscale=0.7, mscale_all_dim=0.7, **_ORIGINAL),
    },
    "mistral4": {"family": "mistral3", "model_type": "mistral4", **_LATENT, "head_dim": 24, **_QUERY_SCALE},
    "glm4_moe_lite": {"family": "glm4_moe_lite", **_LATENT},
    "kimi_k25": {"family": "kimi_k25", **_LATENT},
    "deepseek_v3": {
        "family": "deepseek_v3",
        **_LATENT,
        "n_routed_experts": 15,
        "n_group": 5,
        "topk_group": 2,
        **_rope("yarn", factor=32.0, mscale=1.0, mscale_all_dim=0.7, **_ORIGINAL),
    },
    "deepseek_v3-plain-queries": {
        "family": "deepseek_v3",
        **_LATENT,
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
    },
    "deepseek_v32": {"family": "deepseek_v32", **_LATENT, **_INDEXER, "attention_bias": True},
    "deepseek_v4": {
        "family": "deepseek_v4",
        "num_hidden_layers": 3,
        "hidden_size": 80,
        "num_attention_heads": 25,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 40,
        "o_groups": 5,
        "o_lora_rank": 14,
        "n_routed_experts": 7,
        "num_experts_per_tok": 3,
        "intermediate_size": 52,
        "sliding_window": 7,
        "swiglu_limit": 1.5,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "index_n_heads": 23,
        "index_head_dim": 16,
        "index_topk": 3,
        "rope_parameters": {"rope_type": "yarn", "factor": 32.0, **_ORIGINAL},
    },
    "glm_moe_dsa": {"family": "glm_moe_dsa", **_LATENT, **_INDEXER, "indexer_types": ["full", "shared"]},
    "qwen3_next": {"family": "qwen3_next", **_HYBRID, **_HYBRID_EXPERTS, "mlp_only_layers": [2]},
    "qwen3_5": {"family": "qwen3_5", **_QWEN3_5},
    # Its one key head is copied to every rank.
    "qwen3_5_text": {"family": "qwen3_5_text", **_QWEN3_5, "linear_num_key_heads": 1, "attention_bias": True},
    "qwen3_5_moe": {"family": "qwen3_5_moe", **_QWEN3_5, **_HYBRID_EXPERTS},
    "qwen3_5_moe_text": {"family": "qwen3_5_moe_text", **_QWEN3_5, **_HYBRID_EXPERTS},
    "nemotron_h": {
        "family": "nemotron_h",
        **_ODD,
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*M-",
        "mamba_num_heads": 10,
        "n_groups": 2,  # Three ranks cut one of them.
        "mamba_head_dim": 12,
        "ssm_state_size": 8,
        "n_routed_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 52,
        "moe_shared_expert_intermediate_size": 70,
        "moe_latent_size": 36,
        "routed_scaling_factor": 2.5,
    },
    "granitemoehybrid": {
        "family": "granitemoehybrid",
        **_GRANITE,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "mamba_n_heads": 25,
        "mamba_n_groups": 5,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "intermediate_size": 52,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "shared_intermediate_size": 70,
    },
}
ONE_PLUS_NORMS = ("gemma2", "gemma3", "gemma3_text")
RANDOM_BUFFERS = ("e_score_correction_bias", "layer_scalar", "tid2eid")


def tiny_config(family: str = "llama", **config: Any) -> Any:
    import transformers

    keywords = SIZES | config
    if family in WRAPPERS:
        keywords = {"text_config": keywords, **WRAPPERS[family]}
    return transformers.AutoConfig.for_model(family, **json.loads(json.dumps(keywords)))


def tiny_model(
    path: Path, family: str = "llama", *, seed: int = 0, tokenizer: bool = True, **config: Any
) -> Path:
    """Save a float32 model in the folder `path`. `config` overrides SIZES and the family's defaults."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    settings = tiny_config(family, **config)
    auto = (
        transformers.AutoModelForImageTextToText if family in WRAPPERS else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(settings, dtype=torch.float32)
    buffers = [(name, it) for name, it in model.named_buffers() if name.endswith(RANDOM_BUFFERS)]
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in [*model.named_parameters(), *buffers]:
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):
            tensor.random_(settings.n_routed_experts, generator=generator)
        elif tensor.dim() >= 2 and not name.endswith("bias"):
            gain = 1.0 if "embed_tokens" in name else 1.5
            tensor.data.copy_(noise * gain * tensor.shape[-1] ** -0.5)
        elif name.endswith(("scale", "scalar")) or ("norm" in name and family not in ONE_PLUS_NORMS):
            tensor.data.copy_(0.3 * noise + 1)
        elif name.endswith("A_log"):  # Some heads remember for hundreds of tokens.
            tensor.data.copy_(2 * noise - 3)
        else:
            tensor.data.copy_(0.3 * noise)
    model.save_pretrained(path)
    if tokenizer:
        save_tokenizer(Path(path))
    return Path(path)


def save_tokenizer(folder: Path) -> None:
    """A byte-level BPE of 273 tokens, so the last ids of the default vocabulary have no text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    merges = [tuple(merge.split()) for merge in MERGES]
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
