"""The Triton kernels of encoders: LayerNorm, activations, RoPE, bidirectional attention and pooling.

Each host function implements the `EncoderOps` method of the same name. interface.py gives the shapes.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.online_softmax import INITIAL_MAX, LOG2_E
from tp_engine.kernels.encoder.interface import EncoderAttention
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of, whole_rows

QUERY_TILE = 64
# The size of one tile of keys. It lets two pipeline stages of keys and values fit in any GPU's shared memory.
KV_TILE_BYTES = 8192
POOL_TOKENS = tl.constexpr(32)
POOL_COLUMNS = tl.constexpr(64)


def _optional_rows(x: Tensor | None) -> Rows | None:
    return None if x is None else rows_of(x)


@triton.jit(do_not_specialize=["tokens"])
def layer_norm_kernel(
    x: Rows,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    eps: tl.tensor,
    residual: Rows,  # or None
    out: Rows,
    tokens: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    token, column, mask = locate(x, tokens, TILE)
    states = tl.load(x.base + token * x.stride + column, mask, other=0.0).to(tl.float32)
    if residual is not None:
        residual_pointers = residual.base + token * residual.stride + column
        states += tl.load(residual_pointers, mask, other=0.0).to(tl.float32)
        tl.store(residual_pointers, states, mask)
    states = tl.where(mask, states - (tl.sum(states, 1) / x.width)[:, None], 0.0)
    states *= tl.rsqrt(tl.sum(states * states, 1) / x.width + eps)[:, None]
    states *= tl.load(weight + column, column < x.width, other=0.0)
    if bias is not None:
        states += tl.load(bias + column, column < x.width, other=0.0)
    tl.debug_barrier()  # `out` may be the residual, whose stores must come first.
    tl.store(out.base + token * out.stride + column, states, mask)


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor, residual: Tensor | None
) -> None:
    tile = whole_rows(x)
    layer_norm_kernel[tile.grid(x)](
        x=rows_of(x),
        weight=weight,
        bias=bias,
        eps=float(eps),
        residual=_optional_rows(residual),
        out=rows_of(out),
        tokens=len(x),
        TILE=tile,
        num_warps=tile.warps,
    )


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Return the sigmoid, with the exponent clamped so that it cannot overflow float32."""
    return 1 / (1 + tl.exp(tl.where(x < -80.0, 80.0, -x)))


@triton.jit(do_not_specialize=["tokens"])
def activate_kernel(
    x: Rows, up: Rows, out: Rows, tokens: tl.tensor, ACTIVATION: tl.constexpr, TILE: tl.constexpr
) -> None:
    token, column, mask = locate(x, tokens, TILE)
    value = tl.load(x.base + token * x.stride + column, mask, other=0.0).to(tl.float32)
    if ACTIVATION == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        value *= _sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    elif ACTIVATION == "quick_gelu":
        value *= _sigmoid(1.702 * value)
    elif ACTIVATION == "silu":
        value *= _sigmoid(value)
    elif ACTIVATION == "relu":
        value = tl.where(value < 0, 0.0, value)
    else:  # tanh
        value = 2 * _sigmoid(2 * value) - 1
    if up is not None:
        value *= tl.load(up.base + token * up.stride + column, mask, other=0.0).to(tl.float32)
    tl.store(out.base + token * out.stride + column, value, mask)


def activate(x: Tensor, activation: str, out: Tensor, up: Tensor | None) -> None:
    tile = parts_of_rows(x)
    activate_kernel[tile.grid(x)](
        x=rows_of(x), up=_optional_rows(up), out=rows_of(out), tokens=len(x), ACTIVATION=activation, TILE=tile
    )


