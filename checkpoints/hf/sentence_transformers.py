"""Reads how a model pools, which prompts it has and how long its texts may be, from the files beside it.

Those are the files of sentence-transformers. Its modules.json lists folders whose modules apply in order.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.pooling import Dense, Pooler, PoolingMode
from tp_engine.errors import InputError
from tp_engine.models.encoders import cross_encoder_activation

MODULES = "modules.json"
FILES = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)"
)
MODES: dict[str, PoolingMode] = {"cls": "cls", "lasttoken": "last", "mean": "mean", "max": "max"}
DENSE_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}

T = TypeVar("T")


class _Module(msgspec.Struct):
    path: str
    type: str


class _Lengths(msgspec.Struct):
    """What sentence_bert_config.json and tokenizer_config.json say of a text's length."""

    max_seq_length: int | None = None
    model_max_length: Any = None  # It is often 10^30, which means no limit.
    do_lower_case: bool | None = False


class _Settings(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _DenseConfig(msgspec.Struct):
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"
    module_output_name: str | None = None


class _LogitScore(msgspec.Struct):
    true_token_id: int
    false_token_id: int


def files_among(names: Iterable[str]) -> list[str]:
    """Return those of a repository's files that this module may read."""
    names = list(names)
    return [name for name in names if FILES.fullmatch(name)] if MODULES in names else []


def with_pooling_files(arch: Architecture, folder: Path, config: dict[str, Any]) -> Architecture:
    """Return the model as the files in its folder have it. One that generates text is returned unchanged."""
    pooler = arch.pooler
    if words := config.get("classifier_from_token"):  # vLLM's way to run Qwen3-Reranker.
        pooler = _answering_reranker(arch, *_answer_ids(words, folder))
    elif (folder / MODULES).is_file():
        pooler = _with_modules(arch, folder)
    if pooler is None:
        return arch
    texts = _read(folder / "sentence_bert_config.json", _Lengths, optional=True)
    tokenizer = _read(folder / "tokenizer_config.json", _Lengths, optional=True)
    length = texts.max_seq_length or tokenizer.model_max_length
    settings = _read(folder / "config_sentence_transformers.json", _Settings, optional=True)
    if settings.default_prompt_name not in (None, *settings.prompts):
        raise InputError(
            f"{folder} has no prompt for its default_prompt_name {settings.default_prompt_name!r}."
        )
    if settings.activation_fn and pooler.task == "classify":
        pooler = replace(pooler, activation=cross_encoder_activation(settings.activation_fn))
    pooler = replace(
        pooler,
        max_length=length if isinstance(length, int) and 0 < length < arch.max_positions else None,
        lowercases=bool(texts.do_lower_case),
        prompts=tuple((name, text or "") for name, text in settings.prompts.items()),
        default_prompt=settings.default_prompt_name,
    )
    return arch.with_pooler(pooler)


def _read(path: Path, kind: type[T], optional: bool = False) -> T:
    if optional and not path.is_file():
        return kind()
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Download it again.") from error


def _with_modules(arch: Architecture, folder: Path) -> Pooler | None:
    pooler = arch.pooler
    for module in _read(folder / MODULES, list[_Module]):
        kind = module.type.rpartition(".")[2]
        if not re.fullmatch(r"[\w-]*", module.path):
            raise InputError(
                f"{folder / MODULES} names {module.path!r:.60}, which is not one of its folders."
            )
        path = folder / module.path / "config.json"
        takes_more = pooler is not None and pooler.task == "embed" and pooler.activation is None
        if kind == "Transformer" and not module.path:
            continue
        if kind == "Pooling":
            pooler = _pooling(path)
        elif kind == "LogitScore":
            ids = _read(path, _LogitScore)
            pooler = _answering_reranker(arch, ids.false_token_id, ids.true_token_id)
        elif kind == "Dense" and pooler and takes_more:
            pooler = _with_dense(pooler, path)
        elif kind == "Normalize" and pooler and takes_more:
            pooler = replace(pooler, activation="normalize")
        else:
            raise InputError(
                f"The module {module.type!r:.100} in {folder / MODULES} is not supported there. After the "
                "Transformer may come a Pooling, any number of Dense and a Normalize, or else a LogitScore."
            )
    return pooler


def _pooling(path: Path) -> Pooler:
    config = _read(path, dict[str, Any])
    switches = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    named = config.get("pooling_mode") or [re.sub("^pooling_mode_|_tokens?$", "", key) for key in switches]
    modes = list(map(str, named if isinstance(named, list) else [named])) or ["mean"]
    if len(modes) > 1 or modes[0] not in MODES:
        raise InputError(
            f"The pooling mode {' + '.join(modes):.100} in {path} is not supported. "
            f"It must be one of {', '.join(MODES)}."
        )
    return Pooler("embed", MODES[modes[0]], includes_prompt=bool(config.get("include_prompt", True)))


def _with_dense(pooler: Pooler, path: Path) -> Pooler:
    config = _read(path, _DenseConfig)
    activation = config.activation_function.rpartition(".")[2]
    if (
        activation not in DENSE_ACTIVATIONS
        or config.use_residual
        or config.module_input_name != "sentence_embedding"
    ):
        raise InputError(
            f"The Dense module in {path} is not supported. It must read the sentence embedding, have no "
            f"residual, and end in one of {', '.join(DENSE_ACTIVATIONS)}."
        )
    name = path.parent.name
    dense = Dense(
        f"{name}.linear", config.out_features, config.bias, DENSE_ACTIVATIONS[activation], folder=name
    )
    pooler = replace(pooler, dense=(*pooler.dense, dense))
    if config.module_output_name != "scores":
        return pooler
    labels = tuple(f"LABEL_{label}" for label in range(dense.outputs))
    return replace(
        pooler, task="classify", labels=labels, activation="sigmoid" if len(labels) == 1 else "softmax"
    )


def _answering_reranker(arch: Architecture, no: int, yes: int) -> Pooler:
    """Build the pooler of a language model that is asked whether a document is relevant."""
    if arch.family != "qwen3":
        raise InputError(f"A reranker that answers yes or no must be a qwen3 model, not {arch.family}.")
    if not all(0 <= id < arch.vocab_size for id in (no, yes)):
        raise InputError(f"The reranker's answer tokens, {no} and {yes}, are not in its vocabulary.")
    return Pooler(
        "classify", "last", (Dense("score", 1, bias=False),), "sigmoid", ("yes",), answer_ids=(no, yes)
    )


def _answer_ids(words: object, folder: Path) -> tuple[int, int]:
    vocabulary = _read(folder / "tokenizer.json", dict[str, Any]).get("model", {}).get("vocab", {})
    if not isinstance(words, list) or len(words) != 2 or not all(str(word) in vocabulary for word in words):
        raise InputError(
            f'classifier_from_token must be two tokens, such as ["no", "yes"], not {words!r:.60}.'
        )
    no, yes = (vocabulary[str(word)] for word in words)
    return no, yes
