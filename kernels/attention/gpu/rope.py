"""QK-norm, RoPE and the KV cache write, fused in one kernel.

qkv is [tokens, (heads + 2 * kv_heads) * head_dim]. A row of a tile is one head of one token, held as three
pieces: the two halves that rotate into each other (NeoX style), and the rest. Queries are written back in
place, and keys and values go to [page, kv_head, offset, :]. In a small decode step, the attention kernels
call `rotate_heads` themselves.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import Cache, cache_of, layer_of
from tp_engine.kernels.ops import Attention
from tp_engine.kernels.runtime.gpu.conversions import narrow, writable
from tp_engine.kernels.runtime.gpu.host import cdiv, constant
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target

TILE_PAIRS = 1024  # Pairs of elements in one program's tile.
ROPE_TABLES = ["positions", "slots"]  # As with `BATCH_TABLES`, no kernel is specialized on their alignment.


class Rotation(NamedTuple):
    """The inputs of one layer's RoPE and KV write in one step, as `Ops.rope_and_store` describes them."""

    qkv: Tensor
    cos_sin: Tensor
    positions: Tensor  # [tokens] rows of `cos_sin`
    slots: Tensor


class HeadNorms(NamedTuple):
    """The RMSNorms that a layer applies to each query, key and value head before RoPE."""

    q_weight: tl.tensor  # [head_dim], or None
    k_weight: tl.tensor
    eps: tl.tensor
    NORMALIZES_VALUES: tl.constexpr  # Whether the values are normalized too, with no weight.


class Rope(NamedTuple):
    """The kernel arguments of a `Rotation`, except `ROPE_TABLES`, on which no kernel may be specialized."""

    qkv: Rows
    cos_sin: tl.tensor
    norms: HeadNorms
    cache: Cache
    WRITES_CACHE: tl.constexpr  # If not, qkv holds only queries.
    HALF: tl.constexpr  # rotary_dim / 2


