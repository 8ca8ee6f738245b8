"""Resolves the user's model argument to a ModelSpec.

For a converted checkpoint, this imports neither torch nor transformers.
"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tp_engine import declarations, models
from tp_engine.checkpoints.cache import cached
from tp_engine.checkpoints.entry import AnyEntry, Entry
from tp_engine.checkpoints.gguf import files as gguf_files
from tp_engine.checkpoints.hf import drafters, published, vision_names
from tp_engine.checkpoints.hf.generation_config import read_generation_config
from tp_engine.checkpoints.hf.names import declared_name
from tp_engine.checkpoints.hf.sentence_transformers import with_pooling_files
from tp_engine.checkpoints.hub import locate, locate_gguf
from tp_engine.checkpoints.json_files import read_json
from tp_engine.checkpoints.native.built_engine import BuiltEngine, is_built_engine
from tp_engine.checkpoints.native.manifest import is_checkpoint, read_manifest, shard_name
from tp_engine.checkpoints.overrides import NO_OVERRIDES, Overrides, override_config, read_chat_template
from tp_engine.checkpoints.quantized.kv_scales import read_kv_scales
from tp_engine.checkpoints.quantized.precision import (
    configured_precision,
    stored_precision,
    with_quantization,
)
from tp_engine.checkpoints.quantized.scheme import Scheme
from tp_engine.checkpoints.quantized.settings import read_scheme
from tp_engine.checkpoints.tokenizers.files import VOCABULARIES, has_tokenizer
from tp_engine.config import DTYPES
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.weights import Precision
from tp_engine.errors import InputError
from tp_engine.models.aux_drafters import drafter_method, read_drafter
from tp_engine.quantization.encodings import Encoding
from tp_engine.quantization.policy import with_drafters_formats

log = logging.getLogger(__name__)
# The packages whose code decides what architecture a config stands for.
ARCHITECTURE_PACKAGES = ("models", "layers", "declarations")


def resolve_model(
    model: str,
    *,
    dtype: str = "auto",
    quantization: str | None = None,
    random_weights: bool = False,
    medusa: str | None = None,
    draft_layer: bool | None = False,
    config_only: bool = False,
    overrides: Overrides = NO_OVERRIDES,
) -> ModelSpec:
    """Describe a hub id, Hugging Face folder, GGUF file or checkpoint, or the one behind a built engine.

    With `config_only` or `random_weights`, a config.json is enough and no weights are downloaded. A model's
    own draft layer is left out, unless `draft_layer` asks for any that it has. With None, it is kept unless
    its tensors cannot be read.
    """
    weightless = config_only or random_weights
    path = locate_gguf(
        model,
        download=not config_only,
        revision=overrides.revision,
        download_dir=overrides.download_dir,
        token=overrides.hf_token,
    )
    path = path or locate(
        model,
        weights=() if weightless else published.MODEL_FILES,
        tokenizer=not config_only and overrides.tokenizer in (None, model),
        revision=overrides.revision,
        download_dir=overrides.download_dir,
        token=overrides.hf_token,
        check_config=partial(_check_config, overrides=overrides),
    )
    if is_built_engine(path):
        engine = BuiltEngine.read(path)
        path = engine.find_model(path)
        medusa = medusa or engine.medusa

    if _holds_only_gguf(path):
        path = gguf_files.model_in(path)
    if gguf_files.is_gguf(path):
        spec = _gguf(model, path, overrides)
    elif not is_checkpoint(path):
        read = partial(_published, model, path, dtype, overrides, weightless=weightless)
        spec = _with_any_draft_layer(read) if draft_layer is None else read(draft_layer=draft_layer)
    elif overrides.hf_overrides:
        raise InputError(
            f"{model} is converted, so it has no config.json for hf_overrides to change. "
            "Give them to tp-engine convert, or run the original model."
        )
    else:
        spec = _converted(model, path, weightless)
    if overrides.language_model_only:
        spec = replace(spec, arch=spec.arch.without_vision("It was loaded with language_model_only."))
    if draft_layer is False:
        spec = replace(spec, arch=replace(spec.arch, draft_layer=None))
    if not config_only:
        spec = _with_tokenizer(spec, overrides)
    if dtype != "auto":
        spec = replace(spec, precision=replace(spec.precision, dtype=dtype))
    if random_weights:
        spec = replace(spec, kind="random", random_weights=True)
    spec = with_quantization(spec, quantization)
    return _with_medusa(spec, medusa, weightless, overrides) if medusa else spec


def published_drafter_method(name: str, overrides: Overrides = NO_OVERRIDES) -> str | None:
    """Return the method, such as "eagle3", for which a folder or hub id holds a drafter, if it does."""
    if locate_gguf(
        name, download=False, revision=None, download_dir=overrides.download_dir, token=overrides.hf_token
    ):
        return None
    path = locate(name, download_dir=overrides.download_dir, token=overrides.hf_token)
    config_path = path / "config.json" if path.is_dir() else path
    if config_path.suffix != ".json" or not config_path.exists():
        return None
    return drafter_method(read_json(config_path))


def with_drafter(
    spec: ModelSpec, method: str, name: str, weightless: bool, overrides: Overrides
) -> ModelSpec:
    """Add the EAGLE-3 or DFlash drafter in a folder or a hub id to the model that it was made for."""
    weights = () if weightless else published.MODEL_FILES
    path = locate(name, weights=weights, download_dir=overrides.download_dir, token=overrides.hf_token)
    config_path = path / "config.json" if path.is_dir() else path
    folder = config_path.parent
    if config_path.suffix != ".json" or not config_path.exists():
        raise InputError(f"{path} is not a drafter. Give a folder with its config.json and weights.")
    config = read_json(config_path)
    has_tensors = not weightless or published.model_files(folder)
    listed = drafters.list_drafter_tensors(folder) if has_tensors else None
    if listed and drafters.copies_the_embedding(listed, folder, spec):
        del listed[drafters.EMBEDDING]
    with _errors_about(config_path):
        drafter = read_drafter(method, config, spec.arch, listed, _cached_architecture)
    arch = spec.arch.with_drafter(drafter)
    if listed is not None:
        drafters.checked_drafter_tensors(listed, arch, folder)
    precision = with_drafters_formats(arch, spec.precision)
    return replace(spec, arch=arch, precision=precision, drafter_path=folder)


def stored_tp_size(model: str) -> int:
    """The tp_size that a checkpoint was converted for or an engine built for, and otherwise 1."""
    path = Path(model).expanduser()
    if is_built_engine(path):
        engine = BuiltEngine.read(path)
        return int(engine.options.get("tp_size") or engine.tp_size)
    return read_manifest(path).tp_size if is_checkpoint(path) else 1


def _converted(name: str, folder: Path, weightless: bool) -> ModelSpec:
    manifest = read_manifest(folder)
    for rank in range(0 if weightless else manifest.tp_size):
        # On several hosts, each holds only its own shards.
        if rank == 0 or (folder / shard_name(rank)).exists():
            manifest.check_size(folder / shard_name(rank))
    return ModelSpec(
        name=name,
        kind="converted",
        path=folder,
        arch=manifest.arch,
        precision=manifest.precision,
        tp_size=manifest.tp_size,
        eos_ids=manifest.eos_ids,
        sampling_defaults=manifest.sampling_defaults,
        conversion_id=manifest.conversion_id,
        random_weights=manifest.random_weights,
    )


def _with_any_draft_layer(read: Callable[..., ModelSpec]) -> ModelSpec:
    """Read a model with its MTP layer, or without it if only that layer is at fault."""
    try:
        return read(draft_layer=True)
    except InputError as error:
        problem = str(error)
    spec = read(draft_layer=False)
    log.warning("The model's MTP layer cannot be loaded, so drafts come from n-grams. %s", problem)
    return spec


def _published(
    name: str, path: Path, dtype: str, overrides: Overrides, *, weightless: bool, draft_layer: bool
) -> ModelSpec:
    config_path = path / "config.json" if path.is_dir() else path
    folder = config_path.parent
    if config_path.suffix != ".json" or not config_path.exists():
        raise InputError(
            f"{path} is not a model. Give a Hugging Face folder with a config.json, a GGUF file, "
            "or the output of tp-engine convert or tp-engine build."
        )
    config, arch, scheme = _read_config(config_path, overrides)
    if not draft_layer:  # Then nothing about its tensors can keep the model from loading.
        arch = replace(arch, draft_layer=None)
    encodings = scheme.encodings if scheme else ()
    if weightless:
        dtype = _choose_dtype(dtype, config, "float16" if scheme else "float32", config_path)
        precision = configured_precision(arch, dtype, scheme) if scheme else Precision(dtype)
    else:
        listed = published.list_tensors(folder)
        arch = _match_tensors(arch, listed, folder)
        arch, tensors = _with_readable_tower(arch, listed, folder, encodings)
        if arch.medusa_heads:
            published.checked_tensors(listed, arch, folder, medusa=True)
        embedding = tensors[published.EMBEDDING]
        stored_dtype = embedding.dtype if isinstance(embedding, Entry) else "bfloat16"
        dtype = _choose_dtype(dtype, config, stored_dtype, config_path)
        precision = stored_precision(arch, dtype, scheme.method, tensors) if scheme else Precision(dtype)
        precision = replace(precision, kv_scales=read_kv_scales(listed, arch))
    eos_ids, defaults = read_generation_config(folder, config)
    return ModelSpec(
        name, "published", folder, arch, precision, encodings, eos_ids=eos_ids, sampling_defaults=defaults
    )


def _with_readable_tower(
    arch: Architecture, listed: dict[str, Entry], folder: Path, encodings: Sequence[Encoding]
) -> tuple[Architecture, dict[str, AnyEntry]]:
    """Return the model and its checked tensors, without its vision tower if only that is at fault."""
    if arch.vision and not any(map(vision_names.declared_name, listed)):
        arch = arch.without_vision("Its files hold only the text model.")
    try:
        return arch, published.checked_tensors(listed, arch, folder, encodings)
    except InputError as error:
        if arch.vision is None:
            raise
        arch = arch.without_vision(f"Its vision tower cannot be loaded. {error}")
    tensors = published.checked_tensors(listed, arch, folder, encodings)
    log.warning("The model takes no images. %s", arch.no_vision_reason)
    return arch, tensors


def _read_config(path: Path, overrides: Overrides) -> tuple[dict[str, Any], Architecture, Scheme | None]:
    """Return a config.json with its text model's settings at the top, its architecture and its scheme."""
    config = override_config(read_json(path), overrides.hf_overrides)
    if method := drafter_method(config):
        raise InputError(
            f"{path.parent} is a drafter for {method!s:.40}, which cannot run alone. "
            "Give it as --draft_model, beside the model that it was trained for."
        )
    arch = with_pooling_files(_architecture(config, path), path.parent, config)
    config = (config.get("text_config") or {}) | {key: it for key, it in config.items() if it is not None}
    return config, arch, read_scheme(path.parent, config)


