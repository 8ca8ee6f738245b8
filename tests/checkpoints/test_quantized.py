"""Published quantized safetensors, against the formulas in quantized_models.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.quantized_models import (
    AWQ,
    FP8_ROWS,
    INT4_GROUPS,
    RECIPES,
    compressed,
    compressed_group,
    gptq_settings,
)
from tests.checkpoints.reference import assert_holds, assert_same, edit_json, load
from tp_engine.checkpoints import stores
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.quantized.codecs import decode
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import KVScales
from tp_engine.errors import InputError
from tp_engine.frontend.models import resolve
from tp_engine.quantization.formats import total_bytes

DOWN = "model.layers.0.mlp.down_proj"
SHAPES = Path(__file__).parents[2] / "benchmarks" / "model_shapes"
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def changed(published, tmp_path):
    """Gives a copy of a recipe's model with other tensors, where None removes one, or other settings."""

    def change(name, tensors=(), **settings):
        folder = shutil.copytree(published(name)[0], tmp_path / name)
        stored = load_file(published(name)[0] / "model.safetensors") | dict(tensors)
        save_file({key: it for key, it in stored.items() if it is not None}, folder / "model.safetensors")
        edit_json(folder / "config.json", quantization_config=RECIPES[name].settings | settings)
        return folder

    return change


@pytest.mark.parametrize("name", RECIPES)
def test_each_rank_gets_the_published_numbers(published, name):
    assert_holds(*published(name), tp_size=3, expert_split="tensor")


@pytest.mark.parametrize("name", ["awq", "gptq-8-by-row", "fp8-by-block"])
def test_cuts_may_fall_inside_words_and_rows_may_be_read_a_few_at_a_time(published, monkeypatch, name):
    monkeypatch.setattr(stores, "PACKED_ITEMS", 37 * 256)
    assert_holds(*published(name), tp_size=7, expert_split="tensor")


@pytest.mark.parametrize("name", ["gptq-own-orders", "mxfp4", "mixed"])
def test_a_conversion_keeps_the_bits_and_reshards(published, tmp_path, name):
    model, twin = published(name)
    convert(resolve_model(str(model)), tmp_path, tp_size=3)
    assert resolve_model(str(tmp_path)).precision == resolve_model(str(model)).precision
    assert_same(load(tmp_path), load(model))
    assert_holds(tmp_path, twin, tp_size=2)


@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"gptq-own-orders"}))
def test_the_config_alone_gives_the_sizes_of_the_files(published, name):
    model, _ = published(name)
    edit = {"dtype": "bfloat16"}
    assert (
        resolve_model(str(model), config_only=True, **edit).precision
        == resolve_model(str(model), **edit).precision
    )


@pytest.mark.parametrize(
    "name", ["gptq", "gptq-symmetric", "packed", "int8", "fp8-by-block", "modelopt", "mxfp4"]
)
def test_weights_stay_packed(published, name):
    model, _ = published(name)
    spec = resolve_model(str(model))
    held = 0
    for weight in Shard(spec.arch, spec.precision).stored_weights():
        unpadded = weight.columns.width / len(weight.stored_columns) if weight.columns else 1
        held += total_bytes(weight.tensors()) * unpadded
    assert held < 1.05 * (model / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", ["gptq-act-order", "gptq-8", "fp8-by-block", "modelopt", "mxfp4"])
def test_random_weights_take_the_published_formats_and_keep_activations_in_range(published, name):
    spec = resolve_model(str(published(name)[0] / "config.json"), random_weights=True)
    shard = Shard(spec.arch, spec.precision)
    weight = next(it for it in shard.stored_weights() if it.is_gated and it.format.is_quantized)
    matrix = decode(tuple(open_source(spec).read(weight, shard).values()), weight.format)
    assert 0.6 < matrix.std() * matrix.shape[1] ** 0.5 < 1.5
    assert len(matrix.unique(dim=0)) == len(matrix)


@pytest.mark.parametrize(("excluded", "quantized"), [("mlp*", "experts"), ("experts", "mlp")])
def test_gemma_4s_experts_are_not_part_of_its_mlp(tmp_path, excluded, quantized):
    ignored = [f"model.language_model.layers.0.{name}" for name in (excluded, "self_attn*")]
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}
    config = Path(shutil.copy(SHAPES / "gemma-4-26b-a4b" / "config.json", tmp_path))
    edit_json(config, quantization_config=settings)
    formats = resolve_model(str(config), config_only=True).precision.formats
    kinds = {
        "experts" if ".experts." in name else name.split(".")[3] for name in formats if ".layers.0." in name
    }
    assert kinds == {quantized}


