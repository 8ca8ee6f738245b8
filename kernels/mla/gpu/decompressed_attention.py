"""Causal attention of the chosen prompts, over the keys and values that expand_latents.py has made.

queries is [tokens, heads * (qk_nope_head_dim + qk_rope_head_dim)] and out [tokens, heads * value_dim]. A
program takes a tile of one prompt's tokens, for one head.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.online_softmax import NO_PEAK
from tp_engine.kernels.mla.gpu.arguments import add_to_softmax, layer_of, load_rows, store_rows
from tp_engine.kernels.mla.gpu.choose_prompts import Prompts, owner_of
from tp_engine.kernels.mla.gpu.workspace import KEY_TILE
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import BLACKWELL, HOPPER, Target


class Tile(NamedTuple):
    """One program's share."""

    tokens: int
    span: int  # Positions in each step of its loop. It divides KEY_TILE.
    warps: int
    stages: int


def tile_for(target: Target, attention: MLA, dtype: torch.dtype) -> Tile:
    """These were chosen to fit the registers and the shared memory, and not by timing."""
    if dtype == torch.float32:
        return Tile(tokens=16, span=16, warps=8, stages=1)
    if max(attention.shape.qk_nope_head_dim, attention.shape.value_dim) > 128:
        return Tile(tokens=64, span=16, warps=8, stages=3)
    # The older matrix instructions need both operands in registers, which leaves room for fewer positions.
    span = 32 if target.generation in (HOPPER, BLACKWELL) else 16
    return Tile(tokens=128, span=span, warps=8, stages=3)


@triton.jit(do_not_specialize=["query_starts", "context_lens", "sequences", "first_head", "head_rows"])
def expanded_attention_kernel(
    queries: Rows,
    out: Rows,
    expanded: tl.tensor,
    prompts: Prompts,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    sequences: tl.tensor,
    first_head: tl.tensor,
    head_rows: tl.tensor,
    LAYER: tl.constexpr,
    KEY_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    KEY_DIM: tl.constexpr = LAYER.qk_nope_head_dim + LAYER.qk_rope_head_dim
    ROW: tl.constexpr = KEY_DIM + LAYER.value_dim
    # A prompt's last tiles are its longest, so they go first.
    tile = tl.load(prompts.query_tiles + sequences) - 1 - tl.program_id(0)
    if tile < 0:
        return
    sequence = owner_of(tile, prompts.query_tiles, sequences)
    head = first_head + tl.program_id(1)
    first_token = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - first_token
    cached = tl.load(context_lens + sequence) - query_len
    first_offset = (tile - tl.load(prompts.query_tiles + sequence)) * TILE.tokens
    offset = first_offset + tl.arange(0, TILE.tokens)  # Of the token within its sequence.
    live = offset < query_len
    token = (first_token + offset).to(tl.int64)
    own_queries = queries.base + token * queries.stride + head * KEY_DIM
    vectors = load_rows(own_queries, live, LAYER.qk_nope_head_dim, LAYER.padded_plain)
    rotary_vectors = load_rows(
        own_queries + LAYER.qk_nope_head_dim, live, LAYER.qk_rope_head_dim, LAYER.padded_rotary
    )

    first_row = tl.program_id(1).to(tl.int64) * head_rows + tl.load(prompts.key_tiles + sequence) * KEY_TILE
    context = expanded + first_row * ROW
    every_row = tl.full([TILE.span], True, tl.int1)
    first_masked = (cached + first_offset + 1) // TILE.span * TILE.span
    end = cached + tl.minimum(query_len, first_offset + TILE.tokens)
    peak = tl.full([TILE.tokens], NO_PEAK, tl.float32)
    total = tl.full([TILE.tokens], 0.0, tl.float32)
    result = tl.full([TILE.tokens, LAYER.padded_value], 0.0, tl.float32)
    # The loop is compiled twice: for the positions that every token sees, and with a mask for the rest.
    for MASKED in tl.static_range(2):
        for start in range(first_masked if MASKED else 0, end if MASKED else first_masked, TILE.span):
            position = start + tl.arange(0, TILE.span)
            rows = context + position * ROW
            keys = load_rows(rows, every_row, LAYER.qk_nope_head_dim, LAYER.padded_plain)
            rotary_keys = load_rows(
                rows + LAYER.qk_nope_head_dim, every_row, LAYER.qk_rope_head_dim, LAYER.padded_rotary
            )
            values = load_rows(rows + KEY_DIM, every_row, LAYER.value_dim, LAYER.padded_value)
            scores = tl.dot(vectors, tl.trans(keys), input_precision="ieee")
            scores = tl.dot(rotary_vectors, tl.trans(rotary_keys), scores, input_precision="ieee")
            if MASKED:
                scores = tl.where(position[None, :] <= (cached + offset)[:, None], scores, -float("inf"))
            peak, total, result = add_to_softmax(scores, values, peak, total, result, LAYER.scale)

    own_out = out.base + token * out.stride + head * LAYER.value_dim
    store_rows(own_out, result / total[:, None], live, LAYER.value_dim)


def expanded_attention(
    target: Target,
    queries: Tensor,
    batch: Batch,
    attention: MLA,
    out: Tensor,
    *,
    expanded: Tensor,
    prompts: Prompts,
    first_head: int,
) -> None:
    tile = tile_for(target, attention, queries.dtype)
    heads, rows, _ = expanded.shape
    sequences = batch.context_lens.shape[0]
    expanded_attention_kernel[queries.shape[0] // tile.tokens + sequences, heads](
        queries=rows_of(queries),
        out=rows_of(out),
        expanded=expanded,
        prompts=prompts,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        sequences=sequences,
        first_head=first_head,
        head_rows=rows,
        LAYER=layer_of(attention),
        KEY_TILE=KEY_TILE,
        TILE=tile,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=255,
    )
