"""Tiny random models with a vision tower, prompts with images for them, and transformers' answers."""

from pathlib import Path

import numpy as np

from tests.tiny import FAMILIES, SIZES, save_tokenizer
from tp_engine.messages import Pixels, Span

IMAGE, START, END, ROW_BREAK = 297, 298, 299, 296
SCALE, SHIFT = (0.008, 0.009, 0.007), (-1.0, -0.9, -1.1)

_TOWER = {"hidden_size": 40, "intermediate_size": 28, "patch_size": 2}
_VIT = _TOWER | {"num_hidden_layers": 3, "num_attention_heads": 5}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 5, "out_hidden_size": 100, "num_position_embeddings": 9}
_QWEN = {"image_token_id": IMAGE, "video_token_id": 300, "vision_start_token_id": START}
_LLAMA = {"hidden_size": 100, "num_attention_heads": 25, "num_key_value_heads": 5, "head_dim": 16}
_IDEFICS = {"vision_config": _VIT | {"image_size": 12}, "scale_factor": 2, "image_token_id": IMAGE}
_QWEN3_VL = _QWEN | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}}


def _text(name, **changes):
    return {key: it for key, it in FAMILIES[name].items() if key != "family"} | changes


# For each model_type: the text model's settings, the wrapper's, and the height and width of two images.
VISION_FAMILIES = {
    "idefics3": (_LLAMA, _IDEFICS | {"pad_token_id": 0}, [(12, 12)] * 2),
    "smolvlm": (_LLAMA, _IDEFICS | {"pad_token_id": 0}, [(12, 12)] * 2),
    "gemma3": (
        _text("gemma3"),
        {"vision_config": _VIT | {"image_size": 12}, "mm_tokens_per_image": 9, "image_token_index": IMAGE},
        [(12, 12)] * 2,
    ),
    "qwen3_vl": (_text("qwen3_vl", num_hidden_layers=3), _QWEN3_VL, [(12, 20), (16, 8)]),
    "qwen3_vl_moe": (
        _text("qwen3_vl", num_experts=7, num_experts_per_tok=3, moe_intermediate_size=52),
        _QWEN3_VL,
        [(12, 20), (16, 8)],
    ),
    "qwen3_5": (_text("qwen3_5"), _QWEN | {"vision_config": _QWEN_TOWER}, [(12, 20), (16, 8)]),
    "qwen3_5_moe": (_text("qwen3_5_moe"), _QWEN | {"vision_config": _QWEN_TOWER}, [(12, 20), (16, 8)]),
    "mistral3": (
        _text("mistral3"),
        {"vision_config": _VIT | {"model_type": "pixtral", "image_size": 20}, "image_token_index": IMAGE},
        [(12, 20), (16, 8)],
    ),
    "gemma4": (
        _text("gemma4", use_bidirectional_attention="vision", pad_token_id=0),
        {
            "vision_config": _VIT
            | {"num_key_value_heads": 5, "head_dim": 8, "position_embedding_size": 16}
            | {"standardize": True, "use_clipped_linears": True},
            "audio_config": None,
            "image_token_id": IMAGE,
        },
        [(18, 24), (12, 6)],
    ),
}
MERGE = {"gemma4": 3}  # It is 2 in the others.


def tiny_vision_model(path, family):
    """Save a model of this family, and return it as transformers runs it."""
    import copy

    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    text, wrapper, _ = copy.deepcopy(VISION_FAMILIES[family])
    config = transformers.AutoConfig.for_model(family, text_config=SIZES | text, **wrapper)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        is_offset = family == "gemma3" and "vision_tower" not in name
        if name.endswith(("put_min", "put_max")):
            tensor.copy_((1.5 + 0.3 * noise.abs()) * (1 if name.endswith("max") else -1))
        elif "patch" in name and tensor.dim() > 3:
            tensor.copy_(noise * tensor[0].numel() ** -0.5)
        elif tensor.dim() >= 2:
            tensor.copy_(noise * 1.2 * tensor.shape[-1] ** -0.5)
        elif not is_offset and not name.endswith(("bias", "A_log")):
            tensor.copy_(0.3 * noise + 1)
        else:
            tensor.copy_(0.3 * noise)
    model.save_pretrained(path)
    save_tokenizer(Path(path))
    return model


def random_images(family, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, 256, (*size, 3), np.uint8) for size in VISION_FAMILIES[family][2]]


def prompt_with(family, images, opening=(1, 40, 41)):
    """Return the token ids and the spans of a prompt that has text before, between and after the images."""
    tokens, spans = list(opening), []
    for image in images:
        rows, columns = (side // 2 // MERGE.get(family, 2) for side in image.shape[:2])
        marks = ([IMAGE] * columns + [ROW_BREAK] * (family == "mistral3")) * rows
        spans.append(Span.of_image(len(tokens) + 1, len(marks), Pixels.of(image, *_normalization(family))))
        tokens += [START, *marks, END, 50, 51, 52, 50, 51]
    return tokens, tuple(spans)


def _normalization(family):
    return ((1 / 255,) * 3, (0,) * 3) if family == "gemma4" else (SCALE, SHIFT)


def reference_logprobs(model, tokens, images):
    """Return transformers' logprobs [tokens, vocabulary] of what follows each token."""
    import torch
    from torch.nn.functional import pad

    family = model.config.model_type
    scale, shift = (torch.tensor(it) for it in _normalization(family))
    planes = [(torch.tensor(image) * scale + shift).permute(2, 0, 1).float() for image in images]
    ids = torch.tensor([tokens])
    is_image = (ids == IMAGE).long()
    if not images:
        inputs = {}
    elif family in ("idefics3", "smolvlm"):
        inputs = {"pixel_values": torch.stack(planes)[None]}
    elif family == "gemma3":
        inputs = {"pixel_values": torch.stack(planes), "token_type_ids": is_image}
    elif family == "mistral3":
        padded = [pad(it, (0, 20 - it.shape[2], 0, 20 - it.shape[1])) for it in planes]
        inputs = {
            "pixel_values": torch.stack(padded),
            "image_sizes": torch.tensor([it.shape[1:] for it in planes]),
        }
    elif family == "gemma4":
        from transformers.models.gemma4.image_processing_pil_gemma4 import convert_image_to_patches

        patches = [torch.tensor(convert_image_to_patches(it.numpy(), 2)) for it in planes]
        places = [
            torch.cartesian_prod(*(torch.arange(side // 2) for side in it.shape[1:])).flip(1) for it in planes
        ]
        inputs = {
            "pixel_values": torch.stack([pad(it, (0, 0, 0, 108 - len(it))) for it in patches]),
            "image_position_ids": torch.stack([pad(it, (0, 0, 0, 108 - len(it)), value=-1) for it in places]),
            "mm_token_type_ids": is_image,
        }
    else:
        grids = [
            it.unflatten(2, (-1, 2, 2)).unflatten(1, (-1, 2, 2)).permute(1, 4, 2, 5, 0, 3, 6) for it in planes
        ]
        inputs = {
            "pixel_values": torch.cat(
                [it.reshape(-1, 3, 1, 4).repeat(1, 1, 2, 1).flatten(1) for it in grids]
            ),
            "image_grid_thw": torch.tensor([[1, it.shape[1] // 2, it.shape[2] // 2] for it in planes]),
            "mm_token_type_ids": is_image,
        }
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False, **inputs).logits[0].log_softmax(-1)
