"""Turns a published tokenizer, in any of its forms, into files that need only the `tokenizers` library."""

import codecs
import json
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tp_engine.checkpoints.cache import cached
from tp_engine.checkpoints.gguf.files import is_gguf
from tp_engine.checkpoints.json_files import read_json
from tp_engine.checkpoints.native.manifest import is_checkpoint, read_manifest
from tp_engine.checkpoints.tokenizers.processor_files import processor_template
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError
from tp_engine.models.registry import WRAPPERS
from tp_engine.user_files.temporary import temporary_folder

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TEKKEN = "tekken.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tiktoken.model", TEKKEN)
PUBLISHED = (
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
TEMPLATES = {"default": "chat_template.jinja", "tool_use": "chat_template.tool_use.jinja"}
CONVERTED = ("tokenizer.json", "tokenizer_config.json", *TEMPLATES.values())
# A key of the converted tokenizer_config.json. It means that a space is prepended even to a text that begins
# with one.
DUMMY_PREFIX = "add_dummy_prefix"
# Another of its keys: the model_type that transformers was told. The first converters did not write it.
RESOLVED_AS = "resolved_as_model_type"
# What AutoTokenizer reads of config.json. The rest is left out, since it might be valid only with overrides.
CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
# How Qwen splits text. Since Qwen3.5, a word's letters include combining marks, such as Thai's vowels.
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_SPLIT = QWEN_SPLIT % (r"\p{L}", r"\p{L}")
QWEN3_5_SPLIT = QWEN_SPLIT % (r"[\p{L}\p{M}]", r"\p{L}\p{M}")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def needed_among(names: Collection[str]) -> list[str]:
    """Return the tokenizer's files among those of a model. The large tekken.json is only a last resort."""
    present = [name for name in PUBLISHED if name in names]
    has_another = any(name in VOCABULARIES and name != TEKKEN for name in present)
    return [name for name in present if name != TEKKEN or not has_another]


def tokenizer_files(spec: ModelSpec) -> dict[str, str]:
    """Return the contents of each file in CONVERTED that this model has, by name."""
    files = _files_in(spec.tokenizer_path or spec.path, spec.arch.family)
    if files and spec.arch.vision:
        files = files | _processor_template_in(spec.tokenizer_path or spec.path)
    if spec.chat_template is None:
        return (_built_in_template(spec.arch.family) if files else {}) | files
    if not files:
        raise InputError(f"{spec.name} has no tokenizer files, which chat_template needs.")
    files.pop(TEMPLATES["tool_use"], None)
    return files | {TEMPLATES["default"]: spec.chat_template}


def _processor_template_in(folder: Path) -> dict[str, str]:
    """Return a vision model's chat_template.json by its converted name, unless it has a .jinja file too."""
    template = None if (folder / TEMPLATES["default"]).is_file() else processor_template(folder)
    return {TEMPLATES["default"]: template} if template else {}


def _built_in_template(family: str) -> dict[str, str]:
    """Return the chat template for a family that is published without one, by its file's name."""
    if family not in ("deepseek_v32", "deepseek_v4"):
        return {}
    template = Path(__file__).with_name("deepseek.jinja").read_text("utf-8")
    return {TEMPLATES["default"]: f"{{%- set is_v4 = {family == 'deepseek_v4'} -%}}\n{template}"}


def _published_config(folder: Path, family: str) -> dict[str, Any]:
    """The settings by which transformers chooses a tokenizer's class, as they were published with it.

    A multimodal model's type is not its text model's `family`, and transformers tells the two apart.
    """
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    wrappers = {wrapper.text_type: name for name, wrapper in WRAPPERS.items()}
    usual_type = wrappers[family] if family.endswith("_text") else family
    return {"model_type": usual_type} | {key: config[key] for key in CONFIG_KEYS if config.get(key)}


def _files_in_gguf(path: Path) -> dict[str, str]:
    from tp_engine.checkpoints.gguf import tokenizer
    from tp_engine.checkpoints.gguf.container import open_gguf

    file = open_gguf(path)
    try:
        if not tokenizer.has_vocabulary(file):
            return {}
        templates = {TEMPLATES[use]: template for use, template in tokenizer.chat_templates(file).items()}
        return tokenizer.converted_tokenizer(file) | templates
    except InputError as error:
        raise InputError(f"{path}: {error} Give the original model as --tokenizer.") from error


def _files_in(folder: Path, family: str) -> dict[str, str]:
    if is_gguf(folder):
        return _files_in_gguf(folder)
    try:
        if is_checkpoint(folder):
            return _read_converted(folder)
        if not has_tokenizer(folder):
            return {}
        names = needed_among([name for name in PUBLISHED if (folder / name).is_file()])
        files = {name: (folder / name).read_bytes() for name in names}
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the tokenizer in {folder}: {error}. Restore its files.") from error
    files["config.json"] = json.dumps(_published_config(folder, family)).encode()
    inputs = [part for name, content in files.items() for part in (name.encode(), content)]
    return cached(
        inputs,
        [Path(__file__).with_name(name) for name in ("files.py", "tiktoken.py", "tekken.py", "tekken.jinja")],
        lambda: _convert(files, folder),
    )


def _read_converted(folder: Path) -> dict[str, str]:
    """Read a checkpoint's tokenizer files. Those in its manifest must exist, and the user may add others."""
    manifest = read_manifest(folder)
    names = [name for name in CONVERTED if name in manifest.files or (folder / name).is_file()]
    files = {name: (folder / name).read_text("utf-8-sig") for name in names}
    is_from_a_first_converter = RESOLVED_AS not in files.get("tokenizer_config.json", "")
    if is_from_a_first_converter and manifest.arch.family == "qwen3_5_text" and "tokenizer.json" in files:
        # They gave transformers the text model's type, for which it took the rule of Qwen2.
        wrong, right = json.dumps(QWEN2_SPLIT), json.dumps(QWEN3_5_SPLIT)
        files["tokenizer.json"] = files["tokenizer.json"].replace(wrong, right)
    return files


def _convert(files: dict[str, bytes], origin: Path) -> dict[str, str]:
    """Load the tokenizer with transformers, and return the converted files.

    Even a tokenizer.json goes through this, because transformers rebuilds parts of a tokenizer as it loads
    one.
    """
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory(dir=temporary_folder()) as scratch:
        folder = Path(scratch)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content.removeprefix(codecs.BOM_UTF8))
        try:
            _replace_tiktoken(folder)
            _replace_tekken(folder)
            spacing = _sentencepiece_spacing(folder)
            # transformers would warn of the wrong pattern in Mistral's tokenizer.json, but tekken's is right.
            quiet = {"fix_mistral_regex": False} if TEKKEN in files else {}
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **spacing, **quiet)
            converted = {"tokenizer.json": tokenizer.backend_tokenizer.to_str()}
        except Exception as error:  # The `tokenizers` library raises plain Exceptions.
            cause = " ".join(str(error).replace(scratch, str(origin)).split())
            raise InputError(
                f"Cannot load the tokenizer in {origin}: {cause:.300} "
                "(its files must be whole, and code that comes with a model is never run)."
            ) from error

    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens_map}
    settings[RESOLVED_AS] = json.loads(files["config.json"])["model_type"]
    if spacing.get("add_prefix_space") and _drops_dummy_prefix(tokenizer.backend_tokenizer, files):
        settings[DUMMY_PREFIX] = True
    converted["tokenizer_config.json"] = json.dumps(settings, indent=1)

    templates = tokenizer.chat_template
    if not isinstance(templates, dict):
        templates = {"default": templates}
    return converted | {file: templates[use] for use, file in TEMPLATES.items() if templates.get(use)}


