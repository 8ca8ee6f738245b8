"""GGUF models, against the gguf package's decoding and against what llama.cpp's converter writes."""

import contextlib
import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import transformers

from tests import tiny
from tests.checkpoints.gguf_models import (
    FAMILIES,
    HEADERS,
    MIXTRAL_KEYS,
    assert_same_architecture,
    stored_tensors,
    tokenizer_keys,
    write_gguf,
)
from tests.checkpoints.reference import assert_holds, assert_same, load
from tests.text.folders import train_sentencepiece
from tp_engine.checkpoints.fingerprints import files_of
from tp_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from tp_engine.checkpoints.gguf.container import open_gguf
from tp_engine.checkpoints.gguf.tensors import declared_tensors
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.overrides import Overrides
from tp_engine.checkpoints.quantized import codecs
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.errors import InputError
from tp_engine.frontend.text import load_tokenizer
from tp_engine.models import read_architecture

TEXTS = ["the café  is\n\nopen: 12€", " in <|turn|>then</s>", ""]


@pytest.fixture
def rewritten(gguf_model, tmp_path):
    """Gives the model with other keys of its architecture, other general keys or other tensors."""
    path, twin = gguf_model

    def rewrite(keys=(), general=(), tensors=(), architecture="llama", **options):
        def without_none(values):
            return {name: value for name, value in values.items() if value is not None}

        return write_gguf(
            tmp_path / "other.gguf",
            architecture,
            without_none(MIXTRAL_KEYS | dict(keys)),
            without_none(stored_tensors(path) | dict(tensors)),
            without_none(tokenizer_keys(twin) | dict(general)),
            **options,
        )

    return rewrite


def decodable_types():
    for type in gguf.GGMLQuantizationType:
        with contextlib.suppress(NotImplementedError):
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[type][1], np.uint8), type)
            yield type


