"""The lightning indexer in Triton: the write of its keys, their scores, and the top-k of those.

A scoring program holds one token's queries, and multiplies them by its share of the token's keys. A second
kernel finds each token's k-th best score by radix select, and then writes the entries that reach it. Both
read the context's length on the device, so a CUDA graph can be replayed at any length.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.online_softmax import split_range
from tp_engine.kernels.indexer.workspace import gpu_scores_shape
from tp_engine.kernels.mla.gpu.common import load_rows
from tp_engine.kernels.ops import Batch, IndexKeys, IndexKeyWriter
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.sizes import Extents

HEADS_AT_ONCE = tl.constexpr(16)
MIN_SPLIT_KEYS = 512  # A scoring program gets at least this many keys of the longest context.
MIN_SPLITS = 8  # However many tokens there are, so that one long context does not hold up the launch.
SCAN_KEYS = tl.constexpr(4096)  # The selection reads this many scores at a time.
# Each pass of the radix select settles this many bits. A histogram is cheapest with one bucket for each
# thread of a warp.
RADIX_BITS = tl.constexpr(5)
BUCKETS = tl.constexpr(32)


class IndexerConstants(NamedTuple):
    """The compile-time constants of an indexer. A padded size is a power of two that `tl.dot` accepts."""

    heads: int
    head_dim: int
    padded_heads: int
    padded_dim: int
    entries_in_page: int
    page_stride: int


def _constants_of(queries: Tensor, pages: Tensor) -> IndexerConstants:
    _, entries_in_page, head_dim = pages.shape
    heads = queries.shape[1] // head_dim
    padded = (max(16, next_power_of_2(size)) for size in (heads, head_dim))
    return IndexerConstants(heads, head_dim, next(padded), next(padded), entries_in_page, pages.stride(0))


@triton.jit(do_not_specialize=["positions", "slots"])
def index_key_store_kernel(
    queries: Rows,
    keys: Rows,
    cos_sin: tl.tensor,
    norm: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    LAYER: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    ROPE_INTERLEAVE: tl.constexpr,
) -> None:
    """Norm, rotate and store one token's key, and rotate its queries."""
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    key = keys.base + token * keys.stride
    in_page = slot % LAYER.entries_in_page * LAYER.head_dim
    target = cache + slot // LAYER.entries_in_page * LAYER.page_stride + in_page

    dim = tl.arange(0, LAYER.padded_dim)
    in_key = dim < LAYER.head_dim
    values = tl.load(key + dim, in_key, other=0.0).to(tl.float32)
    mean = tl.sum(values) / LAYER.head_dim
    centred = tl.where(in_key, values - mean, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred) / LAYER.head_dim + eps)
    is_plain = in_key & (dim >= 2 * PAIRS)
    tl.store(target + dim, _normed(key, norm, norm_bias, dim, is_plain, mean, factor), is_plain)

    pair = tl.arange(0, PADDED_PAIRS)[None, :]
    in_pairs = pair < PAIRS
    low = 2 * pair if ROPE_INTERLEAVE else pair
    high = low + 1 if ROPE_INTERLEAVE else low + PAIRS
    angles = cos_sin + tl.load(positions + token) * (2 * PAIRS) + pair
    cos = tl.load(angles, in_pairs, other=0.0)
    sin = tl.load(angles + PAIRS, in_pairs, other=0.0)
    first = _normed(key, norm, norm_bias, low, in_pairs, mean, factor)
    second = _normed(key, norm, norm_bias, high, in_pairs, mean, factor)
    tl.store(target + low, first * cos - second * sin, in_pairs)
    tl.store(target + high, second * cos + first * sin, in_pairs)

    for first_head in range(0, LAYER.heads, HEADS_AT_ONCE):
        head = first_head + tl.arange(0, HEADS_AT_ONCE)[:, None]
        live = (head < LAYER.heads) & in_pairs
        query = queries.base + token * queries.stride + head * LAYER.head_dim
        query_first = tl.load(query + low, live, other=0.0).to(tl.float32)
        query_second = tl.load(query + high, live, other=0.0).to(tl.float32)
        tl.debug_barrier()  # Several threads may hold one element, and all must have read it.
        tl.store(query + low, query_first * cos - query_second * sin, live)
        tl.store(query + high, query_second * cos + query_first * sin, live)


