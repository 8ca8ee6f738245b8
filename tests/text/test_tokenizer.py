import json
import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from tests.text.folders import load, save_config, save_sentencepiece
from tests.tiny import save_tokenizer
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions
from tp_engine.errors import InputError
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.request import ChatRequest
from tp_engine.frontend.models import resolve
from tp_engine.frontend.text import Detokenizer, Tokenizer, load_tokenizer
from tp_engine.frontend.text.chat import render_chat
from tp_engine.structured_output.mask_process import Setup, make_vocabulary

TEXTS = [
    "",
    "the name",
    "two  spaces ,\n\n\ta tab",
    "é € 日本語 🙂 \ufffd",
    "<s>a</s> b",
    "long text " * 1200,
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est <b>?"}]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "a < b", "parameters": {}}}]
TEMPLATE = """{% set state = namespace(count=0) %}
{% for message in messages %}
    {% if not message.content %}{% continue %}{% endif %}
    {% if message.role == 'robot' %}{{ raise_exception('No robots.') }}{% endif %}
    {% set state.count = state.count + 1 %}
    {% generation %}{{ message | tojson(indent=2) }}{% endgeneration %}
{% endfor %}
{{ state.count }} {{ strftime_now('%Y') }}{{ eos_token }}{{ pad_token }}
"""


def with_template(tokenizer, template):
    settings = json.dumps({"eos_token": "</s>"})
    files = {"tokenizer.json": tokenizer.to_json(), "tokenizer_config.json": settings}
    return Tokenizer(files | ({"chat_template.jinja": template} if template else {}))


def encode_chat(tokenizer, messages):
    request = ChatRequest.from_mapping({"messages": messages})
    return tokenizer.encode(ChatProcessor(tokenizer).prepare(request).text, add_special_tokens=False)


def assert_like_transformers(tokenizer, reference):
    for text in TEXTS:
        ids = reference.encode(text)
        assert tokenizer.encode(text) == ids
        assert tokenizer.encode(text, False) == reference.encode(text, add_special_tokens=False)
        assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    for tools in (None, TOOLS):
        expected = reference.apply_chat_template(
            CHAT, tools=tools, add_generation_prompt=True, return_dict=False
        )
        text = render_chat(tokenizer.chat_templates["default"], CHAT, tools, tokenizer.named_tokens)
        assert tokenizer.encode(text, False) == expected
    assert tokenizer.vocab_size == len(reference)
    assert tokenizer.special_ids >= set(reference.all_special_ids)


def test_ids_and_text_equal_those_of_transformers(tokenizer, reference):
    assert_like_transformers(tokenizer, reference)


def test_a_converted_checkpoint_tokenizes_like_its_source(folder, reference, tmp_path):
    convert(resolve_model(str(folder), random_weights=True), tmp_path)
    spec = resolve_model(str(tmp_path))
    assert_like_transformers(load_tokenizer(spec), reference)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        load_tokenizer(spec)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        load_tokenizer(spec)


def test_a_real_tokenizer_equals_that_of_transformers():
    spec = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct", random_weights=True)
    assert_like_transformers(load_tokenizer(spec), AutoTokenizer.from_pretrained(spec.path))


def test_pieces_hold_the_bytes_of_split_characters_and_name_special_tokens(tokenizer):
    text = "".join(map(chr, range(33, 0x250))) + " 日本語🙂"
    assert b"".join(map(tokenizer.piece_bytes, tokenizer.encode(text, False))).lstrip(b" ") == text.encode()
    assert tokenizer.piece(2) == "</s>"


def test_ids_beyond_the_vocabulary_decode_to_nothing(tokenizer):
    assert tokenizer.decode([tokenizer.vocab_size, *tokenizer.encode("the end"), 2**40]) == "the end"
    assert tokenizer.piece(tokenizer.vocab_size) == ""


def test_templates_have_the_features_that_transformers_gives_them(tokenizer, reference):
    text = reference.apply_chat_template(CHAT, chat_template=TEMPLATE, tokenize=False)
    assert encode_chat(with_template(tokenizer, TEMPLATE), CHAT) == tokenizer.encode(text, False)


def test_content_may_be_a_list_of_text_parts(tokenizer):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert encode_chat(tokenizer, parts) == encode_chat(tokenizer, [{"role": "user", "content": "a\nb"}])


@pytest.mark.parametrize(
    ("template", "messages", "problem"),
    [
        (TEMPLATE, [], "at least one"),
        (TEMPLATE, "Hi", "must be a list"),
        (TEMPLATE, [*CHAT, {"content": "Hi"}], r"messages\[2\]"),
        (TEMPLATE, [{"role": "user"}], "content must be"),
        (TEMPLATE, [{"role": "user", "content": [{"type": "image_url"}]}], "text parts"),
        (TEMPLATE, [{"role": "robot", "content": "Hi"}], "No robots"),
        ("{{ messages.__class__.__name__ }}", CHAT, "unsafe"),
        (None, CHAT, "no chat template"),
    ],
    ids=range(8),
)
def test_a_chat_that_cannot_be_rendered_is_refused_by_field(tokenizer, template, messages, problem):
    with pytest.raises(InputError, match=problem) as caught:
        encode_chat(with_template(tokenizer, template), messages)
    assert caught.value.field == "messages"


def test_a_prompt_with_broken_unicode_is_refused(tokenizer):
    with pytest.raises(InputError, match="prompt is not valid Unicode"):
        tokenizer.encode("a\udc80")


def test_a_model_may_have_no_tokenizer_but_not_a_broken_one(folder, tmp_path):
    spec = resolve_model(shutil.copy(folder / "config.json", tmp_path), config_only=True)
    assert load_tokenizer(spec) is None
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="Cannot load the tokenizer"):
        load_tokenizer(spec)


