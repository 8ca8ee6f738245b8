"""Rewrites what transformers saves into the form in which the same family's real models are published."""

import json

from safetensors.torch import load_file, save_file

NEMOTRON_LETTERS = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}
GRANITE_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def as_published(folder):
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    match config["model_type"]:
        case "qwen3_vl_moe":
            tensors = {name: it.mT if ".experts." in name else it for name, it in tensors.items()}
        case "kimi_k25":
            config["architectures"] = ["KimiK25ForConditionalGeneration"]
            config["text_config"]["model_type"] = "kimi_k2"
            tensors = {name.replace("model.blocks.", "model.layers."): it for name, it in tensors.items()}
        case "qwen2_5_vl":  # Its config has no text_config.
            text = config.pop("text_config")
            rope = text.pop("rope_parameters")
            text["rope_theta"] = rope["rope_theta"]
            text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
            config = text | config
        case "granitemoehybrid":
            config["layer_types"] = [GRANITE_LAYER_TYPES[it] for it in config["layer_types"]]
            del config["time_step_limit"]
        case "nemotron_h":
            pattern = "".join(NEMOTRON_LETTERS[it] for it in config.pop("layers_block_type"))
            config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
            config |= {"time_step_limit": [0.0, float("inf")], "rope_theta": 10000, "norm_eps": 1e-5}
            if "E" not in pattern:
                del config["num_experts_per_tok"], config["n_routed_experts"]
    (folder / "config.json").write_text(json.dumps(config))
    contiguous = {name: it.contiguous() for name, it in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
