"""Reads the scales that a published model brings for an fp8 KV cache."""

import logging
import math
import re
from collections.abc import Mapping

from tp_engine.checkpoints.entry import Entry
from tp_engine.checkpoints.hf.names import renamed
from tp_engine.checkpoints.quantized.modules import FLOATS
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.weights import KVScales
from tp_engine.layers.specs import AttentionSpec, MLASpec

log = logging.getLogger(__name__)

# modelopt puts a scale under its projection, and compressed-tensors under the attention. Older fp8 files have
# one `kv_scale` for both, or call it the projection's `output_scale`.
SCALE_NAME = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.self_attn\."
    r"(?:(?:\w+\.)?(?P<kind>k|v|kv)_scale|(?P<projection>k|v)_proj\.output_scale)"
)
MIN_SCALE = 2.0**-80
MAX_SCALE = 2.0**80


def read_kv_scales(listed: Mapping[str, Entry], arch: Architecture) -> dict[int, KVScales]:
    """Return the K and V scales of each layer that has any. If only one is given, it is used for both."""
    candidates = {
        name: it for name, it in listed.items() if name.endswith("_scale") and ".self_attn." in name
    }
    by_layer: dict[int, dict[str, tuple[float, ...]]] = {}
    unusable = []
    for name, entry in renamed(candidates, arch).items():
        match = SCALE_NAME.fullmatch(name)
        if match is None or not isinstance(entry, Entry):
            continue
        layer = int(match["layer"])
        if not (heads := _kv_heads(arch, layer)):
            continue
        if scales := _by_head(entry, heads):
            by_layer.setdefault(layer, {})[match["kind"] or match["projection"]] = scales
        else:
            unusable.append(entry.name)
    if unusable:
        log.warning(
            "%d KV-cache scales, such as %s, are not a positive number for the layer or for each KV head. "
            "An fp8 cache uses scales that the engine finds instead.",
            len(unusable),
            unusable[0],
        )
    return {
        layer: KVScales(
            keys=found.get("k") or found.get("kv") or found["v"],
            values=found.get("v") or found.get("kv") or found["k"],
        )
        for layer, found in sorted(by_layer.items())
    }


def _kv_heads(arch: Architecture, layer: int) -> int:
    """Return the KV heads in a layer's own cache: 1 for MLA, and 0 if it has no cache or is not run."""
    if layer >= len(arch.layers) + (arch.draft_layer is not None):
        return 0
    for branch in arch.layer(layer).branches:
        if isinstance(branch.block, MLASpec):
            return 1
        if isinstance(branch.block, AttentionSpec) and branch.block.reads_cache_of is None:
            return branch.block.kv_heads
    return 0


def _by_head(entry: Entry, heads: int) -> tuple[float, ...] | None:
    """A scale for each KV head, or None if the tensor holds no usable scales.

    Tools leave zeros or uninitialised memory in the layers that they did not calibrate.
    """
    if entry.dtype not in FLOATS or math.prod(entry.shape) not in (1, heads):
        return None
    stored = entry.peek() if entry.peek else entry.load()
    scales: list[float] = stored.reshape(-1).tolist()
    if not all(MIN_SCALE <= scale <= MAX_SCALE for scale in scales):
        return None
    return tuple(scales * (heads // len(scales)))
