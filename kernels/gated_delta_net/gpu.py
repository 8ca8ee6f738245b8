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
from tp_engine.kernels.runtime.gpu.host import cdiv, constant, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target
from tp_engine.layers.gated_delta_net.spec import WORK_FLOATS

# Tokens in a chunk. The work buffer holds one row of the chunk's inverse for each token and value head.
CHUNK = tl.constexpr(WORK_FLOATS)
MAX_RECURRENT = tl.constexpr(16)  # A sequence with more tokens than this in a step takes the chunked form.
MIN_DOT_SIZE = 16  # The smallest dimension that `tl.dot` accepts.

CONV_TOKENS = tl.constexpr(8)  # Tokens in each program of the convolution.
EPS = tl.constexpr(L2_NORM_EPS)

RECURRENT_BLOCK_V = tl.constexpr(32)
MAX_RECURRENT_PROGRAMS = 4096  # This is several times what a large GPU runs at once.

DOUBLINGS = tl.constexpr(CHUNK.value.bit_length() - 1)

CHUNKED_BLOCK_V = tl.constexpr(16)  # 32 rows spill registers on sm_90.
MAX_CHUNKED_PROGRAMS = 768  # This is a few for each SM of a large GPU.
SCAN_SEQUENCES = tl.constexpr(128)  # How many sequences' lengths are read at a time.

NORM_HEADS = tl.constexpr(8)  # Each program of the gated RMSNorm takes this many heads of one token.


class KernelNet(NamedTuple):
    """The kernels' argument for one layer: its input, the tensors of its `DeltaNet`, and its sizes.

    A row of `x` holds Q, K and V (CHANNELS columns in all), then the output gate z, then b and a.
    """

    x: tl.tensor
    x_stride: tl.tensor
    convolved: tl.tensor
    convolved_stride: tl.tensor
    states: tl.tensor
    slot_stride: tl.tensor
    A_log: tl.tensor
    dt_bias: tl.tensor
    KEY_HEADS: tl.constexpr
    VALUE_HEADS: tl.constexpr
    KEY_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    PADDED_KEY_DIM: tl.constexpr
    CHANNELS: tl.constexpr
    HEAD_FLOATS: tl.constexpr


def _kernel_net(x: Tensor, net: DeltaNet) -> KernelNet:
    shape = net.shape
    return KernelNet(
        x=x,
        x_stride=x.stride(0),
        convolved=net.convolved,
        convolved_stride=net.convolved.stride(0),
        states=net.states,
        slot_stride=net.states.stride(0),
        A_log=net.A_log,
        dt_bias=net.dt_bias,
        KEY_HEADS=constant(shape.key_heads),
        VALUE_HEADS=constant(shape.value_heads),
        KEY_DIM=constant(shape.key_dim),
        VALUE_DIM=constant(shape.value_dim),
        PADDED_KEY_DIM=constant(max(MIN_DOT_SIZE, next_power_of_2(shape.key_dim))),
        CHANNELS=constant(shape.channels),
        HEAD_FLOATS=constant(shape.head_floats),
    )


