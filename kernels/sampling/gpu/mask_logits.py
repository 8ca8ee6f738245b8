"""Apply grammars' masks, a bit for each id, to some rows of logits [rows, vocab]. No logit is read."""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.host import cdiv

TILE = 2048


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
    index = tl.program_id(1)
    ids = tl.program_id(0) * TILE + tl.arange(0, TILE)
    octets = tl.load(masks + index * mask_stride + ids // 8, ids < vocab, other=0).to(tl.int32)
    is_banned = ((octets >> (ids % 8)) & 1) == 0
    row_logits = logits + tl.load(rows + index).to(tl.int64) * stride
    tl.store(row_logits + ids, -float("inf"), is_banned & (ids < vocab))


def mask_logits(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    vocab = logits.shape[1]
    mask_logits_kernel[cdiv(vocab, TILE), masks.shape[0]](
        logits=logits,
        stride=logits.stride(0),
        vocab=vocab,
        rows=rows,
        masks=masks,
        mask_stride=masks.stride(0),
        TILE=TILE,
    )
