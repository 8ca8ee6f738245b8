import codecs
import json
import os
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.reference import assert_same, edit_json, load
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.errors import InputError
from tp_engine.frontend.text import load_tokenizer

UP, HEAD, EMBEDDING = "model.layers.1.mlp.up_proj.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture
def tensors(model):
    return load_file(model / "model.safetensors")


def save(folder, tensors):
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def medusa_heads(count, hidden=96):
    shapes = {"0.linear.weight": (hidden, hidden), "0.linear.bias": (hidden,), "1.weight": (301, hidden)}
    return {f"{head}.{name}": torch.randn(shape) for head in range(count) for name, shape in shapes.items()}


@pytest.mark.parametrize("layout", ["model.safetensors", "pytorch_model.bin"])
def test_files_with_an_index_load_like_a_single_one(model, folder, tensors, layout):
    (folder / "model.safetensors").unlink()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    weight_map = {name: layout.replace(".", f"-{index % 2}.") for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        (torch.save if layout.endswith(".bin") else save_file)(part, folder / file)
    (folder / f"{layout}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(load(folder, 2, 1), load(model, 2, 1))

    os.truncate(folder / weight_map[UP], 5000)
    with pytest.raises(InputError, match=f"{weight_map[UP]} is truncated"):
        load(folder)
    (folder / weight_map[UP]).unlink()
    with pytest.raises(InputError, match=f"{weight_map[UP]} is missing"):
        load(folder)


def test_an_index_that_lists_the_single_file_adds_its_other_files(model, folder, tensors):
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {UP: "model-00001-of-00002.safetensors"}}))
    assert_same(load(folder), load(model))  # This one is stale.

    save(folder, tensors | {UP: None})
    save_file({UP: tensors[UP]}, folder / "model_mtp.safetensors")
    weight_map = dict.fromkeys(tensors, "model.safetensors") | {
        UP: "model_mtp.safetensors",
        "mtp.fc": "deleted",
    }
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_same(load(folder), load(model))