@triton.jit(do_not_specialize=[*ROPE_TABLES, "tokens"])
def rope_kernel(
    rope: Rope,
    positions: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Run `rotate_heads` on ROWS consecutive (token, head) pairs of qkv."""
    wait_for_previous_kernel()
    ALL_HEADS: tl.constexpr = LAYER.heads + 2 * LAYER.kv_heads if rope.WRITES_CACHE else LAYER.heads
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token = row // ALL_HEADS
    rotate_heads(rope, positions, slots, rope.qkv, token, row % ALL_HEADS, token < tokens, LAYER)


@triton.jit
def rotate_heads(  # noqa: PLR0915
    rope: Rope,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: Rows,  # Receives the rotated queries.
    token: tl.tensor,  # [rows, 1]
    head: tl.tensor,  # [rows, 1] an index among all of qkv's heads: queries, then keys, then values
    mask: tl.tensor,  # [rows, 1]
    LAYER: tl.constexpr,
    QUERIES_ONLY: tl.constexpr = False,
) -> None:
    """Normalize and rotate some heads of qkv, store the queries, and write keys and values to the cache.

    Values are not rotated. A padding token, whose slot is -1, writes nothing to the cache.
    """
    HALF: tl.constexpr = rope.HALF
    PAIRS: tl.constexpr = min((HALF + 3) // 4 * 4, LAYER.head_dim // 2)
    is_query = head < LAYER.heads
    is_value = head >= LAYER.heads + LAYER.kv_heads

    pair = tl.arange(0, LAYER.padded_dim // 2)[None, :]
    first_dim, second_dim = _dims_of_pairs(pair, HALF, PAIRS)
    tail = tl.arange(0, LAYER.padded_dim)[None, :] + 2 * PAIRS
    in_pairs = mask & (pair < PAIRS)
    in_tail = mask & (tail < LAYER.head_dim)
    source = rope.qkv.base + token.to(tl.int64) * rope.qkv.stride + head * LAYER.head_dim
    first = tl.load(source + first_dim, in_pairs, other=0.0).to(tl.float32)
    second = tl.load(source + second_dim, in_pairs, other=0.0).to(tl.float32)
    rest = tl.load(source + tail, in_tail, other=0.0).to(tl.float32)

    if rope.norms.q_weight is not None or rope.norms.k_weight is not None or rope.norms.NORMALIZES_VALUES:
        is_key = ~is_query & ~is_value
        squares = tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1)
        factor = _norm_factors(rope.norms, squares[:, None] / LAYER.head_dim, is_query, is_key)
        first *= factor * _norm_weights(rope.norms, first_dim, pair < PAIRS, is_query, is_key)
        second *= factor * _norm_weights(rope.norms, second_dim, pair < PAIRS, is_query, is_key)
        rest *= factor * _norm_weights(rope.norms, tail, tail < LAYER.head_dim, is_query, is_key)

    angles = rope.cos_sin + tl.load(positions + token, mask, other=0) * (2 * HALF) + pair
    rotates = mask & (pair < HALF) & ~is_value
    cos = tl.load(angles, rotates, other=1.0)
    sin = tl.load(angles + HALF, rotates, other=0.0)
    rotated_first = _with_kv_scales(first * cos - second * sin, rope.cache, head, first_dim, in_pairs, LAYER)
    rotated_second = _with_kv_scales(
        second * cos + first * sin, rope.cache, head, second_dim, in_pairs, LAYER
    )
    rest = _with_kv_scales(rest, rope.cache, head, tail, in_tail, LAYER)

    DTYPE: tl.constexpr = queries.base.dtype.element_ty
    query = queries.base + token.to(tl.int64) * queries.stride + head * LAYER.head_dim
    tl.store(query + first_dim, narrow(rotated_first, DTYPE), in_pairs & is_query)
    tl.store(query + second_dim, narrow(rotated_second, DTYPE), in_pairs & is_query)
    tl.store(query + tail, narrow(rest, DTYPE), in_tail & is_query)

    if rope.WRITES_CACHE and not QUERIES_ONLY:
        STORED: tl.constexpr = rope.cache.k.dtype.element_ty
        slot = tl.load(slots + token, mask, other=-1).to(tl.int64)
        is_cached = (slot >= 0) & ~is_query
        address = _address_in_cache(rope.cache, slot, head, is_value, LAYER)
        tl.store(address + first_dim, narrow(rotated_first, STORED), in_pairs & is_cached)
        tl.store(address + second_dim, narrow(rotated_second, STORED), in_pairs & is_cached)
        tl.store(address + tail, narrow(rest, STORED), in_tail & is_cached)


@triton.jit
def _dims_of_pairs(pair: tl.tensor, HALF: tl.constexpr, PAIRS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The indices within a head of each pair's two elements. Only the first HALF pairs rotate.

    The elements that do not rotate get vectorized loads only if they start at a multiple of 8. Any before
    that point are treated as further pairs, up to PAIRS, which are rotated by an angle of zero.
    """
    first = pair
    second = HALF + pair
    if PAIRS > HALF:
        first = tl.where(pair < HALF, first, HALF + pair)
        second = tl.where(pair < HALF, second, PAIRS + pair)
    return first, second


@triton.jit
def _address_in_cache(
    cache: Cache, slot: tl.tensor, head: tl.tensor, is_value: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    """The address in the cache of a key head or a value head, for the token in `slot`."""
    in_page = (_kv_head_of(head, LAYER) * LAYER.page_size + slot % LAYER.page_size) * LAYER.head_dim
    return tl.where(is_value, cache.v, cache.k) + slot // LAYER.page_size * LAYER.page_stride + in_page


@triton.jit
def _kv_head_of(head: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """The KV head that one of qkv's heads belongs to, whether it is a query, a key or a value."""
    return tl.where(head < LAYER.heads, head // LAYER.group, (head - LAYER.heads) % LAYER.kv_heads)


@triton.jit
def _with_kv_scales(
    x: tl.tensor, cache: Cache, head: tl.tensor, dim: tl.tensor, exists: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    """Divide keys and values by any KV scales, and multiply queries by the keys' scales to cancel them."""
    if cache.k_scales is not None:
        table = tl.where(head >= LAYER.heads + LAYER.kv_heads, cache.v_scales, cache.k_scales)
        scales = tl.load(table + _kv_head_of(head, LAYER) * LAYER.head_dim + dim, exists, other=1.0)
        x = tl.where(head < LAYER.heads, x * scales, x / scales)
    return x


@triton.jit
def _norm_factors(
    norms: HeadNorms, mean_squares: tl.tensor, is_query: tl.tensor, is_key: tl.tensor
) -> tl.tensor:
    """Each head's reciprocal RMS [rows, 1], or 1 for a head that has no norm."""
    factors = tl.rsqrt(mean_squares + norms.eps)
    if norms.q_weight is None:
        factors = tl.where(is_query, 1.0, factors)
    if norms.k_weight is None:
        factors = tl.where(is_key, 1.0, factors)
    if not norms.NORMALIZES_VALUES:
        factors = tl.where(is_query | is_key, factors, 1.0)
    return factors


@triton.jit
def _norm_weights(
    norms: HeadNorms, dim: tl.tensor, exists: tl.tensor, is_query: tl.tensor, is_key: tl.tensor
) -> tl.tensor:
    """Each head's RMSNorm weights [rows, dims], or 1 for a head that has none."""
    weights = tl.full([is_query.shape[0], dim.shape[1]], 1.0, tl.float32)
    if norms.q_weight is not None:
        weights = tl.where(is_query, tl.load(norms.q_weight + dim, exists, other=1.0), weights)
    if norms.k_weight is not None:
        weights = tl.where(is_key, tl.load(norms.k_weight + dim, exists, other=1.0), weights)
    return weights


def rope_and_store(target: Target, rotation: Rotation, attention: Attention) -> None:
    """Launch RoPE and the KV write as a kernel of their own."""
    # RoPE ignores these fields. Clearing them lets layers that differ only there share a compiled kernel.
    layer = layer_of(attention)._replace(scale=0.0, softcap=0.0, window=0, is_causal=True)
    tokens = rotation.qkv.shape[0]
    all_heads = layer.heads + 2 * layer.kv_heads if attention.writes_cache else layer.heads
    rows = 2 * TILE_PAIRS // layer.padded_dim
    rope_kernel[(cdiv(tokens * all_heads, rows),)](
        tokens=tokens,
        LAYER=layer,
        ROWS=rows,
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
        **rope_arguments(rotation, attention),
    )


def rope_arguments(rotation: Rotation | None, attention: Attention) -> dict[str, Any]:
    """The launch arguments that a kernel needs in order to call `rotate_heads`. All are None if unfused."""
    if rotation is None:
        return {"rope": None, "positions": None, "slots": None}
    norms = HeadNorms(
        q_weight=attention.q_norm,
        k_weight=attention.k_norm,
        eps=float(attention.norm_eps),
        NORMALIZES_VALUES=constant(attention.normalizes_values),
    )
    rope = Rope(
        qkv=rows_of(rotation.qkv),
        cos_sin=rotation.cos_sin,
        norms=norms,
        cache=cache_of(attention, writable),
        WRITES_CACHE=constant(attention.writes_cache),
        HALF=constant(rotation.cos_sin.shape[1] // 2),
    )
    return {"rope": rope, "positions": rotation.positions, "slots": rotation.slots}
