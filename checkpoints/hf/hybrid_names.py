"""Splits the fused tensors of the hybrid models, with Gated DeltaNet or Mamba-2, into the declared ones."""

import re
from itertools import accumulate

from tp_engine.checkpoints.entry import AnyEntry, Entry, Rows
from tp_engine.declarations.architecture import Architecture
from tp_engine.layers.specs import DeltaNetSpec, Mamba2Spec

# The letters of a fused projection's name are its parts, in order.
PROJECTION = re.compile(r"(?P<stem>.*\.linear_attn\.in_proj_)(?P<parts>qkv|qkvz|ba)\.(?P<tensor>weight|bias)")
CONVOLUTION = re.compile(r"(?P<stem>.*\.linear_attn\.conv1d)\.weight")
MAMBA = re.compile(r"(?P<stem>.*\.mamba\.)(?P<module>in_proj|conv1d)\.(?P<tensor>weight|bias)")
QUERIES_AND_GATES = re.compile(r"(?P<stem>.*\.self_attn)\.q_proj\.(?P<tensor>weight|bias)")
# The fused modules that each part may be in. A quantization config's patterns name those.
FUSED_IN = {"q": "qkv qkvz", "k": "qkv qkvz", "v": "qkv qkvz", "z": "qkvz", "b": "ba", "a": "ba"}


def first_part(name: str) -> str:
    """Return the name of a fused projection's first part. Any other name is returned unchanged."""
    if match := PROJECTION.fullmatch(name):
        return f"{match['stem']}{match['parts'][0]}.{match['tensor']}"
    return name.replace(".mamba.in_proj.", ".mamba.in_proj_z.")


def fused_names(module: str) -> list[str]:
    """Return the names of the fused modules that a declared module may be part of."""
    if module.endswith(".self_attn.gate_proj"):
        return [module.removesuffix("gate_proj") + "q_proj"]
    if ".mamba.in_proj_" in module:
        return [module.rpartition("_")[0]]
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

    if match := MAMBA.fullmatch(name):
        mamba = next((block for block in arch.blocks() if isinstance(block, Mamba2Spec)), None)
        return _mamba_parts(match, entry, mamba) if mamba else None

    net = next(iter(arch.delta_nets), None)
    if net is None:
        return None
    if match := PROJECTION.fullmatch(name):
        groups = 1 if match["parts"] == "qkv" else net.key_heads
        return _cut(entry, _heights(net, match["parts"]), groups, f"{match['stem']}{{}}.{match['tensor']}")
    match = CONVOLUTION.fullmatch(name)
    return _taps(entry, _heights(net, "qkv"), net.conv_kernel_size, match["stem"]) if match else None


def _mamba_parts(match: re.Match[str], entry: AnyEntry, spec: Mamba2Spec) -> dict[str, AnyEntry] | None:
    width = spec.heads * spec.head_dim
    channels = {"x": width, **dict.fromkeys("BC", spec.groups * spec.state_size)}
    module = match["stem"] + match["module"]
    if match["module"] == "in_proj":
        return _cut(entry, {"z": width, **channels, "dt": spec.heads}, 1, f"{module}_{{}}.{match['tensor']}")
    if match["tensor"] == "bias":
        return _cut(entry, channels, 1, f"{module}.{{}}.bias")
    return _taps(entry, channels, spec.conv_kernel_size, module)


def _taps(entry: AnyEntry, channels: dict[str, int], size: int, module: str) -> dict[str, AnyEntry] | None:
    """Split a convolution's weights [channels, 1, size] into a vector for each tap of each part."""
    if not isinstance(entry, Entry) or entry.shape[1:] != (1, size):
        return None
    by_tap = entry.reshaped((entry.shape[0], size)).transposed()
    taps: dict[str, AnyEntry] = {}
    for tap in range(size):
        taps |= _cut(by_tap.item(tap), channels, 1, f"{module}.{{}}.{tap}") or {}
    return taps or None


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
