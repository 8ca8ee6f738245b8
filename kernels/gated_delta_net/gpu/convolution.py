"""A delta net's causal convolution and SiLU, and the L2 norms of Q and K.

A program takes some tokens and one head of Q, K or V. Inputs from before the step come from the sequence's
source slot, and a token whose state is saved puts its last inputs in its own slot.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gated_delta_net.gpu.arguments import Net
from tp_engine.kernels.ops import L2_NORM_EPS, DeltaNet, StateBatch
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS

TOKENS = tl.constexpr(8)
EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit(do_not_specialize=["tokens"])
def delta_convolution_kernel(
    net: Net,
    weights: tl.tensor,
    sequence_of: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    tokens: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    head = tl.program_id(1)
    is_value = head >= 2 * net.KEY_HEADS
    first_value = 2 * net.KEY_HEADS * net.KEY_DIM + (head - 2 * net.KEY_HEADS) * net.VALUE_DIM
    element = tl.arange(0, WIDTH)[None, :]
    channel = tl.where(is_value, first_value, head * net.KEY_DIM) + element
    in_head = element < tl.where(is_value, net.VALUE_DIM, net.KEY_DIM)

    sequence = tl.load(sequence_of + token, token < tokens, other=-1)
    is_real = sequence >= 0
    live = is_real & in_head
    first = tl.load(query_starts + sequence, is_real, other=0)
    source = tl.load(sources + sequence, is_real, other=-1).to(tl.int64)
    save = tl.load(saves + token, is_real, other=-1).to(tl.int64)
    recent = net.states + net.VALUE_HEADS * net.HEAD_FLOATS + channel

    total = tl.zeros((TOKENS, WIDTH), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = token - (TAPS - 1 - tap)
        in_step = earlier >= first
        row = net.x + earlier.to(tl.int64) * net.x_stride
        inputs = tl.load(row + channel, live & in_step, other=0.0).to(tl.float32)
        if tap < TAPS - 1:
            in_source = source * net.slot_stride + (TAPS - 1 + earlier - first) * net.CHANNELS
            inputs += tl.load(recent + in_source, live & ~in_step & (source >= 0), other=0.0)
        if tap > 0:
            tl.store(recent + save * net.slot_stride + (tap - 1) * net.CHANNELS, inputs, live & (save >= 0))
        total += inputs * tl.load(weights + tap * net.CHANNELS + channel, in_head, other=0.0)

    total *= tl.sigmoid(total)
    length = tl.where(head < net.KEY_HEADS, net.KEY_DIM**-0.5, 1.0)
    scale = length * tl.rsqrt(tl.sum(total * total, 1) + EPS)[:, None]
    total *= tl.where(is_value, 1.0, scale)
    tl.store(net.convolved + token.to(tl.int64) * net.convolved_stride + channel, total, live)


def convolve(x: Tensor, batch: StateBatch, net: DeltaNet, argument: Net) -> None:
    shape = net.shape
    grid = cdiv(len(x), TOKENS.value), 2 * shape.key_heads + shape.value_heads
    delta_convolution_kernel[grid](
        net=argument,
        weights=net.conv_weights,
        sequence_of=batch.sequence_of,
        query_starts=batch.query_starts,
        sources=batch.sources,
        saves=batch.saves,
        tokens=len(x),
        TAPS=shape.conv_kernel_size,
        WIDTH=next_power_of_2(max(shape.key_dim, shape.value_dim)),
        num_warps=4,
        maxnreg=ROW_KERNEL_REGISTERS,
    )
