"""Programmatic dependent launch (PDL), which from sm_90 on hides the gap between two kernels.

A kernel that is launched with `launch_pdl=target.uses_pdl` may start while the one before it still runs. So
it must call `wait_for_previous_kernel` before it loads, stores or returns. Only `prefetch` may come earlier.
A thread block that returned without waiting would let the next kernel overtake the previous one.

The compile gate checks that order in the machine code (tuning/pdl_hazard.py).
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from tp_engine.kernels.runtime.gpu.target import IS_COMPILED


@triton.jit
def wait_for_previous_kernel() -> None:
    """Wait until the previous kernel has ended and its stores are visible, and then let the next one start.

    The next one starts only once every block of this one has got here. So at most one kernel is waiting, and
    it cannot take an SM that this one needs. Without `launch_pdl` there is nothing to wait for.
    """
    if IS_COMPILED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Start to bring these addresses into the L2 cache, while the previous kernel ends.

    Every store goes through that cache, so this is safe even if the previous kernel writes to them.
    """
    if IS_COMPILED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
            "=r,l",
            [addresses.to(tl.int64)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
