"""Choose, on the device, the sequences of a step that take latent attention's expanded form.

Both forms multiply by the key and value weights: the folded one for each query, and the expanded one for each
position of the context. A pair of a query and a position then costs the folded form several times as much.
A sequence takes the form with the fewer multiplications.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tp_engine.kernels.mla.gpu.arguments import layer_of
from tp_engine.kernels.mla.gpu.workspace import KEY_TILE
from tp_engine.kernels.ops import MLA, Batch

LONGEST_FOLDED = 16  # A sequence with no more tokens than this in a step is never expanded.
AT_ONCE = tl.constexpr(256)  # Sequences.


class Prompts(NamedTuple):
    """Where each sequence's tiles begin. Both are [sequences + 1] int32. A folded sequence has none."""

    key_tiles: tl.tensor
    query_tiles: tl.tensor


@triton.jit(do_not_specialize=["query_starts", "context_lens", "sequences", "most_key_tiles"])
def choose_prompts_kernel(
    prompts: Prompts,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    sequences: tl.tensor,
    most_key_tiles: tl.tensor,
    LAYER: tl.constexpr,
    LONGEST_FOLDED: tl.constexpr,
    KEY_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
) -> None:
    WEIGHTS: tl.constexpr = LAYER.kv_lora_rank * (LAYER.qk_nope_head_dim + LAYER.value_dim)
    SAVED_A_PAIR: tl.constexpr = 2 * LAYER.kv_lora_rank - LAYER.qk_nope_head_dim - LAYER.value_dim
    tl.store(prompts.key_tiles, 0)
    tl.store(prompts.query_tiles, 0)
    wanted_before = 0
    keys_before = 0
    queries_before = 0
    for start in range(0, sequences, AT_ONCE):
        sequence = start + tl.arange(0, AT_ONCE)
        exists = sequence < sequences
        first_token = tl.load(query_starts + sequence, exists, other=0)
        query_len = tl.load(query_starts + sequence + 1, exists, other=0) - first_token
        context_len = tl.load(context_lens + sequence, exists, other=0)
        cached = (context_len - query_len).to(tl.float32)
        pairs = query_len * (cached + query_len * 0.5)
        is_cheaper = (query_len > LONGEST_FOLDED) & (pairs * SAVED_A_PAIR > cached * WEIGHTS)

        wanted = tl.where(is_cheaper, tl.cdiv(context_len, KEY_TILE), 0)
        is_chosen = is_cheaper & (wanted_before + tl.cumsum(wanted, 0) <= most_key_tiles)
        key_tiles = tl.where(is_chosen, wanted, 0)
        query_tiles = tl.where(is_chosen, tl.cdiv(query_len, QUERY_TILE), 0)
        tl.store(prompts.key_tiles + sequence + 1, keys_before + tl.cumsum(key_tiles, 0), exists)
        tl.store(prompts.query_tiles + sequence + 1, queries_before + tl.cumsum(query_tiles, 0), exists)
        wanted_before += tl.sum(wanted)
        keys_before += tl.sum(key_tiles)
        queries_before += tl.sum(query_tiles)


@triton.jit
def is_folded(sequence: tl.tensor, key_tiles: tl.tensor) -> tl.tensor:
    """False for padding too. `key_tiles` is None in a step that expands nothing."""
    live = sequence >= 0
    if key_tiles is not None:
        first = tl.load(key_tiles + sequence, live, other=0)
        live &= tl.load(key_tiles + sequence + 1, live, other=0) == first
    return live


@triton.jit
def owner_of(tile: tl.tensor, starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """The sequence that has this tile, which must exist."""
    owner = 0
    for start in range(0, sequences, AT_ONCE):
        sequence = start + tl.arange(0, AT_ONCE)
        exists = sequence < sequences
        ends = tl.load(starts + sequence + 1, exists, other=0)
        owner += tl.sum(tl.where(exists & (ends <= tile), 1, 0))
    return owner


def choose_prompts(
    batch: Batch, attention: MLA, prompts: Prompts, *, most_rows: int, query_tile: int
) -> None:
    choose_prompts_kernel[(1,)](
        prompts=prompts,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        sequences=batch.context_lens.shape[0],
        most_key_tiles=most_rows // KEY_TILE,
        LAYER=layer_of(attention),
        LONGEST_FOLDED=LONGEST_FOLDED,
        KEY_TILE=KEY_TILE,
        QUERY_TILE=query_tile,
    )
