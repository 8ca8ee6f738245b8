"""Lists and checks the weights in a Hugging Face folder. Listing safetensors files does not import torch."""

import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tp_engine.checkpoints.cache import cached
from tp_engine.checkpoints.entry import AnyEntry, Entry
from tp_engine.checkpoints.gguf.files import is_gguf, split_paths
from tp_engine.checkpoints.hf.names import declared_name, renamed, unfused
from tp_engine.checkpoints.hf.pooling_names import standard_tensors
from tp_engine.checkpoints.json_files import read_json
from tp_engine.checkpoints.quantized.modules import FLOATS, pack_modules
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision, expert_name
from tp_engine.errors import InputError
from tp_engine.quantization.encodings import Encoding

# In order of preference.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
INDEX_SUFFIX = ".index.json"
MEDUSA_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", *MODEL_FILES)
MEDUSA = "medusa_head."
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
TABLE_ENDINGS = ("embed_tokens.weight", HEAD)
PACKED_HEADS = ("lm_head.qweight", "lm_head.weight_packed")
NAMES_SHOWN = 4
COMPARED_ROWS = 4096
# safetensors' names, and ours.
TYPE_NAMES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "fp8",
    "F8_E8M0": "e8m0",
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
}
NUMPY_TYPES = ("float32", "float16", "int64", "int32")


def model_files(path: Path) -> list[Path]:
    """Return the weight files of a Hugging Face folder or a GGUF model."""
    return split_paths(path) if is_gguf(path) else weight_files(path, MODEL_FILES)


def dense_folders(folder: Path, arch: Architecture) -> list[Path]:
    """Return the subfolders that hold the weights of a sentence-transformers model's Dense modules."""
    return [folder / it.folder for it in arch.pooler.dense if it.folder] if arch.pooler else []


def weight_files(folder: Path, candidates: Sequence[str]) -> list[Path]:
    """Return the first candidate file that exists or, if that is an index, the files that it lists.

    An index that lists a single file among others, such as an MTP layer's, adds those of them that exist. One
    that does not list it is left over from before the model was saved as one file.
    """
    path = _first_file(folder, candidates)
    if path is None:
        return []
    return [file for file in listed_files(folder, candidates) if path.suffix == ".json" or file.is_file()]


def listed_files(folder: Path, candidates: Iterable[str]) -> list[Path]:
    """Like `weight_files`, but with every file that the index lists, even if it is absent."""
    path = _first_file(folder, candidates)
    if path is None:
        return []
    index = path if path.suffix == ".json" else path.with_name(path.name + INDEX_SUFFIX)
    if not index.is_file():
        return [path]
    weight_map = read_json(index).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if index != path and path.name not in names:
        return [path]
    if not names:
        raise InputError(f"{index} has no weight_map. Download it again.")
    return [folder / name for name in names]


def _first_file(folder: Path, candidates: Iterable[str]) -> Path | None:
    return next((folder / name for name in candidates if (folder / name).is_file()), None)


def list_tensors(folder: Path, candidates: tuple[str, ...] = MODEL_FILES) -> dict[str, Entry]:
    if not (files := weight_files(folder, candidates)):
        raise InputError(
            f"{folder} has no weights: none of {', '.join(candidates)}. "
            "Download them, name a GGUF model as MODEL:Q4_K_M, or use --random_weights to time the model."
        )
    tensors: dict[str, Entry] = {}
    for path in files:
        if not path.is_file():
            raise InputError(f"{path} is missing, though the index lists it. Download it again.")
        tensors |= _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path)
    return tensors


