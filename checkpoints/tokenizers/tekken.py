"""Converts Mistral's tekken.json, which some of its repositories publish in place of a tokenizer.json.

The file holds tiktoken's ranks and a pattern. The special tokens take the first ids, and the ranks follow. It
has no chat template, but its version says how Mistral's own code writes a conversation.
"""

import base64
import json
from pathlib import Path

from tokenizers import processors
from tp_engine.checkpoints.tokenizers.tiktoken import tokenizer_of_ranks

# Files from before version 7 do not list their special tokens.
FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
MAX_SPECIAL_TOKENS = 2**16
TEMPLATE_VERSIONS = ("v3", "v7", "v11", "v13")  # Those that tekken.jinja writes.


def converted_tekken(tekken_file: bytes, config_file: bytes) -> dict[str, bytes]:
    """Return a tokenizer.json and a tokenizer_config.json. A chat template in `config_file` is kept."""
    tekken = json.loads(tekken_file)
    settings = tekken["config"]
    listed = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or ()}
    named = listed or dict(enumerate(FIRST_SPECIAL_TOKENS))
    reserved = settings.get("default_num_special_tokens", len(named))
    if not len(named) <= reserved <= MAX_SPECIAL_TOKENS:
        raise ValueError(
            f"tekken.json names {len(named)} special tokens, and reserves {reserved} ids for them"
        )
    special = [named.get(id, f"<SPECIAL_{id}>") for id in range(reserved)]
    used = tekken["vocab"][: settings["default_vocab_size"] - reserved]  # The file has more than the model.
    ranks = {base64.b64decode(it["token_bytes"], validate=True): reserved + it["rank"] for it in used}

    tokenizer = tokenizer_of_ranks(ranks, settings["pattern"], first_tokens=special)
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", special.index("<s>"))]
    )
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    if template := json.loads(config_file).get("chat_template") or _template(settings.get("version")):
        config["chat_template"] = template
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


def _template(version: object) -> str | None:
    if version not in TEMPLATE_VERSIONS:
        return None
    template = Path(__file__).with_suffix(".jinja").read_text("utf-8")
    return f"{{%- set version = {str(version).removeprefix('v')} -%}}\n{template}"
