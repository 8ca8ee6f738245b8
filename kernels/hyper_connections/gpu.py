"""Hyper-connections (mHC) in Triton.

The projection has only some 24 outputs and a K of four times the hidden size, so it runs as a split-K GEMM
in float32, which also sums the squares for the RMSNorm. A second kernel adds the splits in order, turns the
logits into gates, and collapses the streams.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.hyper_connections.interface import HyperConnection
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target
from tp_engine.layers.hyper_connections.spec import PROJECTION_SPLITS

BLOCK_M = tl.constexpr(16)
BLOCK_K = tl.constexpr(64)
BLOCK_HIDDEN = 512


class Sizes(NamedTuple):
    """The compile-time constants of a hyper-connection."""

    streams: int
    padded_streams: int
    hidden: int
    logits: int
    splits: int
    split_width: int  # The columns of one split: whole tiles of BLOCK_K.


@triton.jit(do_not_specialize=["tokens"])
def project_streams_kernel(
    streams: Rows,
    projection: tl.tensor,
    partials: Rows,  # [tokens, splits, logits + 1], with each split's sum of squares last
    tokens: tl.tensor,
    SIZES: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    WIDTH: tl.constexpr = SIZES.streams * SIZES.hidden
    token = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    split = tl.program_id(1)
    logit = tl.arange(0, BLOCK_N)
    acc = tl.full([BLOCK_M, BLOCK_N], 0.0, tl.float32)
    squares = tl.full([BLOCK_M, BLOCK_K], 0.0, tl.float32)
    for start in range(0, SIZES.split_width, BLOCK_K):
        column = split * SIZES.split_width + start + tl.arange(0, BLOCK_K)[None, :]
        in_row = column < WIDTH
        x = tl.load(streams.base + token * streams.stride + column, (token < tokens) & in_row, other=0.0)
        x = x.to(tl.float32)
        is_weight = (logit < SIZES.logits)[:, None] & in_row
        weights = tl.load(projection + logit[:, None] * WIDTH + column, is_weight, other=0.0)
        acc = tl.dot(x, tl.trans(weights), acc, input_precision="ieee")
        squares += x * x
    acc = tl.where(logit[None, :] == SIZES.logits, tl.sum(squares, 1)[:, None], acc)
    places = partials.base + token * partials.stride + split * (SIZES.logits + 1) + logit[None, :]
    tl.store(places, acc, (token < tokens) & (logit <= SIZES.logits)[None, :])


@triton.jit
def _summed(partials: tl.tensor, index: tl.tensor, live: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Add up the splits of these logits [count] of one token."""
    split = tl.arange(0, triton.next_power_of_2(SIZES.splits))[:, None]
    exists = (split < SIZES.splits) & live[None, :]
    return tl.sum(tl.load(partials + split * (SIZES.logits + 1) + index[None, :], exists, other=0.0), 0)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.where(x < -80.0, 80.0, -x)))


@triton.jit
def _sinkhorn(logits: tl.tensor, live: tl.tensor, eps: tl.tensor, iterations: tl.tensor) -> tl.tensor:
    """Take the softmax of each row of logits, and then bring the sums of the columns and rows near 1."""
    logits = tl.where(live, logits, -1e30)
    powers = tl.exp(logits - tl.max(logits, 1)[:, None])
    comb = tl.where(live, powers / tl.sum(powers, 1)[:, None] + eps, 0.0)
    comb /= tl.sum(comb, 0)[None, :] + eps
    for _ in range(iterations - 1):
        comb /= tl.sum(comb, 1)[:, None] + eps
        comb /= tl.sum(comb, 0)[None, :] + eps
    return comb


