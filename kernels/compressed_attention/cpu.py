"""DeepSeek V4's compressed attention in Numba: RoPE, the cache writes, the compressor and the attention.

An attention task is one token and PANEL heads. It walks the window and then the entries, in blocks that
depend on the token's position alone, so its bits are the same in any batch.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.attention.cpu.softmax import LOWEST
from tp_engine.kernels.compressed_attention.interface import (
    CompressedAttention,
    Compressor,
    HeadRotation,
    PagedRows,
)
from tp_engine.kernels.gemm.cpu.panels import PANEL
from tp_engine.kernels.mla.cpu.shared_kv import attend_to_block, lay_out, start, write_means
from tp_engine.kernels.mla.cpu.workspace import LATENT_BLOCK, shared_kv_stride
from tp_engine.kernels.norm.cpu import normalize
from tp_engine.kernels.ops import format_of
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Numbers,
    Rows,
    Stored,
    ceil_div,
    is_given,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, fma, load, load_upto, maximum, splat, store, store_upto


class Cache(NamedTuple):
    """A `PagedRows`, in the form that a Numba kernel takes. NO_CACHE has no `data`."""

    data: Stored
    page_stride: int
    page_size: int
    ratio: int
    page_starts: Ints
    pages: Ints


NO_CACHE = Cache(None, 0, 1, 1, None, None)


class Rotation(NamedTuple):
    """A `HeadRotation`, in the form that a Numba kernel takes."""

    head_dim: int
    cos_sin: Floats
    rotary_dim: int
    norm: Floats
    norm_eps: float
    direction: float  # 1, or -1 for the inverse.


def _cache_of(cache: PagedRows) -> Cache:
    batch = cache.batch
    return Cache(
        cache.pages, cache.pages.stride(0), cache.page_size, cache.ratio, batch.page_starts, batch.pages
    )


def _pointer_type(cache: PagedRows) -> Any:
    return Numbers(format_of(cache.pages))


def _rotation_of(rotation: HeadRotation) -> Rotation:
    return Rotation(
        head_dim=rotation.head_dim,
        cos_sin=rotation.cos_sin,
        rotary_dim=rotation.cos_sin.shape[1],
        norm=rotation.norm,
        norm_eps=rotation.norm_eps,
        direction=-1.0 if rotation.is_inverse else 1.0,
    )


@subroutine
def _row_of_group(cache: Cache, sequence: int, group: int, width: int) -> Stored:
    index, in_page = divmod((group + 1) * cache.ratio - 1, cache.page_size)
    page = cache.pages[cache.page_starts[sequence] + index]
    return cache.data + (page * cache.page_stride + in_page // cache.ratio * width)


@subroutine
def _write_row(x: Floats, cache: Cache, slot: int, width: int) -> None:
    page, in_page = divmod(np.int64(slot), cache.page_size)
    row = cache.data + (page * cache.page_stride + in_page // cache.ratio * width)
    for i in range(0, width, LANES):
        store_upto(row, i, width, load_upto(x, i, width))


@subroutine
def _rotate_head(x: Floats, position: int, rotation: Rotation, out: Floats) -> None:
    width = rotation.head_dim
    if rotation.norm_eps:
        normalize(x, rotation.norm, out, width, rotation.norm_eps)
    else:
        for i in range(0, width, LANES):
            store_upto(out, i, width, load_upto(x, i, width))
    pairs = rotation.rotary_dim // 2
    cos_sin = rotation.cos_sin + position * rotation.rotary_dim
    rotary = out + (width - rotation.rotary_dim)
    for pair in range(pairs):
        cos = cos_sin[pair]
        sin = cos_sin[pairs + pair] * rotation.direction
        even = rotary[2 * pair]
        odd = rotary[2 * pair + 1]
        rotary[2 * pair] = even * cos - odd * sin
        rotary[2 * pair + 1] = odd * cos + even * sin


@Kernel
def _rotate_heads(
    token: int, _: Floats, x: Rows, width: int, positions: Ints, rotation: Rotation, out: Rows
) -> None:
    for column in range(0, width, rotation.head_dim):
        _rotate_head(
            row_of(x, token) + column, np.int64(positions[token]), rotation, row_of(out, token) + column
        )


def rotate_heads(x: Tensor, positions: Tensor, rotation: HeadRotation, out: Tensor) -> Launch:
    """Return the launch of `Ops.rotate_heads`."""
    return _rotate_heads(
        len(x),
        x=rows(x),
        width=x.shape[1],
        positions=positions,
        rotation=_rotation_of(rotation),
        out=rows(out),
    )


@Kernel
def _store_rows(token: int, _: Floats, x: Rows, width: int, slots: Ints, cache: Cache) -> None:
    if slots[token] >= 0:
        _write_row(row_of(x, token), cache, slots[token], width)


def store_rows(x: Tensor, cache: PagedRows) -> Launch:
    """Return the launch of `Ops.store_rows`."""
    kernel = _store_rows.reading(_pointer_type(cache))
    return kernel(len(x), x=rows(x), width=x.shape[1], slots=cache.batch.slots, cache=_cache_of(cache))


class Tokens(NamedTuple):
    """The fields of a `Batch` that say where each token is."""

    positions: Ints
    sequence_of: Ints


@Kernel
def _compress(
    token: int,
    scratch: Floats,
    *,
    inputs: Cache,
    entries: Cache,
    tokens: Tokens,
    slots: Ints,
    position_bias: Floats,
    overlaps: bool,
    rotation: Rotation,
) -> None:
    """Pool a group with an online softmax for each channel, if this token is the group's last."""
    ratio = entries.ratio
    end = int(tokens.positions[token]) + 1
    if slots[token] < 0 or end % ratio:
        return
    width = rotation.head_dim
    gates_width = 2 * width if overlaps else width
    padded = ceil_div(width, LANES) * LANES
    pooled = scratch
    running_max = scratch + padded
    denominators = scratch + 2 * padded
    for i in range(0, width, LANES):
        store(pooled, i, 0)
        store(running_max, i, LOWEST)
        store(denominators, i, 0)

    first = end - ratio
    for position in range(max(0, first - ratio) if overlaps else first, end):
        half = width if overlaps and position >= first else 0
        values = _row_of_group(inputs, tokens.sequence_of[token], position, 2 * gates_width) + half
        bias = position_bias + (position % ratio * gates_width + half)
        for i in range(0, width, LANES):
            gate = load(values + gates_width, i) + load_upto(bias, i, width)
            largest = maximum(gate, load(running_max, i))
            decay = exp(load(running_max, i) - largest)
            weight = exp(gate - largest)
            store(running_max, i, largest)
            store(denominators, i, fma(load(denominators, i), decay, weight))
            store(pooled, i, fma(load(pooled, i), decay, load(values, i) * weight))
    for i in range(0, width, LANES):
        store(pooled, i, load(pooled, i) / load(denominators, i))
    _rotate_head(pooled, first, rotation, pooled)
    _write_row(pooled, entries, slots[token], width)


