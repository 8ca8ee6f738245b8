"""The scratch that latent attention needs on the Triton back end. No torch: the planner reads this.

It begins with the step's `Prompts`. The folded form and then the expanded one borrow the rest.
"""

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.sizes import Extents, MLAShape
from tp_engine.quantization.formats import ITEM_BYTES

ALIGNMENT = 256  # Bytes.
KEY_TILE = 64  # A prompt's expanded keys and values take a multiple of this many rows.
FOLDED_TOKENS = 512  # A step's tokens are folded this many at a time.
MAX_SPLITS = 32  # Of one token's context.
SPLIT_QUERIES = 8192  # Room for the partial results of this many (split, token, head).
EXPANDED_BYTES = 512 << 20  # Heads are expanded in as many rounds as this needs.


def latent_scratch_bytes(extents: Extents, shape: MLAShape) -> int:
    tokens = min(FOLDED_TOKENS, extents.tokens)
    split_queries = min(SPLIT_QUERIES, MAX_SPLITS * tokens * shape.heads)
    folded = folded_bytes(tokens, shape, extents.dtype) + split_queries * partial_bytes(shape)
    one_head = expanded_rows(extents) * expanded_dim(shape) * ITEM_BYTES[extents.dtype]
    heads_in_a_round = max(1, min(shape.heads, EXPANDED_BYTES // one_head))
    return 2 * starts_bytes(extents) + max(folded, heads_in_a_round * one_head)


def starts_bytes(extents: Extents) -> int:
    """Of each of the two lists of `Prompts`."""
    return round_up((extents.sequences + 1) * ITEM_BYTES["int32"], ALIGNMENT)


def folded_bytes(tokens: int, shape: MLAShape, dtype: str) -> int:
    return round_up(tokens * shape.heads * shape.kv_lora_rank * ITEM_BYTES[dtype], ALIGNMENT)


def partial_bytes(shape: MLAShape) -> int:
    """A mean of latents, and the logarithm of its softmax sum."""
    return (shape.kv_lora_rank + 1) * ITEM_BYTES["float32"]


def expanded_rows(extents: Extents) -> int:
    """Enough for the longest context and for new prompts beside it. Prompts that do not fit are folded."""
    return round_up(extents.context + 2 * extents.tokens, KEY_TILE)


def expanded_dim(shape: MLAShape) -> int:
    """A row is one head's plain key, the rotary key, and the head's value."""
    return shape.query_dim + shape.value_dim
