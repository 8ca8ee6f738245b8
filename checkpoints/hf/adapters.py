"""Reads PEFT's LoRA adapters, and refuses those that do not fit the model or are not plain LoRA."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tp_engine.checkpoints.entry import AnyEntry, Entry, PackedEntry
from tp_engine.checkpoints.gguf.files import is_gguf
from tp_engine.checkpoints.hf import published
from tp_engine.checkpoints.hf.adapter_names import Contents, ExpertSizes, Factors, contents_of, split_expert
from tp_engine.checkpoints.json_files import read_json
from tp_engine.config import check_number
from tp_engine.declarations.adapters import (
    EMBEDDING,
    EVERY_ADAPTER,
    HEAD,
    WHOLE,
    Adapter,
    LowRank,
    factor_source,
    ids_per_adapter,
    ranks_for,
)
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import EXPERT, Precision, Role, Weight, expert_name
from tp_engine.errors import InputError
from tp_engine.models.config import MAX_EXPERTS
from tp_engine.quantization.formats import FLOAT32

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MAX_RANK = 1024
MERGE_IT = "Merge it into the model with PEFT's merge_and_unload."
# PEFT keeps adding variants of LoRA, so settings are judged by an allow-list. These may have any value: the
# engine applies them, or the tensors show their effect, or they act only in training or initialisation.
FREE_SETTINGS = {
    *("lora_alpha", "alpha_pattern", "use_rslora"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "peft_version", "auto_mapping", "runtime_config"),
    *("inference_mode", "lora_dropout", "merge_weights", "megatron_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("target_parameters", "modules_to_save", "ensure_weight_tying"),
    "qalora_group_size",  # It only qualifies a setting that is refused.
}
# Other initialisations, such as PiSSA, move part of the base weights into the adapter, which then needs a
# base that has been changed too.
ALLOWED_VALUES = {
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
    "peft_type": ("lora",),
}


class Modules:
    """The parts of a model that an adapter may change, by declared name."""

    def __init__(self, arch: Architecture) -> None:
        self.arch = replace(arch, vision=None)  # So that an adapter's tensors for the tower are left out.
        weights = Shard(
            replace(self.arch, draft_layer=None, encoded_drafter=None), Precision("float32")
        ).weights
        layers = [it for it in weights if it.columns and it.role in (Role.MATRIX, Role.ROUTER)]
        # The shapes [outputs, inputs]. To LoRA, an embedding is a matrix whose inputs are the tokens.
        self.matrices = {
            part.source: (part.height, len(it.stored_columns)) for it in layers for part in it.parts
        }
        self.matrices |= {
            HEAD: (arch.vocab_size, arch.hidden_size),
            EMBEDDING: (arch.hidden_size, arch.vocab_size),
        }
        self.experts = dict(_expert_sizes(it) for it in layers if it.experts and it.name.endswith("gate_up"))
        self.biases = {
            part.source: (part.height,) for it in weights if it.name.endswith(".bias") for part in it.parts
        }
        # Only the norms that the decoder applies can differ by token. Other kernels have theirs built in.
        branches = [(number, it.name) for number, layer in enumerate(arch.layers) for it in layer.branches]
        norms = {
            "final_norm",
            *(f"layers.{number}.{name}{it}_norm" for number, name in branches for it in ("", "_out")),
        }
        self.norms = {it.parts[0].source: (it.rows,) for it in weights if it.name in norms}

    def read(self, folder: Path, arch: Architecture | None = None) -> Contents:
        """Sort the adapter's tensors for the text model, or for `arch` if that is given."""
        if not published.weight_files(folder, WEIGHT_FILES):
            raise InputError(f"it has neither {' nor '.join(WEIGHT_FILES)}.")
        listed = published.list_tensors(folder, WEIGHT_FILES)
        return contents_of(listed, read_json(folder / CONFIG), arch or self.arch, self.experts)

    def expert_count(self, matrix: str) -> int:
        """Return the number of routed experts that share this declared name, or 0 if it is not theirs."""
        module, is_routed, _ = matrix.partition(f".{EXPERT}.")
        return self.experts[module].experts if is_routed else 0