@triton.jit(do_not_specialize=["positions", "tokens"])
def encoder_rope_kernel(
    pairs: Rows,  # The activations, with half their width: a column for each pair.
    cos_sin: tl.tensor,  # [positions, 2 * HALF] float32: the cosines, and then the sines
    positions: tl.tensor,  # [tokens] int32
    tokens: tl.tensor,
    HALF: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, pair, mask = locate(pairs, tokens, TILE)
    position = tl.load(positions + token, token < tokens, other=0).to(tl.int64)
    angles = cos_sin + position * (2 * HALF) + pair % HALF
    cos, sin = tl.load(angles, mask, other=0.0), tl.load(angles + HALF, mask, other=0.0)
    pointers = pairs.base + token * pairs.stride + pair // HALF * (2 * HALF) + pair % HALF
    first = tl.load(pointers, mask, other=0.0).to(tl.float32)
    second = tl.load(pointers + HALF, mask, other=0.0).to(tl.float32)
    tl.store(pointers, first * cos - second * sin, mask)
    tl.store(pointers + HALF, second * cos + first * sin, mask)


def rope(x: Tensor, head_dim: int, cos_sin: Tensor, positions: Tensor) -> None:
    pairs = x[:, : x.shape[1] // 2]
    tile = parts_of_rows(pairs)
    encoder_rope_kernel[tile.grid(pairs)](
        pairs=rows_of(pairs),
        cos_sin=cos_sin,
        positions=positions,
        tokens=len(x),
        HALF=head_dim // 2,
        TILE=tile,
    )


@triton.jit(do_not_specialize=["bounds", "tokens"])
def encoder_attention_kernel(
    queries: Rows,  # [tokens, heads * HEAD_DIM]
    keys: Rows,  # [tokens, kv_heads * HEAD_DIM]
    values: Rows,  # [tokens, kv_heads * HEAD_DIM]
    out: Rows,  # [tokens, heads * HEAD_DIM]
    bounds: tl.tensor,  # [tokens, 2] int32: the first row and the end row of each token's sequence
    tokens: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,  # The query heads for each KV head (GQA).
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """FlashAttention for one head and BLOCK_M consecutive tokens, which may belong to several sequences.

    The grid depends only on the number of tokens, so a CUDA graph can replay it for any lengths.
    """
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    head = tl.program_id(1)
    dim = tl.arange(0, PADDED_DIM)[None, :]
    low = tl.load(bounds + 2 * token, token < tokens, other=0)
    high = tl.load(bounds + 2 * token + 1, token < tokens, other=0)
    if WINDOW > 0:
        low = tl.maximum(low, token - WINDOW)
        high = tl.minimum(high, token + WINDOW + 1)
    is_real = low < high
    row = token.to(tl.int64)[:, None]
    query_pointers = queries.base + row * queries.stride + head * HEAD_DIM + dim
    query = tl.load(query_pointers, is_real[:, None] & (dim < HEAD_DIM), other=0.0)

    running_max = tl.full([BLOCK_M], INITIAL_MAX, tl.float32)
    denominator = tl.full([BLOCK_M], 0.0, tl.float32)
    acc = tl.full([BLOCK_M, PADDED_DIM], 0.0, tl.float32)
    end = tl.max(high, 0)
    kv_column = head // GROUP * HEAD_DIM + dim
    for start in range(tl.min(tl.where(is_real, low, end), 0), end, BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        kv_row = position.to(tl.int64)[:, None]
        readable = (position < end)[:, None] & (dim < HEAD_DIM)
        key = tl.load(keys.base + kv_row * keys.stride + kv_column, readable, other=0.0)
        value = tl.load(values.base + kv_row * values.stride + kv_column, readable, other=0.0)
        # Zero the values that are not finite. 0 * NaN is NaN, so masking would let one reach other sequences.
        value = tl.where(tl.abs(value) < float("inf"), value, 0.0).to(key.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (scale * LOG2_E)
        is_visible = (position[None, :] >= low[:, None]) & (position[None, :] < high[:, None])
        scores = tl.where(is_visible, scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_max = new_max
        denominator = denominator * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision="ieee")
    acc /= tl.where(is_real, denominator, 1.0)[:, None]
    # The loop zeroed such values, so write NaN to the token that owns one. That keeps the fault visible.
    own = tl.load(
        values.base + row * values.stride + kv_column, is_real[:, None] & (dim < HEAD_DIM), other=0.0
    )
    acc = tl.where(tl.abs(own) < float("inf"), acc, float("nan"))
    tl.store(out.base + row * out.stride + head * HEAD_DIM + dim, acc, (row < tokens) & (dim < HEAD_DIM))


def encoder_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, attention: EncoderAttention, out: Tensor
) -> None:
    tokens, width = queries.shape
    padded_dim = max(16, next_power_of_2(attention.head_dim))
    row_bytes = padded_dim * queries.element_size()
    block_m = QUERY_TILE if row_bytes <= 256 else 16
    encoder_attention_kernel[cdiv(tokens, block_m), width // attention.head_dim](
        queries=rows_of(queries),
        keys=rows_of(keys),
        values=rows_of(values),
        out=rows_of(out),
        bounds=bounds,
        tokens=tokens,
        scale=float(attention.scale),
        GROUP=width // keys.shape[1],
        HEAD_DIM=attention.head_dim,
        PADDED_DIM=padded_dim,
        WINDOW=attention.window,
        BLOCK_M=block_m,
        BLOCK_N=16 if queries.element_size() == 4 else min(64, max(16, KV_TILE_BYTES // row_bytes)),
        num_warps=8 if queries.element_size() == 4 else 4,
        num_stages=2,
    )


@triton.jit(do_not_specialize=["ranges"])
def pool_kernel(x: Rows, ranges: tl.tensor, out: Rows, USE_MAX: tl.constexpr) -> None:
    """Mean or max pooling of one sequence's rows of x [tokens, width], for POOL_COLUMNS of the columns."""
    sequence = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * POOL_COLUMNS + tl.arange(0, POOL_COLUMNS)
    first, end = tl.load(ranges + 2 * sequence), tl.load(ranges + 2 * sequence + 1)
    IDENTITY: tl.constexpr = -float("inf") if USE_MAX else 0.0
    acc = tl.full([POOL_TOKENS, POOL_COLUMNS], IDENTITY, tl.float32)
    for start in range(first, end, POOL_TOKENS):
        token = (start + tl.arange(0, POOL_TOKENS)).to(tl.int64)[:, None]
        mask = (token < end) & (column < x.width)[None, :]
        states = tl.load(x.base + token * x.stride + column[None, :], mask, other=IDENTITY).to(tl.float32)
        acc = tl.maximum(acc, states, tl.PropagateNan.ALL) if USE_MAX else acc + states
    pooled = tl.max(acc, 0) if USE_MAX else tl.sum(acc, 0) / tl.maximum(end - first, 1)
    if USE_MAX:
        pooled += tl.sum(tl.where(acc == acc, 0.0, acc), 0)  # `tl.max` drops a NaN, which must fail the step.
    tl.store(out.base + sequence * out.stride + column, tl.where(first < end, pooled, 0.0), column < x.width)


def pool(x: Tensor, ranges: Tensor, out: Tensor, use_max: bool) -> None:
    grid = len(out), cdiv(x.shape[1], POOL_COLUMNS.value)
    pool_kernel[grid](x=rows_of(x), ranges=ranges, out=rows_of(out), USE_MAX=use_max)
