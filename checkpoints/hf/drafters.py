"""Lists and checks the tensors in the folder of an EAGLE-3 or a DFlash drafter."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tp_engine.checkpoints.entry import AnyEntry, Entry
from tp_engine.checkpoints.hf import published
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.aux_drafter import SOURCE_PREFIX
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError

# How other layouts begin the names that `speculators` uses.
RENAMED = {
    "midlayer.": "layers.0.",
    "encoder.fc.": "fc.",
    "encoder.output_norm_enc.": "hidden_norm.",
}
EMBEDDING = "embed_tokens.weight"
MASK_EMBEDDING = "mask_embedding.pt"
UNUSED = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")  # Only training reads these.


def list_drafter_tensors(folder: Path) -> dict[str, Entry]:
    """List a drafter's tensors, under the names that the `speculators` library gives them."""
    if (folder / MASK_EMBEDDING).exists():
        raise InputError(f"{folder} has its own {MASK_EMBEDDING}, which is not supported.")
    tensors = {}
    for name, entry in published.list_tensors(folder).items():
        name = name.removeprefix("model.")
        for old, new in RENAMED.items():
            name = new + name.removeprefix(old) if name.startswith(old) else name
        if name not in UNUSED and not name.endswith("rotary_emb.inv_freq"):
            tensors[name] = entry
    return tensors


def copies_the_embedding(listed: dict[str, Entry], folder: Path, model: ModelSpec) -> bool:
    """Whether the drafter's embedding is a copy of the model's, as most are. It then need not be loaded."""
    is_comparable = model.kind == "published" and model.path.is_dir() and model.arch.embedding_scale == 1
    if EMBEDDING not in listed or not is_comparable or not published.model_files(model.path):
        return False
    table = published.tables_among(published.list_tensors(model.path)).get(published.EMBEDDING)
    files = published.model_files(model.path) + published.model_files(folder)
    return table is not None and not published.differ(table, listed[EMBEDDING], files)


def checked_drafter_tensors(
    listed: dict[str, Entry], arch: Architecture, folder: Path
) -> dict[str, AnyEntry]:
    """Return the drafter's tensors by declared name. Missing and left-over ones are refused."""
    expected = {
        name: it for name, it in published.declared_shapes(arch).items() if name.startswith(SOURCE_PREFIX)
    }
    tensors: dict[str, AnyEntry] = {SOURCE_PREFIX + name: entry for name, entry in listed.items()}
    if "d2t" in listed:
        tensors[f"{SOURCE_PREFIX}d2t"] = _checked_vocab_map(listed["d2t"], arch.vocab_size, folder)
    if SOURCE_PREFIX + EMBEDDING not in expected:  # It is a copy of the model's.
        tensors.pop(SOURCE_PREFIX + EMBEDDING, None)
    published.check_against(expected, tensors, folder)
    return tensors


def _checked_vocab_map(d2t: Entry, vocab_size: int, folder: Path) -> Entry:
    """Check that `d2t` maps the drafter's ids to distinct ids of the model, and return it as float32.

    Every vector is loaded as float32, which holds any token id exactly.
    """
    if d2t.peek is None or not d2t.dtype.startswith("int") or len(d2t.shape) != 1:
        raise InputError(f"d2t in {folder} must be a vector of integers, not {d2t.dtype} {list(d2t.shape)}.")
    target_ids = np.arange(d2t.shape[0]) + d2t.peek()
    if ((target_ids < 0) | (target_ids >= vocab_size)).any() or len(np.unique(target_ids)) < len(target_ids):
        raise InputError(
            f"d2t in {folder} does not map to distinct ids below {vocab_size}, the size of the model's "
            "vocabulary. Choose the drafter that was trained for this model."
        )
    return replace(d2t, dtype="float32", load=lambda: d2t.load().float(), peek=None)