@triton.jit
def _normed(
    key: tl.tensor,
    norm: tl.tensor,
    norm_bias: tl.tensor,
    dim: tl.tensor,
    live: tl.tensor,
    mean: tl.tensor,
    factor: tl.tensor,
) -> tl.tensor:
    """Return some elements of a key after its LayerNorm, in float32."""
    scaled = (tl.load(key + dim, live, other=0.0).to(tl.float32) - mean) * factor
    return scaled * tl.load(norm + dim, live, other=0.0) + tl.load(norm_bias + dim, live, other=0.0)


def store_index_keys(
    target: Target, queries: Tensor, keys: Tensor, cos_sin: Tensor, batch: Batch, writer: IndexKeyWriter
) -> None:
    """Launch `Ops.store_index_keys`."""
    pairs = cos_sin.shape[1] // 2
    index_key_store_kernel[(queries.shape[0],)](
        queries=rows_of(queries),
        keys=rows_of(keys),
        cos_sin=cos_sin,
        norm=writer.norm,
        norm_bias=writer.norm_bias,
        eps=float(writer.norm_eps),
        cache=writer.pages,
        positions=batch.positions,
        slots=batch.slots,
        LAYER=_constants_of(queries, writer.pages),
        PAIRS=pairs,
        PADDED_PAIRS=next_power_of_2(pairs),
        ROPE_INTERLEAVE=writer.rope_interleave,
        launch_pdl=target.uses_pdl,
    )


@triton.jit
def _visible(positions: tl.tensor, sequence_of: tl.tensor, TOKENS_PER_ENTRY: tl.constexpr) -> tl.tensor:
    """Return the number of entries that this program's token sees."""
    token = tl.program_id(0)
    return tl.where(
        tl.load(sequence_of + token) >= 0, (tl.load(positions + token) + 1) // TOKENS_PER_ENTRY, 0
    )


