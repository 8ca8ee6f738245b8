"""A random LoRA adapter, written without peft, which a GPU machine may lack."""

import json

import torch
from safetensors.torch import save_file

RANK = 8
ALPHA = 16
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head")


@torch.no_grad()
def write_and_merge_adapter(folder, model):
    """Save an adapter for transformers' `model` in peft's format, and add it to the model's weights."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, module in model.named_modules():
        if name.endswith(TARGETS):
            rows, columns = module.weight.shape
            down = torch.randn(RANK, columns, generator=generator) / RANK
            up = torch.randn(rows, RANK, generator=generator) * module.weight.std()
            module.weight += ALPHA / RANK * up @ down
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
    table = model.get_input_embeddings().weight  # The model must not tie it to its head.
    down = torch.randn(RANK, len(table), generator=generator) / RANK
    up = torch.randn(table.shape[1], RANK, generator=generator) * table.std()
    table += ALPHA / RANK * (up @ down).T
    model.model.norm.weight *= 1 + torch.rand(table.shape[1], generator=generator) / 2
    tensors |= {
        "base_model.model.model.embed_tokens.lora_embedding_A": down,
        "base_model.model.model.embed_tokens.lora_embedding_B": up,
        "base_model.model.model.norm.weight": model.model.norm.weight.detach().clone(),
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
