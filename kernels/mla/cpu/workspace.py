"""The block sizes of latent attention on the CPU, and the memory that follows from them. No torch."""

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.sizes import Extents, MLAShape

WIDEST_PANEL = 32
ROW_GAP = 16  # Floats, so that rows do not compete for the same sets of the cache.
LATENT_BLOCK = 48  # Positions whose scores are held at once: whole tiles.
LATENT_TOKENS = 96  # A step's tokens are folded this many at a time.


def latent_stride(shape: MLAShape) -> int:
    """Of the rows of latents and of their sums, in a task's scratch."""
    return round_up(shape.cached_dim, WIDEST_PANEL) + ROW_GAP


def folded_stride(shape: MLAShape) -> int:
    return shape.heads * shape.kv_lora_rank + ROW_GAP


def latent_scratch_floats(shape: MLAShape) -> int:
    """For a `latent_attention.Room` at any vector width."""
    for_each_head = shape.cached_dim + 2 * LATENT_BLOCK + latent_stride(shape) + 3
    return WIDEST_PANEL * for_each_head + LATENT_BLOCK * latent_stride(shape)


def folded_floats(extents: Extents) -> int:
    return min(LATENT_TOKENS, extents.tokens) * max(map(folded_stride, extents.latents), default=0)
