"""How programs that each make a part of a result let the last of them join the parts, in the same launch.

No program waits for another, so none can hang. The last adds the parts in their own order, so the result does
not depend on which one that is. Counters are int32, and 0 between launches.
"""

import triton
import triton.language as tl


@triton.jit
def is_last_to_arrive(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Call it after storing a part. If it is true, `load_part` sees every program's part."""
    tl.debug_barrier()  # One thread counts for the program, once all of them have stored.
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()  # And none loads before it has.
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def load_part(place: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Past the processor's own cache, which other processors' stores do not reach."""
    return tl.load(place, mask, other=other, cache_modifier=".cg")
