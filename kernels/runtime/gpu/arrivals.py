"""The in-kernel reduction of split-K and split-KV: the last thread block to finish sums the partial results.

Each block stores its partial result and increments an atomic counter. No block waits for another, so none can
hang. The last one adds the parts in index order, so the result does not depend on which block that is.
Counters are int32, and 0 between launches.
"""

import triton
import triton.language as tl


@triton.jit
def is_last_to_arrive(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Count this block in, after it has stored its partial result, and say whether it is the last.

    If it is, `load_part` sees every block's result.
    """
    tl.debug_barrier()  # One thread counts for the block, once all of its threads have stored.
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()  # No thread may load before that count is done.
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def load_part(place: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Load a partial result, bypassing this SM's L1 cache, which other SMs' stores do not reach."""
    return tl.load(place, mask, other=other, cache_modifier=".cg")