@triton.jit(do_not_specialize=["bias", "scales", "iterations"])
def collapse_streams_kernel(
    streams: Rows,
    partials: Rows,
    bias: tl.tensor,
    scales: tl.tensor,
    mixing: Rows,
    out: Rows,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    iterations: tl.tensor,
    SIZES: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    """Collapse one block of a token's columns. The token's first program also writes `post` and `comb`."""
    wait_for_previous_kernel()
    COUNT: tl.constexpr = SIZES.streams
    PADDED: tl.constexpr = SIZES.padded_streams
    token = tl.program_id(0).to(tl.int64)
    own = partials.base + token * partials.stride
    stream = tl.arange(0, PADDED)
    is_stream = stream < COUNT
    square_sum = tl.sum(_summed(own, stream + SIZES.logits, stream == 0, SIZES))
    inverse_rms = tl.rsqrt(square_sum / (COUNT * SIZES.hidden) + norm_eps)

    pre = _summed(own, stream, is_stream, SIZES) * inverse_rms * tl.load(scales)
    pre = _sigmoid(pre + tl.load(bias + stream, is_stream, other=0.0)) + eps
    column = tl.program_id(1) * BLOCK_HIDDEN + tl.arange(0, BLOCK_HIDDEN)
    in_row = column < SIZES.hidden
    places = streams.base + token * streams.stride + stream[:, None] * SIZES.hidden + column[None, :]
    states = tl.load(places, is_stream[:, None] & in_row[None, :], other=0.0).to(tl.float32)
    tl.store(out.base + token * out.stride + column, tl.sum(states * pre[:, None], 0), in_row)

    if SIZES.logits > COUNT and tl.program_id(1) == 0:
        post = _summed(own, COUNT + stream, is_stream, SIZES) * inverse_rms * tl.load(scales + 1)
        post = 2 * _sigmoid(post + tl.load(bias + COUNT + stream, is_stream, other=0.0))
        tl.store(mixing.base + token * mixing.stride + stream, post, is_stream)

        cell = tl.arange(0, PADDED * PADDED)
        index = cell // PADDED * COUNT + cell % PADDED
        is_cell = (cell // PADDED < COUNT) & (cell % PADDED < COUNT)
        logits = _summed(own, 2 * COUNT + index, is_cell, SIZES) * inverse_rms * tl.load(scales + 2)
        logits += tl.load(bias + 2 * COUNT + index, is_cell, other=0.0)
        in_matrix = is_stream[:, None] & is_stream[None, :]
        comb = _sinkhorn(tl.reshape(logits, [PADDED, PADDED]), in_matrix, eps, iterations)
        cells = COUNT + stream[:, None] * COUNT + stream[None, :]
        tl.store(mixing.base + token * mixing.stride + cells, comb, in_matrix)


def read_streams(
    target: Target, streams: Tensor, connection: HyperConnection, mixing: Tensor, out: Tensor
) -> None:
    """Run `Ops.read_streams`. The splits depend on the model alone, so no batch changes a token's sums."""
    tokens, width = streams.shape
    split_width = cdiv(width, PROJECTION_SPLITS * BLOCK_K.value) * BLOCK_K.value
    sizes = Sizes(
        streams=connection.streams,
        padded_streams=next_power_of_2(connection.streams),
        hidden=out.shape[1],
        logits=len(connection.bias),
        splits=cdiv(width, split_width),
        split_width=split_width,
    )
    project_streams_kernel[cdiv(tokens, BLOCK_M.value), sizes.splits](
        streams=rows_of(streams),
        projection=connection.projection,
        partials=rows_of(connection.work),
        tokens=tokens,
        SIZES=sizes,
        BLOCK_N=max(16, next_power_of_2(sizes.logits + 1)),
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
    )
    collapse_streams_kernel[tokens, cdiv(sizes.hidden, BLOCK_HIDDEN)](
        streams=rows_of(streams),
        partials=rows_of(connection.work),
        bias=connection.bias,
        scales=connection.scales,
        mixing=rows_of(mixing),
        out=rows_of(out),
        norm_eps=float(connection.norm_eps),
        eps=float(connection.eps),
        iterations=connection.sinkhorn_iterations,
        SIZES=sizes,
        BLOCK_HIDDEN=BLOCK_HIDDEN,
        num_warps=1,
        launch_pdl=target.uses_pdl,
    )


@triton.jit
def write_streams_kernel(
    update: Rows,
    mixing: Rows,
    streams: Rows,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_HIDDEN + tl.arange(0, BLOCK_HIDDEN)[None, :]
    in_row = column < update.width
    target = tl.arange(0, PADDED)[:, None]
    post = mixing.base + token * mixing.stride + target
    row = streams.base + token * streams.stride + column
    addend = tl.load(update.base + token * update.stride + column, in_row, other=0.0).to(tl.float32)
    total = addend * tl.load(post, target < COUNT, other=0.0)
    for source in tl.static_range(COUNT):
        before = tl.load(row + source * update.width, in_row, other=0.0).to(tl.float32)
        total += before * tl.load(post + (1 + source) * COUNT, target < COUNT, other=0.0)
    tl.debug_barrier()  # A thread overwrites values that other threads of the block read.
    tl.store(row + target * update.width, total, (target < COUNT) & in_row)


def write_streams(target: Target, update: Tensor, mixing: Tensor, streams: Tensor) -> None:
    """Run `Ops.write_streams`."""
    tokens, hidden = update.shape
    count = streams.shape[1] // hidden
    write_streams_kernel[tokens, cdiv(hidden, BLOCK_HIDDEN)](
        update=rows_of(update),
        mixing=rows_of(mixing),
        streams=rows_of(streams),
        COUNT=count,
        PADDED=next_power_of_2(count),
        BLOCK_HIDDEN=BLOCK_HIDDEN,
        num_warps=2,
        launch_pdl=target.uses_pdl,
    )
