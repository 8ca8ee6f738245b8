"""A Mistral model that is published with only a tekken.json."""

import base64
import json

import pytest
import tiktoken

from tests.text.folders import load, save_config
from tests.text.test_tiktoken import TEXT, ranks_of
from tp_engine.checkpoints.tokenizers.tekken import FIRST_SPECIAL_TOKENS
from tp_engine.errors import InputError
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.request import ChatRequest

PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
RESERVED = 40
USED_RANKS = 330
TOOL = {"type": "function", "function": {"name": "look", "description": "Sees.", "parameters": {}}}
CALL = {"id": "abcdefgh1", "type": "function", "function": {"name": "look", "arguments": '{"q": "é"}'}}
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U1"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefgh1", "content": "R"},
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "U2"},
]
TOOLS = f"[AVAILABLE_TOOLS][{json.dumps(TOOL)}][/AVAILABLE_TOOLS]"
LISTED_CALL = '[TOOL_CALLS][{"name": "look", "arguments": {"q": "é"}, "id": "abcdefgh1"}]</s>'
SYSTEM = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]"
RESULT = "[TOOL_RESULTS]abcdefgh1[TOOL_CONTENT]R[/TOOL_RESULTS]A</s>"
# These are the forms that mistral-common writes.
PROMPTS = {
    "v3": f'<s>[INST]U1[/INST]{LISTED_CALL}[TOOL_RESULTS]{{"content": "R", "call_id": "abcdefgh1"}}'
    f"[/TOOL_RESULTS]A</s>{TOOLS}[INST]S\n\nU2[/INST]",
    "v7": f"{SYSTEM}[INST]U1[/INST]{LISTED_CALL}{RESULT}{TOOLS}[INST]U2[/INST]",
    "v11": f'{SYSTEM}[INST]U1[/INST][TOOL_CALLS]look[CALL_ID]abcdefgh1[ARGS]{{"q": "é"}}</s>{RESULT}{TOOLS}'
    "[INST]U2[/INST]",
    "v13": f'{SYSTEM}{TOOLS}[INST]U1[/INST][TOOL_CALLS]look[ARGS]{{"q": "é"}}</s>'
    "[TOOL_RESULTS]R[/TOOL_RESULTS]A</s>[INST]U2[/INST]",
}


def save_tekken(folder, version="v3"):
    save_config(folder, model_type="mistral")
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
        for token, rank in ranks_of(TEXT).items()
    ]
    settings = {"pattern": PATTERN, "default_vocab_size": RESERVED + USED_RANKS, "version": version}
    tekken = {"config": settings | {"default_num_special_tokens": RESERVED}, "vocab": vocabulary}
    if version != "v3":
        names = (*FIRST_SPECIAL_TOKENS, "[ARGS]", "[CALL_ID]")
        tekken["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]
    (folder / "tekken.json").write_text(json.dumps(tekken))


def test_the_ids_are_tiktokens_after_the_special_tokens(tmp_path):
    save_tekken(tmp_path)
    ranks = dict(list(ranks_of(TEXT).items())[:USED_RANKS])
    reference = tiktoken.Encoding("tekken", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    tokenizer = load(tmp_path)
    for text in (TEXT, TEXT[::-1]):
        assert tokenizer.encode(f"[INST]{text}") == [1, 3, *(RESERVED + id for id in reference.encode(text))]
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("version", PROMPTS)
def test_a_chat_is_written_as_the_files_version_asks(tmp_path, version):
    save_tekken(tmp_path, version)
    tokenizer = load(tmp_path)
    prompt = ChatProcessor(tokenizer).prepare(ChatRequest(messages=MESSAGES, tools=[TOOL]))
    assert prompt.text == PROMPTS[version]
    assert prompt.reply.tools.name == ("mistral_list" if version in ("v3", "v7") else "mistral")


def test_a_template_that_comes_with_the_model_is_preferred(tmp_path):
    save_tekken(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert load(tmp_path).chat_templates == {"default": "{{ messages }}"}


def test_a_damaged_file_is_refused(tmp_path):
    save_config(tmp_path, model_type="mistral")
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(InputError, match="Cannot load the tokenizer"):
        load(tmp_path)
