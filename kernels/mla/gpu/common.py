"""What MLA's Triton kernels share: a layer's constants, loads and stores, and the choice of form.

MLA has two forms, which both multiply by the key and value up-projections. The weight-absorbed form does so
for each query, and the decompressed form for each position of the context. In return, each (query, position)
pair costs the absorbed form several times as much. `choose_prompts` gives each sequence the form with the
fewer multiplications. It runs on the device, so a CUDA graph can be replayed with any mix of sequences.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tp_engine.kernels.attention.gpu.online_softmax import LOG2_E
from tp_engine.kernels.attention.gpu.splits import SCAN_SEQUENCES
from tp_engine.kernels.mla.gpu.workspace import KEY_TILE
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.target import Target

MAX_ALWAYS_ABSORBED = 16  # A sequence with at most this many tokens in the step is never decompressed.


class MLAConstants(NamedTuple):
    """The compile-time constants of an MLA layer. A padded size is a power of two that `tl.dot` accepts."""

    heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    value_dim: int
    padded_latent: int
    padded_nope: int
    padded_rope: int
    padded_value: int
    page_size: int
    page_stride: int
    scale: float


def constants_of(attention: MLA) -> MLAConstants:
    shape = attention.shape

    def padded(size: int) -> int:
        return max(16, next_power_of_2(size))

    return MLAConstants(
        **shape._asdict(),
        padded_latent=padded(shape.kv_lora_rank),
        padded_nope=padded(shape.qk_nope_head_dim),
        padded_rope=padded(shape.qk_rope_head_dim),
        padded_value=padded(shape.value_dim),
        page_size=attention.pages.shape[1],
        page_stride=attention.pages.stride(0),
        scale=float(attention.scale),
    )


@triton.jit
def cache_addresses(
    cache: tl.tensor, block_table: tl.tensor, position: tl.tensor, live: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    """Return the address of each position's latent in the KV cache. Its RoPE key follows it."""
    page = tl.load(block_table + position // LAYER.page_size, live, other=0).to(tl.int64)
    in_page = position % LAYER.page_size * (LAYER.kv_lora_rank + LAYER.qk_rope_head_dim)
    return cache + page * LAYER.page_stride + in_page


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """Load [rows, PADDED] from each row's address, with zeros past WIDTH and in rows that are not `live`."""
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + column, live[:, None] & (column < WIDTH), other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, values: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Store the first WIDTH columns of each `live` row at that row's address."""
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + column, values, live[:, None] & (column < WIDTH))


@triton.jit
def online_softmax_step(
    scores: tl.tensor,  # [rows, BLOCK_N], not yet scaled
    values: tl.tensor,  # [BLOCK_N, width]
    running_max: tl.tensor,  # [rows], in base 2
    denominator: tl.tensor,  # [rows]
    acc: tl.tensor,  # [rows, width], not yet divided by `denominator`
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add one block of positions to an online softmax. Return the new max, denominator and accumulator."""
    new_max = tl.maximum(running_max, tl.max(scores, 1) * (SCALE * LOG2_E))
    weights = tl.exp2(scores * (SCALE * LOG2_E) - new_max[:, None])
    decay = tl.exp2(running_max - new_max)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return new_max, denominator * decay + tl.sum(weights, 1), acc


class TileStarts(NamedTuple):
    """The index of each sequence's first key tile and first query tile in the decompressed form.

    Both are [sequences + 1] int32 prefix sums. A sequence that takes the absorbed form has no tiles.
    """

    key_tiles: tl.tensor
    query_tiles: tl.tensor


@triton.jit(do_not_specialize=["query_starts", "context_lens", "sequences", "max_key_tiles"])
def choose_prompts_kernel(
    prompts: TileStarts,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    sequences: tl.tensor,
    max_key_tiles: tl.tensor,
    LAYER: tl.constexpr,
    MAX_ALWAYS_ABSORBED: tl.constexpr,
    KEY_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    WEIGHTS: tl.constexpr = LAYER.kv_lora_rank * (LAYER.qk_nope_head_dim + LAYER.value_dim)
    SAVED_PER_PAIR: tl.constexpr = 2 * LAYER.kv_lora_rank - LAYER.qk_nope_head_dim - LAYER.value_dim
    tl.store(prompts.key_tiles, 0)
    tl.store(prompts.query_tiles, 0)
    wanted_before = 0
    keys_before = 0
    queries_before = 0
    for start in range(0, sequences, SCAN_SEQUENCES):
        sequence = start + tl.arange(0, SCAN_SEQUENCES)
        exists = sequence < sequences
        first_token = tl.load(query_starts + sequence, exists, other=0)
        query_len = tl.load(query_starts + sequence + 1, exists, other=0) - first_token
        context_len = tl.load(context_lens + sequence, exists, other=0)
        cached = (context_len - query_len).to(tl.float32)
        # Decompressing saves multiplications on each (query, position) pair. It spends them on the cached
        # positions, since both forms multiply this step's own tokens by the weights.
        pairs = query_len * (cached + query_len * 0.5)
        is_cheaper = (query_len > MAX_ALWAYS_ABSORBED) & (pairs * SAVED_PER_PAIR > cached * WEIGHTS)

        wanted = tl.where(is_cheaper, tl.cdiv(context_len, KEY_TILE), 0)
        is_chosen = is_cheaper & (wanted_before + tl.cumsum(wanted, 0) <= max_key_tiles)
        key_tiles = tl.where(is_chosen, wanted, 0)
        query_tiles = tl.where(is_chosen, tl.cdiv(query_len, QUERY_TILE), 0)
        tl.store(prompts.key_tiles + sequence + 1, keys_before + tl.cumsum(key_tiles, 0), exists)
        tl.store(prompts.query_tiles + sequence + 1, queries_before + tl.cumsum(query_tiles, 0), exists)
        wanted_before += tl.sum(wanted)
        keys_before += tl.sum(key_tiles)
        queries_before += tl.sum(query_tiles)


@triton.jit
def is_absorbed(sequence: tl.tensor, key_tiles: tl.tensor) -> tl.tensor:
    """Return whether a sequence takes the absorbed form. It is false for padding (sequence -1).

    `key_tiles` is None in a step that decompresses nothing.
    """
    live = sequence >= 0
    if key_tiles is not None:
        first = tl.load(key_tiles + sequence, live, other=0)
        live &= tl.load(key_tiles + sequence + 1, live, other=0) == first
    return live


def choose_prompts(
    target: Target, batch: Batch, attention: MLA, prompts: TileStarts, *, max_rows: int, query_tile: int
) -> None:
    """Choose the sequences that take the decompressed form, and write their tiles' starts to `prompts`.

    A sequence is chosen if that form is cheaper for it, and its context fits in `max_rows` together with
    those of all earlier sequences for which it is cheaper.
    """
    choose_prompts_kernel[(1,)](
        prompts=prompts,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        sequences=batch.context_lens.shape[0],
        max_key_tiles=max_rows // KEY_TILE,
        LAYER=constants_of(attention),
        MAX_ALWAYS_ABSORBED=MAX_ALWAYS_ABSORBED,
        KEY_TILE=KEY_TILE,
        QUERY_TILE=query_tile,
        launch_pdl=target.uses_pdl,
    )
