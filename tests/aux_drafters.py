"""Tiny EAGLE-3 and DFlash drafters in each published layout, with their logits according to other libraries.

EAGLE-3's reference is the `speculators` library, and DFlash's is transformers' Muse Glimmer assistant.
"""

import json
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import transformers
from filelock import FileLock
from safetensors.torch import save_file

from tests.checkpoints.reference import load_reference

ROOT = Path(__file__).parents[1]
(SPECULATORS,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["speculators"]
# These serve only its training and its converters, and would bring many more packages.
UNUSED_BY_THE_MODELS = ("loguru", "speculators.train", "speculators.train.data")
MASK = 7


@cache
def speculators():
    """Install the library apart, since its pins would change torch and transformers, and import it."""
    folder = ROOT / ".pytest_cache" / SPECULATORS
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*install, "--target", folder, SPECULATORS], check=True)
    sys.path.append(str(folder))
    for name in UNUSED_BY_THE_MODELS:
        sys.modules.setdefault(name, mock.MagicMock())
    import speculators

    return speculators


def _randomize(model):
    generator = torch.Generator().manual_seed(5)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + noise / 4 if parameter.dim() == 1 else noise * parameter.shape[1] ** -0.5
    return model.eval().requires_grad_(False)


class Drafter:
    """A drafter's reference model, and the model that it drafts for."""

    def __init__(self, target):
        self.target_folder = target
        self.target = load_reference(target)
        config = self.target.config.get_text_config()
        self.sizes = {
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "intermediate_size": 200,
            # The drafter's heads are its own, and here neither their count nor their size is the model's.
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 24,
            "rms_norm_eps": 1e-2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        }

    def aux_states(self, tokens, layers):
        """The inputs of these layers, joined, as [1, tokens, layers * hidden]."""
        with torch.no_grad():
            states = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer] for layer in layers], dim=-1)


class Eagle3(Drafter):
    def __init__(
        self, target, family="llama", layers=1, draft_vocab_size=200, own_embedding=False, **options
    ):
        super().__init__(target)
        depth = self.target.config.get_text_config().num_hidden_layers
        self.options = options
        self.aux_layers = options.get("eagle_aux_hidden_state_layer_ids") or sorted(
            [2, depth // 2, depth - 3]
        )
        vocab_size = self.sizes["vocab_size"]
        decoder = transformers.AutoConfig.for_model(family, **self.sizes, num_hidden_layers=layers)
        decoder._attn_implementation = "eager"
        config = speculators().Eagle3SpeculatorConfig(
            transformer_layer_config=decoder, draft_vocab_size=draft_vocab_size or vocab_size, **options
        )
        self.model = _randomize(speculators().Eagle3DraftModel(config))
        if not own_embedding:
            self.model.embed_tokens.weight.copy_(self.target.get_input_embeddings().weight)
        order = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(0))
        self.target_ids = (
            order[:draft_vocab_size].sort().values if draft_vocab_size else torch.arange(vocab_size)
        )
        if draft_vocab_size:
            self.model.d2t = self.target_ids - torch.arange(draft_vocab_size)
            self.model.t2d = torch.isin(torch.arange(vocab_size), self.target_ids)

    def save_as_speculators(self, folder):
        folder.mkdir()
        self.model.config.save_pretrained(folder)
        save_file(
            {name: it.clone() for name, it in self.model.state_dict().items()}, folder / "model.safetensors"
        )
        return folder

    def save_as_the_authors(self, folder):
        """Their files are pickled, name the layer `midlayer`, and have no embedding."""
        folder.mkdir()
        config = self.model.config.transformer_layer_config.to_dict()
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        config |= {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(self.target_ids)}
        (folder / "config.json").write_text(json.dumps(config | {"eagle_config": self.options}))
        tensors = {
            name.replace("layers.0.", "midlayer."): tensor
            for name, tensor in self.model.state_dict().items()
            if not name.startswith(("verifier_", "embed_tokens"))
        }
        torch.save(tensors, folder / "pytorch_model.bin")
        return folder

    def logits(self, tokens, length):
        """The logits [length, vocabulary] of the greedy drafts that follow `tokens`.

        The library's forward unrolls the passes over every position, and feeds each the next known token. So
        it runs once for each draft, on the drafts so far.
        """
        last = len(tokens) - 2
        states = self.aux_states(tokens[:-1], self.aux_layers)
        logits = torch.full((length, self.sizes["vocab_size"]), -torch.inf)
        outputs = []
        hook = self.model.lm_head.register_forward_hook(lambda _, __, output: outputs.append(output))
        for count in range(length):
            ids = torch.tensor([tokens[1:] + logits[:count].argmax(dim=1).tolist()])
            padded = torch.nn.functional.pad(states, (0, 0, 0, count))
            with torch.compiler.set_stance("force_eager"):
                self.model(padded, ids, torch.zeros_like(ids), ttt_steps=count + 1)
            logits[count, self.target_ids] = outputs[-1][0, last]
        hook.remove()
        return logits


