"""Logit processing on the GPU: the log-sum-exp of each row of logits [rows, vocab], and grammar bitmasks."""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.target import Target

MAX_LANES = 8192  # Logits in each iteration of the log-sum-exp.
TILE = 2048  # Logits that one program masks.


@triton.jit(do_not_specialize=["out"])
def log_normalizer_kernel(
    logits: tl.tensor, stride: tl.tensor, out: tl.tensor, vocab: tl.tensor, LANES: tl.constexpr
) -> None:
    """Compute one row's log-sum-exp in one pass. Every lane keeps its own running max and sum."""
    wait_for_previous_kernel()
    row = tl.program_id(0)
    row_logits = logits + row.to(tl.int64) * stride
    lane_maxes = tl.full([LANES], -3e38, tl.float32)  # Finite, so that -inf logits make no NaN.
    lane_sums = tl.full([LANES], 0.0, tl.float32)
    for start in range(0, vocab, LANES):
        ids = start + tl.arange(0, LANES)
        scores = tl.load(row_logits + ids, ids < vocab, other=-float("inf"))
        new_maxes = tl.maximum(lane_maxes, scores)
        lane_sums = lane_sums * tl.exp(lane_maxes - new_maxes) + tl.exp(scores - new_maxes)
        lane_maxes = new_maxes
    row_max = tl.max(lane_maxes)
    denominator = tl.sum(lane_sums * tl.exp(lane_maxes - row_max))
    tl.store(out + row, row_max + tl.log(denominator))


def log_normalizer(target: Target, logits: Tensor, out: Tensor) -> None:
    """Write the log-sum-exp of each row to out [rows]. A logit minus this is its log probability."""
    rows, vocab = logits.shape
    log_normalizer_kernel[(rows,)](
        logits=logits,
        stride=logits.stride(0),
        out=out,
        vocab=vocab,
        LANES=min(MAX_LANES, next_power_of_2(vocab)),
        num_warps=16,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["rows", "masks", "mask_stride"])
def mask_logits_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Store -inf over the banned ids in one tile of one row. No logit is read."""
    wait_for_previous_kernel()
    index = tl.program_id(1)
    ids = tl.program_id(0) * TILE + tl.arange(0, TILE)
    mask_bytes = tl.load(masks + index * mask_stride + ids // 8, ids < vocab, other=0).to(tl.int32)
    is_banned = ((mask_bytes >> (ids % 8)) & 1) == 0
    row_logits = logits + tl.load(rows + index).to(tl.int64) * stride
    tl.store(row_logits + ids, -float("inf"), is_banned & (ids < vocab))


def mask_logits(target: Target, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """Apply a grammar's bitmask to each of `rows`: the logit of an id whose bit is 0 becomes -inf."""
    vocab = logits.shape[1]
    mask_logits_kernel[cdiv(vocab, TILE), masks.shape[0]](
        logits=logits,
        stride=logits.stride(0),
        vocab=vocab,
        rows=rows,
        masks=masks,
        mask_stride=masks.stride(0),
        TILE=TILE,
        launch_pdl=target.uses_pdl,
    )
