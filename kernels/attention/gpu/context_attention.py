"""Paged FlashAttention for prefill (context FMHA): the sequences with many tokens in the step.

queries and out are [tokens, heads * head_dim]. query_tiles.py cuts the queries into tiles, splits the long
contexts of short queries, and merges those splits.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, pass_arguments
from tp_engine.kernels.attention.gpu.online_softmax import Queries, attend_range, split_range
from tp_engine.kernels.attention.gpu.query_tiles import TilePlan, WorkList, item_at, merge_tiles
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import AttentionPass, Target

# The grid has a program for the last, partly filled tile of this many sequences. If there are more, a program
# takes several items. In a large batch most sequences decode, and each idle program would hold up an SM.
USUAL_SEQUENCES = 16


@triton.jit(do_not_specialize=["lses", "sinks", *BATCH_TABLES, "sequences"])
def context_attention_kernel(
    queries: Rows,
    out: Rows,
    partials: tl.tensor,
    lses: tl.tensor,
    cache: Cache,
    sinks: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    work: WorkList,
    sequences: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute attention for an item of the work list, or rarely several. The grid is (programs, kv_heads)."""
    wait_for_previous_kernel()
    GROUP: tl.constexpr = LAYER.group
    kv_head = tl.program_id(1)
    items = tl.load(work.starts + sequences)
    for turn in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        # A prompt's last tiles have the most KV to read, so they are scheduled first.
        item = item_at(items - 1 - turn, work.starts, work, sequences)
        first_token = tl.load(query_starts + item.sequence)
        query_len = tl.load(query_starts + item.sequence + 1) - first_token
        first_row = item.tile * BLOCK_M
        row = first_row + tl.arange(0, BLOCK_M)
        token = (first_token + row // GROUP)[:, None].to(tl.int64)
        head = kv_head * GROUP + row % GROUP
        dim = tl.arange(0, LAYER.padded_dim)[None, :]
        column = head[:, None] * LAYER.head_dim + dim
        is_query = row < query_len * GROUP
        mask = is_query[:, None] & (dim < LAYER.head_dim)
        vectors = tl.load(queries.base + token * queries.stride + column, mask, other=0.0)

        cached = tl.load(context_lens + item.sequence) - query_len
        first_position = cached + first_row // GROUP
        low = tl.maximum(first_position - LAYER.window + 1, 0) if LAYER.window > 0 else 0
        high = cached + query_len
        if LAYER.is_causal:
            high = tl.minimum(high, cached + (first_row + BLOCK_M - 1) // GROUP + 1)
        low, high = split_range(low, high, item.split, item.splits, BLOCK_N)
        result, lse = attend_range(
            queries=Queries(vectors, cached + row // GROUP, kv_head),
            cache=cache,
            block_table=pages + tl.load(page_starts + item.sequence),
            low=low,
            high=high,
            LAYER=LAYER,
            BLOCK_N=BLOCK_N,
            unmasked_end=None if LAYER.window > 0 else tl.minimum(first_position + 1, high),
            # Only the first split has the sinks, so that the merge counts them once.
            sinks=None if sinks is None else tl.where(item.split == 0, tl.load(sinks + head), -float("inf")),
        )
        if item.splits > 1:
            partial_index = (item.entry * LAYER.kv_heads + kv_head) * BLOCK_M + tl.arange(0, BLOCK_M)
            tl.store(partials + partial_index[:, None] * LAYER.head_dim + dim, result, mask)
            tl.store(lses + partial_index, lse, is_query)
        else:
            tl.store(out.base + token * out.stride + column, result, mask)


def context_attention(
    target: Target,
    queries: Tensor,
    batch: Batch,
    attention: Attention,
    out: Tensor,
    *,
    plan: TilePlan,
    work: WorkList,
) -> None:
    """Launch attention for the sequences in the work list, and then the merge of those that are split."""
    tile = target.attention_tile(AttentionPass.CONTEXT, plan.value_dim, queries.dtype, attention.keys.dtype)
    programs = plan.most_items - max(0, plan.sequences - USUAL_SEQUENCES)
    context_attention_kernel[programs, plan.kv_heads](
        queries=rows_of(queries),
        out=rows_of(out),
        partials=plan.scratch,
        lses=plan.lses,
        sinks=attention.sinks,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        work=work,
        sequences=plan.sequences,
        **pass_arguments(target, attention, tile),
    )
    merge_tiles(target, batch, plan, work, out)
