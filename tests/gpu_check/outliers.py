"""Gives a tiny random model the outlier channels that trained models have."""

import re

from safetensors.torch import load_file, save_file

from tests.tiny import tiny_config

GAIN = 32
CHANNELS = [3, 17]
BACK_TO_HIDDEN = re.compile(r"(o_proj|out_proj|down_proj|w2|output_linear)")


def add_outlier_channels(folder, settings):
    """Rewrite a model that `tiny_model` made from `settings`, so that its matmuls' inputs have outliers.

    Two channels of each norm's output, and of each MLP's activation, become about GAIN times the others. The
    matrices that read them have small weights there, so every other channel still counts. That costs a float
    nothing, but an integer matmul scales each span of inputs by its largest.
    """
    hidden = tiny_config(**settings).get_text_config().hidden_size
    path = folder / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in tensors.items():
        is_final_norm_or_head = re.search(r"model\.norm\.|embed|lm_head", name)
        if is_final_norm_or_head or re.search(r"vision|visual|bias", name):
            continue
        if tensor.shape == (hidden,) and _is_input_norm(name, tensors):
            tensor[CHANNELS] = GAIN
        if name.endswith("up_proj.weight") and "gate_up" not in name:
            tensor[CHANNELS] *= GAIN
        if name.endswith("down_proj.weight") and name.replace("down_proj", "up_proj") in tensors:
            tensor[:, CHANNELS] /= GAIN
        if name.endswith("experts.gate_up_proj") and tensor.shape[1] == hidden:  # [experts, inputs, outputs]
            tensor[:, CHANNELS] /= GAIN
        elif tensor.dim() >= 2 and tensor.shape[-1] == hidden and not BACK_TO_HIDDEN.search(name):
            tensor[..., CHANNELS] /= GAIN
    save_file(tensors, path, metadata={"format": "pt"})


def _is_input_norm(name, tensors):
    """Where a layer has a norm after its MLP, the one that is named after attention is an output norm too."""
    if "post_attention_layernorm" in name:
        return name.replace("post_attention", "post_feedforward") not in tensors
    return "input_layernorm" in name or "pre_feedforward_layernorm" in name
