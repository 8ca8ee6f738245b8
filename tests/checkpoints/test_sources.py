import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.reference import assert_same, dequantize, load, rounded
from tests.tiny import tiny_model
from tp_engine.checkpoints import sources
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.quantized.codecs import encode
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.declarations.shard import Shard
from tp_engine.errors import InputError
from tp_engine.kernels.ops import torch_dtype
from tp_engine.quantization import formats

FORMATS = [None, "int8", "fp8", "int4"]


def test_a_rank_gets_its_heads_columns_and_vocabulary_rows(model):
    files, mine = load_file(model / "model.safetensors"), load(model, 3, 1)
    layer = {name.removeprefix("model.layers.1."): tensor for name, tensor in files.items()}
    # Rank 1 of 3 has query head 2, KV head 0, MLP columns 34 to 67 and vocabulary rows 128 to 256.
    for suffix, ours in (("weight", "layers.1.qkv"), ("bias", "layers.1.qkv.bias")):
        q, k, v = (layer[f"self_attn.{x}_proj.{suffix}"] for x in "qkv")
        assert torch.equal(mine[ours], torch.cat([q[32:48], k[:16], v[:16]]))
    gate, up, down = (layer[f"mlp.{x}_proj.weight"] for x in ("gate", "up", "down"))
    assert torch.equal(mine["layers.1.out"], layer["self_attn.o_proj.weight"][:, 32:48])
    assert torch.equal(mine["layers.1.gate_up"], torch.cat([gate[34:67], up[34:67]]))
    assert torch.equal(mine["layers.1.down"], down[:, 34:67])
    assert torch.equal(mine["head"], files["lm_head.weight"][128:256])


def test_a_matrix_is_assembled_in_an_earlier_ones_memory_only_once_nothing_refers_to_it():
    buffers = sources._Buffers()
    piece = torch.empty(1, 1024, dtype=torch.bfloat16)
    view = buffers.like(piece, 1024)[3:]
    address = view.untyped_storage().data_ptr()
    other = buffers.like(piece, 1024)
    assert other.data_ptr() != address
    del view
    assert buffers.like(piece, 1024).data_ptr() == address


def test_fused_published_tensors_are_cut_part_by_part(tmp_path):
    model = tiny_model(tmp_path, "phi3", tokenizer=False)
    files, mine = load_file(model / "model.safetensors"), load(model, 2, 1)
    qkv, gate_up = (files[f"model.layers.0.{x}.weight"] for x in ("self_attn.qkv_proj", "mlp.gate_up_proj"))
    assert torch.equal(mine["layers.0.qkv"], torch.cat([qkv[48:96], qkv[112:128], qkv[144:]]))
    assert torch.equal(mine["layers.0.gate_up"], torch.cat([gate_up[50:100], gate_up[150:]]))


@pytest.mark.parametrize("random_weights", [False, True])
@pytest.mark.parametrize("quantization", FORMATS)
def test_shards_are_exact_cuts_of_the_tp_size_1_weights(model, quantization, random_weights):
    options = {"dtype": "bfloat16", "quantization": quantization, "random_weights": random_weights}
    spec, whole = resolve_model(str(model), **options), load(model, **options)
    for shard in (it for size in (2, 5) for it in Shard.all_ranks(spec.arch, spec.precision, size)):
        mine = load(model, shard.tp_size, shard.rank, **options)
        for weight in shard.weights:
            for name, (shape, dtype) in weight.tensors().items():
                assert (mine[name].shape, mine[name].dtype) == (shape, torch_dtype(dtype))
                assert mine[name].is_contiguous()
            full, cut = (dequantize(x[weight.name], x.get(f"{weight.name}.scales")) for x in (whole, mine))
            parts = full.split([part.height for part in weight.parts])
            rows = torch.cat([x[list(part.rows)] for x, part in zip(parts, weight.parts, strict=True)])
            assert torch.equal(cut, rows[:, list(weight.stored_columns)] if weight.columns else rows)


