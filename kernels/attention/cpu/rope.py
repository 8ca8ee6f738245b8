"""QK-norm, RoPE and the KV cache write on the CPU.

They work in place on qkv, which is [tokens, (heads + 2 * kv_heads) * head_dim].
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.attention.cpu.cache import Cache, cache_of, numbers_in_item
from tp_engine.kernels.attention.cpu.int16 import store_token
from tp_engine.kernels.gemm.cpu.dots import Dots
from tp_engine.kernels.norm.cpu import normalize
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Rows,
    ceil_div,
    is_given,
    recast,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import load_upto, scatter, store_upto

# Bounds on the tokens in a task. Consecutive tokens' keys share cache lines, so small tasks would make
# threads write to the same lines (false sharing).
MIN_TASK_TOKENS = 16
MAX_TASK_TOKENS = 128


class Step(NamedTuple):
    """The fields of a `Batch` that RoPE needs, and the size of a task."""

    tokens: int
    block: int  # Tokens in a task.
    positions: Ints
    slots: Ints


class Heads(NamedTuple):
    """The heads in a row of qkv, and the RMSNorms that they get before RoPE."""

    queries: int
    keys: int  # There are as many value heads. It is 0 in a layer that writes no cache.
    rotated_pairs: int  # rotary_dim / 2
    q_norm: Floats
    k_norm: Floats
    v_norm: Floats  # Always absent: the values' norm has no weight.
    normalizes_values: bool
    eps: float


class Scales(NamedTuple):
    """A layer's KV scales, each [kv_heads, head_dim]. Both are absent if its cache has none."""

    keys: Floats
    values: Floats


@subroutine
def multiply_by_scales(x: Floats, scales: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store_upto(x, i, count, load_upto(x, i, count) * load_upto(scales, i, count))


@subroutine
def divide_by_scales(x: Floats, scales: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store_upto(x, i, count, load_upto(x, i, count) / load_upto(scales, i, count))


@subroutine
def _rotate(head: Floats, cos_sin: Floats, pairs: int) -> None:
    """Apply NeoX-style RoPE to one head in place: element i pairs with element i + pairs."""
    for i in range(0, pairs, LANES):
        cos = load_upto(cos_sin, i, pairs)
        sin = load_upto(cos_sin + pairs, i, pairs)
        low = load_upto(head, i, pairs)
        high = load_upto(head + pairs, i, pairs)
        store_upto(head, i, pairs, low * cos - high * sin)
        store_upto(head + pairs, i, pairs, high * cos + low * sin)


@Kernel
def _rope_and_store(
    task: int,
    scratch: Floats,
    *,
    qkv: Rows,
    cos_sin: Rows,
    step: Step,
    heads: Heads,
    cache: Cache,
    scales: Scales,
) -> None:
    """Process one block of tokens. A padding token, whose slot is -1, writes nothing to the cache."""
    head_dim = cache.head_dim
    page_size = cache.page_size
    group = heads.queries // cache.kv_heads
    for token in range(task * step.block, min((task + 1) * step.block, step.tokens)):
        row = row_of(qkv, token)
        for head in range(heads.queries + heads.keys):
            x = row + head * head_dim
            weight = heads.q_norm if head < heads.queries else heads.k_norm
            if is_given(weight):
                normalize(x, weight, x, head_dim, heads.eps)
            _rotate(x, row_of(cos_sin, step.positions[token]), heads.rotated_pairs)
            if head < heads.queries and is_given(scales.keys):
                multiply_by_scales(x, scales.keys + head // group * head_dim, head_dim)
        if step.slots[token] < 0:
            continue
        page, in_page = divmod(np.int64(step.slots[token]), page_size)
        for head in range(heads.keys):
            key = row + (heads.queries + head) * head_dim
            value = key + heads.keys * head_dim
            if heads.normalizes_values:
                normalize(value, heads.v_norm, value, head_dim, heads.eps)
            if is_given(scales.keys):
                divide_by_scales(key, scales.keys + head * head_dim, head_dim)
                divide_by_scales(value, scales.values + head * head_dim, head_dim)
            head_start = page * cache.page_stride + head * page_size * head_dim // numbers_in_item(cache.keys)
            if numbers_in_item(cache.keys) == 2:
                keys = recast(cache.keys + head_start, np.float32)
                values = recast(cache.values + head_start, np.float32)
                store_token(key, value, keys, values, (in_page, page_size, head_dim), scratch)
                continue
            key_column = cache.keys + (head_start + in_page)
            value_row = cache.values + (head_start + in_page * head_dim)
            for i in range(0, head_dim, LANES):
                scatter(key_column + i * page_size, page_size, head_dim - i, load_upto(key, i, head_dim))
                store_upto(value_row, i, head_dim, load_upto(value, i, head_dim))


def rope_and_store(
    qkv: Tensor, cos_sin: Tensor, batch: Batch, attention: Attention, threads: int, dots: Dots
) -> Launch:
    """Build the launch of `Ops.rope_and_store`."""
    tokens = len(qkv)
    block = min(MAX_TASK_TOKENS, max(MIN_TASK_TOKENS, ceil_div(tokens, threads)))
    cache, items = cache_of(attention, dots)
    heads = Heads(
        queries=attention.heads,
        keys=cache.kv_heads if attention.writes_cache else 0,
        rotated_pairs=cos_sin.shape[1] // 2,
        q_norm=attention.q_norm,
        k_norm=attention.k_norm,
        v_norm=None,
        normalizes_values=attention.normalizes_values,
        eps=attention.norm_eps,
    )
    return _rope_and_store.reading(items)(
        ceil_div(tokens, block),
        qkv=rows(qkv),
        cos_sin=rows(cos_sin),
        step=Step(tokens, block, batch.positions, batch.slots),
        heads=heads,
        cache=cache,
        scales=Scales(attention.key_scales, attention.value_scales),
    )
