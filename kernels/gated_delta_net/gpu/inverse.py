"""The part of the chunked delta rule that needs no state, for all chunks at once.

In a chunk, token i's correction depends on each earlier token j's through
A[i, j] = strength[i] * (key[i] . key[j]) * the decay between them. This kernel stores the inverse of I + A.

Chunks are the step's tokens cut every CHUNK, whichever sequences they belong to. A is triangular, so the
inverse for any run of a chunk's tokens is the block of the whole inverse that they span.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gated_delta_net.gpu.arguments import (
    CHUNK,
    Net,
    columns_of,
    decays_between,
    gates_of,
    product,
)
from tp_engine.kernels.ops import DeltaNet, StateBatch
from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of

DOUBLINGS = tl.constexpr(CHUNK.value.bit_length() - 1)


@triton.jit(do_not_specialize=["tokens"])
def delta_inverse_kernel(
    net: Net, sequence_of: tl.tensor, tokens: tl.tensor, inverses: Rows, OPERANDS: tl.constexpr
) -> None:
    place = tl.arange(0, CHUNK)
    token = tl.program_id(0) * CHUNK + place
    head = tl.program_id(1)
    live = tl.load(sequence_of + token, token < tokens, other=-1) >= 0
    element = tl.arange(0, net.PADDED_KEY_DIM)[None, :]
    _, key_column, _ = columns_of(net, head)
    row = token.to(tl.int64)[:, None]
    key_rows = net.convolved + row * net.convolved_stride + key_column
    keys = tl.load(key_rows + element, live[:, None] & (element < net.KEY_DIM), other=0.0)
    log_decay, strength = gates_of(net, head, token, live)

    a = product(keys, tl.trans(keys), keys.dtype) * strength[:, None] * decays_between(log_decay)
    a = tl.where(a == a, a, 0.0)  # One sequence's NaN must not reach its neighbours. It has its keys' still.

    # From the inverses of the blocks on the diagonal come those of blocks twice as large.
    i = place[:, None]
    j = place[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i // 2 == j // 2) & (i > j), -a, 0.0))
    for level in tl.static_range(1, DOUBLINGS):
        joins_halves = ((i >> level) == (j >> level) + 1) & ((j >> level) % 2 == 0)
        through = product(tl.where(joins_halves, a, 0.0), inverse, OPERANDS)
        inverse -= product(inverse, through, OPERANDS)
    tl.store(inverses.base + row * inverses.stride + head * CHUNK + j, inverse, live[:, None])


def invert(x: Tensor, batch: StateBatch, net: DeltaNet, argument: Net) -> None:
    is_float32 = x.dtype == torch.float32
    delta_inverse_kernel[cdiv(len(x), CHUNK.value), net.shape.value_heads](
        net=argument,
        sequence_of=batch.sequence_of,
        tokens=len(x),
        inverses=rows_of(net.work),
        OPERANDS=tl.float32 if is_float32 else tl.float16,  # All are small, so bfloat16 would only lose bits.
        num_warps=8 if is_float32 else 4,
        maxnreg=255,
    )