def test_only_a_layers_odd_experts_are_listed(published):
    precision = resolve_model(str(published("mixed")[0])).precision
    assert {name.split(".")[-2]: sorted(odd) for name, odd in precision.odd_experts.items()} == {
        "gate_proj": [3],
        "up_proj": [2, 3],
        "down_proj": [1, 3],
    }


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128, "sym": False}),
        (
            "awq",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"},
        ),
        ("modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(published, changed, name, file, settings):
    folder = changed(name)
    edit_json(folder / "config.json", quantization_config=None)
    (folder / file).write_text(json.dumps(settings))
    assert resolve_model(str(folder)).precision == resolve_model(str(published(name)[0])).precision


def test_a_bias_that_the_model_lacks_is_dropped_only_if_it_is_zero(published, changed):
    folder = changed("gptq", {f"{DOWN}.bias": torch.zeros(256, dtype=torch.float16)})
    assert_same(load(folder), load(published("gptq")[0]))
    with pytest.raises(InputError, match=f"left-over tensors: {DOWN}.bias"):
        load(changed("awq", {f"{DOWN}.bias": torch.ones(256, dtype=torch.float16)}))


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "message"),
    [
        ("gptq", {}, {"sym": True}, "has zero points, though the config says that it is symmetric"),
        (
            "gptq",
            {},
            {"group_size": 64},
            r"scales must have shape \[4, 256\], and has \[2, 256\]|must have shape",
        ),
        ("gptq", {}, {"bits": 8}, "qweight must have shape"),
        ("gptq", {f"{DOWN}.qzeros": None}, {}, "zero points are missing"),
        ("gptq", {f"{DOWN}.scales": None}, {}, f"lacks tensors: {DOWN}.weight"),
        ("gptq", {f"{DOWN}.weight": torch.ones(256, 320)}, {}, "has the same weights as"),
        (
            "gptq",
            {f"{DOWN}.scales": torch.full((3, 256), torch.inf).half()},
            {},
            "scale that is NaN or infinity",
        ),
        ("gptq-act-order", {}, {"desc_act": False}, "groups out of order"),
        ("gptq-act-order", {f"{DOWN}.g_idx": torch.zeros(320).int()}, {}, "is not 3 groups of up to 128"),
        ("gptq-act-order", {f"{DOWN}.g_idx": None}, {}, "g_idx is missing"),
        ("modelopt", {f"{DOWN}.weight_scale_2": None}, {}, "0 global scales"),
        (
            "modelopt",
            {f"{DOWN}.pre_quant_scale": torch.ones(320)},
            {},
            "left-over tensors: .*pre_quant_scale",
        ),
        ("fp8-by-block", {f"{DOWN}.weight_scale_inv": None}, {}, "has type fp8.*needs its scales"),
    ],
)
def test_files_that_disagree_with_their_config_never_load(changed, name, tensors, settings, message):
    with pytest.raises(InputError, match=message):
        load(changed(name, tensors, **settings))