class DFlash(Drafter):
    def __init__(self, target, target_layer_ids, layer_types=("full_attention", "full_attention")):
        super().__init__(target)
        config = transformers.MuseGlimmerAssistantConfig(
            **{name: size for name, size in self.sizes.items() if name != "vocab_size"},
            num_hidden_layers=len(layer_types),
            layer_types=list(layer_types),
            sliding_window=9,
            block_size=6,
            mask_token_id=MASK,
            target_layer_ids=target_layer_ids,
        )
        self.model = _randomize(transformers.MuseGlimmerAssistantModel(config))

    def save_as_transformers(self, folder):
        self.model.save_pretrained(folder)
        return folder

    def save_as_the_authors(self, folder):
        config = self.model.config
        own = {"mask_token_id": MASK, "target_layer_ids": config.target_layer_ids}
        settings = {"architectures": ["DFlashDraftModel"], "block_size": 6, "dflash_config": own}
        self._save(folder)
        (folder / "config.json").write_text(json.dumps(self._decoder("qwen3").to_dict() | settings))
        return folder

    def save_as_speculators(self, folder):
        self._save(folder)
        config = speculators().DFlashSpeculatorConfig(
            transformer_layer_config=self._decoder("llama"),  # Its layers are Qwen3's whatever this says.
            draft_vocab_size=self.sizes["vocab_size"],
            block_size=6,
            mask_token_id=MASK,
            aux_hidden_state_layer_ids=[layer + 1 for layer in self.model.config.target_layer_ids],
        )
        config.save_pretrained(folder)
        return folder

    def _decoder(self, family):
        return transformers.AutoConfig.for_model(
            family, **self.sizes, num_hidden_layers=len(self.model.layers)
        )

    def _save(self, folder):
        folder.mkdir()
        tensors = {
            name.replace("output_norm_enc", "hidden_norm").removeprefix("encoder."): tensor
            for name, tensor in self.model.state_dict().items()
        }
        save_file(tensors, folder / "model.safetensors")

    def logits(self, tokens, length):
        """The logits [length, vocabulary] of the drafts that follow `tokens`."""
        states = self.aux_states(tokens[:-1], [layer + 1 for layer in self.model.config.target_layer_ids])
        with torch.no_grad():
            block = self.target.get_input_embeddings()(torch.tensor([[tokens[-1], *[MASK] * length]]))
            cache = transformers.cache_utils.DFlashCache(config=self.model.config)
            cache.set_previous_accepted_tokens(len(tokens) - 1)
            outputs = self.model(block, states, torch.ones(1, len(tokens) + length), cache=cache)
            return self.target.get_output_embeddings()(outputs.last_hidden_state[0, 1:])


def mtp_logits(folder, tokens, length):
    """The logits [length, vocabulary] of the greedy drafts of transformers' `MtpModel`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    # It knows the tensors by the layer numbers of the published models.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}\."]
    mtp = transformers.modeling_layers.MtpModel.from_pretrained(model)
    logits = []
    with torch.no_grad():
        states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(length):
            ids = torch.tensor([tokens[1:] + [int(row.argmax()) for row in logits]])
            output = mtp.forward_layer(0, states, 1 + torch.arange(ids.shape[1])[None], None, input_ids=ids)
            logits.append(mtp.shared_head(output[0, -1]))
            states = torch.cat([states, output[:, -1:]], dim=1)
    return torch.stack(logits)
