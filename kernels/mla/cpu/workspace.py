"""The block sizes of MLA on the CPU, and the scratch memory that they need.

The memory planner imports this module, so it must not import torch.
"""

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.sizes import Extents, MLAShape

MAX_PANEL = 32
ROW_GAP = 16  # Rows are padded by this many floats, so that they do not map to the same CPU cache sets.
LATENT_BLOCK = 48  # The scores of this many positions are held at once. It is a whole number of tiles.
LATENT_TOKENS = 96  # A step's tokens are handled this many at a time.


def shared_kv_stride(cached_dim: int) -> int:
    """Return the row stride, in floats, of the latents and of their weighted sums in a task's scratch."""
    return round_up(cached_dim, MAX_PANEL) + ROW_GAP


def absorbed_stride(shape: MLAShape) -> int:
    """Return the row stride, in floats, of the buffer of absorbed queries."""
    return shape.heads * shape.kv_lora_rank + ROW_GAP


def shared_kv_scratch_floats(cached_dim: int) -> int:
    """Return the size of a `TaskScratch` (see shared_kv.py) that is enough at any SIMD width."""
    for_each_head = cached_dim + 2 * LATENT_BLOCK + shared_kv_stride(cached_dim) + 3
    return MAX_PANEL * for_each_head + LATENT_BLOCK * shared_kv_stride(cached_dim)


def absorbed_floats(extents: Extents) -> int:
    """Return the size of the buffer of absorbed queries, which all threads share."""
    return min(LATENT_TOKENS, extents.tokens) * max(map(absorbed_stride, extents.latents), default=0)
