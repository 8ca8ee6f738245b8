"""The tokenizers of the families with latent attention, in the forms that they are published in."""

import base64
import json
from collections import Counter

import pytest
import tiktoken

from tests.text.folders import load, save_config
from tests.tiny import save_tokenizer
from tp_engine.checkpoints.tokenizers.tiktoken import KIMI_PATTERN
from tp_engine.errors import InputError
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.request import ChatRequest

TEXT = "It's the 12345th theThing, THEY'LL see:\r\n\n  中文和English混合 é€ 🙂\tthe   end  "
MARKS = {"[BOS]": True, "[EOS]": True, "<|im_end|>": True, "<|tool_calls_section_begin|>": False}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}<|im_end|>{% endif %}{% for turn in messages %}{{ turn.content }}"
    "{% if turn.tool_calls %}<|tool_calls_section_begin|>{% for call in turn.tool_calls %}<|tool_call_begin|>"
    "{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>"
    "{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
)


def ranks_of(text):
    """Every byte, and then the text's runs of 2 to 4 bytes. Some runs cross the edges of its words."""
    data = text.encode()
    runs = Counter(data[start : start + size] for size in (2, 3, 4) for start in range(len(data) - size))
    tokens = [bytes([byte]) for byte in range(256)] + [run for run, _ in runs.most_common()]
    return {token: rank for rank, token in enumerate(tokens)}


def save_kimi(folder, ranks, code="tokenization_kimi.TikTokenTokenizer", lines_kept=None):
    save_config(folder, model_type="kimi_k2")
    lines = [b"%s %d\r\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines[:lines_kept]))
    # Published files leave some of the reserved ids unnamed.
    ids = {mark: len(ranks) + 2 * place for place, mark in enumerate(MARKS)}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": [code, None]},
        "added_tokens_decoder": {id: {"content": mark, "special": MARKS[mark]} for mark, id in ids.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return ids


def test_kimis_tokenizer_gives_tiktokens_ids_without_its_code(tmp_path):
    ranks = ranks_of(TEXT)
    ids = save_kimi(tmp_path, ranks)
    reference = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=ids)
    tokenizer = load(tmp_path)
    for text in (TEXT, TEXT[::-1], f"a<|im_end|>{TEXT.upper()}<|tool_calls_section_begin|>"):
        assert tokenizer.encode(text) == reference.encode(text, allowed_special="all")
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=False) == text
    assert tokenizer.eos_token_id == ids["[EOS]"]
    assert tokenizer.is_text(ids["<|tool_calls_section_begin|>"])

    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    request = ChatRequest(messages=[{"role": "user", "content": "Hi"}], tools=tools)
    assert ChatProcessor(tokenizer).prepare(request).reply.tools.name == "kimi_k2"


@pytest.mark.parametrize(
    ("damage", "named"),
    [({"code": "tokenization_qwen.Tokenizer"}, "only Kimi's"), ({"lines_kept": 300}, "300 ranks")],
)
def test_another_models_or_a_truncated_tiktoken_file_is_refused(tmp_path, damage, named):
    save_kimi(tmp_path, ranks_of(TEXT), **damage)
    with pytest.raises(InputError, match=named):
        load(tmp_path)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_deepseeks_byte_level_tokenizer_keeps_its_spaces_though_it_calls_itself_llamas(tmp_path, family):
    save_config(tmp_path, model_type=family)
    save_tokenizer(tmp_path)
    settings = {
        "tokenizer_class": "LlamaTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "legacy": True,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load(tmp_path)
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