def _check_config(folder: Path, overrides: Overrides) -> None:
    """Refuse a model whose config shows that it cannot run, before its weights are downloaded."""
    _read_config(folder / "config.json", overrides)


def _choose_dtype(asked: str, config: dict[str, Any], stored: str, config_path: Path) -> str:
    dtype = config.get("dtype") or config.get("torch_dtype") or stored if asked == "auto" else asked
    if dtype not in DTYPES:
        raise InputError(
            f"{config_path} gives the dtype {dtype!r:.60}. Choose --dtype {' or '.join(DTYPES)}."
        )
    return str(dtype)


def _holds_only_gguf(path: Path) -> bool:
    if not path.is_dir() or is_checkpoint(path) or published.weight_files(path, published.MODEL_FILES):
        return False
    return bool(gguf_files.models_among(gguf_files.names_in(path)))


def _gguf(name: str, path: Path, overrides: Overrides) -> ModelSpec:
    from tp_engine.checkpoints.gguf import config as gguf_config
    from tp_engine.checkpoints.gguf.container import open_gguf
    from tp_engine.checkpoints.gguf.tensors import declared_tensors
    from tp_engine.checkpoints.gguf.tokenizer import end_of_text_ids

    file = open_gguf(path)
    with _errors_about(file.path):
        config = override_config(gguf_config.read_config(file), overrides.hf_overrides)
        generation = gguf_config.read_generation_settings(file) | {"eos_token_id": end_of_text_ids(file)}
    arch = replace(_architecture(config, file.path), draft_layer=None)
    with _errors_about(file.path):
        arch = gguf_config.as_the_tensors_have_it(arch, file)
    dtype = gguf_config.natural_dtype(file, arch.family)
    precision = stored_precision(arch, dtype, "gguf", declared_tensors(file, arch))
    eos_ids, defaults = read_generation_config(file.path, generation)
    return ModelSpec(
        name, "published", file.path, arch, precision, eos_ids=eos_ids, sampling_defaults=defaults
    )


