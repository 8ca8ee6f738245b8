"""The one-shot all-reduce in one Triton kernel, with or without the residual add and RMSNorm that follow it.

x is [tokens, width], and a program (thread block) takes one token. Every rank has a region of memory that all
its peers have mapped. A program does four things:

1. It copies its row of x into its own rank's region.
2. It adds 1 to that row's counter in every rank's region, with release semantics at system scope.
3. It spins, with acquire semantics, until its own counter shows that every rank has done so, and resets it.
4. It reads the row from every rank, and adds them in rank order. So all ranks get the same bits.

There is no second barrier. Instead a region has two halves, each with its rows and counters, and launches
take them in turn. A rank comes back to a half only after the launch between has ended. That launch waited for
every peer to begin it, so every peer had ended the one before, with its reads and its resets. The turn is
kept on the device, so a CUDA graph replays any number of launches.

The steps are the same with and without the norm. So a rank that drains a failed step with plain all-reduces
still meets its peers' fused ones. There are fewer programs than SMs, so all can spin at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.declarations.buffers import ONE_SHOT_BYTES
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.norm.gpu import NormArguments, add_and_normalize, norm_arguments
from tp_engine.kernels.runtime.gpu.arrivals import is_last_to_arrive
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, RowTile, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS
from tp_engine.kernels.runtime.gpu.triton_cache import use_tolerant_cache

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_TOKENS = 64
MAX_WIDTH = 16384  # A program holds a whole row in registers.
COUNTER_BYTES = tl.constexpr(128)  # Each counter has a cache line of its own.
# A half of a region has its counters, and then its rows.
ROWS_OFFSET = tl.constexpr(MAX_TOKENS * COUNTER_BYTES.value)
HALF_BYTES = tl.constexpr(ROWS_OFFSET.value + ONE_SHOT_BYTES)
REGION_BYTES = 2 * HALF_BYTES.value


@triton.jit(do_not_specialize=["rank"])
def all_reduce_kernel(
    x: Rows,
    norm: NormArguments,  # Or None. Its x is the same as this kernel's.
    out: Rows,  # Receives the norm.
    regions: tl.tensor,  # [ranks] int64: the address of each rank's region, as this rank has mapped it
    state: tl.tensor,  # [2] int32: the half that this launch takes, and a count of its finished programs
    rank: tl.tensor,
    RANKS: tl.constexpr,
    PADDED_RANKS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Replace one row of x with its sum over the ranks. The grid is (tokens,)."""
    # This launch never starts early. The call lets the next kernel start, and fetch its weights meanwhile.
    wait_for_previous_kernel()
    DTYPE: tl.constexpr = x.base.dtype.element_ty
    token = tl.program_id(0)
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    mask = column < x.width
    turn = tl.load(state)
    rows_offset = turn * HALF_BYTES + ROWS_OFFSET
    counter_offset = turn * HALF_BYTES + token * COUNTER_BYTES
    own_row = x.base + token * x.stride + column
    in_rows = token * x.width + column

    tl.store(_rows_of(regions, rank, rows_offset, DTYPE) + in_rows, tl.load(own_row, mask), mask)
    tl.debug_barrier()  # A few threads signal for the block, once all of its threads have stored.
    peer = tl.arange(0, PADDED_RANKS)
    counters = (tl.load(regions + peer, peer < RANKS, other=0) + counter_offset).to(tl.pointer_type(tl.int32))
    tl.atomic_add(counters, 1, peer < RANKS, sem="release", scope="sys")

    own_counter = (tl.load(regions + rank) + counter_offset).to(tl.pointer_type(tl.int32))
    arrived = 0
    while arrived < RANKS:
        arrived = tl.atomic_add(own_counter, 0, sem="acquire", scope="sys")
    tl.debug_barrier()  # No thread may load before one has seen the count.
    tl.store(own_counter, 0)

    total = tl.full(column.shape, 0.0, tl.float32)
    for source in tl.static_range(RANKS):
        # A volatile load is never served from this SM's L1 cache, which may hold the half's last rows.
        part = tl.load(_rows_of(regions, source, rows_offset, DTYPE) + in_rows, mask, volatile=True)
        total += part.to(tl.float32)
    tl.store(own_row, total, mask)
    if norm is not None:
        tl.debug_barrier()
        add_and_normalize(norm, out, token, column, token >= 0)

    if is_last_to_arrive(state + 1, tl.num_programs(0)):  # Every program has read the turn by now.
        tl.store(state, 1 - turn)


@triton.jit
def _rows_of(regions: tl.tensor, rank: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A pointer to the rows in one rank's region, which the compiler knows to be aligned."""
    return tl.multiple_of((tl.load(regions + rank) + offset).to(tl.pointer_type(DTYPE)), 16)


class OneShot:
    """Launches the one-shot all-reduce on one rank.

    A tensor's shape and dtype alone decide whether it is taken, so all ranks agree.
    """

    def __init__(self, regions: Sequence[int], rank: int, device: torch.device) -> None:
        """`regions` has the address of each rank's REGION_BYTES, which are aligned and start as zeros."""
        use_tolerant_cache()
        self.rank = rank
        self.regions = torch.tensor(regions, dtype=torch.int64).to(device)
        self.state = torch.zeros(2, dtype=torch.int32, device=device)

    @staticmethod
    def takes(x: Tensor) -> bool:
        """Whether this tensor's shape and dtype suit the kernel."""
        if x.dim() != 2 or x.dtype not in DTYPES:
            return False
        return 0 < x.nbytes <= ONE_SHOT_BYTES and x.shape[0] <= MAX_TOKENS and x.shape[1] <= MAX_WIDTH

    def all_reduce(self, x: Tensor) -> None:
        """Replace x [tokens, width] with the sum of every rank's."""
        all_reduce_kernel[(len(x),)](**self._arguments(x))

    def all_reduce_and_norm(self, norm: InputNorm, out: Tensor) -> None:
        """All-reduce the norm's update, and then add it to the residual and normalize, as `Ops.norm` does."""
        all_reduce_kernel[(len(out),)](**self._arguments(norm.update, norm, out))

    def compile(self, norm: InputNorm, out: Tensor) -> None:
        """Compile both forms for these tensors without a launch, for which the peers would have to wait."""
        for arguments in (self._arguments(norm.update), self._arguments(norm.update, norm, out)):
            all_reduce_kernel.run(grid=(1,), warmup=True, **arguments)

    def _arguments(
        self, x: Tensor, norm: InputNorm | None = None, out: Tensor | None = None
    ) -> dict[str, Any]:
        tile = RowTile(tokens=1, width=next_power_of_2(x.shape[1]))
        return {
            "x": rows_of(x),
            "norm": None if norm is None else norm_arguments(x, norm.weight, norm.eps, norm.residual),
            "out": None if out is None else rows_of(out),
            "regions": self.regions,
            "state": self.state,
            "rank": self.rank,
            "RANKS": len(self.regions),
            "PADDED_RANKS": next_power_of_2(len(self.regions)),
            "PADDED_WIDTH": tile.width,
            "num_warps": tile.warps,
            "maxnreg": ROW_KERNEL_REGISTERS,
        }
