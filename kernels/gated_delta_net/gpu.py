"""Gated DeltaNet in Triton: a causal convolution, the gated delta rule, and a gated RMSNorm.

`delta_net`, at the end of the file, launches the kernels in this order:

1. The convolution applies the causal conv1d and SiLU to Q, K and V, and L2-normalizes Q and K.
2. The recurrent form applies the delta rule token by token to each sequence that has at most MAX_RECURRENT
   tokens in the step, as in decoding and in verifying drafts.
3. The chunked form handles longer sequences (prefill) on tensor cores. One kernel inverts a triangular matrix
   for each chunk, which needs no state, and a second one carries the state from chunk to chunk.
4. The gated RMSNorm normalizes each head's output.

Each value head's recurrent state is a matrix, stored as [value_dim, key_dim] so that multiplying it by a key
or a query sums along rows. A state slot holds these matrices and then the convolution's state.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import L2_NORM_EPS, DeltaNet, StateBatch
from tp_engine.kernels.recurrent.gpu import (
    CHUNK,
    CONV_TOKENS,
    MAX_RECURRENT,
    MIN_DOT_SIZE,
    Convolution,
    Matrices,
    below,
    chunked_grid,
    convolution_of,
    convolve,
    decay_matrix,
    dot,
    load_state,
    matrices_of,
    next_run,
    nth_chunked_sequence,
    recurrent_grid,
    softplus,
    state_tile,
)
from tp_engine.kernels.runtime.gpu.host import cdiv, constant, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target
from tp_engine.layers.gated_delta_net.spec import WORK_FLOATS

# The work buffer holds one row of a chunk's inverse for each token and value head.
assert CHUNK.value == WORK_FLOATS

EPS = tl.constexpr(L2_NORM_EPS)

RECURRENT_BLOCK_V = tl.constexpr(32)

DOUBLINGS = tl.constexpr(CHUNK.value.bit_length() - 1)

CHUNKED_BLOCK_V = tl.constexpr(16)  # 32 rows spill registers on sm_90.

NORM_HEADS = tl.constexpr(8)  # Each program of the gated RMSNorm takes this many heads of one token.


class KernelNet(NamedTuple):
    """The kernels' argument for one layer: its input, the tensors of its `DeltaNet`, and its sizes.

    A row of `x` holds Q, K and V (CHANNELS columns in all), then the output gate z, then b and a.
    """

    x: tl.tensor
    x_stride: tl.tensor
    convolved: tl.tensor
    convolved_stride: tl.tensor
    A_log: tl.tensor
    dt_bias: tl.tensor
    KEY_HEADS: tl.constexpr
    VALUE_HEADS: tl.constexpr
    KEY_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    PADDED_KEY_DIM: tl.constexpr
    CHANNELS: tl.constexpr


def _kernel_net(x: Tensor, net: DeltaNet) -> KernelNet:
    shape = net.shape
    return KernelNet(
        x=x,
        x_stride=x.stride(0),
        convolved=net.convolved,
        convolved_stride=net.convolved.stride(0),
        A_log=net.A_log,
        dt_bias=net.dt_bias,
        KEY_HEADS=constant(shape.key_heads),
        VALUE_HEADS=constant(shape.value_heads),
        KEY_DIM=constant(shape.key_dim),
        VALUE_DIM=constant(shape.value_dim),
        PADDED_KEY_DIM=constant(max(MIN_DOT_SIZE, next_power_of_2(shape.key_dim))),
        CHANNELS=constant(shape.channels),
    )


def _matrices(net: DeltaNet) -> Matrices:
    shape = net.shape
    return matrices_of(net.states, rows=shape.value_dim, columns=shape.key_dim, head_floats=shape.head_floats)


@triton.jit
def _qkv_columns(net: KernelNet, head: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the columns where a value head's query, key and value begin in a row of `convolved`."""
    query = head // (net.VALUE_HEADS // net.KEY_HEADS) * net.KEY_DIM
    keys = net.KEY_HEADS * net.KEY_DIM
    return query, query + keys, 2 * keys + head * net.VALUE_DIM