@pytest.mark.parametrize("prefix", ["model.language_model.language_model.", "language_model.model."])
def test_a_wrappers_prefix_may_be_repeated(model, folder, tensors, prefix):
    save(folder, {prefix + name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    assert_same(load(folder), load(model))


def test_a_pickle_may_hold_only_tensors(folder, tensors):
    (folder / "model.safetensors").unlink()
    torch.save(tensors | {"note": Fraction(1, 2)}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="objects other than tensors"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({UP: None}, f"lacks tensors: {UP}"),
        ({HEAD: None}, f"lacks tensors: {HEAD}.*tie_word_embeddings"),
        (
            {"model.layers.0.mlp.up_proj.bias": torch.ones(100)},
            "left-over tensors: model.layers.0.mlp.up_proj.bias",
        ),
        ({UP: torch.ones(99, 96)}, rf"{UP}.*\[99, 96\].*\[100, 96\]"),
        ({UP: torch.ones(100, 96, dtype=torch.int8)}, f"{UP}.*type int8"),
    ],
)
def test_a_tensor_that_disagrees_with_the_config_is_named(folder, tensors, change, message):
    save(folder, tensors | change)
    with pytest.raises(InputError, match=message):
        resolve_model(str(folder))


def test_a_tied_table_is_stored_once_under_whichever_name_it_was_published(folder, tensors, tmp_path):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    table = tensors[EMBEDDING]
    for change in ({HEAD: None}, {HEAD: table}, {HEAD: table, EMBEDDING: None}):
        save(folder, tensors | change)
        convert(resolve_model(str(folder)), tmp_path / "out")
        stored = load_file(tmp_path / "out" / "rank0.safetensors")
        assert "head" not in stored
        assert torch.equal(stored["embedding"], table)


def test_a_head_that_differs_from_a_tied_embedding_is_used_with_a_warning(model, folder, caplog):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_same(load(folder), load(model))
    assert f"{HEAD} that differs" in caplog.text


def test_cached_rotary_tables_are_ignored(model, folder, tensors):
    cached = {f"model.layers.0.self_attn.rotary_emb.{it}_cached": torch.ones(4, 8) for it in ("cos", "sin")}
    save(folder, tensors | cached)
    assert_same(load(folder), load(model))


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_an_unknown_dtype_is_refused_unless_the_user_chooses_one(folder, key):
    edit_json(folder / "config.json", **{"dtype": None} | {key: "float64"})
    with pytest.raises(InputError, match=r"dtype 'float64'\. Choose --dtype"):
        resolve_model(str(folder))
    assert resolve_model(str(folder), dtype="float16").precision.dtype == "float16"


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_weight_that_overflows_float16_is_refused_with_advice(folder, tensors, quantization):
    save(folder, tensors | {UP: torch.full((100, 96), -7e4, dtype=torch.bfloat16)})
    with pytest.raises(InputError, match=f"{UP}.*overflows float16. Use --dtype bfloat16"):
        load(folder, dtype="float16", quantization=quantization)
    assert load(folder, dtype="bfloat16")["layers.1.gate_up"].min() < -65504


def test_nan_is_not_quantized_into_plausible_numbers(folder, tensors):
    save(folder, tensors | {UP: torch.full((100, 96), torch.nan)})
    with pytest.raises(InputError, match=f"{UP}.*NaN"):
        load(folder, quantization="int4")


def test_json_saved_on_windows_reads_the_same(model, folder):
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    ours, original = resolve_model(str(folder)), resolve_model(str(model))
    assert (ours.arch, ours.eos_ids) == (original.arch, original.eos_ids)
    assert load_tokenizer(ours).encode("the café") == load_tokenizer(original).encode("the café")


@pytest.mark.parametrize(
    ("settings", "eos_ids", "defaults"),
    [
        ({"temperature": 0.6, "eos_token_id": [5, 7]}, (5, 7), {"temperature": 0.6}),
        ({"do_sample": True, "top_k": 20}, (2,), {"top_k": 20}),
        ({"do_sample": False}, (2,), {}),
        (
            {"do_sample": True, "temperature": 0.6, "max_new_tokens": 9},
            (2,),
            {"temperature": 0.6, "max_tokens": 9},
        ),
    ],
)
def test_generation_config_gives_the_stops_and_the_sampling_defaults(
    folder, tmp_path, settings, eos_ids, defaults
):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    convert(resolve_model(str(folder)), tmp_path / "out")
    for spec in (resolve_model(str(folder)), resolve_model(str(tmp_path / "out"))):
        assert (spec.eos_ids, spec.sampling_defaults) == (eos_ids, defaults)


@pytest.mark.parametrize("layout", ["medusa_lm_head.pt", "medusa_lm_head.safetensors", "whole model"])
def test_medusa_heads_are_counted_from_their_tensors_and_sharded(folder, tensors, tmp_path, layout):
    heads, medusa = medusa_heads(3), None
    if layout == "whole model":
        save(folder, tensors | {f"medusa_head.{name}": tensor for name, tensor in heads.items()})
    else:
        medusa = str(tmp_path)
        (tmp_path / "config.json").write_text('{"medusa_num_heads": 2, "medusa_num_layers": 1}')
        (torch.save if layout.endswith(".pt") else save_file)(heads, tmp_path / layout)
    convert(resolve_model(str(folder), medusa=medusa), tmp_path / "out", tp_size=3)
    for weights in (load(folder, 2, 1, medusa=medusa), load(tmp_path / "out", 2, 1)):
        assert torch.equal(weights["medusa.2.head"], heads["2.1.weight"][192:])
        assert torch.equal(weights["medusa.2.0.bias"], heads["2.0.linear.bias"])


def test_medusa_heads_join_a_quantized_checkpoint_only_if_they_fit_it(model, tmp_path):
    convert(resolve_model(str(model), quantization="int8"), tmp_path / "out")
    torch.save(medusa_heads(2), tmp_path / "medusa_lm_head.pt")
    expected = load(model, quantization="int8", medusa=str(tmp_path))
    assert_same(load(tmp_path / "out", medusa=str(tmp_path)), expected)
    torch.save(medusa_heads(2, hidden=64), tmp_path / "medusa_lm_head.pt")
    with pytest.raises(InputError, match=r"medusa_head\.0.*has shape"):
        resolve_model(str(model), medusa=str(tmp_path))
