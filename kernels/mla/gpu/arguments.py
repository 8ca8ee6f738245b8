"""A `MLA` as the arguments of its kernels, and the pieces that those kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl

from tp_engine.kernels.attention.gpu.online_softmax import LOG2_E
from tp_engine.kernels.ops import MLA
from tp_engine.kernels.runtime.gpu.host import next_power_of_2


class Layer(NamedTuple):
    """The numbers that a kernel is compiled for. A padded size is a power of two that a dot accepts."""

    heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    value_dim: int
    padded_latent: int
    padded_plain: int
    padded_rotary: int
    padded_value: int
    page_size: int
    page_stride: int
    scale: float


def layer_of(attention: MLA) -> Layer:
    shape = attention.shape

    def padded(size: int) -> int:
        return max(16, next_power_of_2(size))

    return Layer(
        **shape._asdict(),
        padded_latent=padded(shape.kv_lora_rank),
        padded_plain=padded(shape.qk_nope_head_dim),
        padded_rotary=padded(shape.qk_rope_head_dim),
        padded_value=padded(shape.value_dim),
        page_size=attention.pages.shape[1],
        page_stride=attention.pages.stride(0),
        scale=float(attention.scale),
    )


@triton.jit
def slots_at(
    cache: tl.tensor, page_table: tl.tensor, position: tl.tensor, live: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    """The address of each position's latent, which its rotary key follows."""
    page = tl.load(page_table + position // LAYER.page_size, live, other=0).to(tl.int64)
    in_page = position % LAYER.page_size * (LAYER.kv_lora_rank + LAYER.qk_rope_head_dim)
    return cache + page * LAYER.page_stride + in_page


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """[rows, PADDED] from each row's address, with zeros for what does not exist."""
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + column, live[:, None] & (column < WIDTH), other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, values: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + column, values, live[:, None] & (column < WIDTH))


@triton.jit
def add_to_softmax(
    scores: tl.tensor,  # [rows, span], not yet scaled
    values: tl.tensor,  # [span, width]
    peak: tl.tensor,  # [rows], in base 2
    total: tl.tensor,  # [rows]
    result: tl.tensor,  # [rows, width], not yet divided by `total`
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The last three, after one more span."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
    weights = tl.exp2(scores * (SCALE * LOG2_E) - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), result
