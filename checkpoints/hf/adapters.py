"""Reads PEFT's LoRA adapters, and refuses those that do not fit the model or are not plain LoRA."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tp_engine.checkpoints.entry import AnyEntry, Entry
from tp_engine.checkpoints.hf import names, published
from tp_engine.checkpoints.json_files import read_json
from tp_engine.config import DTYPES, check_number
from tp_engine.declarations.adapters import Adapter, LowRank, factor_source
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision, Role
from tp_engine.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MAX_RANK = 1024
FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
# PEFT keeps adding variants of LoRA, so settings are judged by an allow-list. These may have any value: the
# engine applies them, or the tensors show their effect, or they act only in training or initialisation.
FREE_SETTINGS = {
    *("lora_alpha", "alpha_pattern", "use_rslora"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "peft_version", "auto_mapping", "runtime_config"),
    *("inference_mode", "lora_dropout", "merge_weights", "megatron_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("qalora_group_size", "ensure_weight_tying"),  # They only qualify settings that are refused.
}
# Other initialisations, such as PiSSA, move part of the base weights into the adapter, which then needs a
# base that has been changed too.
ALLOWED_VALUES = {
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
    "peft_type": ("lora",),
}


class Factors(NamedTuple):
    """One matrix's A [rank, inputs] and B [outputs, rank]."""

    module: str  # As PEFT names it.
    a: Entry
    b: Entry


def read_adapter(name: str, folder: Path, arch: Architecture) -> Adapter:
    """Check an adapter against the model. Only the headers of its tensors are read."""
    try:
        config = read_json(folder / CONFIG)
        _check_settings(config)
        factors = _list_factors(folder, arch)
        _check_shapes(factors, arch, config)
        matrices = {matrix: _low_rank(config, pair) for matrix, pair in factors.items()}
    except InputError as error:
        raise InputError(f"The adapter {name} ({folder}): {error}") from error
    return Adapter(name, folder, matrices)


def adaptable_matrices(arch: Architecture) -> dict[str, tuple[int, int]]:
    """Return the shape [outputs, inputs] of each matrix that LoRA may adapt, by declared name."""
    return {
        part.source: (part.height, weight.columns.width)
        for weight in Shard(
            replace(arch, draft_layer=None, encoded_drafter=None), Precision("float32")
        ).weights
        if weight.columns and weight.role in (Role.MATRIX, Role.ROUTER) and not weight.experts
        for part in weight.parts
    }


def adapter_files(adapter: Adapter) -> list[Path]:
    return published.weight_files(adapter.path, WEIGHT_FILES)


def adapter_tensors(adapters: Sequence[Adapter], arch: Architecture) -> dict[str, AnyEntry]:
    """Return every adapter's A and B, keyed by `factor_source`.

    B is multiplied by the LoRA scale, and both are zero-padded to the largest rank that any adapter has for
    that matrix.
    """
    tensors: dict[str, AnyEntry] = {}
    for number, adapter in enumerate(adapters, start=1):
        for matrix, pair in _list_factors(adapter.path, arch).items():
            rank = max(other.matrices[matrix].rank for other in adapters if matrix in other.matrices)
            shapes = {"a": (rank, pair.a.shape[1]), "b": (pair.b.shape[0], rank)}
            for factor, entry, scale in (("a", pair.a, 1.0), ("b", pair.b, adapter.matrices[matrix].scale)):
                load = partial(_zero_padded, entry, shapes[factor], scale, adapter)
                tensors[factor_source(number, factor, matrix)] = Entry(
                    entry.name, shapes[factor], "float32", load
                )
    return tensors


def _zero_padded(entry: Entry, shape: tuple[int, int], scale: float, adapter: Adapter) -> "Tensor":
    values = entry.load().float() * scale
    if not values.isfinite().all():
        raise InputError(f"{entry.name} of the adapter {adapter.name} holds NaN or infinity.")
    filled = values.new_zeros(shape)
    filled[: values.shape[0], : values.shape[1]] = values
    return filled


def _check_settings(config: dict[str, Any]) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise InputError(f"peft_type {config['peft_type']!r:.60} is not supported. Only LORA is.")
    unsupported = [key for key, value in config.items() if not _is_plain_lora(key, value)]
    if unsupported:
        settings = ", ".join(f"{key:.60} = {config[key]!r:.60}" for key in unsupported)
        raise InputError(
            f"{settings} is not supported. Merge it into the model with PEFT's merge_and_unload."
        )


