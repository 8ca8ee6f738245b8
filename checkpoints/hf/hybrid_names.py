"""Splits the fused tensors of Qwen3-Next and Qwen3.5 into those that their layers declare."""

import re
from itertools import accumulate

from tp_engine.checkpoints.entry import AnyEntry, Entry, Rows
from tp_engine.declarations.architecture import Architecture
from tp_engine.layers.specs import DeltaNetSpec

# The letters of a fused projection's name are its parts, in order.
PROJECTION = re.compile(r"(?P<stem>.*\.linear_attn\.in_proj_)(?P<parts>qkv|qkvz|ba)\.(?P<tensor>weight|bias)")
CONVOLUTION = re.compile(r"(?P<stem>.*\.linear_attn\.conv1d)\.weight")
QUERIES_AND_GATES = re.compile(r"(?P<stem>.*\.self_attn)\.q_proj\.(?P<tensor>weight|bias)")
# The fused modules that each part may be in. A quantization config's patterns name those.
FUSED_IN = {"q": "qkv qkvz", "k": "qkv qkvz", "v": "qkv qkvz", "z": "qkvz", "b": "ba", "a": "ba"}


def first_part(name: str) -> str:
    """Return the name of a fused projection's first part. Any other name is returned unchanged."""
    match = PROJECTION.fullmatch(name)
    return f"{match['stem']}{match['parts'][0]}.{match['tensor']}" if match else name


def fused_names(module: str) -> list[str]:
    """Return the names of the fused modules that a declared module may be part of."""
    if module.endswith(".self_attn.gate_proj"):
        return [module.removesuffix("gate_proj") + "q_proj"]
    stem, is_projection, part = module.partition(".linear_attn.in_proj_")
    return [stem + is_projection + fused for fused in FUSED_IN.get(part, "").split()]


def parts(name: str, entry: AnyEntry, arch: Architecture) -> dict[str, AnyEntry] | None:
    """Split a fused tensor into its parts.

    Return None if it is not one of these families' fused tensors, or lacks the shape that the config implies.
    """
    if not entry.shape:
        return None
    if match := QUERIES_AND_GATES.fullmatch(name):
        gated = next((attention for attention in arch.attentions if attention.has_output_gate), None)
        if gated is None:
            return None
        sizes = dict.fromkeys(("q_proj", "gate_proj"), gated.heads * gated.head_dim)
        return _cut(entry, sizes, gated.heads, f"{match['stem']}.{{}}.{match['tensor']}")

    net = next(iter(arch.delta_nets), None)
    if net is None:
        return None
    if match := PROJECTION.fullmatch(name):
        groups = 1 if match["parts"] == "qkv" else net.key_heads
        return _cut(entry, _heights(net, match["parts"]), groups, f"{match['stem']}{{}}.{match['tensor']}")
    match = CONVOLUTION.fullmatch(name)
    if match and isinstance(entry, Entry) and entry.shape[1:] == (1, net.conv_kernel_size):
        by_tap = entry.reshaped((entry.shape[0], net.conv_kernel_size)).transposed()
        taps: dict[str, AnyEntry] = {}
        for tap in range(net.conv_kernel_size):
            taps |= _cut(by_tap.item(tap), _heights(net, "qkv"), 1, f"{match['stem']}.{{}}.{tap}") or {}
        return taps or None
    return None


def _heights(net: DeltaNetSpec, letters: str) -> dict[str, int]:
    keys = net.key_heads * net.key_dim
    values = net.value_heads * net.value_dim
    heights = {"q": keys, "k": keys, "v": values, "z": values, "b": net.value_heads, "a": net.value_heads}
    return {letter: heights[letter] for letter in letters}


def _cut(entry: AnyEntry, heights: dict[str, int], groups: int, naming: str) -> dict[str, AnyEntry] | None:
    """Split rows that lie in `groups` groups, each of which has its share of every part.

    Each part's name replaces the {} in `naming`.
    """
    total = sum(heights.values())
    if entry.shape[0] != total:
        return None
    result = {}
    for (part, height), end in zip(heights.items(), accumulate(heights.values()), strict=True):
        in_group = range((end - height) // groups, end // groups)
        rows: Rows = slice(in_group.start, in_group.stop)
        if groups > 1:
            rows = [top + row for top in range(0, total, total // groups) for row in in_group]
        result[naming.replace("{}", part)] = entry.rows(rows)
    return result