@contextmanager
def _errors_about(path: Path) -> Iterator[None]:
    """Prefix any input error raised inside with `path`."""
    try:
        yield
    except (InputError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: {error}") from error


def _architecture(config: dict[str, Any], path: Path) -> Architecture:
    with _errors_about(path):
        return _cached_architecture(config)


def _cached_architecture(config: dict[str, Any]) -> Architecture:
    def read() -> Any:
        return msgspec.to_builtins(models.read_architecture(config))

    root = Path(declarations.__file__).parents[1]
    code = sorted(path for package in ARCHITECTURE_PACKAGES for path in (root / package).rglob("*.py"))
    return msgspec.convert(cached([json.dumps(config).encode()], code, read), Architecture)


def _match_tensors(arch: Architecture, tensors: dict[str, Entry], folder: Path) -> Architecture:
    """Correct the architecture to match the tensors in the files.

    Configs often misstate the Medusa heads and sometimes the tied embeddings, and many copies of a model drop
    its MTP layer.
    """
    if arch.tied and published.has_own_head(tensors, folder):
        log.warning(
            "%s ties its embeddings, but holds an %s that differs. That head is used, as in transformers.",
            folder,
            published.HEAD,
        )
        arch = replace(arch, tied=False)
    draft = arch.draft_layer
    if draft and not any(declared_name(name).startswith(draft.modules.projection) for name in tensors):
        arch = replace(arch, draft_layer=None)
    heads, depth = published.count_medusa(tensors)
    return replace(arch, medusa_heads=heads, medusa_depth=depth)


def _with_tokenizer(spec: ModelSpec, overrides: Overrides) -> ModelSpec:
    if overrides.chat_template is not None:
        spec = replace(spec, chat_template=read_chat_template(overrides.chat_template))
    name = overrides.tokenizer or spec.name
    has_own_revision = overrides.tokenizer_revision not in (None, overrides.revision)
    if name != spec.name or has_own_revision:
        folder = locate(
            name,
            tokenizer=True,
            revision=overrides.tokenizer_revision,
            download_dir=overrides.download_dir,
            token=overrides.hf_token,
        )
        folder = folder if folder.is_dir() else folder.parent
        if not has_tokenizer(folder):
            raise InputError(f"{name} has no tokenizer: none of {', '.join(VOCABULARIES)}.")
        spec = replace(spec, tokenizer_path=folder)
    return spec


def _with_medusa(spec: ModelSpec, medusa: str, weightless: bool, overrides: Overrides) -> ModelSpec:
    weights = () if weightless else published.MEDUSA_FILES
    folder = locate(medusa, weights=weights, download_dir=overrides.download_dir, token=overrides.hf_token)
    folder = folder if folder.is_dir() else folder.parent
    if weightless and not published.weight_files(folder, published.MEDUSA_FILES):
        config = read_json(folder / "config.json")
        tensors = None
        heads = config.get("medusa_num_heads", 0)
        depth = config.get("medusa_num_layers", 1)
    else:
        tensors = published.list_medusa_tensors(folder)
        heads, depth = published.count_medusa(tensors)
    if not heads:
        raise InputError(
            f"{medusa} holds no Medusa heads. Give a folder with {published.MEDUSA_FILES[0]} or .pt."
        )
    arch = replace(spec.arch, medusa_heads=heads, medusa_depth=depth)
    if tensors:
        published.checked_tensors(tensors, arch, folder, medusa=True)
    return replace(spec, arch=arch, medusa_path=folder)