def _state_grid(net: DeltaNet, rows: int, sequences: int, max_programs: int) -> tuple[int, int, int]:
    """Return the grid (tiles of the state, value heads, sequences) for programs that hold `rows` state rows.

    The last axis is capped, and each program loops over several sequences. A CUDA graph's step may be mostly
    padding, and even a program with nothing to do has to be scheduled.
    """
    tiles = cdiv(net.shape.value_dim, rows)
    sequence_programs = min(sequences, max_programs // (tiles * net.shape.value_heads))
    return tiles, net.shape.value_heads, max(1, sequence_programs)


@triton.jit
def _below(index: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return the mask index < SIZE. If TILE divides SIZE, the mask is a constant and takes no registers."""
    return tl.full(index.shape, 1, tl.int1) if SIZE % TILE == 0 else index < SIZE


@triton.jit
def _state_tile(net: KernelNet, head: tl.tensor, value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets in a slot of these rows of a head's state, [values, padded key_dim], and a mask."""
    key = tl.arange(0, net.PADDED_KEY_DIM)[None, :]
    offsets = head * net.HEAD_FLOATS + value[:, None] * net.KEY_DIM + key
    return offsets, _below(value[:, None], net.VALUE_DIM, value.shape[0]) & _below(
        key, net.KEY_DIM, key.shape[1]
    )


@triton.jit
def _load_state(
    net: KernelNet, slot: tl.tensor, state_offsets: tl.tensor, state_mask: tl.tensor
) -> tl.tensor:
    """Load a tile of the state from a slot. Slot -1 gives zeros."""
    state = net.states + slot.to(tl.int64) * net.slot_stride + state_offsets
    return tl.load(state, state_mask & (slot >= 0), other=0.0)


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
    small = tl.exp(-tl.abs(a))
    # Computing 1 + small would lose the digits of a slow decay, so a Taylor series gives log1p there.
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    softplus = tl.where(a > 0, a, 0.0) + log1p
    log_decay = -tl.exp(tl.load(net.A_log + head)) * softplus
    return tl.where(live, log_decay, 0.0), tl.where(live, tl.sigmoid(b), 0.0)


@triton.jit
def _decay_matrix(log_decay: tl.tensor) -> tl.tensor:
    """Return [CHUNK, CHUNK], whose entry (i, j) is the decay from token j to token i, or 0 if j is later.

    Each entry has a sum of its own. A difference of cumulative sums would be inexact after one steep decay.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    sums = tl.cumsum(tl.where(i > j, log_decay[:, None], 0.0), 0)
    return tl.where(i >= j, tl.exp(sums), 0.0)


@triton.jit
def _dot(x: tl.tensor, y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Multiply two tiles with their operands rounded to `dtype`, without TF32."""
    return tl.dot(x.to(dtype), y.to(dtype), input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def delta_convolution_kernel(
    net: KernelNet,
    weights: tl.tensor,
    sequence_of: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    tokens: tl.tensor,
    CONV_KERNEL_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Apply the causal conv1d and SiLU to Q, K and V, L2-normalize Q and K, and scale Q by key_dim ** -0.5.

    A program takes CONV_TOKENS tokens of one head of Q, K or V. Inputs from before the step come from the
    convolution state in the sequence's source slot. A token whose state is saved writes its last inputs to
    its own slot.
    """
    wait_for_previous_kernel()
    token = (tl.program_id(0) * CONV_TOKENS + tl.arange(0, CONV_TOKENS))[:, None]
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
    conv_state = net.states + net.VALUE_HEADS * net.HEAD_FLOATS + channel

    acc = tl.zeros((CONV_TOKENS, WIDTH), tl.float32)
    for tap in tl.static_range(CONV_KERNEL_SIZE):
        earlier = token - (CONV_KERNEL_SIZE - 1 - tap)
        in_step = earlier >= first
        row = net.x + earlier.to(tl.int64) * net.x_stride
        inputs = tl.load(row + channel, live & in_step, other=0.0).to(tl.float32)
        if tap < CONV_KERNEL_SIZE - 1:
            in_source = source * net.slot_stride + (CONV_KERNEL_SIZE - 1 + earlier - first) * net.CHANNELS
            inputs += tl.load(conv_state + in_source, live & ~in_step & (source >= 0), other=0.0)
        if tap > 0:
            tl.store(
                conv_state + save * net.slot_stride + (tap - 1) * net.CHANNELS, inputs, live & (save >= 0)
            )
        acc += inputs * tl.load(weights + tap * net.CHANNELS + channel, in_head, other=0.0)

    acc *= tl.sigmoid(acc)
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
        weights=net.conv_weights,
        sequence_of=batch.sequence_of,
        query_starts=batch.query_starts,
        sources=batch.sources,
        saves=batch.saves,
        tokens=len(x),
        CONV_KERNEL_SIZE=shape.conv_kernel_size,
        WIDTH=next_power_of_2(max(shape.key_dim, shape.value_dim)),
        num_warps=4,
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
    )


@triton.jit
def _recurrent_sequence(
    net: KernelNet, token: tl.tensor, end: tl.tensor, source: tl.tensor, saves: tl.tensor, out: Rows
) -> None:
    """Apply the delta rule to one sequence's tokens, from `token` up to `end`, one at a time."""
    value = tl.program_id(0) * RECURRENT_BLOCK_V + tl.arange(0, RECURRENT_BLOCK_V)
    head = tl.program_id(1)
    element = tl.arange(0, net.PADDED_KEY_DIM)
    in_key = element < net.KEY_DIM
    in_value = value < net.VALUE_DIM
    query_column, key_column, value_column = _qkv_columns(net, head)
    state_offsets, state_mask = _state_tile(net, head, value)
    state = _load_state(net, source, state_offsets, state_mask)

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
        tl.store(net.states + save * net.slot_stride + state_offsets, state, state_mask & (save >= 0))
        token += 1


@triton.jit(do_not_specialize=["sequences"])
def delta_recurrence_kernel(
    net: KernelNet,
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
            _recurrent_sequence(net, start, end, tl.load(sources + sequence), saves, out)
        sequence = tl.where(start < end, sequence + tl.num_programs(2), sequences)  # Padding comes last.


def _launch_recurrent(
    target: Target, batch: StateBatch, net: DeltaNet, kernel_net: KernelNet, out: Tensor
) -> None:
    delta_recurrence_kernel[
        _state_grid(net, RECURRENT_BLOCK_V.value, len(batch.sources), MAX_RECURRENT_PROGRAMS)
    ](
        net=kernel_net,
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

    a = _dot(keys, tl.trans(keys), keys.dtype) * beta[:, None] * _decay_matrix(log_decay)
    # One sequence's NaN must not reach the others in the chunk. It still reaches that sequence's own output,
    # through its keys.
    a = tl.where(a == a, a, 0.0)

    # Blockwise inversion: start with the 2 x 2 blocks on the diagonal, and double their size at each level.
    i = in_chunk[:, None]
    j = in_chunk[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i // 2 == j // 2) & (i > j), -a, 0.0))
    for level in tl.static_range(1, DOUBLINGS):
        joins_halves = ((i >> level) == (j >> level) + 1) & ((j >> level) % 2 == 0)
        through = _dot(tl.where(joins_halves, a, 0.0), inverse, DOT_DTYPE)
        inverse -= _dot(inverse, through, DOT_DTYPE)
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
def _nth_chunked_sequence(query_starts: tl.tensor, sequences: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Return the `number`-th sequence (from 0) that takes the chunked form, or -1 if there is none."""
    found = -1
    first = 0
    while (found < 0) & (first < sequences):
        sequence = first + tl.arange(0, SCAN_SEQUENCES)
        starts = tl.load(query_starts + sequence, sequence < sequences, other=0)
        ends = tl.load(query_starts + sequence + 1, sequence < sequences, other=0)
        counted = tl.where(ends - starts > MAX_RECURRENT, 1, 0)
        found = tl.max(tl.where((counted == 1) & (tl.cumsum(counted, 0) == number + 1), sequence, -1))
        number -= tl.sum(counted)
        first += SCAN_SEQUENCES
    return found


@triton.jit
def _next_run(saves: tl.tensor, start: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the tokens of the chunk that holds `start`, the end of the run from there, and its save slot.

    The slot is -1 if the state after the run is not saved.
    """
    chunk_start = start // CHUNK * CHUNK
    token = chunk_start + tl.arange(0, CHUNK)
    slots = tl.load(saves + token, (token >= start) & (token < end), other=-1)
    stop = tl.min(tl.where(slots >= 0, token + 1, tl.minimum(end, chunk_start + CHUNK)))
    return token, stop, tl.max(tl.where(token + 1 == stop, slots, -1)).to(tl.int64)


@triton.jit
def _chunked_sequence(
    net: KernelNet,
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
    state_offsets, state_mask = _state_tile(net, head, value)
    state = _load_state(net, source, state_offsets, state_mask)

    while start < end:
        token, stop, save = _next_run(saves, start, end)
        live = (token >= start) & (token < stop)
        live_keys = live[:, None] & _below(element, net.KEY_DIM, net.PADDED_KEY_DIM)
        live_values = live[:, None] & _below(value[None, :], net.VALUE_DIM, CHUNKED_BLOCK_V)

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
        errors = values.to(tl.float32) - since_start * _dot(keys, before, dtype)
        corrections = _dot(inverse, beta[:, None] * errors, dtype)  # [tokens, values]

        queries = tl.load(inputs + query_column + element, live_keys, other=0.0)
        between = _decay_matrix(log_decay)
        until_stop = tl.sum(tl.where(in_chunk[:, None] == CHUNK - 1, between, 0.0), 0)[:, None]
        scores = _dot(queries, tl.trans(keys), dtype) * between
        outputs = since_start * _dot(queries, before, dtype) + _dot(scores, corrections, dtype)
        tl.store(out.base + row * out.stride + head * net.VALUE_DIM + value[None, :], outputs, live_values)

        state *= tl.exp(tl.sum(log_decay))
        state += _dot(tl.trans(until_stop * corrections), keys, dtype)
        if save >= 0:
            tl.store(net.states + save * net.slot_stride + state_offsets, state, state_mask)
        start = stop


@triton.jit(do_not_specialize=["sequences"])
def delta_chunks_kernel(
    net: KernelNet,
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
    sequence = _nth_chunked_sequence(query_starts, sequences, number)
    while sequence >= 0:
        start = tl.load(query_starts + sequence)
        end = tl.load(query_starts + sequence + 1)
        _chunked_sequence(net, start, end, tl.load(sources + sequence), saves, inverses, out)
        number += tl.num_programs(2)
        sequence = _nth_chunked_sequence(query_starts, sequences, number)


def _launch_chunked(
    target: Target, batch: StateBatch, net: DeltaNet, kernel_net: KernelNet, out: Tensor
) -> None:
    max_chunked = min(len(batch.sources), len(out) // MAX_RECURRENT.value)
    delta_chunks_kernel[_state_grid(net, CHUNKED_BLOCK_V.value, max_chunked, MAX_CHUNKED_PROGRAMS)](
        net=kernel_net,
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
