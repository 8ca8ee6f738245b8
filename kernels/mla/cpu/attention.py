"""Weight-absorbed MLA in Numba: W_UK is applied to the queries, and W_UV to the attention's result.

    absorbed[tokens, heads * kv_lora_rank] = each head's q_nope, times its W_UK
    absorbed = the mean of the latents, weighted by softmax(absorbed . latent + q_rope . k_rope)
    out[tokens, heads * value_dim] = each head's mean, times its W_UV

Prefill uses this form too. Decompressing the keys would be less work, but would round differently, and a
token's bits must not depend on whether it is decoded, recomputed or reused.

A task is one token and PANEL heads, which fill a tile's lanes. It walks the context in blocks that begin at
multiples of LATENT_BLOCK, and converts each block to float32 once, to serve as both keys and values. In
sparse attention it walks the token's list of selected positions in the same way.
"""

from torch import Tensor

from tp_engine.kernels.attention.cpu.attention import Tokens
from tp_engine.kernels.attention.cpu.rope import multiply_by_scales
from tp_engine.kernels.gemm.cpu.panels import PANEL
from tp_engine.kernels.mla.cpu.head_matmul import head_matmul
from tp_engine.kernels.mla.cpu.shared_kv import TaskScratch, attend_to_block, lay_out, start, write_means
from tp_engine.kernels.mla.cpu.store import Pages, pages_of, pages_pointer_type
from tp_engine.kernels.mla.cpu.workspace import LATENT_BLOCK, LATENT_TOKENS, absorbed_stride, shared_kv_stride
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Rows,
    ceil_div,
    is_given,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import load, store
from tp_engine.kernels.sizes import MLAShape


@subroutine
def _load_queries(
    work: TaskScratch, absorbed: Floats, queries: Floats, heads: int, shape: MLAShape, scale: float
) -> None:
    """Transpose the scaled queries so that each head has a SIMD lane."""
    for head in range(PANEL):
        own_absorbed = absorbed + head * shape.kv_lora_rank
        q_rope = queries + (head * (shape.qk_nope_head_dim + shape.qk_rope_head_dim) + shape.qk_nope_head_dim)
        for i in range(shape.kv_lora_rank):
            row_of(work.queries, i)[head] = own_absorbed[i] * scale if head < heads else 0
        for i in range(shape.qk_rope_head_dim):
            row_of(work.queries, shape.kv_lora_rank + i)[head] = q_rope[i] * scale if head < heads else 0


@subroutine
def _apply_cache_scales(absorbed: Floats, heads: int, shape: MLAShape, cache: Pages) -> None:
    """Multiply each head's row by the KV cache's scales for the latent, if there are any.

    Scaling the queries, and later the results, is cheaper than scaling every cached latent.
    """
    if is_given(cache.scales):
        for head in range(heads):
            multiply_by_scales(absorbed + head * shape.kv_lora_rank, cache.scales, shape.kv_lora_rank)


@subroutine
def _load_latent(cache: Pages, block_table: Ints, position: int, cached_dim: int, out: Floats) -> None:
    """Copy one position's latent and RoPE key from the paged cache to `out`, as float32."""
    index, in_page = divmod(position, cache.page_size)
    slot = cache.data + (block_table[index] * cache.page_stride + in_page * cached_dim)
    for i in range(0, cached_dim, LANES):
        store(out, i, load(slot, i))


@Kernel
def _attend_to_latents(
    task: int,
    scratch: Floats,
    *,
    queries: Rows,
    absorbed: Rows,
    batch: Tokens,
    shape: MLAShape,
    cache: Pages,
    selected: Ints,  # [tokens, top_k], or absent
    top_k: int,
    scratch_stride: int,
    scale: float,
) -> None:
    # Later tokens attend to the most positions, so they are scheduled first.
    tokens_after, panel = divmod(task, ceil_div(shape.heads, PANEL))
    token = batch.size - 1 - tokens_after
    sequence = batch.sequence_of[token]
    if sequence < 0:
        return
    first_head = panel * PANEL
    heads = min(PANEL, shape.heads - first_head)
    cached_dim = shape.kv_lora_rank + shape.qk_rope_head_dim
    own_absorbed = row_of(absorbed, token) + first_head * shape.kv_lora_rank
    own_queries = row_of(queries, token) + first_head * (shape.qk_nope_head_dim + shape.qk_rope_head_dim)
    work = lay_out(scratch, cached_dim, scratch_stride)
    _apply_cache_scales(own_absorbed, heads, shape, cache)
    start(work)
    _load_queries(work, own_absorbed, own_queries, heads, shape, scale)

    block_table = batch.pages + batch.page_starts[sequence]
    last = batch.positions[token]
    end = min(last + 1, top_k) if is_given(selected) else last + 1
    for first in range(0, end, LATENT_BLOCK):
        count = min(LATENT_BLOCK, end - first)
        for row in range(count):
            position = first + row
            if is_given(selected):
                position = min(max(selected[token * top_k + position], 0), last)
            _load_latent(cache, block_table, position, cached_dim, row_of(work.latents, row))
        attend_to_block(work, count, heads, cached_dim, shape.kv_lora_rank)
    write_means(work, heads, shape.kv_lora_rank, own_absorbed)
    _apply_cache_scales(own_absorbed, heads, shape, cache)


class MLARunner:
    """Builds the launches of `Ops.attend_to_latents`, using a buffer whose size `absorbed_floats` gives."""

    def __init__(self, absorbed: Tensor) -> None:
        self._absorbed = absorbed

    def launches(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> list[Launch]:
        """Return three launches for every LATENT_TOKENS tokens: W_UK's GEMM, attention, and W_UV's GEMM."""
        shape = attention.shape
        width = shape.heads * shape.kv_lora_rank
        selected = attention.selected
        launches = []
        for first in range(0, len(queries), LATENT_TOKENS):
            chunk = slice(first, first + LATENT_TOKENS)
            tokens = len(queries[chunk])
            absorbed = self._absorbed[: tokens * absorbed_stride(shape)].view(tokens, -1)[:, :width]
            attend = _attend_to_latents.reading(pages_pointer_type(attention))(
                tokens * ceil_div(shape.heads, PANEL),
                queries=rows(queries[chunk]),
                absorbed=rows(absorbed),
                batch=Tokens(
                    tokens, batch.positions[chunk], batch.sequence_of[chunk], batch.page_starts, batch.pages
                ),
                shape=shape,
                cache=pages_of(attention),
                selected=None if selected is None else selected[chunk],
                top_k=0 if selected is None else selected.shape[1],
                scratch_stride=shared_kv_stride(shape.cached_dim),
                scale=attention.scale,
            )
            launches += [
                head_matmul(queries[chunk], attention.key_weights, absorbed),
                attend,
                head_matmul(absorbed, attention.value_weights, out[chunk]),
            ]
        return launches