def compress(inputs: PagedRows, compressor: Compressor, entries: PagedRows) -> Launch:
    """Return the launch of `Ops.compress`."""
    batch = entries.batch
    return _compress.reading(_pointer_type(entries))(
        len(batch.slots),
        inputs=_cache_of(inputs),
        entries=_cache_of(entries),
        tokens=Tokens(batch.positions, batch.sequence_of),
        slots=batch.slots,
        position_bias=compressor.position_bias,
        overlaps=compressor.overlaps,
        rotation=_rotation_of(compressor.rotation),
    )


class Layer(NamedTuple):
    """A `CompressedAttention` with its sizes, in the form that a Numba kernel takes."""

    heads: int
    head_dim: int
    window: int
    sinks: Floats
    scratch_stride: int
    scale: float


@Kernel
def _attend_to_entries(
    task: int,
    scratch: Floats,
    *,
    queries: Rows,
    tokens: Tokens,
    layer: Layer,
    recent: Cache,
    entries: Cache,
    chosen: Ints,
    top_k: int,
    out: Rows,
) -> None:
    token, panel = divmod(task, ceil_div(layer.heads, PANEL))
    first_head = panel * PANEL
    heads = min(PANEL, layer.heads - first_head)
    width = layer.head_dim
    own_out = row_of(out, token) + first_head * width
    sequence = tokens.sequence_of[token]
    if sequence < 0:
        for i in range(0, heads * width, LANES):
            store_upto(own_out, i, heads * width, splat(0))
        return

    work = lay_out(scratch, width, layer.scratch_stride)
    start(work)
    own_queries = row_of(queries, token) + first_head * width
    for head in range(PANEL):
        for i in range(width):
            row_of(work.queries, i)[head] = own_queries[head * width + i] * layer.scale if head < heads else 0
    for head in range(heads):  # The sink is the first term of the softmax.
        work.largest[head] = max(LOWEST, layer.sinks[first_head + head])
        work.denominators[head] = 1

    end = int(tokens.positions[token]) + 1
    in_window = min(end, layer.window)
    compressed = end // entries.ratio if is_given(entries.data) else 0
    total = in_window + (min(compressed, top_k) if is_given(chosen) else compressed)
    for first in range(0, total, LATENT_BLOCK):
        count = min(LATENT_BLOCK, total - first)
        for row in range(count):
            index = first + row - in_window
            if index < 0:
                source = _row_of_group(recent, sequence, end + index, width)
            else:
                group = np.int64(chosen[token * top_k + index]) if is_given(chosen) else index
                source = _row_of_group(entries, sequence, group, width)
            for i in range(0, width, LANES):
                store(row_of(work.latents, row), i, load(source, i))
        attend_to_block(work, count, heads, width, width)
    write_means(work, heads, width, own_out)


def attend_to_entries(
    queries: Tensor,
    attention: CompressedAttention,
    recent: PagedRows,
    entries: PagedRows | None,
    chosen: Tensor | None,
    out: Tensor,
) -> Launch:
    """Return the launch of `Ops.attend_to_entries`."""
    heads = len(attention.sinks)
    head_dim = recent.pages.shape[2]
    return _attend_to_entries.reading(_pointer_type(recent))(
        len(queries) * ceil_div(heads, PANEL),
        queries=rows(queries),
        tokens=Tokens(recent.batch.positions, recent.batch.sequence_of),
        layer=Layer(
            heads, head_dim, attention.window, attention.sinks, shared_kv_stride(head_dim), attention.scale
        ),
        recent=_cache_of(recent),
        entries=NO_CACHE if entries is None else _cache_of(entries),
        chosen=chosen,
        top_k=0 if chosen is None else chosen.shape[1],
        out=rows(out),
    )