@pytest.mark.parametrize("add_dummy_prefix", [True, False])
def test_spaces_follow_sentencepiece_when_its_model_is_the_only_vocabulary(tmp_path, add_dummy_prefix):
    save_config(tmp_path)
    own = save_sentencepiece(tmp_path, add_dummy_prefix=add_dummy_prefix, allow_whitespace_only_pieces=True)
    convert(resolve_model(str(tmp_path), random_weights=True), tmp_path / "converted")
    for tokenizer in (load(tmp_path), load(tmp_path / "converted")):
        for text in ("    return x", " world", "Hello world", " ", "\n  a"):
            assert tokenizer.encode(text) == [own.bos_id(), *own.encode(text)]
            assert tokenizer.decode(own.encode(text)) == text
        indented = [*[own.piece_to_id("\u2581")] * 4, own.piece_to_id("r")]
        assert "".join(map(Detokenizer(tokenizer, []).push, indented)) == own.decode(indented)
        assert "".join(map(Detokenizer(tokenizer, [], keep_leading_space=True).push, indented)) == "    r"


@pytest.mark.parametrize("word", ["caf\u00e9", "\u00e9\u0120", "\u65e5\u672c \u00e9"])
def test_an_added_token_reads_as_written_in_a_byte_level_tokenizer(tmp_path, word):
    save_config(tmp_path)
    save_tokenizer(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_tokens([word, "later one"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load(tmp_path)
    ids = tokenizer.encode(word, False)
    assert len(ids) == 1
    assert tokenizer.decode(ids) == word
    for_grammars = make_vocabulary(Setup(tokenizer.to_json(), 301, (2,)))
    assert for_grammars.decode_bytes(ids) == word.encode()
    assert for_grammars.decode_str(for_grammars.tokenize_str(f"{word} later one")) == f"{word} later one"


def test_each_offset_points_at_its_token(tokenizer):
    text = " the <s>caf\u00e9</s> in \U0001f642 the end"
    ids = tokenizer.encode(text)
    offsets = tokenizer.text_offsets(text)
    assert offsets == sorted(offsets)
    assert offsets[0] == 0
    for id, offset in list(zip(ids, offsets, strict=True))[2:]:
        if id in tokenizer.special_ids or tokenizer.whole_piece(id):
            assert text[offset:].startswith(tokenizer.piece(id))
        else:
            assert not text[offset].isascii()


@pytest.mark.parametrize(("configured", "ending"), [(None, {2}), (5, {2, 5})])
def test_the_tokenizers_end_of_text_ends_a_text_too(tmp_path, configured, ending):
    save_config(tmp_path, eos_token_id=configured)
    save_tokenizer(tmp_path)
    _, spec, _ = resolve(EngineOptions(model=str(tmp_path), random_weights=True), 1)
    assert set(spec.eos_ids) == ending