@triton.jit(do_not_specialize=["positions", "sequence_of", "page_starts", "pages", "top_k"])
def index_scores_kernel(
    queries: Rows,
    head_weights: Rows,
    scores: Rows,
    cache: tl.tensor,
    positions: tl.tensor,
    sequence_of: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    LAYER: tl.constexpr,
    TOKENS_PER_ENTRY: tl.constexpr,
    top_k: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """Score one split of one token's keys."""
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    visible = _visible(positions, sequence_of, TOKENS_PER_ENTRY)
    low, high = split_range(0, visible, tl.program_id(1), tl.num_programs(1), BLOCK_N)
    if (visible <= top_k) | (low >= high):  # With so few, it picks every entry whatever their scores.
        return

    head = tl.arange(0, LAYER.padded_heads)
    is_head = head < LAYER.heads
    query_rows = queries.base + token * queries.stride + head * LAYER.head_dim
    q = load_rows(query_rows, is_head, LAYER.head_dim, LAYER.padded_dim)
    weights = tl.load(head_weights.base + token * head_weights.stride + head, is_head, other=0.0)
    block_table = pages + tl.load(page_starts + tl.load(sequence_of + token))
    for start in range(low, high, BLOCK_N):
        entry = start + tl.arange(0, BLOCK_N)
        live = entry < high
        page = tl.load(block_table + entry // LAYER.entries_in_page, live, other=0).to(tl.int64)
        slots = cache + page * LAYER.page_stride + entry % LAYER.entries_in_page * LAYER.head_dim
        k = load_rows(slots, live, LAYER.head_dim, LAYER.padded_dim).to(q.dtype)
        products = tl.dot(k, tl.trans(q), input_precision="ieee")  # [BLOCK_N, heads]
        score = tl.sum(tl.maximum(products, 0.0) * weights.to(tl.float32)[None, :], 1)
        tl.store(scores.base + token * scores.stride + entry, score, live)


@triton.jit
def _load_ranks(row: tl.tensor, entry: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """Load scores as unsigned integers that order as the floats do. Those from `visible` on are garbage."""
    # Rows are padded, and a bound that is a multiple of 16 lets the loads be wide.
    bits = tl.load(row + entry, entry < tl.cdiv(visible, 16) * 16, other=0.0).to(tl.int32, bitcast=True)
    signed = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (signed ^ -0x80000000).to(tl.uint32, bitcast=True)


@triton.jit
def _find_cutoff(row: tl.tensor, visible: tl.tensor, top_k: tl.tensor) -> tuple[tl.tensor, ...]:
    """Narrow down the k-th best score, some bits at a time.

    Return (known, cutoff, ties). The picks are the entries whose rank & known is above the cutoff, and the
    first `ties` of those for which it equals the cutoff.
    """
    bucket = tl.arange(0, BUCKETS)
    known = tl.full([], 0, tl.uint32)
    cutoff = tl.full([], 0, tl.uint32)
    shift = tl.full([], 32, tl.int32)
    wanted = top_k
    candidates = visible
    while (shift > 0) & (candidates > wanted):
        shift = tl.maximum(shift - RADIX_BITS, 0)  # The last pass overlaps the one before it.
        counts = tl.zeros([BUCKETS], tl.int32)
        for start in range(0, visible, SCAN_KEYS):
            entry = start + tl.arange(0, SCAN_KEYS)
            ranks = _load_ranks(row, entry, visible)
            digits = ((ranks >> shift.to(tl.uint32)) & (BUCKETS - 1)).to(tl.int32)
            counts += tl.histogram(digits, BUCKETS, mask=(entry < visible) & (ranks & known == cutoff))
        digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= wanted, bucket, 0))
        wanted -= tl.sum(tl.where(bucket > digit, counts, 0))
        candidates = tl.sum(tl.where(bucket == digit, counts, 0))
        cutoff |= digit.to(tl.uint32) << shift.to(tl.uint32)
        known |= tl.full([], BUCKETS - 1, tl.uint32) << shift.to(tl.uint32)
    return known, cutoff, wanted


@triton.jit(do_not_specialize=["positions", "sequence_of", "top_k"])
def index_top_k_kernel(
    scores: Rows,
    out: Rows,
    positions: tl.tensor,
    sequence_of: tl.tensor,
    TOKENS_PER_ENTRY: tl.constexpr,
    top_k: tl.tensor,
) -> None:
    """Write the numbers of one token's best entries, in ascending order."""
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    selected = out.base + token * out.stride
    visible = _visible(positions, sequence_of, TOKENS_PER_ENTRY)
    if visible <= top_k:
        for start in range(0, top_k, SCAN_KEYS):
            place = start + tl.arange(0, SCAN_KEYS)
            tl.store(selected + place, tl.where(place < visible, place, -1), place < top_k)
        return

    row = scores.base + token * scores.stride
    known, cutoff, ties = _find_cutoff(row, visible, top_k)
    written = tl.full([], 0, tl.int32)
    for start in range(0, visible, SCAN_KEYS):
        entry = start + tl.arange(0, SCAN_KEYS)
        leading = _load_ranks(row, entry, visible) & known
        is_tie = ((entry < visible) & (leading == cutoff)).to(tl.int32)
        is_picked = (entry < visible) & (leading > cutoff) | (is_tie > 0) & (tl.cumsum(is_tie, 0) <= ties)
        tl.store(selected + written + tl.cumsum(is_picked.to(tl.int32), 0) - 1, entry, is_picked)
        ties -= tl.sum(is_tie)
        written += tl.sum(is_picked.to(tl.int32))


class KeySelector:
    """Launches `Ops.select_keys`, for as many tokens at a time as the scratch has rows of scores."""

    def __init__(self, target: Target, extents: Extents, scratch: Tensor) -> None:
        self.target = target
        self.scores = Scratch(scratch).take(gpu_scores_shape(extents), torch.float32)

    def select(
        self, queries: Tensor, head_weights: Tensor, batch: Batch, keys: IndexKeys, out: Tensor
    ) -> None:
        round_tokens, max_entries = self.scores.shape
        max_splits = cdiv(max_entries, MIN_SPLIT_KEYS)
        for first in range(0, queries.shape[0], round_tokens):
            chunk = slice(first, first + round_tokens)
            tokens = queries[chunk].shape[0]
            shared = {
                "scores": rows_of(self.scores),
                "positions": batch.positions[chunk],
                "sequence_of": batch.sequence_of[chunk],
                "TOKENS_PER_ENTRY": keys.tokens_per_entry,
                "top_k": out.shape[1],
                "launch_pdl": self.target.uses_pdl,
            }
            splits = max(self.target.splits(tokens, most=max_splits), min(MIN_SPLITS, max_splits))
            index_scores_kernel[tokens, splits](
                queries=rows_of(queries[chunk]),
                head_weights=rows_of(head_weights[chunk]),
                cache=keys.pages,
                page_starts=batch.page_starts,
                pages=batch.pages,
                LAYER=_constants_of(queries, keys.pages),
                BLOCK_N=32 if queries.dtype == torch.float32 else 64,
                num_warps=8 if queries.dtype == torch.float32 else 4,
                num_stages=1 if queries.dtype == torch.float32 else 3,
                **shared,
            )
            index_top_k_kernel[(tokens,)](out=rows_of(out[chunk]), num_warps=16, maxnreg=128, **shared)