def _is_plain_lora(key: str, value: Any) -> bool:
    """Whether this setting leaves the result as W x + scale * B A x, with the base's own W."""
    # Any other setting, known or new, must be off. An empty object is on: it means a variant's defaults.
    if key in FREE_SETTINGS or value is None or value is False or value == []:
        return True
    return (value.lower() if isinstance(value, str) else value) in ALLOWED_VALUES.get(key, ())


def _list_factors(folder: Path, arch: Architecture) -> dict[str, Factors]:
    """Return the adapter's A and B by declared matrix name. The parts of a fused matrix share its A."""
    if not published.weight_files(folder, WEIGHT_FILES):
        raise InputError(f"it has neither {' nor '.join(WEIGHT_FILES)}.")
    listed = published.list_tensors(folder, WEIGHT_FILES)
    factors = {}
    for name, entry in listed.items():
        match = FACTOR.fullmatch(name)
        if match is None:
            raise InputError(f"{name} is not supported: only the lora_A and lora_B of a linear layer are.")
        a = listed.get(name.replace(".lora_B.", ".lora_A."))
        b = listed.get(name.replace(".lora_A.", ".lora_B."))
        if a is None or b is None or len(entry.shape) != 2 or entry.dtype not in DTYPES:
            raise InputError(f"{name} is not one of a pair of floating-point matrices.")
        if match["factor"] == "B":
            by_declared_name = names.renamed({f"{match['module']}.weight": b}, arch)
            for matrix, rows in names.unfused(by_declared_name, arch).items():
                assert isinstance(rows, Entry)
                factors[matrix] = Factors(match["module"], a, rows)
    return factors


def _check_shapes(factors: dict[str, Factors], arch: Architecture, config: dict[str, Any]) -> None:
    adaptable = adaptable_matrices(arch)
    if not factors:
        raise InputError("it changes none of the model's matrices.")
    for matrix, pair in factors.items():
        if matrix == published.HEAD or ".experts." in matrix:
            raise InputError(f"it adapts {pair.module}, but the head and routed experts cannot be adapted.")
        if matrix.endswith(".kv_b_proj.weight") and arch.mla_layers:
            raise InputError(
                f"it adapts {pair.module}, which latent attention folds into its queries and outputs. "
                "Merge it into the model with PEFT's merge_and_unload."
            )
        if matrix not in adaptable:
            raise InputError(f"it is for another model: this one has no {pair.module}.")
        rank = pair.a.shape[0]
        outputs, inputs = adaptable[matrix]
        if (pair.a.shape, pair.b.shape) != ((rank, inputs), (outputs, rank)):
            raise InputError(
                f"it is for another model: its {pair.module} is {[pair.b.shape[0], pair.a.shape[1]]} "
                f"with ranks {rank} and {pair.b.shape[1]}, and this one's is {[outputs, inputs]}."
            )
        check_number(f"the rank of {pair.module}", rank, 1, MAX_RANK)
    _check_depth(factors, adaptable.keys(), config)


def _check_depth(factors: dict[str, Factors], matrices: Iterable[str], config: dict[str, Any]) -> None:
    """Refuse an adapter made for a shallower model, which has the right shapes but lacks the last layers."""
    targets = config.get("target_modules")
    is_every_layer = isinstance(targets, list) and not any(re.search(r"\d\.", str(it)) for it in targets)
    if not is_every_layer or config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return
    kinds = {re.sub(r"\d+", "N", matrix) for matrix in factors}
    for matrix in matrices:
        if matrix not in factors and re.sub(r"\d+", "N", matrix) in kinds:
            raise InputError(
                f"it is for another model: it targets every layer, but has nothing for {matrix}."
            )


def _low_rank(config: dict[str, Any], pair: Factors) -> LowRank:
    rank = pair.a.shape[0]
    alpha = config.get("lora_alpha", 8)  # PEFT's default.
    patterns = config.get("alpha_pattern") or {}
    try:
        alpha = next(
            (it for key, it in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", pair.module)), alpha
        )
    except (AttributeError, re.error) as error:
        raise InputError(f"alpha_pattern must map regular expressions to numbers ({error}).") from error
    check_number("lora_alpha", math.nan if alpha is None else alpha, -1e9, 1e9)
    return LowRank(rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
