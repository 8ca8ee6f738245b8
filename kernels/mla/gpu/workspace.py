"""The size of the scratch buffer that MLA needs on the Triton back end.

The buffer begins with the step's tables. The decompressed and absorbed forms use the rest in turn. The
memory planner imports this module, so it must not import torch or Triton.
"""

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.sizes import Extents, MLAShape
from tp_engine.quantization.formats import ITEM_BYTES

ALIGNMENT = 256  # Bytes.
KEY_TILE = 64  # A sequence's decompressed keys and values take a multiple of this many rows.
ABSORBED_TOKENS = 1024  # The absorbed form handles a step's tokens this many at a time.
# There is room for this many partial results, one for each (split, token, head). That is three tiles of 64
# rows for each SM of a large card.
SPLIT_QUERIES = 3 * 64 * 132
MIN_SPLIT_LEN = 64  # Split-KV makes no shorter splits than this.
TABLES = 5  # Those of `TileStarts` and of the absorbed form's `WorkList`.
# Heads are decompressed in rounds that fit in this, but at least one head at a time.
MAX_DECOMPRESSED_BYTES = 512 << 20


def latent_scratch_bytes(extents: Extents, shape: MLAShape) -> int:
    """Return the size of MLA's whole scratch buffer for layers of this shape."""
    tokens = min(ABSORBED_TOKENS, extents.tokens)
    split_queries = min(SPLIT_QUERIES, extents.context // MIN_SPLIT_LEN * max(64, tokens * shape.heads))
    absorbed = absorbed_bytes(tokens, shape, extents.dtype) + split_queries * partial_bytes(shape)
    if extents.is_mla_sparse:  # Nothing is decompressed.
        return TABLES * starts_bytes(extents) + absorbed
    one_head = decompressed_rows(extents) * decompressed_dim(shape) * ITEM_BYTES[extents.dtype]
    heads_in_a_round = max(1, min(shape.heads, MAX_DECOMPRESSED_BYTES // one_head))
    return TABLES * starts_bytes(extents) + max(absorbed, heads_in_a_round * one_head)


def starts_bytes(extents: Extents) -> int:
    """Return the size of each table, which is [sequences + 1] int32."""
    return round_up((extents.sequences + 1) * ITEM_BYTES["int32"], ALIGNMENT)


def absorbed_bytes(tokens: int, shape: MLAShape, dtype: str) -> int:
    """Return the size of the absorbed queries, [tokens, heads * kv_lora_rank]."""
    return round_up(tokens * shape.heads * shape.kv_lora_rank * ITEM_BYTES[dtype], ALIGNMENT)


def partial_bytes(shape: MLAShape) -> int:
    """Return the size of one split's partial result for one head: a mean of latents, and its LSE."""
    return (shape.kv_lora_rank + 1) * ITEM_BYTES["float32"]


def decompressed_rows(extents: Extents) -> int:
    """Return how many positions can be decompressed in a step: the longest context, and new prompts beside
    it.

    Sequences that do not fit take the absorbed form.
    """
    return round_up(extents.context + 2 * extents.tokens, KEY_TILE)


def decompressed_dim(shape: MLAShape) -> int:
    """Return the width of a decompressed row: one head's non-RoPE key, the RoPE key, and the head's value."""
    return shape.query_dim + shape.value_dim