def _replace_tiktoken(folder: Path) -> None:
    ranks = folder / "tiktoken.model"
    if not ranks.exists() or (folder / "tokenizer.json").exists():
        return
    from tp_engine.checkpoints.tokenizers.tiktoken import converted_tiktoken

    config = (folder / "tokenizer_config.json").read_bytes()
    for name, content in converted_tiktoken(ranks.read_bytes(), config).items():
        (folder / name).write_bytes(content)
    ranks.unlink()


def _replace_tekken(folder: Path) -> None:
    if not (folder / TEKKEN).exists():
        return
    from tp_engine.checkpoints.tokenizers.tekken import converted_tekken

    config = folder / "tokenizer_config.json"
    converted = converted_tekken(
        (folder / TEKKEN).read_bytes(), config.read_bytes() if config.exists() else b"{}"
    )
    for name, content in converted.items():
        (folder / name).write_bytes(content)
    (folder / TEKKEN).unlink()


def _sentencepiece_spacing(folder: Path) -> dict[str, bool]:
    """Return `add_prefix_space` for a SentencePiece tokenizer.model, from which transformers misses it."""
    if (folder / "tokenizer.json").exists() or not (folder / "tokenizer.model").exists():
        return {}
    try:
        normalized = _normalize((folder / "tokenizer.model").read_bytes(), "a")
    except RuntimeError:  # tiktoken's files have the same name.
        return {}
    config = folder / "tokenizer_config.json"
    configured = read_json(config).get("add_prefix_space") if config.exists() else None
    return {"add_prefix_space": normalized != "a" if configured is None else configured}


def _drops_dummy_prefix(backend: "Tokenizer", files: dict[str, bytes]) -> bool:
    """Whether only SentencePiece tells a text that begins with a space from one that does not."""
    model = files["tokenizer.model"]
    sentencepiece_tells = _normalize(model, " a") != _normalize(model, "a")
    return sentencepiece_tells and backend.encode(" a").ids == backend.encode("a").ids


def _normalize(model: bytes, text: str) -> str:
    from sentencepiece import SentencePieceProcessor

    return str(SentencePieceProcessor(model_proto=model).normalize(text))