def _list_safetensors(path: Path) -> dict[str, Entry]:
    mapped = cache(partial(safe_open, path))

    def load(framework: str, name: str) -> Any:
        return mapped(framework).get_tensor(name)

    def entry(name: str) -> Entry:
        header = mapped("numpy").get_slice(name)
        dtype = TYPE_NAMES.get(header.get_dtype(), header.get_dtype())
        peek = partial(load, "numpy", name) if dtype in NUMPY_TYPES else None
        return Entry(name, tuple(header.get_shape()), dtype, partial(load, "pt", name), peek)

    try:
        return {name: entry(name) for name in mapped("numpy").offset_keys()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Download it again.") from error


def _list_pickle(path: Path) -> dict[str, Entry]:
    import torch

    from tp_engine.kernels.ops import format_of

    def entry(name: str, tensor: torch.Tensor) -> Entry:
        peek = tensor.detach().numpy if format_of(tensor) in NUMPY_TYPES else None
        return Entry(name, tuple(tensor.shape), format_of(tensor), tensor.detach, peek)

    try:
        # Files from before torch 1.6 are not zip archives, and cannot be mapped.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: entry(name, tensor) for name, tensor in tensors.items()}
    except (pickle.UnpicklingError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which could run code if loaded. "
            "Download it again, or use the model's safetensors files."
        ) from error
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise InputError(f"{path} is truncated or damaged ({error!s:.80}). Download it again.") from error


def list_medusa_tensors(folder: Path) -> dict[str, Entry]:
    """List the Medusa heads' tensors, under the names that they have in a whole model's checkpoint."""
    return {
        MEDUSA + name.removeprefix(MEDUSA): entry
        for name, entry in list_tensors(folder, MEDUSA_FILES).items()
        if name.startswith(MEDUSA) or name[:1].isdigit()
    }


def count_medusa(names: Iterable[str]) -> tuple[int, int]:
    """Count the Medusa heads and the residual blocks in each. Published configs misstate the head count."""
    outputs = [match for name in names if (match := re.fullmatch(rf"{MEDUSA}(\d+)\.(\d+)\.weight", name))]
    return len(outputs), max((int(match[2]) for match in outputs), default=0)


def has_own_head(tensors: dict[str, Entry], folder: Path) -> bool:
    """Whether the files hold both a head and an embedding, and the two differ."""
    if any(name.endswith(PACKED_HEADS) for name in tensors):
        return True
    tables = tables_among(tensors)
    if HEAD not in tables or EMBEDDING not in tables:
        return False
    return differ(tables[HEAD], tables[EMBEDDING], weight_files(folder, MODEL_FILES))


def tables_among(tensors: dict[str, Entry]) -> dict[str, Entry]:
    """Return the embedding and the head by their declared names, as far as the files have them."""
    return {declared_name(name): entry for name, entry in tensors.items() if name.endswith(TABLE_ENDINGS)}


def differ(first: Entry, second: Entry, files: list[Path]) -> bool:
    """Whether two tables in these files hold different numbers."""

    def compare() -> dict[str, Any]:
        pairs = zip(first.load().split(COMPARED_ROWS), second.load().split(COMPARED_ROWS), strict=True)
        return {"differs": not all(one.float().equal(other.float()) for one, other in pairs)}

    if first.shape != second.shape:
        return True
    # Comparing imports torch and reads both tables, which is too slow for every start.
    stats = [(path, path.stat()) for path in files]
    identity = [(path, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for path, it in stats]
    return bool(
        cached([repr((first.name, second.name, identity)).encode()], [Path(__file__)], compare)["differs"]
    )


def checked_tensors(
    listed: Mapping[str, AnyEntry],
    arch: Architecture,
    folder: Path,
    encodings: Sequence[Encoding] = (),
    medusa: bool = False,
) -> dict[str, AnyEntry]:
    """Return the model's tensors by declared name, or with `medusa` those of its Medusa heads.

    Missing or misshapen tensors are refused, and so are the model's left-over ones.
    """
    shapes = declared_shapes(replace(arch, encoded_drafter=None))  # Such a drafter has its own folder.
    expected = {name: shape for name, shape in shapes.items() if name.startswith(MEDUSA) == medusa}
    if arch.pooler:
        listed = standard_tensors(listed, arch)
        for path in dense_folders(folder, arch):
            listed |= {f"{path.name}.{name}": entry for name, entry in list_tensors(path).items()}
    tensors = {name: it for name, it in renamed(listed, arch).items() if name.startswith(MEDUSA) == medusa}
    try:
        tensors = pack_modules(tensors, expected, encodings)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from error
    tensors = unfused(tensors, arch)
    if arch.tied and HEAD in tensors:  # A tied table is saved under either name, or both.
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    # Unused Medusa heads do no harm: they only guess.
    check_against(expected, tensors, folder, allows_more=medusa)
    return tensors


def check_against(
    expected: Mapping[str, tuple[int, ...]],
    tensors: Mapping[str, AnyEntry],
    folder: Path,
    allows_more: bool = False,
) -> None:
    """Refuse a folder's tensors unless they have the expected names and shapes, and floating-point types."""
    _refuse_any(expected.keys() - tensors.keys(), f"{folder} lacks")
    if not allows_more:
        _refuse_any(
            {tensors[name].name for name in tensors.keys() - expected.keys()}, f"{folder} has left-over"
        )
    for name, shape in expected.items():
        entry = tensors[name]
        subject = name if entry.name in name else f"{name} (from {entry.name})"
        if isinstance(entry, Entry) and entry.dtype not in FLOATS:
            raise InputError(
                f"{subject} in {folder} has type {entry.dtype}, not {' or '.join(FLOATS)}. "
                "A quantized matrix needs its scales, and a quantization_config that describes it."
            )
        if entry.shape != shape:
            raise InputError(
                f"{subject} in {folder} has shape {list(entry.shape)}, but the config implies "
                f"{list(shape)}. Check that both belong to the same model."
            )


def _refuse_any(names: set[str], problem: str) -> None:
    if not names:
        return
    listing = ", ".join(sorted(names)[:NAMES_SHOWN])
    if len(names) > NAMES_SHOWN:
        listing += f" and {len(names) - NAMES_SHOWN} more"
    hint = " (see tie_word_embeddings)" if HEAD in names else ""
    raise InputError(f"{problem} tensors: {listing}. Check its config{hint}.")


def declared_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    """Return the unsharded shape of every tensor that the model declares, by source name."""
    shapes: dict[str, tuple[int, ...]] = {}
    for weight in Shard(arch, Precision("float32")).weights:
        for part in weight.parts:
            shape = (part.height, weight.columns.width) if weight.columns else (part.height,)
            shapes |= {expert_name(part.source, expert): shape for expert in weight.experts or (0,)}
    return shapes