def _expert_sizes(gate_up: Weight) -> tuple[str, ExpertSizes]:
    part = gate_up.parts[0]
    sizes = ExpertSizes(gate_up.sparsity.experts, len(gate_up.stored_columns), part.height, gate_up.is_gated)
    return part.source.partition(f".{EXPERT}.")[0], sizes


def read_adapter(name: str, folder: Path, spec: ModelSpec) -> Adapter:
    """Check an adapter against the model. Of its tensors, only copies of the embeddings are read."""
    try:
        config = read_json(folder / CONFIG)
        _check_settings(config)
        modules = Modules(spec.arch)
        contents = modules.read(folder)
        if not contents.factors and not contents.whole:
            raise InputError("it changes none of the model's matrices.")
        matrices = _low_ranks(contents.factors, modules, config)
        _check_replacements(contents.whole, modules, spec)
        replaced = contents.whole.keys() - _unchanged_tables(contents.whole, folder, spec)
        with_tower = modules.read(folder, spec.arch) if spec.arch.vision else contents
    except InputError as error:
        raise InputError(f"The adapter {name} ({folder}): {error}") from error
    adapts_tower = len(with_tower.factors) + len(with_tower.whole) > len(contents.factors) + len(
        contents.whole
    )
    return Adapter(name, folder, matrices, tuple(sorted(replaced)), adapts_tower=adapts_tower)


