"""Undoes the changes that llama.cpp's converter makes to the tensors of Gated DeltaNet and Mamba-2."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from tp_engine.checkpoints.entry import AnyEntry, Entry, PackedEntry
from tp_engine.declarations.architecture import Architecture
from tp_engine.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from tp_engine.checkpoints.quantized.codecs import Block

FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
MODULES = {
    stored: f"linear_attn.{declared}"
    for stored, declared in {
        "attn_qkv": "in_proj_qkv",
        "attn_gate": "in_proj_z",
        "attn_qkv_gate": "in_proj_qkv_then_z",
        "ssm_in": "in_proj_qkvz",
        "ssm_beta": "in_proj_b",
        "ssm_alpha": "in_proj_a",
        "ssm_beta_alpha": "in_proj_b_then_a",
        "ssm_ba": "in_proj_ba",
        "ssm_conv1d": "conv1d",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
        "ssm_a": "A_log",
        "ssm_dt.bias": "dt_bias",
    }.items()
}
MAMBA_MODULES = {
    stored: f"mamba.{declared}"
    for stored, declared in {
        "ssm_in": "in_proj",
        "ssm_conv1d": "conv1d",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
        "ssm_a": "A_log",
        "ssm_d": "D",
        "ssm_dt.bias": "dt_bias",
    }.items()
}
MAMBA_VECTORS = (".mamba.A_log", ".mamba.D", ".mamba.norm.weight")  # GGUF stores these as matrices.
JOINED = re.compile(r"(?P<stem>.*\.in_proj_)(?P<top>qkv|b)_then_(?P<bottom>z|a)\.weight")
BY_VALUE_HEAD = re.compile(r".*\.linear_attn\.(in_proj_[vzba]\.weight|conv1d\.v\.\d+|A_log|dt_bias)")


def as_published(name: str, entry: AnyEntry, arch: Architecture) -> Iterator[tuple[str, AnyEntry]]:
    """Yield the Hugging Face tensors for a GGUF tensor. `with_grouped_heads` restores their head order."""
    if name.endswith(MAMBA_VECTORS) and isinstance(entry, PackedEntry):
        entry = _reshaped(entry, (entry.shape[0] * entry.shape[1],))
    if match := JOINED.fullmatch(name):
        net = arch.delta_nets[0]
        bottom_rows = net.value_heads * (net.value_dim if match["bottom"] == "z" else 1)
        yield f"{match['stem']}{match['top']}.weight", entry.rows(slice(-bottom_rows))
        yield f"{match['stem']}{match['bottom']}.weight", entry.rows(slice(-bottom_rows, None))
    elif name.endswith(".conv1d.weight") and isinstance(entry, PackedEntry):
        yield name, _reshaped(entry, (entry.shape[0], 1, entry.shape[1]))
    elif name.endswith(".A_log") and isinstance(entry, Entry):
        yield name, _recover_a_log(entry)
    else:
        yield name, entry


def with_grouped_heads(tensors: dict[str, AnyEntry], arch: Architecture) -> dict[str, AnyEntry]:
    """Reorder the value heads so that those of one key head are adjacent.

    Qwen3.5's GGUF files list the first value head of every key head, then the second of each, and so on.
    """
    net = arch.delta_nets[0]
    group = net.value_heads // net.key_heads
    if arch.family == "qwen3_next" or 1 in (group, net.key_heads):
        return tensors
    stored_heads = [head % group * net.key_heads + head // group for head in range(net.value_heads)]
    grouped = dict(tensors)
    for name, entry in tensors.items():
        if BY_VALUE_HEAD.fullmatch(name):
            size = entry.shape[0] // net.value_heads
            grouped[name] = entry.rows([head * size + row for head in stored_heads for row in range(size)])
        elif name.endswith(".linear_attn.out_proj.weight") and isinstance(entry, PackedEntry):
            grouped[name] = _with_columns_by_head(entry, stored_heads)
    return grouped


def _reshaped(entry: PackedEntry, shape: tuple[int, ...]) -> Entry:
    """Return an unquantized matrix as a tensor of another shape."""

    def load() -> "Tensor":
        (weights,) = entry.read(*map(range, entry.shape))
        return weights.reshape(shape)

    return Entry(entry.name, shape, entry.format.name, load)


def _recover_a_log(entry: Entry) -> Entry:
    """Recover A_log from the -exp(A_log) that the file stores."""

    def load() -> "Tensor":
        rates = -entry.load()
        if not (rates >= 0).all():
            raise InputError(f"{entry.name} must hold no number above 0. The file is damaged.")
        return rates.log()

    return replace(entry, load=load)


def _with_columns_by_head(entry: PackedEntry, stored_heads: list[int]) -> PackedEntry:
    """Reorder a matrix's columns by head, without requantizing it.

    A quantization block that spans several heads gives each of them a copy of its scales.
    """
    width = entry.shape[1]
    head_width = width // len(stored_heads)
    format = entry.format
    if format.block > head_width and format.block % head_width == 0 and head_width % format.group == 0:
        format = replace(format, block=head_width)
    if head_width % format.column_unit:
        raise InputError(f"{entry.name} has groups that span heads of {head_width}, which is not supported.")

    def read(rows: range, columns: range) -> "Block":
        from tp_engine.checkpoints.quantized.codecs import cut_columns

        planes = []
        for plane, stored in zip(format.planes, entry.read(rows, range(width)), strict=True):
            copies = plane.width(width) // stored.shape[1]
            by_head = stored.repeat_interleave(copies, dim=1).unflatten(1, (len(stored_heads), -1))
            planes.append(by_head[:, stored_heads].flatten(1))
        return cut_columns(tuple(planes), format, columns.start, columns.stop)

    return replace(entry, format=format, read=read)