@triton.jit
def _gates(net: KernelNet, head: tl.tensor, token: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each token's log decay, -exp(A_log) * softplus(a + dt_bias), and its beta, sigmoid(b).

    Both are 0 where `live` is false, so such a token leaves the state as it is.
    """
    row = net.x + token.to(tl.int64) * net.x_stride + (net.CHANNELS + net.VALUE_HEADS * net.VALUE_DIM + head)
    b = tl.load(row, live, other=0.0).to(tl.float32)
    a = tl.load(row + net.VALUE_HEADS, live, other=0.0).to(tl.float32) + tl.load(net.dt_bias + head)
    log_decay = -tl.exp(tl.load(net.A_log + head)) * softplus(a)
    return tl.where(live, log_decay, 0.0), tl.where(live, tl.sigmoid(b), 0.0)


@triton.jit(do_not_specialize=["tokens"])
def delta_convolution_kernel(
    net: KernelNet, conv: Convolution, tokens: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Apply the causal conv1d and SiLU to Q, K and V, L2-normalize Q and K, and scale Q by key_dim ** -0.5.

    A program takes CONV_TOKENS tokens of one head of Q, K or V.
    """
    wait_for_previous_kernel()
    token = (tl.program_id(0) * CONV_TOKENS + tl.arange(0, CONV_TOKENS))[:, None]
    head = tl.program_id(1)
    is_value = head >= 2 * net.KEY_HEADS
    first_value = 2 * net.KEY_HEADS * net.KEY_DIM + (head - 2 * net.KEY_HEADS) * net.VALUE_DIM
    element = tl.arange(0, WIDTH)[None, :]
    channel = tl.where(is_value, first_value, head * net.KEY_DIM) + element
    in_head = element < tl.where(is_value, net.VALUE_DIM, net.KEY_DIM)

    acc, live = convolve(conv, None, token, tokens, channel, in_head)
    length = tl.where(head < net.KEY_HEADS, net.KEY_DIM**-0.5, 1.0)
    scale = length * tl.rsqrt(tl.sum(acc * acc, 1) + EPS)[:, None]
    acc *= tl.where(is_value, 1.0, scale)
    tl.store(net.convolved + token.to(tl.int64) * net.convolved_stride + channel, acc, live)


def _launch_convolution(
    target: Target, x: Tensor, batch: StateBatch, net: DeltaNet, kernel_net: KernelNet
) -> None:
    shape = net.shape
    grid = cdiv(len(x), CONV_TOKENS.value), 2 * shape.key_heads + shape.value_heads
    delta_convolution_kernel[grid](
        net=kernel_net,
        conv=convolution_of(x, batch, net.convolution),
        tokens=len(x),
        WIDTH=next_power_of_2(max(shape.key_dim, shape.value_dim)),
        num_warps=4,
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
    )


@triton.jit
def _recurrent_sequence(
    net: KernelNet,
    states: Matrices,
    token: tl.tensor,
    end: tl.tensor,
    source: tl.tensor,
    saves: tl.tensor,
    out: Rows,
) -> None:
    """Apply the delta rule to one sequence's tokens, from `token` up to `end`, one at a time."""
    value = tl.program_id(0) * RECURRENT_BLOCK_V + tl.arange(0, RECURRENT_BLOCK_V)
    head = tl.program_id(1)
    element = tl.arange(0, net.PADDED_KEY_DIM)
    in_key = element < net.KEY_DIM
    in_value = value < net.VALUE_DIM
    query_column, key_column, value_column = _qkv_columns(net, head)
    state_offsets, state_mask = state_tile(states, head, value)
    state = load_state(states, source, state_offsets, state_mask)

    while token < end:
        row = net.convolved + token.to(tl.int64) * net.convolved_stride
        query = tl.load(row + query_column + element, in_key, other=0.0).to(tl.float32)
        key = tl.load(row + key_column + element, in_key, other=0.0).to(tl.float32)
        values = tl.load(row + value_column + value, in_value, other=0.0).to(tl.float32)
        log_decay, beta = _gates(net, head, token, token < end)
        save = tl.load(saves + token).to(tl.int64)

        state *= tl.exp(log_decay)
        correction = beta * (values - tl.sum(state * key[None, :], 1))
        state += correction[:, None] * key[None, :]
        output = tl.sum(state * query[None, :], 1)

        out_row = out.base + token.to(tl.int64) * out.stride
        tl.store(out_row + head * net.VALUE_DIM + value, output, in_value)
        tl.store(states.base + save * states.slot_stride + state_offsets, state, state_mask & (save >= 0))
        token += 1


@triton.jit(do_not_specialize=["sequences"])
def delta_recurrence_kernel(
    net: KernelNet,
    states: Matrices,
    query_starts: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    sequences: tl.tensor,
    out: Rows,
) -> None:
    """Run the recurrent form on each sequence that has at most MAX_RECURRENT tokens in the step.

    A program holds RECURRENT_BLOCK_V rows of one head's state in registers. It reads them once for each
    sequence, and writes them once for each state that is saved.
    """
    wait_for_previous_kernel()
    sequence = tl.program_id(2)
    while sequence < sequences:
        start = tl.load(query_starts + sequence)
        end = tl.load(query_starts + sequence + 1)
        if (start < end) & (end - start <= MAX_RECURRENT):
            _recurrent_sequence(net, states, start, end, tl.load(sources + sequence), saves, out)
        sequence = tl.where(start < end, sequence + tl.num_programs(2), sequences)  # Padding comes last.


def _launch_recurrent(
    target: Target, batch: StateBatch, net: DeltaNet, kernel_net: KernelNet, out: Tensor
) -> None:
    grid = recurrent_grid(batch, net.shape.value_heads, net.shape.value_dim, RECURRENT_BLOCK_V.value)
    delta_recurrence_kernel[grid](
        net=kernel_net,
        states=_matrices(net),
        query_starts=batch.query_starts,
        sources=batch.sources,
        saves=batch.saves,
        sequences=len(batch.sources),
        out=rows_of(out),
        num_warps=4,
        maxnreg=255,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["tokens"])
def delta_inverse_kernel(
    net: KernelNet, sequence_of: tl.tensor, tokens: tl.tensor, inverses: Rows, DOT_DTYPE: tl.constexpr
) -> None:
    """Compute the part of the chunked form that needs no state, for all chunks at once.

    Within a chunk, token i's correction depends on each earlier token j's through A[i, j] = beta[i] * (key[i]
    . key[j]) * decay(j to i). This kernel stores the inverse of I + A.

    The step's tokens are cut into chunks every CHUNK tokens, whichever sequences they belong to. A is
    triangular, so the inverse for any run of a chunk's tokens is the diagonal block of the whole inverse that
    they span.
    """
    wait_for_previous_kernel()
    in_chunk = tl.arange(0, CHUNK)
    token = tl.program_id(0) * CHUNK + in_chunk
    head = tl.program_id(1)
    live = tl.load(sequence_of + token, token < tokens, other=-1) >= 0
    element = tl.arange(0, net.PADDED_KEY_DIM)[None, :]
    _, key_column, _ = _qkv_columns(net, head)
    row = token.to(tl.int64)[:, None]
    key_rows = net.convolved + row * net.convolved_stride + key_column
    keys = tl.load(key_rows + element, live[:, None] & (element < net.KEY_DIM), other=0.0)
    log_decay, beta = _gates(net, head, token, live)

    a = dot(keys, tl.trans(keys), keys.dtype) * beta[:, None] * decay_matrix(log_decay)
    # One sequence's NaN must not reach the others in the chunk. It still reaches that sequence's own output,
    # through its keys.
    a = tl.where(a == a, a, 0.0)

    # Blockwise inversion: start with the 2 x 2 blocks on the diagonal, and double their size at each level.
    i = in_chunk[:, None]
    j = in_chunk[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i // 2 == j // 2) & (i > j), -a, 0.0))
    for level in tl.static_range(1, DOUBLINGS):
        joins_halves = ((i >> level) == (j >> level) + 1) & ((j >> level) % 2 == 0)
        through = dot(tl.where(joins_halves, a, 0.0), inverse, DOT_DTYPE)
        inverse -= dot(inverse, through, DOT_DTYPE)
    tl.store(inverses.base + row * inverses.stride + head * CHUNK + j, inverse, live[:, None])


def _launch_inverse(
    target: Target, x: Tensor, batch: StateBatch, net: DeltaNet, kernel_net: KernelNet
) -> None:
    is_float32 = x.dtype == torch.float32
    delta_inverse_kernel[cdiv(len(x), CHUNK.value), net.shape.value_heads](
        net=kernel_net,
        sequence_of=batch.sequence_of,
        tokens=len(x),
        inverses=rows_of(net.work),
        # All the entries are small, so bfloat16's range is not needed, and it would only lose precision.
        DOT_DTYPE=tl.float32 if is_float32 else tl.float16,
        num_warps=8 if is_float32 else 4,
        maxnreg=255,
        launch_pdl=target.uses_pdl,
    )


@triton.jit
def _chunked_sequence(
    net: KernelNet,
    states: Matrices,
    start: tl.tensor,
    end: tl.tensor,
    source: tl.tensor,
    saves: tl.tensor,
    inverses: Rows,
    out: Rows,
) -> None:
    """Apply the delta rule to one sequence's tokens, from `start` up to `end`, one run at a time.

    A run ends with its chunk, with the sequence, or at a token whose state is saved.
    """
    value = tl.program_id(0) * CHUNKED_BLOCK_V + tl.arange(0, CHUNKED_BLOCK_V)
    head = tl.program_id(1)
    dtype: tl.constexpr = net.convolved.dtype.element_ty
    in_chunk = tl.arange(0, CHUNK)
    element = tl.arange(0, net.PADDED_KEY_DIM)[None, :]
    query_column, key_column, value_column = _qkv_columns(net, head)
    state_offsets, state_mask = state_tile(states, head, value)
    state = load_state(states, source, state_offsets, state_mask)

    while start < end:
        token, stop, save = next_run(saves, start, end)
        live = (token >= start) & (token < stop)
        live_keys = live[:, None] & below(element, net.KEY_DIM, net.PADDED_KEY_DIM)
        live_values = live[:, None] & below(value[None, :], net.VALUE_DIM, CHUNKED_BLOCK_V)

        row = token.to(tl.int64)[:, None]
        inputs = net.convolved + row * net.convolved_stride
        keys = tl.load(inputs + key_column + element, live_keys, other=0.0)
        values = tl.load(inputs + value_column + value[None, :], live_values, other=0.0)
        inverse_rows = inverses.base + row * inverses.stride + head * CHUNK
        inverse = tl.load(inverse_rows + in_chunk[None, :], live[:, None], other=0.0)
        inverse = tl.where(live[None, :], inverse, 0.0)
        log_decay, beta = _gates(net, head, token, live)
        since_start = tl.exp(tl.cumsum(log_decay, 0))[:, None]

        before = tl.trans(state.to(dtype))  # [padded key_dim, values]
        errors = values.to(tl.float32) - since_start * dot(keys, before, dtype)
        corrections = dot(inverse, beta[:, None] * errors, dtype)  # [tokens, values]

        queries = tl.load(inputs + query_column + element, live_keys, other=0.0)
        between = decay_matrix(log_decay)
        until_stop = tl.sum(tl.where(in_chunk[:, None] == CHUNK - 1, between, 0.0), 0)[:, None]
        scores = dot(queries, tl.trans(keys), dtype) * between
        outputs = since_start * dot(queries, before, dtype) + dot(scores, corrections, dtype)
        tl.store(out.base + row * out.stride + head * net.VALUE_DIM + value[None, :], outputs, live_values)

        state *= tl.exp(tl.sum(log_decay))
        state += dot(tl.trans(until_stop * corrections), keys, dtype)
        if save >= 0:
            tl.store(states.base + save * states.slot_stride + state_offsets, state, state_mask)
        start = stop


@triton.jit(do_not_specialize=["sequences"])
def delta_chunks_kernel(
    net: KernelNet,
    states: Matrices,
    query_starts: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    sequences: tl.tensor,
    inverses: Rows,
    out: Rows,
) -> None:
    """Run the chunked form on each sequence that has more than MAX_RECURRENT tokens in the step.

    A program holds CHUNKED_BLOCK_V rows of one head's state. `inverses` comes from `delta_inverse_kernel`.
    """
    wait_for_previous_kernel()
    number = tl.program_id(2)
    sequence = nth_chunked_sequence(query_starts, sequences, number)
    while sequence >= 0:
        start = tl.load(query_starts + sequence)
        end = tl.load(query_starts + sequence + 1)
        _chunked_sequence(net, states, start, end, tl.load(sources + sequence), saves, inverses, out)
        number += tl.num_programs(2)
        sequence = nth_chunked_sequence(query_starts, sequences, number)


def _launch_chunked(
    target: Target, batch: StateBatch, net: DeltaNet, kernel_net: KernelNet, out: Tensor
) -> None:
    grid = chunked_grid(batch, net.shape.value_heads, net.shape.value_dim, CHUNKED_BLOCK_V.value)
    delta_chunks_kernel[grid](
        net=kernel_net,
        states=_matrices(net),
        query_starts=batch.query_starts,
        sources=batch.sources,
        saves=batch.saves,
        sequences=len(batch.sources),
        inverses=rows_of(net.work),
        out=rows_of(out),
        num_warps=8,
        maxnreg=255,
        launch_pdl=target.uses_pdl,
    )


@triton.jit
def delta_norm_kernel(
    out: Rows, z: Rows, weight: tl.tensor, eps: tl.tensor, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Compute out = RMSNorm(out) * weight * SiLU(z) for each head. Both are [tokens, heads * value_dim]."""
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * NORM_HEADS + tl.arange(0, NORM_HEADS))[:, None]
    element = tl.arange(0, WIDTH)[None, :]
    column = head * VALUE_DIM + element
    live = (element < VALUE_DIM) & (column < out.width)
    outputs = tl.load(out.base + token * out.stride + column, live, other=0.0).to(tl.float32)
    gates = tl.load(z.base + token * z.stride + column, live, other=0.0).to(tl.float32)
    outputs *= tl.rsqrt(tl.sum(outputs * outputs, 1) / VALUE_DIM + eps)[:, None]
    outputs *= tl.load(weight + element, element < VALUE_DIM) * gates * tl.sigmoid(gates)
    tl.store(out.base + token * out.stride + column, outputs, live)


def _launch_gated_norm(target: Target, x: Tensor, net: DeltaNet, out: Tensor) -> None:
    shape = net.shape
    delta_norm_kernel[len(out), cdiv(shape.value_heads, NORM_HEADS.value)](
        out=rows_of(out),
        z=rows_of(x.narrow(1, shape.channels, out.shape[1])),
        weight=net.norm,
        eps=float(net.norm_eps),
        VALUE_DIM=shape.value_dim,
        WIDTH=next_power_of_2(shape.value_dim),
        num_warps=4,
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
    )


def delta_net(target: Target, x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
    """Launch one Gated DeltaNet layer. The recurrent and chunked forms skip each other's sequences."""
    kernel_net = _kernel_net(x, net)
    _launch_convolution(target, x, batch, net, kernel_net)
    _launch_recurrent(target, batch, net, kernel_net, out)
    if batch.max_query > MAX_RECURRENT.value:
        _launch_inverse(target, x, batch, net, kernel_net)
        _launch_chunked(target, batch, net, kernel_net, out)
    _launch_gated_norm(target, x, net, out)