@pytest.mark.parametrize("quantization", FORMATS)
def test_a_checkpoint_reshards_and_quantizes_to_what_direct_loading_gives(model, tmp_path, quantization):
    convert(resolve_model(str(model)), tmp_path / "plain", tp_size=4, workers=2)
    convert(resolve_model(str(model), quantization=quantization), tmp_path / "same", tp_size=3)
    for tp_size, rank in [(1, 0), (2, 1), (3, 0), (3, 2), (4, 1), (6, 3)]:
        direct = load(model, tp_size, rank, quantization=quantization)
        assert_same(load(tmp_path / "same", tp_size, rank), direct)
        assert_same(load(tmp_path / "plain", tp_size, rank, quantization=quantization), direct)


@pytest.mark.parametrize("quantization", FORMATS)
def test_block_size_and_thread_count_change_no_bit(model, monkeypatch, quantization):
    expected = load(model, dtype="float16", quantization=quantization)
    monkeypatch.setattr(sources, "BLOCK_ITEMS", 3000)
    torch.set_num_threads(3)
    assert_same(load(model, dtype="float16", quantization=quantization), expected)


def test_int4_rounds_exactly_like_q4_0():
    # bfloat16 has few digits, so some groups hold a tie for the largest magnitude.
    weights = (0.02 * torch.randn(256, 512, generator=torch.Generator().manual_seed(0))).bfloat16()
    assert torch.equal(dequantize(*encode(weights, formats.INT4)), rounded(weights.float(), "int4"))


def test_int8_has_the_bits_of_q8_0():
    weights = (0.02 * torch.randn(256, 512, generator=torch.Generator().manual_seed(0))).bfloat16()
    weights[0] = 0
    assert torch.equal(dequantize(*encode(weights, formats.GROUPED_INT8)), rounded(weights.float(), "int8"))


def test_int4_keeps_8_bits_in_the_head_and_the_values(model):
    spec = resolve_model(str(model), quantization="int4")
    weights = Shard(spec.arch, spec.precision).weights
    in_int8 = [part.source for weight in weights if weight.format == formats.INT8 for part in weight.parts]
    assert [name.split(".")[-2] for name in in_int8] == ["v_proj", "v_proj", "lm_head"]


@pytest.mark.parametrize(("format", "tolerance"), [("int8", 1 / 253), ("fp8", 1 / 27), ("int4", 1 / 5)])
def test_quantizing_keeps_small_large_and_zero_rows(format, tolerance):
    weights = torch.randn(4, 40, generator=torch.Generator().manual_seed(0))
    weights *= torch.tensor([[0.0], [1e-4], [1.0], [1e4]])
    restored = dequantize(*encode(weights, formats.FORMATS[format]))
    assert ((restored[:, :40] - weights).abs() <= tolerance * weights.abs().amax(1, keepdim=True)).all()
    assert not restored[:, 40:].any()


def test_a_host_needs_only_its_own_shards(model, tmp_path):
    convert(resolve_model(str(model)), tmp_path, tp_size=3)
    (tmp_path / "rank1.safetensors").unlink()
    assert_same(load(tmp_path, 3, 2, dtype="float16"), load(model, 3, 2, dtype="float16"))
    with pytest.raises(InputError, match=r"rank1\.safetensors is missing"):
        load(tmp_path, 3, 1)


def test_a_quantized_checkpoint_keeps_its_format(model, tmp_path):
    convert(resolve_model(str(model), quantization="int8"), tmp_path)
    assert_same(load(tmp_path, dtype="float16"), load(model, quantization="int8"))
    with pytest.raises(InputError, match="already quantized to int8"):
        resolve_model(str(tmp_path), quantization="int4")


@pytest.mark.parametrize("quantization", FORMATS)
def test_random_weights_need_only_a_config_and_keep_activations_in_range(model, tmp_path, quantization):
    config = shutil.copy(model / "config.json", tmp_path)
    weights = load(config, random_weights=True, quantization=quantization)
    matrix = dequantize(weights["layers.0.qkv"], weights.get("layers.0.qkv.scales"))
    assert 0.8 < (torch.randn(64, 96, generator=torch.Generator().manual_seed(0)) @ matrix.T).std() < 1.2
    assert len(matrix.unique(dim=0)) == len(matrix)
    assert (weights["final_norm"] == 1).all()