PACKED = compressed(compressed_group("pack-quantized", **INT4_GROUPS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "an unnamed scheme"),
        (gptq_settings(bits=5), "bits 5 is not supported"),
        (gptq_settings(bits="4"), r"\$.bits"),
        (gptq_settings(group_size=24), "group of 24 columns"),
        (gptq_settings(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        (gptq_settings(dynamic={"+:.*down_proj": {"bits": 1}}), "bits 1 is not supported"),
        (gptq_settings(dynamic={"-:(": {}}), "not a regular expression"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "packing_format 'mlx'"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "quant_algo 'INT4_AWQ'"),
        (PACKED | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config is not supported"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed(compressed_group("marlin-24", **INT4_GROUPS)), "format 'marlin-24'"),
        (compressed(compressed_group("pack-quantized", num_bits=3)), "'int3'"),
        (compressed(compressed_group("float-quantized", **FP8_ROWS, symmetric=False)), "symmetric"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(model, tmp_path, settings, message):
    config = Path(shutil.copy(model / "config.json", tmp_path))
    edit_json(config, quantization_config=settings)
    with pytest.raises(InputError, match=message):
        resolve_model(str(config), config_only=True)


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"k_proj.k_scale": torch.tensor(0.75), "v_proj.v_scale": torch.tensor(3.0)}, ([0.75], [3.0])),
        (
            {"k_scale": torch.tensor([0.75]).bfloat16(), "v_scale": torch.tensor([3.0]).half()},
            ([0.75], [3.0]),
        ),
        (
            {"k_proj.output_scale": torch.tensor(0.75), "v_proj.output_scale": torch.tensor(3.0)},
            ([0.75], [3.0]),
        ),
        ({"kv_scale": torch.tensor(0.75)}, ([0.75], [0.75])),
        (
            {"k_scale": torch.tensor([0.75, 5.0]).view(2, 1, 1), "v_scale": torch.ones(1)},
            ([0.75, 5.0], [1.0]),
        ),
    ],
    ids=["modelopt", "compressed-tensors", "output_scale", "kv_scale", "by head"],
)
def test_kv_cache_scales_are_read_and_kept_by_convert(published, changed, tmp_path, tensors, expected):
    folder = changed(
        "fp8-by-tensor", {f"model.layers.1.self_attn.{name}": it for name, it in tensors.items()}
    )
    assert_same(load(folder), load(published("fp8-by-tensor")[0]))
    convert(resolve_model(str(folder)), tmp_path / "out", tp_size=2)
    keys, values = (tuple(scales * (2 // len(scales))) for scales in expected)
    for model in (folder, tmp_path / "out"):
        _, spec, _ = resolve(EngineOptions(model=str(model), kv_cache_dtype="fp8"), ranks=1)
        assert spec.precision.kv_scales == {1: KVScales(keys, values)}


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan, torch.inf, [1.0, 2.0, 3.0]], ids=str)
def test_a_kv_cache_scale_that_is_unusable_is_named_and_left_out(changed, caplog, scale):
    folder = changed("fp8-by-tensor", {"model.layers.0.self_attn.k_scale": torch.tensor(scale)})
    assert resolve_model(str(folder)).precision.kv_scales == {}
    assert "model.layers.0.self_attn.k_scale" in caplog.text


@pytest.mark.parametrize(
    ("name", "agreeing", "other"),
    [
        ("awq", ["awq", "awq_marlin", "moe_wna16", "int4"], "gptq"),
        ("fp8-by-row", ["compressed-tensors", "fp8"], "int4"),
        ("mxfp4", ["mxfp4"], "fp8"),
    ],
)
def test_the_quantization_option_is_accepted_where_it_agrees_with_the_files(published, name, agreeing, other):
    model, twin = map(str, published(name))
    for spelling in agreeing:
        _, spec, _ = resolve(EngineOptions(model=model, quantization=spelling), ranks=1)
        assert spec.precision == resolve_model(model).precision
    with pytest.raises(InputError, match=f"quantized (with|to) {agreeing[0]}"):
        resolve_model(model, quantization=other)
    with pytest.raises(InputError, match="is not quantized"):
        resolve_model(twin, quantization=agreeing[0])