@pytest.mark.parametrize("type", list(decodable_types()), ids=lambda type: type.name)
def test_every_type_that_the_gguf_package_decodes_keeps_its_values(type):
    block, size = gguf.GGML_QUANT_SIZES[type]
    data = np.random.default_rng(0).integers(256, size=(40, 1024 // block * size), dtype=np.uint8)
    if type.name == "NVFP4":
        data[data == 0xFF] = 0x7F  # Its scales have no sign, so this is its only NaN.
    reader = BLOCK_TYPES[type.name]
    start = max(32, reader.format.column_unit)  # For NVFP4, this is in the middle of a block.
    with np.errstate(all="ignore"):  # Some random scales are not finite.
        expected = gguf.dequantize(data, type)[3:37, start:768]
    actual = codecs.decode(reader.read(data, range(3, 37), range(start, 768)), reader.format).numpy()
    is_finite = np.isfinite(expected)
    assert is_finite.mean() > 0.8
    if reader.format.offsets:  # The package rounds the product before it adds the minimum.
        np.testing.assert_allclose(actual[is_finite], expected[is_finite], rtol=1e-6)
    else:
        np.testing.assert_array_equal(actual[is_finite], expected[is_finite])


def test_an_nvfp4_matrix_is_multiplied_by_its_own_scale(rewritten):
    nvfp4 = gguf.GGMLQuantizationType.NVFP4
    data = np.random.default_rng(0).integers(127, size=(3, 256, 4 * 36), dtype=np.uint8)
    scales = np.float32([0.5, 0.25, 4.0])
    tensors = {"weight": (data, nvfp4), "scale": scales, "input_scale": scales}
    path = rewritten(tensors={f"blk.0.ffn_down_exps.{name}": it for name, it in tensors.items()})
    entries = declared_tensors(open_gguf(path), resolve_model(str(path)).arch)
    for expert, expected in enumerate(gguf.dequantize(data, nvfp4) * scales[:, None, None]):
        entry = entries[f"model.layers.0.mlp.experts.{expert}.down_proj.weight"]
        np.testing.assert_array_equal(
            codecs.decode(entry.read(range(256), range(256)), entry.format), expected
        )


def test_each_rank_gets_what_the_gguf_package_decodes(gguf_model):
    assert_holds(*gguf_model, tp_size=1)
    assert_holds(*gguf_model, tp_size=3, expert_split="tensor")


def test_a_conversion_keeps_the_bits_and_the_tokenizer(gguf_model, tmp_path):
    path, twin = gguf_model
    spec = resolve_model(str(path), dtype="float32", quantization="gguf")
    convert(spec, tmp_path, tp_size=3)
    assert_holds(tmp_path, twin, tp_size=2)
    converted = resolve_model(str(tmp_path), quantization="gguf")
    assert (converted.precision, converted.eos_ids) == (spec.precision, spec.eos_ids)
    assert load_tokenizer(converted).encode(TEXTS[0]) == load_tokenizer(spec).encode(TEXTS[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_converters_header_gives_the_original_architecture(tmp_path, family):
    header = json.loads(HEADERS.read_text())[family]
    tensors = {
        name: np.float32(header["values"][name]) if name in header["values"] else np.zeros(shape, np.float32)
        for name, shape in header["shapes"].items()
    }
    path = write_gguf(tmp_path / "model.gguf", header["architecture"], header["keys"], tensors)
    config = tiny.tiny_config(**FAMILIES[family]).to_dict()
    assert_same_architecture(resolve_model(str(path)).arch, read_architecture(config))


def test_a_split_model_is_found_from_any_of_its_files_and_all_are_fingerprinted(
    gguf_model, rewritten, tmp_path
):
    rewritten(split_max_tensors=10)
    files = sorted(tmp_path.glob("other-*.gguf"))
    assert len(files) == 3
    for name in (files[1], tmp_path, f"{tmp_path}:other"):
        assert files_of(resolve_model(str(name))) == files
    assert_same(load(files[2], 2, 1), load(gguf_model[0], 2, 1))

    files[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(InputError, match=f"{files[1].name} is missing"):
        resolve_model(str(files[0]))
    with pytest.raises(InputError, match="must keep their endings"):
        resolve_model(str(tmp_path / "renamed.gguf"))


def test_a_folder_of_several_models_needs_a_type(gguf_model, tmp_path):
    for name in ("m-Q4_K_M.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "sha256-0123"):
        (tmp_path / name).symlink_to(gguf_model[0])
    assert resolve_model(f"{tmp_path}:F16").path.name == "m.f16.gguf"
    assert resolve_model(str(tmp_path / "sha256-0123")).precision.published == "gguf"
    with pytest.raises(InputError, match=r"has 3 GGUF models\. Name one"):
        resolve_model(str(tmp_path))
    with pytest.raises(InputError, match=r"no GGUF models of type Q8_0.*m-Q4_K_M\.gguf"):
        resolve_model(f"{tmp_path}:Q8_0")


@pytest.mark.parametrize(
    ("type", "chosen"),
    [("Q4_0", "m-UD-Q4_0.gguf"), ("Q8_0", "m-MTP-Q8_0.gguf"), ("UD-Q8_0", "m-UD-Q8_0.gguf")],
)
def test_drafters_are_not_models_and_a_type_may_have_unsloths_prefix(gguf_model, tmp_path, type, chosen):
    (tmp_path / "MTP").mkdir()
    drafters = ("mtp-m-Q4_0.gguf", "dflash-m-Q4_0.gguf", "MTP/m-Q8_0.gguf")
    for name in (*drafters, "m-UD-Q4_0.gguf", "m-MTP-Q8_0.gguf", "m-UD-Q8_0.gguf"):
        (tmp_path / name).symlink_to(gguf_model[0])
    assert resolve_model(f"{tmp_path}:{type}").path == tmp_path / chosen


def test_a_careless_conversion_still_has_its_bos_and_its_stops_as_in_llama_cpp(rewritten):
    tokens = ["<pad>", "<eos>", "<bos>", "<turn|>", "<|file_sep|>", "</s>", "a", "b", "ab"]
    keys = {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3, 1, 3, 3, 1, 4, 1, 1, 1],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 2,
        "tokenizer.ggml.eos_token_id": 3,
        "tokenizer.ggml.eot_token_id": None,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_space_prefix": False,
    }
    spec = resolve_model(str(rewritten(general=keys)))
    assert spec.eos_ids == (3, 1, 4)
    assert load_tokenizer(spec).encode("ab<eos>") == [2, 8, 1]


def test_the_header_gives_the_tokenizer_the_template_and_the_defaults(gguf_model, rewritten):
    spec = resolve_model(str(rewritten(general={"general.sampling.temp": 0.6, "general.sampling.top_k": 20})))
    assert (spec.eos_ids, spec.sampling_defaults) == ((2, 0), {"temperature": 0.6, "top_k": 20})
    ours = load_tokenizer(spec)
    original = transformers.AutoTokenizer.from_pretrained(gguf_model[1])
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text, add_special_tokens=False), skip_special_tokens=False) == text
    assert ours.chat_templates == {"default": tiny.CHAT_TEMPLATE}
    assert not ours.is_text(300)


def test_a_sentencepiece_vocabulary_splits_as_sentencepiece_does(rewritten):
    sentences = [line for line in (json.__doc__ + shutil.__doc__).splitlines() if line.strip()]
    original = train_sentencepiece(sentences, vocab_size=450)
    ids = range(original.vocab_size())
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [original.id_to_piece(id) for id in ids],
        "tokenizer.ggml.scores": [original.get_score(id) for id in ids],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6 if original.is_byte(id) else 1 for id in ids[3:]],
        "tokenizer.ggml.add_bos_token": None,
    }
    ours = load_tokenizer(resolve_model(str(rewritten(general=keys))))
    for text in (TEXTS[0], "  two spaces", *sentences[:20]):
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text


def test_an_unknown_rule_for_splitting_text_needs_another_tokenizer(gguf_model, rewritten):
    path = str(rewritten(general={"tokenizer.ggml.pre": "viking"}))
    with pytest.raises(InputError, match=r"pre 'viking'.*--tokenizer"):
        load_tokenizer(resolve_model(path))
    assert load_tokenizer(resolve_model(path, overrides=Overrides(tokenizer=str(gguf_model[1]))))


Q8_K = gguf.GGMLQuantizationType.Q8_K  # llama.cpp uses it only for activations.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba' is not supported"),
        ({"general": {"general.type": "adapter"}}, "general.type is adapter"),
        ({"keys": {"attention.max_alibi_bias": 8.0}}, "max_alibi_bias = 8.0 is not supported"),
        ({"keys": {"attention.causal": False}}, "not causal"),
        ({"keys": {"block_count": 2**30}}, "block_count must be from 1 to 1,024"),
        ({"keys": {"attention.head_count": [8, 4]}}, "head_count must be one int"),
        ({"keys": {"context_length": None}}, "lacks llama.context_length"),
        ({"keys": {"attention.head_count_kv": 4}}, r"attn_k.*has shape \[64, 256\]"),
        ({"tensors": {"blk.1.attn_v.weight": None}}, "lacks tensors: model.layers.1.self_attn.v_proj"),
        (
            {"tensors": {"blk.0.attn_q.scale": np.ones(1, np.float32)}},
            "left-over tensors: blk.0.attn_q.scale",
        ),
        ({"tensors": {"output.weight": (np.zeros((301, 292), np.uint8), Q8_K)}}, "tensors of type Q8_K"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(rewritten, change, message):
    with pytest.raises(InputError, match=message):
        resolve_model(str(rewritten(**change)))


def test_a_quantized_file_is_not_rounded_again(gguf_model):
    with pytest.raises(InputError, match="already quantized to gguf"):
        resolve_model(str(gguf_model[0]), quantization="int4")


def test_a_second_start_imports_neither_torch_nor_transformers(gguf_model, published):
    models = [str(gguf_model[0]), str(published("gptq-act-order")[0])]
    for model in models:
        load_tokenizer(resolve_model(model))
    script = (
        "import sys; from tp_engine.checkpoints.resolve import resolve_model;"
        "from tp_engine.frontend.text import load_tokenizer;"
        "[load_tokenizer(resolve_model(model)) for model in sys.argv[1:]];"
        "print({'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *models], text=True) == "set()\n"