def check_expert_factors(adapters: Sequence[Adapter], arch: Architecture) -> None:
    """Refuse more adapters of one layer's experts than the MoE kernels can tell apart."""
    routed = {matrix for adapter in adapters for matrix in adapter.matrices if EXPERT in matrix}
    modules = Modules(arch) if routed else None
    for matrix in routed:
        assert modules is not None
        if len(ranks_for(adapters, matrix)) > (most := MAX_EXPERTS // modules.expert_count(matrix)):
            raise InputError(f"At most {most} of lora_modules may adapt this model's routed experts.")


def adaptable_matrices(arch: Architecture) -> dict[str, tuple[int, int]]:
    """Return the shape [outputs, inputs] of each dense matrix in the layers, by declared name."""
    matrices = Modules(arch).matrices
    return {
        name: shape
        for name, shape in matrices.items()
        if EXPERT not in name and name not in (HEAD, EMBEDDING)
    }


def adapter_files(adapter: Adapter) -> list[Path]:
    return published.weight_files(adapter.path, WEIGHT_FILES)


def adapter_tensors(adapters: Sequence[Adapter], arch: Architecture) -> dict[str, AnyEntry]:
    """Return every adapter's tensors, keyed by `factor_source`.

    B is multiplied by the LoRA scale, and both factors are zero-padded to the largest rank that any adapter
    has for that matrix. An expert that an adapter leaves out gets zeros.
    """
    if not adapters:
        return {}
    modules = Modules(arch)
    tensors: dict[str, AnyEntry] = {}
    tables: dict[str, list[Entry]] = {"a": [], WHOLE: []}
    for number, adapter in enumerate(adapters, start=1):
        contents = modules.read(adapter.path)
        for name in adapter.replaced:
            tensors[factor_source(number, WHOLE, name)] = contents.whole[name]
        for matrix, low_rank in adapter.matrices.items():
            rank = max(ranks_for(adapters, matrix).values())
            outputs, inputs = modules.matrices[matrix]
            experts = modules.expert_count(matrix)
            for expert in range(experts or 1):
                id = number * ids_per_adapter(experts) + expert
                pair = contents.factors.get(expert_name(matrix, expert))
                a = _padded(pair and pair.a, (rank, inputs), 1.0, adapter)
                b = _padded(pair and pair.b, (outputs, rank), low_rank.scale, adapter)
                tensors[factor_source(id, "a", expert_name(matrix, id))] = a
                tensors[factor_source(id, "b", expert_name(matrix, id))] = b
            if matrix == EMBEDDING:
                tables["a"].append(a.transposed())
        if EMBEDDING in adapter.replaced:
            tables[WHOLE].append(contents.whole[EMBEDDING])
    return tensors | {
        factor_source(EVERY_ADAPTER, factor, EMBEDDING): _interleaved(it)
        for factor, it in tables.items()
        if it
    }


def _padded(entry: Entry | None, shape: tuple[int, int], scale: float, adapter: Adapter) -> Entry:
    def load() -> "Tensor":
        import torch

        filled = torch.zeros(shape)
        if entry is not None:
            filled[: entry.shape[0], : entry.shape[1]] = entry.load().float() * scale
            if not filled.isfinite().all():
                raise InputError(f"{entry.name} of the adapter {adapter.name} holds NaN or infinity.")
        return filled

    return Entry(entry.name if entry else adapter.name, shape, "float32", load)


def _interleaved(tables: list[Entry]) -> PackedEntry:
    """Join n tables into one, which has row t of the i-th at t * n + i."""
    count = len(tables)

    def read(rows: range, columns: range) -> tuple["Tensor"]:
        import torch

        first, skipped = divmod(rows.start, count)
        tokens = slice(first, math.ceil(rows.stop / count))
        pieces = [table.load()[tokens, columns.start : columns.stop].float() for table in tables]
        return (torch.stack(pieces, dim=1).flatten(0, 1)[skipped : skipped + len(rows)],)

    height, width = tables[0].shape
    return PackedEntry(tables[0].name, (height * count, width), FLOAT32, read)


def _check_settings(config: dict[str, Any]) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise InputError(f"peft_type {config['peft_type']!r:.60} is not supported. Only LORA is.")
    unsupported = [key for key, value in config.items() if not _is_plain_lora(key, value)]
    if unsupported:
        settings = ", ".join(f"{key:.60} = {config[key]!r:.60}" for key in unsupported)
        raise InputError(f"{settings} is not supported. {MERGE_IT}")
    for key in ("modules_to_save", "target_parameters"):
        if not isinstance(config.get(key) or [], list):
            raise InputError(f"{key} must be a list of names.")


def _is_plain_lora(key: str, value: Any) -> bool:
    """Whether this setting leaves the result as W x + scale * B A x, with the base's own W."""
    # Any other setting, known or new, must be off. An empty object is on: it means a variant's defaults.
    if key in FREE_SETTINGS or value is None or value is False or value == []:
        return True
    return (value.lower() if isinstance(value, str) else value) in ALLOWED_VALUES.get(key, ())


def _low_ranks(factors: dict[str, Factors], modules: Modules, config: dict[str, Any]) -> dict[str, LowRank]:
    """Check the factors against the model, and return the rank and the scale for each declared matrix."""
    low_ranks: dict[str, LowRank] = {}
    for name, pair in factors.items():
        matrix, expert = split_expert(name)
        if matrix.endswith(".kv_b_proj.weight") and modules.arch.mla_layers:
            raise InputError(
                f"it adapts {pair.module}, which latent attention folds into its queries and outputs. "
                + MERGE_IT
            )
        if matrix not in modules.matrices or (expert is not None and expert >= modules.expert_count(matrix)):
            raise InputError(f"it is for another model: this one has no {pair.module}.")
        rank = pair.a.shape[0]
        outputs, inputs = modules.matrices[matrix]
        if (pair.a.shape, pair.b.shape) != ((rank, inputs), (outputs, rank)):
            raise InputError(
                f"it is for another model: its {pair.module} is {[pair.b.shape[0], pair.a.shape[1]]} "
                f"with ranks {rank} and {pair.b.shape[1]}, and this one's is {[outputs, inputs]}."
            )
        check_number(f"the rank of {pair.module}", rank, 1, MAX_RANK)
        low_rank = _low_rank(config, pair)
        if low_ranks.setdefault(matrix, low_rank) != low_rank:
            raise InputError(
                f"its {pair.module} differs in rank or alpha from that layer's other experts. {MERGE_IT}"
            )
    _check_depth(low_ranks, modules.matrices, config)
    return low_ranks


def _check_replacements(whole: dict[str, Entry], modules: Modules, spec: ModelSpec) -> None:
    """Check the tensors that an adapter brings whole, which are those of `modules_to_save` or embeddings."""
    matrices = {name: shape for name, shape in modules.matrices.items() if EXPERT not in name}
    matrices[EMBEDDING] = matrices[HEAD]
    shapes = matrices | modules.norms
    for matrix in matrices.keys() & whole.keys():
        bias = matrix.removesuffix("weight") + "bias"
        if bias in modules.biases:
            shapes[bias] = modules.biases[bias]
            if bias not in whole:
                raise InputError(f"it has {whole[matrix].name}, but not that module's bias.")
    for name, entry in whole.items():
        if name not in shapes:
            raise InputError(
                f"{entry.name} is not supported. An adapter may replace the embedding, the head, a dense "
                f"linear layer, or a norm of the residual stream. {MERGE_IT}"
            )
        if entry.shape != shapes[name]:
            advice = f" If it adds tokens to the vocabulary: {MERGE_IT}" if name in (HEAD, EMBEDDING) else ""
            raise InputError(
                f"it is for another model: its {entry.name} is {list(entry.shape)}, and this one's is "
                f"{list(shapes[name])}.{advice}"
            )
        if name in modules.norms and (is_gguf(spec.path) or spec.precision.published == "gguf"):
            raise InputError(f"it replaces the norm {entry.name}, which a GGUF file may store differently.")


def _unchanged_tables(whole: dict[str, Entry], folder: Path, spec: ModelSpec) -> set[str]:
    """Return the tables that equal the model's own, and so need no memory. PEFT often saves such copies."""
    copies = whole.keys() & {EMBEDDING, HEAD}
    is_folder = spec.kind == "published" and spec.path.is_dir()
    files = published.weight_files(spec.path, published.MODEL_FILES) if copies and is_folder else []
    if not files or not all(file.is_file() for file in files):
        return set()
    tables = published.tables_among(published.list_tensors(spec.path))
    if spec.arch.tied and tables:
        tables = dict.fromkeys(copies, next(iter(tables.values())))
    files += published.weight_files(folder, WEIGHT_FILES)
    return {name for name in copies & tables.keys() if not published.differ(whole[name], tables[name], files)}


def _check_depth(adapted: Collection[str], matrices: Iterable[str], config: dict[str, Any]) -> None:
    """Refuse an adapter made for a shallower model, which has the right shapes but lacks the last layers."""
    targets = config.get("target_modules")
    if (
        not isinstance(targets, list)
        or config.get("layers_to_transform") is not None
        or config.get("exclude_modules")
    ):
        return
    if any(re.search(r"\d\.", str(it)) for it in (*targets, *(config.get("target_parameters") or ()))):
        return
    kinds = {re.sub(r"\d+", "N", matrix) for matrix in adapted}
    for matrix in matrices:
        if matrix not in adapted and re.sub(r"\d+", "N", matrix) in kinds:
            raise InputError(
                f"it is for another model: it targets every layer, but has nothing for {matrix}."
            )


def _low_rank(config: dict[str, Any], pair: Factors) -> LowRank:
    rank = pair.a.shape[0]
    alpha = config.get("lora_alpha", 8)  # PEFT's default.
    patterns = config.get("alpha_pattern") or {}
    # PEFT matches the patterns against a parameter's name if that, and not its module, is the target.
    parameter = f"{pair.module}.weight"
    is_parameter = any(f".{parameter}".endswith(f".{it}") for it in config.get("target_parameters") or ())
    name = parameter if is_parameter else pair.module
    try:
        alpha = next((it for key, it in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name)), alpha)
    except (AttributeError, re.error) as error:
        raise InputError(f"alpha_pattern must map regular expressions to numbers ({error}).") from error
    check_number("lora_alpha", math.nan if alpha is None else alpha, -1e9, 1e9)
    return LowRank(rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
