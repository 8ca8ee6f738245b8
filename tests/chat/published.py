"""Published chat templates, tokenizers that have their marks, and a way to walk a grammar."""

import json
import subprocess
import sys
import tempfile
import tomllib
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import tokenizers
from filelock import FileLock

from tests.tiny import save_tokenizer
from tp_engine.errors import InputError
from tp_engine.frontend.text import Tokenizer
from tp_engine.structured_output.mask_process import Setup, Vocabularies

# TRL's wheel has copies of over a hundred. They keep their models' licences, so none is committed here.
ROOT = Path(__file__).parents[2]
(TRL,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["templates"]
FOLDER = ROOT / ".pytest_cache" / TRL
EOS = 2
# What real tokenizers have as single tokens. The first are special, so plain decoding drops them.
SPECIAL_MARKS = [
    "[TOOL_CALLS]",
    "[ARGS]",
    "[THINK]",
    "[/THINK]",
    "<|python_tag|>",
    "<|tool_call|>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|channel>",
    "<channel|>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|start|>",
    "<|constrain|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
]
TEXT_MARKS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "｜DSML｜",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_calls_section_end|>",
]


@cache
def published_templates() -> dict[str, str]:
    """By TRL's name for each."""
    FOLDER.parent.mkdir(exist_ok=True)
    with FileLock(f"{FOLDER}.lock"):
        if not FOLDER.exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*install, "--target", FOLDER, TRL], check=True)
    files = sorted((FOLDER / "trl" / "chat_templates").glob("*.jinja"))
    return {file.stem: file.read_text() for file in files if "training" not in file.stem}


@cache
def tokenizer_json(has_marks: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(Path(folder))
        backend = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    if has_marks:
        backend.add_special_tokens(SPECIAL_MARKS)
        backend.add_tokens(TEXT_MARKS)
    return backend.to_str()


def make_tokenizer(template: str, has_marks: bool = False) -> Tokenizer:
    files = {
        "tokenizer.json": tokenizer_json(has_marks),
        "tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        "chat_template.jinja": template,
    }
    return Tokenizer(files)


def vocabularies_of(tokenizer: Tokenizer) -> Vocabularies:
    return Vocabularies(Setup(tokenizer.to_json(), tokenizer.vocab_size, (EOS,)))


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


class Walker:
    """Feeds text to a grammar as a model would write it, token by token under the mask."""

    def __init__(self, has_marks: bool = False) -> None:
        self.tokenizer = make_tokenizer("", has_marks)
        self._compiled = lru_cache(8)(vocabularies_of(self.tokenizer).compile)

    def check(self, grammar: str) -> None:
        if problem := self._compiled(grammar).inner.get_error():
            raise InputError(problem)

    def start(self, grammar: str):
        return self._compiled(grammar).copy()

    def encode(self, text: str, is_spelled: bool = False) -> list[int]:
        """If the text `is_spelled`, its marks are made of ordinary tokens."""
        pieces = text if is_spelled else [text]
        return [token for piece in pieces for token in self.tokenizer.encode(piece, add_special_tokens=False)]

    def accepts(self, grammar: str, text: str, is_spelled: bool = False) -> bool:
        matcher = self.start(grammar)
        for token in [*self.encode(text, is_spelled), EOS]:
            is_allowed = allows(matcher.mask(), token)
            assert not matcher.inner.is_error(), matcher.inner.get_error()
            if not is_allowed:
                return False
            matcher.consume(token)
        return True

    def sample(self, grammar: str, rng, limit: int = 600) -> str | None:
        """A random text of the grammar, or None if it is still going after `limit` tokens."""
        matcher = self.start(grammar)
        closers = [self.tokenizer.token_id(text) for text in '"}],'] + [*self.tokenizer.added_tokens.values()]
        tokens = []
        for _ in range(limit):
            bits = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
            assert not matcher.inner.is_error(), matcher.inner.get_error()
            likely = [token for token in closers if bits[token]]
            token = rng.choice(likely if likely and rng.random() < 0.4 else np.flatnonzero(bits).tolist())
            if token == EOS:
                return self.tokenizer.decode(tokens, skip_special_tokens=False)
            matcher.consume(token)
            tokens.append(token)
        return None
