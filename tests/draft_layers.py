"""Tiny models whose draft layer is built to agree with them, and what it drafts according to transformers."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.reference import load_reference
from tests.tiny import FAMILIES, tiny_model

BRANCH_OUTPUTS = re.compile(r".*\.(o_proj|out_proj|down_proj)(\.weight|\.bias)?")
QUIET = 0.005  # What is left of the other layers' outputs.
STATE_WEIGHT = 0.05  # Of the model's state in the draft layer's input, beside the embedding.
QWEN_NAMES = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
DEEPSEEK_NAMES = ("enorm", "hnorm", "eh_proj", "shared_head.norm")


@dataclass(frozen=True)
class WithDraftLayer:
    folder: Path
    layer_alone: Path  # A model of one layer, which is the draft layer with its output norm.
    embedding_norm: torch.Tensor  # The two norms' weights as they multiply.
    state_norm: torch.Tensor
    projection: torch.Tensor

    def count_drafts(self, prompt, output, length):
        """How many tokens are drafted and accepted, `length` at a time, while this output is decoded."""
        model = load_reference(self.folder)
        layer = load_reference(self.layer_alone)
        text = [*prompt, *output]
        drafted = accepted = 0
        known = len(prompt) + 1
        with torch.no_grad():
            states = model.model(torch.tensor([text])).last_hidden_state[0]
            while count := min(length, max(0, len(text) - known - 1)):
                drafts = self._drafts(layer, text[1:known], states[: known - 1], count)
                right = next((i for i in range(count) if drafts[i] != text[known + i]), count)
                drafted += count
                accepted += right
                known += right + 1
        return drafted, accepted

    def _drafts(self, layer, next_tokens, states, count):
        def norm(x, weight):
            return torch.nn.functional.rms_norm(x, weight.shape, weight, layer.config.rms_norm_eps)

        drafts = []
        for _ in range(count):
            embeddings = layer.get_input_embeddings()(torch.tensor(next_tokens + drafts))
            inputs = torch.cat([norm(embeddings, self.embedding_norm), norm(states, self.state_norm)], dim=1)
            last = layer.model(inputs_embeds=(inputs @ self.projection.T)[None]).last_hidden_state[0, -1:]
            drafts.append(int(layer.lm_head(last).argmax()))
            states = torch.cat([states, last])
        return drafts


def with_draft_layer(folder: Path, name: str) -> WithDraftLayer:
    """One layer of the model does nearly all its work, and the draft layer is a copy of that one.

    It gets the next embedding as the model would, and enough of the state to be wrong at times.
    """
    target = tiny_model(folder / "model", **FAMILIES[name])
    config = json.loads((target / "config.json").read_text())
    tensors = load_file(target / "model.safetensors")
    is_qwen = name.startswith("qwen")
    offset = 1.0 if is_qwen else 0.0
    hidden = config["hidden_size"]
    copied = "model.layers.1."
    for key in tensors:
        if BRANCH_OUTPUTS.fullmatch(key) and not key.startswith(copied):
            tensors[key] *= QUIET
    table = tensors["model.embed_tokens.weight"]
    table /= table.square().mean(dim=1, keepdim=True).sqrt()
    layer = {key.removeprefix(copied): it for key, it in tensors.items() if key.startswith(copied)}

    generator = torch.Generator().manual_seed(1)
    embedding_norm, state_norm = torch.rand(2, hidden, generator=generator) + 0.5
    from_state = torch.randn(hidden, hidden, generator=generator) * STATE_WEIGHT * hidden**-0.5
    projection = torch.cat([torch.diag(1 / embedding_norm), from_state], dim=1)
    output_norm = (tensors["model.norm.weight"] + offset) * 1.25 - offset
    prefix = "mtp.layers.0." if is_qwen else f"model.layers.{config['num_hidden_layers']}."
    modules = QWEN_NAMES if is_qwen else [prefix + module for module in DEEPSEEK_NAMES]
    around = (embedding_norm - offset, state_norm - offset, projection, output_norm)
    draft = {prefix + key: it for key, it in layer.items()}
    draft |= {f"{module}.weight": it for module, it in zip(modules, around, strict=True)}
    if not is_qwen:
        draft[f"{prefix}embed_tokens.weight"] = table
        draft[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
    _save(tensors | draft, target)

    alone = shutil.copytree(target, folder / "layer alone")
    outside = {key: it for key, it in tensors.items() if ".layers." not in key}
    first = {f"model.layers.0.{key}": it for key, it in layer.items()}
    _save(outside | first | {"model.norm.weight": output_norm}, alone)
    kind = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
    if "index_topk" in config:
        kind |= {name: config[name][1:2] for name in ("layer_types", "mlp_layer_types")}
    (alone / "config.json").write_text(json.dumps(config | kind | {"num_hidden_layers": 1}))
    return WithDraftLayer(target, alone, embedding_norm, state_norm, projection)


def _save(tensors, folder):
    save_file({key: it.clone() for key, it in tensors.items()}, folder / "model.safetensors")
