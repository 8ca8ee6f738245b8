"""DeepSeek V4's compressed attention in Triton: RoPE, the cache writes, the compressor and the attention.

The attention kernel reads each cached row once, as both key and value, for BLOCK_H heads of one token. A
small step uses split-KV (flash-decoding) over the entries, and a second kernel merges the splits. Their
bounds are computed on the device, so a CUDA graph can be replayed at any context length.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.online_softmax import INITIAL_MAX, LOG2_E, split_range
from tp_engine.kernels.compressed_attention.interface import (
    CompressedAttention,
    Compressor,
    HeadRotation,
    PagedRows,
)
from tp_engine.kernels.mla.gpu.common import load_rows, online_softmax_step, store_rows
from tp_engine.kernels.runtime.gpu.conversions import narrow
from tp_engine.kernels.runtime.gpu.host import cdiv, constant, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.workspace import KV_SPLITS

BLOCK_H = tl.constexpr(16)
POOLED_TOKENS = 8  # The compressor reads at most this many tokens at a time.
STORED_COLUMNS = 1024
COLUMNS_PER_WARP = 256  # In 16 bits, that is one load of 16 bytes for each thread.


class Cache(NamedTuple):
    """A `PagedRows`, as a kernel's argument."""

    base: tl.tensor
    page_starts: tl.tensor
    pages: tl.tensor
    PAGE_STRIDE: tl.constexpr
    PAGE_SIZE: tl.constexpr
    RATIO: tl.constexpr
    WIDTH: tl.constexpr


class Rotation(NamedTuple):
    """A `HeadRotation`, as a kernel's argument."""

    cos_sin: tl.tensor
    norm: tl.tensor
    HEAD_DIM: tl.constexpr
    PADDED_DIM: tl.constexpr
    ROTARY_DIM: tl.constexpr
    NORM_EPS: tl.constexpr
    DIRECTION: tl.constexpr


def _cache_of(cache: PagedRows) -> Cache:
    sizes = cache.pages.stride(0), cache.page_size, cache.ratio, cache.pages.shape[2]
    return Cache(cache.pages, cache.batch.page_starts, cache.batch.pages, *map(constant, sizes))


def _rotation_of(rotation: HeadRotation) -> Rotation:
    return Rotation(
        cos_sin=rotation.cos_sin,
        norm=rotation.norm,
        HEAD_DIM=constant(rotation.head_dim),
        PADDED_DIM=constant(next_power_of_2(rotation.head_dim)),
        ROTARY_DIM=constant(rotation.cos_sin.shape[1]),
        NORM_EPS=constant(float(rotation.norm_eps)),
        DIRECTION=constant(-1.0 if rotation.is_inverse else 1.0),
    )


