"""The scales that the engine finds for a KV cache, against the keys and values of transformers."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.reference import load_reference
from tests.draft_layers import with_draft_layer
from tests.tiny import FAMILIES, tiny_model
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.shard import Shard
from tp_engine.frontend.models import resolve
from tp_engine.kv_cache.scales import find_kv_scales, own_embedding_peaks

FP8_MAX = 448


def scales_of(model, tp_size=1, **options):
    """For each rank, the fp8 scales by layer."""
    _, spec, _ = resolve(EngineOptions(model=str(model), **options), ranks=tp_size)
    read = open_source(spec).read
    shards = Shard.all_ranks(spec.arch, spec.precision, tp_size, spec.adapters)
    peaks = torch.stack([own_embedding_peaks(read, shard) for shard in shards]).amax(dim=0)
    return [find_kv_scales(read, shard, "fp8", peaks) for shard in shards]


def stored_peaks(model, scales, **inputs):
    """[layers, 2]: the largest key and the largest value that an fp8 cache would be given in each layer."""
    with torch.no_grad():
        layers = model(**inputs, use_cache=True).past_key_values.layers
    cached = {layer: torch.stack([layers[layer].keys, layers[layer].values]) for layer in scales}
    stored = [cached[layer] / scales[layer][:, None, :, None] for layer in scales]
    return torch.stack([it.abs().flatten(1).amax(dim=1) for it in stored])


def worst_inputs(layer):
    """[sequences, tokens, hidden]: each points along a row of the first layer's keys or values."""
    attention = layer.self_attn
    identity = torch.eye(len(layer.input_layernorm.weight))
    with torch.no_grad():
        rows = torch.cat([(it(identity) - it(0 * identity)).T for it in (attention.k_proj, attention.v_proj)])
        aligned = 100 * rows * layer.input_layernorm.weight
    return torch.cat([aligned, -aligned])[:, None].expand(-1, 4, -1)


@pytest.mark.parametrize("family", ["qwen2-yarn", "glm4_moe", "olmo2", "gemma4_text", "phi3-longrope"])
def test_ordinary_keys_and_values_fit_and_lie_well_above_the_subnormals(tmp_path, family):
    folder = tiny_model(tmp_path, tokenizer=False, **FAMILIES[family])
    (scales,) = scales_of(folder)
    peaks = stored_peaks(load_reference(folder), scales, input_ids=torch.arange(300).view(50, 6))
    assert peaks.min() > 16 and peaks.max() < FP8_MAX


def test_the_worst_inputs_fit_and_leave_little_room(tmp_path):
    folder = tiny_model(tmp_path, tokenizer=False, **FAMILIES["qwen2-yarn"])
    model = load_reference(folder)
    (scales,) = scales_of(folder)
    first_layer, *_ = stored_peaks(model, scales, inputs_embeds=worst_inputs(model.model.layers[0]))
    assert first_layer.min() > FP8_MAX / 4 and first_layer.max() < FP8_MAX


def test_so_do_those_of_an_adapter_that_outweighs_its_base(model, tmp_path):
    config = peft.LoraConfig(
        r=2, lora_alpha=5000, target_modules=["k_proj", "v_proj"], init_lora_weights=False
    )
    torch.manual_seed(0)
    adapted = peft.get_peft_model(load_reference(model), config)
    adapted.save_pretrained(tmp_path)
    (scales,) = scales_of(model, lora_modules=[f"mine={tmp_path}"])
    inputs = worst_inputs(adapted.base_model.model.model.layers[0])
    first_layer, *_ = stored_peaks(adapted, scales, inputs_embeds=inputs)
    assert first_layer.min() > FP8_MAX / 4 and first_layer.max() < FP8_MAX


@pytest.mark.parametrize(("family", "quantization"), [("olmo2", None), ("smollm3", "int4")])
def test_a_heads_scales_are_the_same_at_any_tp_size_and_after_converting(tmp_path, family, quantization):
    folder = tiny_model(tmp_path / "model", tokenizer=False, **FAMILIES[family])
    _, spec, _ = resolve(EngineOptions(model=str(folder), quantization=quantization), ranks=1)
    convert(spec, tmp_path / "converted", tp_size=2)
    (whole,) = scales_of(folder, quantization=quantization)
    by_rank = scales_of(tmp_path / "converted", tp_size=3)
    for layer, scales in whole.items():
        assert torch.equal(torch.cat([own[layer] for own in by_rank], dim=1), scales)


def test_a_files_scale_is_used_and_is_doubled_only_where_it_could_clip(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    ample, too_small = torch.tensor([0.7, 0.9]), torch.tensor(0.0003)
    brought = {"model.layers.0.self_attn.k_scale": ample, "model.layers.0.self_attn.v_scale": too_small}
    save_file(load_file(folder / "model.safetensors") | brought, folder / "model.safetensors")

    (scales,) = scales_of(folder)
    keys, values = scales[0]
    assert torch.equal(keys, ample[:, None].expand_as(keys))
    assert torch.equal(values.frexp().mantissa, too_small.frexp().mantissa.expand_as(values))
    assert torch.equal(scales[1], scales_of(model)[0][1])
    assert torch.equal(scales_of(folder, tp_size=2)[1][0], scales[0][:, 1:])

    reference = load_reference(model)
    first_layer, *_ = stored_peaks(reference, scales, inputs_embeds=worst_inputs(reference.model.layers[0]))
    assert FP8_MAX / 2 < first_layer[1] < FP8_MAX


@pytest.mark.parametrize("recipe", ["mixed", "gptq-own-orders", "latent-fp8", "gguf"])
def test_a_quantized_model_has_the_scales_of_the_weights_that_it_decodes_to(published, gguf_model, recipe):
    quantized, twin = gguf_model if recipe == "gguf" else published(recipe)
    torch.testing.assert_close(scales_of(quantized, tp_size=3), scales_of(twin, tp_size=3), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_a_draft_layers_cache_has_scales_too(tmp_path, family):
    folder = with_draft_layer(tmp_path, family).folder
    (plain,) = scales_of(folder, speculative="none")
    (drafting,) = scales_of(folder, speculative="mtp")
    (draft_layer,) = drafting.keys() - plain.keys()
    assert drafting[draft_layer].shape == plain[1].shape
    assert 0 < drafting[draft_layer].min() <= drafting[draft_layer].max() < 1
