"""Tiny embedding models, rerankers and classifiers, and what transformers computes with them."""

import json
import string

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import save_tokenizer

# No size divides evenly by 2 or 3.
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 70,
    "num_attention_heads": 5,
    "intermediate_size": 53,
    "vocab_size": 301,
    "max_position_embeddings": 200,
}
CONFIGS = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1, "pad_token_id": 0},
    "modernbert": {
        "num_hidden_layers": 3,
        "global_attn_every_n_layers": 2,
        "local_attention": 10,
        "classifier_pooling": "mean",
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
    },
    "qwen3": {"num_key_value_heads": 5, "head_dim": 16, "pad_token_id": 0},
}
TEXTS = [
    "a",
    "tea for two",
    "the quick brown fox jumps over the lazy dog " * 4,
    "two for tea, and tea for you",
]


def tiny_pooling_model(folder, family, auto="AutoModel", files=None, **config):
    """Save a random float32 model. `files` has the contents of any further JSON files, by name."""
    transformers.logging.disable_progress_bar()
    settings = transformers.AutoConfig.for_model(family, **SIZES | CONFIGS[family] | config)
    model = getattr(transformers, auto).from_config(settings)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        is_scale = "norm" in name.lower() and name.endswith("weight")
        tensor.data.copy_(
            1.5 * noise * tensor.shape[1] ** -0.5 if tensor.dim() == 2 else 0.3 * noise + is_scale
        )
    model.save_pretrained(folder)
    if family == "qwen3":
        save_tokenizer(folder)
    else:
        letters = [*string.ascii_lowercase, ","]
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{it}" for it in letters)]
        (folder / "vocab.txt").write_text("\n".join(words))
        write_files(folder, {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer"}})
        if family == "modernbert":  # transformers reads only a tokenizer.json for this family.
            transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    write_files(folder, files or {})
    return folder


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def modules(**configs):
    """The files of sentence-transformers for these modules, such as Pooling, each with its config."""
    paths = {kind: f"{index}_{kind}" for index, kind in enumerate(configs, 1)}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    files = {f"{paths[kind]}/config.json": config for kind, config in configs.items()}
    return files | {
        "modules.json": [{"path": "", "type": "sentence_transformers.models.Transformer"}, *listed]
    }


def add_dense(folder, outputs):
    """Save the weights of a Dense module in 2_Dense, and return a function that applies it."""
    generator = torch.Generator().manual_seed(1)
    weight = torch.randn(outputs, SIZES["hidden_size"], generator=generator) / 8
    save_file(
        {"linear.weight": weight, "linear.bias": weight[:, 0].clone()}, folder / "2_Dense/model.safetensors"
    )
    saved = load_file(folder / "2_Dense/model.safetensors")
    return lambda x: np.tanh(x @ saved["linear.weight"].numpy().T + saved["linear.bias"].numpy())


def reference(folder, texts, auto="AutoModel", **tokenizing):
    """What transformers gives for each text or pair alone: its logits, or else its hidden states."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, auto).from_pretrained(folder, dtype=torch.float64)
    results = []
    for text in texts:
        inputs = tokenizer(*([text] if isinstance(text, str) else text), return_tensors="pt", **tokenizing)
        if getattr(model.config, "type_vocab_size", 1) == 1:
            inputs.pop("token_type_ids", None)
        with torch.no_grad():
            results.append(model(**inputs)[0][0].numpy())
    return results


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
