"""logsumexp of each row of logits [rows, vocab], in one pass: every lane keeps a running peak and sum."""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.host import next_power_of_2

MAX_LANES = 8192


@triton.jit(do_not_specialize=["out"])
def log_normalizer_kernel(
    logits: tl.tensor, stride: tl.tensor, out: tl.tensor, vocab: tl.tensor, LANES: tl.constexpr
) -> None:
    row = tl.program_id(0)
    row_logits = logits + row.to(tl.int64) * stride
    peaks = tl.full([LANES], -3e38, tl.float32)  # Finite, so that -inf logits make no NaN.
    totals = tl.full([LANES], 0.0, tl.float32)
    for start in range(0, vocab, LANES):
        ids = start + tl.arange(0, LANES)
        scores = tl.load(row_logits + ids, ids < vocab, other=-float("inf"))
        new_peaks = tl.maximum(peaks, scores)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(scores - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks)
    total = tl.sum(totals * tl.exp(peaks - peak))
    tl.store(out + row, peak + tl.log(total))


def log_normalizer(logits: Tensor, out: Tensor) -> None:
    rows, vocab = logits.shape
    log_normalizer_kernel[(rows,)](
        logits=logits,
        stride=logits.stride(0),
        out=out,
        vocab=vocab,
        LANES=min(MAX_LANES, next_power_of_2(vocab)),
        num_warps=16,
    )