@triton.jit
def _rows_of_groups(cache: Cache, sequence: tl.tensor, group: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Return the address of each group's row, for one sequence."""
    last_token = (group + 1) * cache.RATIO - 1
    block_table = cache.pages + tl.load(cache.page_starts + sequence)
    page = tl.load(block_table + last_token // cache.PAGE_SIZE, live, other=0).to(tl.int64)
    return cache.base + page * cache.PAGE_STRIDE + last_token % cache.PAGE_SIZE // cache.RATIO * cache.WIDTH


@triton.jit
def _write_row(cache: Cache, slot: tl.tensor, column: tl.tensor, values: tl.tensor) -> None:
    page = (slot // cache.PAGE_SIZE).to(tl.int64)
    row = cache.base + page * cache.PAGE_STRIDE + slot % cache.PAGE_SIZE // cache.RATIO * cache.WIDTH
    tl.store(row + column, narrow(values, cache.base.dtype.element_ty), column < cache.WIDTH)


@triton.jit
def _rotated(head: tl.tensor, position: tl.tensor, rotation: Rotation) -> tl.tensor:
    """Apply any norm, and then RoPE, to one float32 head [PADDED_DIM] that is zero past its width."""
    if rotation.NORM_EPS > 0:
        head *= tl.rsqrt(tl.sum(head * head) / rotation.HEAD_DIM + rotation.NORM_EPS)
    if rotation.norm is not None:
        column = tl.arange(0, rotation.PADDED_DIM)
        head *= tl.load(rotation.norm + column, column < rotation.HEAD_DIM, other=0.0)
    even, odd = tl.split(tl.reshape(head, [rotation.PADDED_DIM // 2, 2]))
    pair = tl.arange(0, rotation.PADDED_DIM // 2) - (rotation.HEAD_DIM - rotation.ROTARY_DIM) // 2
    turns = (pair >= 0) & (pair < rotation.ROTARY_DIM // 2)
    angles = rotation.cos_sin + position.to(tl.int64) * rotation.ROTARY_DIM + pair
    cos = tl.load(angles, turns, other=1.0)
    sin = tl.load(angles + rotation.ROTARY_DIM // 2, turns, other=0.0) * rotation.DIRECTION
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), [rotation.PADDED_DIM])


@triton.jit(do_not_specialize=["positions"])
def rotate_heads_kernel(x: Rows, positions: tl.tensor, rotation: Rotation, out: Rows) -> None:
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    dim = tl.arange(0, rotation.PADDED_DIM)
    in_head = dim < rotation.HEAD_DIM
    column = tl.program_id(1) * rotation.HEAD_DIM + dim
    head = tl.load(x.base + token * x.stride + column, in_head, other=0.0).to(tl.float32)
    tl.store(
        out.base + token * out.stride + column, _rotated(head, tl.load(positions + token), rotation), in_head
    )


def rotate_heads(target: Target, x: Tensor, positions: Tensor, rotation: HeadRotation, out: Tensor) -> None:
    """Run `Ops.rotate_heads`, with one warp for each head of each token."""
    rotate_heads_kernel[x.shape[0], x.shape[1] // rotation.head_dim](
        x=rows_of(x),
        positions=positions,
        rotation=_rotation_of(rotation),
        out=rows_of(out),
        num_warps=1,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["slots"])
def store_rows_kernel(x: Rows, slots: tl.tensor, cache: Cache, BLOCK: tl.constexpr) -> None:
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    if slot >= 0:
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x.base + token * x.stride + column, column < cache.WIDTH, other=0.0)
        _write_row(cache, slot, column, values.to(tl.float32))


def store_in_cache(target: Target, x: Tensor, cache: PagedRows) -> None:
    """Run `Ops.store_rows`."""
    block = min(STORED_COLUMNS, next_power_of_2(x.shape[1]))
    store_rows_kernel[x.shape[0], cdiv(x.shape[1], block)](
        x=rows_of(x),
        slots=cache.batch.slots,
        cache=_cache_of(cache),
        BLOCK=block,
        num_warps=cdiv(block, COLUMNS_PER_WARP),
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["positions", "sequence_of", "slots"])
def compress_kernel(
    inputs: Cache,
    entries: Cache,
    positions: tl.tensor,
    sequence_of: tl.tensor,
    slots: tl.tensor,
    position_bias: tl.tensor,
    rotation: Rotation,
    OVERLAPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Pool a group with an online softmax for each channel, if this token is the group's last."""
    wait_for_previous_kernel()
    GATES: tl.constexpr = inputs.WIDTH // 2
    token = tl.program_id(0)
    slot = tl.load(slots + token)
    end = tl.load(positions + token) + 1
    if (slot < 0) | (end % entries.RATIO != 0):
        return

    sequence = tl.load(sequence_of + token)
    first = end - entries.RATIO
    running_max = tl.full([rotation.PADDED_DIM], INITIAL_MAX, tl.float32)
    denominator = tl.full([rotation.PADDED_DIM], 0.0, tl.float32)
    pooled = tl.full([rotation.PADDED_DIM], 0.0, tl.float32)
    for start in range(tl.maximum(first - OVERLAPS * entries.RATIO, 0), end, BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        live = position < end
        # Triton 3.8 sees that this product keeps the rows aligned, but not that a `tl.where` would.
        half = (position >= first).to(tl.int32) * (OVERLAPS * rotation.HEAD_DIM)
        own_values = _rows_of_groups(inputs, sequence, position, live) + half
        own_bias = position_bias + position % entries.RATIO * GATES + half
        values = load_rows(own_values, live, rotation.HEAD_DIM, rotation.PADDED_DIM).to(tl.float32)
        gates = load_rows(own_values + GATES, live, rotation.HEAD_DIM, rotation.PADDED_DIM).to(tl.float32)
        gates += load_rows(own_bias, live, rotation.HEAD_DIM, rotation.PADDED_DIM)
        gates = tl.where(live[:, None], gates, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(gates, 0))
        weights = tl.exp(gates - new_max[None, :])
        decay = tl.exp(running_max - new_max)
        running_max = new_max
        denominator = denominator * decay + tl.sum(weights, 0)
        pooled = pooled * decay + tl.sum(weights * values, 0)
    entry = _rotated(pooled / denominator, first, rotation)
    _write_row(entries, slot, tl.arange(0, rotation.PADDED_DIM), entry)


def compress(target: Target, inputs: PagedRows, compressor: Compressor, entries: PagedRows) -> None:
    """Run `Ops.compress`."""
    batch = entries.batch
    compress_kernel[(batch.slots.shape[0],)](
        inputs=_cache_of(inputs),
        entries=_cache_of(entries),
        positions=batch.positions,
        sequence_of=batch.sequence_of,
        slots=batch.slots,
        position_bias=compressor.position_bias,
        rotation=_rotation_of(compressor.rotation),
        OVERLAPS=int(compressor.overlaps),
        BLOCK_N=POOLED_TOKENS,
        num_warps=8,
        maxnreg=255,
        launch_pdl=target.uses_pdl,
    )


class Layer(NamedTuple):
    """The compile-time constants of the attention."""

    heads: int
    head_dim: int
    padded_dim: int
    window: int
    top_k: int
    scale: float


@triton.jit
def _attend_to_range(
    queries: tl.tensor,
    state: tl.tuple,  # The online softmax's max, denominator and accumulator.
    cache: Cache,
    sequence: tl.tensor,
    chosen: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add the groups [low, high) to an online softmax, or those that this part of `chosen` numbers."""
    running_max, denominator, acc = state
    for start in range(low, high, BLOCK_N):
        group = start + tl.arange(0, BLOCK_N)
        live = group < high
        if chosen is not None:
            group = tl.load(chosen + group, live, other=0)
        rows = load_rows(
            _rows_of_groups(cache, sequence, group, live), live, LAYER.head_dim, LAYER.padded_dim
        )
        rows = rows.to(queries.dtype)
        scores = tl.where(
            live[None, :], tl.dot(queries, tl.trans(rows), input_precision="ieee"), -float("inf")
        )
        running_max, denominator, acc = online_softmax_step(
            scores, rows, running_max, denominator, acc, LAYER.scale
        )
    return running_max, denominator, acc


@triton.jit(do_not_specialize=["positions", "sequence_of", "sinks", "chosen", "lse"])
def attend_to_entries_kernel(
    queries: Rows,
    positions: tl.tensor,
    sequence_of: tl.tensor,
    sinks: tl.tensor,
    recent: Cache,
    entries: Cache,
    chosen: tl.tensor,
    partials: tl.tensor,  # [tokens, heads, splits, head_dim] float32
    lse: tl.tensor,  # [tokens, heads, splits]: each split's LSE, in base 2
    out: Rows,
    LAYER: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attend for BLOCK_H heads of one token, over one split of its window and one split of its entries."""
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    is_head = head < LAYER.heads
    own_queries = queries.base + token * queries.stride + head * LAYER.head_dim
    vectors = load_rows(own_queries, is_head, LAYER.head_dim, LAYER.padded_dim)
    sequence = tl.load(sequence_of + token)
    end = tl.where(sequence >= 0, tl.load(positions + token) + 1, 0)  # Padding sees only the sink.
    sequence = tl.maximum(sequence, 0)

    # The first split begins with the sink, whose weight relative to itself is 1.
    sink = tl.maximum(tl.load(sinks + head, is_head, other=0.0) * LOG2_E, INITIAL_MAX)
    state = (
        tl.where(split == 0, sink, INITIAL_MAX),
        tl.where(split == 0, tl.full([BLOCK_H], 1.0, tl.float32), 0.0),
        tl.full([BLOCK_H, LAYER.padded_dim], 0.0, tl.float32),
    )
    # The last splits get the fewest entries, so the window is dealt out from that end.
    low, high = split_range(tl.maximum(end - LAYER.window, 0), end, splits - 1 - split, splits, BLOCK_N)
    state = _attend_to_range(vectors, state, recent, sequence, None, low, high, LAYER, BLOCK_N)
    if entries is not None:
        visible = end // entries.RATIO
        if chosen is not None:
            visible = tl.minimum(visible, LAYER.top_k)
            chosen += token * LAYER.top_k
        low, high = split_range(0, visible, split, splits, BLOCK_N)
        state = _attend_to_range(vectors, state, entries, sequence, chosen, low, high, LAYER, BLOCK_N)

    running_max, denominator, acc = state
    divisor = tl.where(denominator == 0, 1.0, denominator)
    acc /= divisor[:, None]
    if splits == 1:
        store_rows(out.base + token * out.stride + head * LAYER.head_dim, acc, is_head, LAYER.head_dim)
    else:
        partial_index = (token * LAYER.heads + head) * splits + split
        store_rows(partials + partial_index * LAYER.head_dim, acc, is_head, LAYER.head_dim)
        tl.store(lse + partial_index, running_max + tl.log2(divisor), is_head)


@triton.jit(do_not_specialize=["lse", "splits"])
def merge_entries_kernel(
    partials: tl.tensor,
    lse: tl.tensor,
    out: Rows,
    splits: tl.tensor,
    LAYER: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Merge the splits' partial results for one token and head, weighting each by its LSE."""
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    split = tl.arange(0, MAX_SPLITS)
    partial_index = (token * LAYER.heads + head) * splits + split
    split_lse = tl.load(lse + partial_index, split < splits, other=INITIAL_MAX)
    weights = tl.exp2(split_lse - tl.max(split_lse))
    parts = load_rows(
        partials + partial_index * LAYER.head_dim, split < splits, LAYER.head_dim, LAYER.padded_dim
    )
    dim = tl.arange(0, LAYER.padded_dim)
    mean = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out.base + token * out.stride + head * LAYER.head_dim + dim, mean, dim < LAYER.head_dim)


def attend_to_entries(
    target: Target,
    queries: Tensor,
    attention: CompressedAttention,
    *,
    recent: PagedRows,
    entries: PagedRows | None,
    chosen: Tensor | None,
    out: Tensor,
    scratch: Tensor,
) -> None:
    """Run `Ops.attend_to_entries`. `scratch` holds the splits' results, and its size limits their number."""
    head_dim = recent.pages.shape[2]
    layer = Layer(
        heads=len(attention.sinks),
        head_dim=head_dim,
        padded_dim=max(16, next_power_of_2(head_dim)),
        window=attention.window,
        top_k=0 if chosen is None else chosen.shape[1],
        scale=float(attention.scale),
    )
    tokens = queries.shape[0]
    head_tiles = cdiv(layer.heads, BLOCK_H.value)
    partials = scratch.view(torch.float32)
    splits_that_fit = len(partials) // (tokens * layer.heads * (head_dim + 1))
    splits = target.splits(tokens * head_tiles, most=min(KV_SPLITS, splits_that_fit))
    lse = partials[tokens * layer.heads * splits * head_dim if splits > 1 else 0 :]
    has_float32 = torch.float32 in (queries.dtype, recent.pages.dtype)
    attend_to_entries_kernel[tokens, head_tiles, splits](
        queries=rows_of(queries),
        positions=recent.batch.positions,
        sequence_of=recent.batch.sequence_of,
        sinks=attention.sinks,
        recent=_cache_of(recent),
        entries=None if entries is None else _cache_of(entries),
        chosen=chosen,
        partials=partials,
        lse=lse,
        out=rows_of(out),
        LAYER=layer,
        BLOCK_N=16 if has_float32 else 32,
        num_warps=8,
        num_stages=1 if has_float32 else 2,
        maxnreg=255,
        launch_pdl=target.uses_pdl,
    )
    if splits > 1:
        merge_entries_kernel[tokens, layer.heads](
            partials=partials,
            lse=lse,
            out=rows_of(out),
            splits=splits,
            LAYER=layer,
            MAX_SPLITS=KV_SPLITS,
            num_warps=8,
            launch_pdl=target.uses_pdl,
        )
