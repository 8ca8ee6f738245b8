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
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS
from tp_engine.layers.gated_delta_net.spec import WORK_FLOATS

CHUNK = tl.constexpr(WORK_FLOATS)  # Tokens. The work buffer holds a row of a chunk's inverse for each.
MAX_RECURRENT = tl.constexpr(16)  # A sequence with more tokens than this in a step takes the chunked form.
MIN_DOT = 16

CONV_TOKENS = tl.constexpr(8)
EPS = tl.constexpr(L2_NORM_EPS)

RECURRENT_BLOCK_V = tl.constexpr(32)
MAX_RECURRENT_PROGRAMS = 4096  # Several times what a large card runs at once.

DOUBLINGS = tl.constexpr(CHUNK.value.bit_length() - 1)

CHUNKED_BLOCK_V = tl.constexpr(16)  # 32 rows spill registers on sm_90.
MAX_CHUNKED_PROGRAMS = 768  # A few for each processor of a large card.
SCAN_SEQUENCES = tl.constexpr(128)  # Sequences at a time.

NORM_HEADS = tl.constexpr(8)  # In a program, all of one token.


class Net(NamedTuple):
    """The tensors of a `DeltaNet` and its inputs, with its sizes as constants."""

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


def net_of(x: Tensor, net: DeltaNet) -> Net:
    shape = net.shape
    return Net(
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
        PADDED_KEY_DIM=constant(max(MIN_DOT, next_power_of_2(shape.key_dim))),
        CHANNELS=constant(shape.channels),
        HEAD_FLOATS=constant(shape.head_floats),
    )


def matrix_tiles(net: DeltaNet, rows: int, sequences: int, most_programs: int) -> tuple[int, int, int]:
    """The grid of a kernel whose programs hold so many rows of one head's matrix, for sequences in turn.

    A graph's step may be mostly padding, and a program that has nothing to do still takes its turn.
    """
    tiles = cdiv(net.shape.value_dim, rows)
    lanes = min(sequences, most_programs // (tiles * net.shape.value_heads))
    return tiles, net.shape.value_heads, max(1, lanes)


@triton.jit
def below(index: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """index < SIZE, for an index in a tile. With whole tiles this is a constant, and takes no registers."""
    return tl.full(index.shape, 1, tl.int1) if SIZE % TILE == 0 else index < SIZE


@triton.jit
def tile_in_slot(net: Net, head: tl.tensor, value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The offsets [values, padded key_dim] of these rows of a head's matrix, and which of them exist."""
    key = tl.arange(0, net.PADDED_KEY_DIM)[None, :]
    offsets = head * net.HEAD_FLOATS + value[:, None] * net.KEY_DIM + key
    return offsets, below(value[:, None], net.VALUE_DIM, value.shape[0]) & below(
        key, net.KEY_DIM, key.shape[1]
    )


@triton.jit
def load_tile(net: Net, slot: tl.tensor, in_slot: tl.tensor, in_matrix: tl.tensor) -> tl.tensor:
    """Slot -1 gives zeros."""
    matrix = net.states + slot.to(tl.int64) * net.slot_stride + in_slot
    return tl.load(matrix, in_matrix & (slot >= 0), other=0.0)


@triton.jit
def columns_of(net: Net, head: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a value head's query, key and values begin in a convolved row."""
    query = head // (net.VALUE_HEADS // net.KEY_HEADS) * net.KEY_DIM
    keys = net.KEY_HEADS * net.KEY_DIM
    return query, query + keys, 2 * keys + head * net.VALUE_DIM


@triton.jit
def gates_of(net: Net, head: tl.tensor, token: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of each token's decay, and the strength of its correction. Both are 0 unless `live`."""
    row = net.x + token.to(tl.int64) * net.x_stride + (net.CHANNELS + net.VALUE_HEADS * net.VALUE_DIM + head)
    b = tl.load(row, live, other=0.0).to(tl.float32)
    a = tl.load(row + net.VALUE_HEADS, live, other=0.0).to(tl.float32) + tl.load(net.dt_bias + head)
    small = tl.exp(-tl.abs(a))
    # 1 + small would lose the digits of a slow decay, so there the logarithm is a series.
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    softplus = tl.where(a > 0, a, 0.0) + log1p
    log_decay = -tl.exp(tl.load(net.A_log + head)) * softplus
    return tl.where(live, log_decay, 0.0), tl.where(live, tl.sigmoid(b), 0.0)


@triton.jit
def decays_between(log_decay: tl.tensor) -> tl.tensor:
    """[CHUNK, CHUNK]: how much is left at token i of what token j wrote, which is 0 if j is later.

    Each is summed by itself. A difference of running sums would be inexact after one steep decay.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    sums = tl.cumsum(tl.where(i > j, log_decay[:, None], 0.0), 0)
    return tl.where(i >= j, tl.exp(sums), 0.0)


@triton.jit
def product(x: tl.tensor, y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.dot(x.to(dtype), y.to(dtype), input_precision="ieee")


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
    recent = net.states + net.VALUE_HEADS * net.HEAD_FLOATS + channel

    total = tl.zeros((CONV_TOKENS, WIDTH), tl.float32)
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
    grid = cdiv(len(x), CONV_TOKENS.value), 2 * shape.key_heads + shape.value_heads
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


@triton.jit
def _recurrent_sequence(
    net: Net, token: tl.tensor, end: tl.tensor, source: tl.tensor, saves: tl.tensor, out: Rows
) -> None:
    value = tl.program_id(0) * RECURRENT_BLOCK_V + tl.arange(0, RECURRENT_BLOCK_V)
    head = tl.program_id(1)
    element = tl.arange(0, net.PADDED_KEY_DIM)
    in_key = element < net.KEY_DIM
    in_value = value < net.VALUE_DIM
    query_column, key_column, value_column = columns_of(net, head)
    in_slot, in_matrix = tile_in_slot(net, head, value)
    matrix = load_tile(net, source, in_slot, in_matrix)

    while token < end:
        row = net.convolved + token.to(tl.int64) * net.convolved_stride
        query = tl.load(row + query_column + element, in_key, other=0.0).to(tl.float32)
        key = tl.load(row + key_column + element, in_key, other=0.0).to(tl.float32)
        values = tl.load(row + value_column + value, in_value, other=0.0).to(tl.float32)
        log_decay, strength = gates_of(net, head, token, token < end)
        save = tl.load(saves + token).to(tl.int64)

        matrix *= tl.exp(log_decay)
        correction = strength * (values - tl.sum(matrix * key[None, :], 1))
        matrix += correction[:, None] * key[None, :]
        output = tl.sum(matrix * query[None, :], 1)

        out_row = out.base + token.to(tl.int64) * out.stride
        tl.store(out_row + head * net.VALUE_DIM + value, output, in_value)
        tl.store(net.states + save * net.slot_stride + in_slot, matrix, in_matrix & (save >= 0))
        token += 1


@triton.jit(do_not_specialize=["sequences"])
def delta_recurrence_kernel(
    net: Net, query_starts: tl.tensor, sources: tl.tensor, saves: tl.tensor, sequences: tl.tensor, out: Rows
) -> None:
    sequence = tl.program_id(2)
    while sequence < sequences:
        start = tl.load(query_starts + sequence)
        end = tl.load(query_starts + sequence + 1)
        if (start < end) & (end - start <= MAX_RECURRENT):
            _recurrent_sequence(net, start, end, tl.load(sources + sequence), saves, out)
        sequence = tl.where(start < end, sequence + tl.num_programs(2), sequences)  # Padding comes last.


def recur(batch: StateBatch, net: DeltaNet, argument: Net, out: Tensor) -> None:
    delta_recurrence_kernel[
        matrix_tiles(net, RECURRENT_BLOCK_V.value, len(batch.sources), MAX_RECURRENT_PROGRAMS)
    ](
        net=argument,
        query_starts=batch.query_starts,
        sources=batch.sources,
        saves=batch.saves,
        sequences=len(batch.sources),
        out=rows_of(out),
        num_warps=4,
        maxnreg=255,
    )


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


@triton.jit
def _long_sequence(query_starts: tl.tensor, sequences: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The sequence that has this number among those that take the chunked form, or -1."""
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
    """The tokens of the chunk that holds `start`, where the run from there stops, and its slot or -1."""
    chunk_start = start // CHUNK * CHUNK
    token = chunk_start + tl.arange(0, CHUNK)
    slots = tl.load(saves + token, (token >= start) & (token < end), other=-1)
    stop = tl.min(tl.where(slots >= 0, token + 1, tl.minimum(end, chunk_start + CHUNK)))
    return token, stop, tl.max(tl.where(token + 1 == stop, slots, -1)).to(tl.int64)


@triton.jit
def _chunked_sequence(
    net: Net,
    start: tl.tensor,
    end: tl.tensor,
    source: tl.tensor,
    saves: tl.tensor,
    inverses: Rows,
    out: Rows,
) -> None:
    value = tl.program_id(0) * CHUNKED_BLOCK_V + tl.arange(0, CHUNKED_BLOCK_V)
    head = tl.program_id(1)
    dtype: tl.constexpr = net.convolved.dtype.element_ty
    place = tl.arange(0, CHUNK)
    element = tl.arange(0, net.PADDED_KEY_DIM)[None, :]
    query_column, key_column, value_column = columns_of(net, head)
    in_slot, in_matrix = tile_in_slot(net, head, value)
    matrix = load_tile(net, source, in_slot, in_matrix)

    while start < end:
        token, stop, save = _next_run(saves, start, end)
        live = (token >= start) & (token < stop)
        live_keys = live[:, None] & below(element, net.KEY_DIM, net.PADDED_KEY_DIM)
        live_values = live[:, None] & below(value[None, :], net.VALUE_DIM, CHUNKED_BLOCK_V)

        row = token.to(tl.int64)[:, None]
        inputs = net.convolved + row * net.convolved_stride
        keys = tl.load(inputs + key_column + element, live_keys, other=0.0)
        values = tl.load(inputs + value_column + value[None, :], live_values, other=0.0)
        inverse_rows = inverses.base + row * inverses.stride + head * CHUNK
        inverse = tl.load(inverse_rows + place[None, :], live[:, None], other=0.0)
        inverse = tl.where(live[None, :], inverse, 0.0)
        log_decay, strength = gates_of(net, head, token, live)
        since_start = tl.exp(tl.cumsum(log_decay, 0))[:, None]

        before = tl.trans(matrix.to(dtype))  # [padded key_dim, values]
        errors = values.to(tl.float32) - since_start * product(keys, before, dtype)
        corrections = product(inverse, strength[:, None] * errors, dtype)  # [tokens, values]

        queries = tl.load(inputs + query_column + element, live_keys, other=0.0)
        between = decays_between(log_decay)
        until_stop = tl.sum(tl.where(place[:, None] == CHUNK - 1, between, 0.0), 0)[:, None]
        scores = product(queries, tl.trans(keys), dtype) * between
        outputs = since_start * product(queries, before, dtype) + product(scores, corrections, dtype)
        tl.store(out.base + row * out.stride + head * net.VALUE_DIM + value[None, :], outputs, live_values)

        matrix *= tl.exp(tl.sum(log_decay))
        matrix += product(tl.trans(until_stop * corrections), keys, dtype)
        if save >= 0:
            tl.store(net.states + save * net.slot_stride + in_slot, matrix, in_matrix)
        start = stop


@triton.jit(do_not_specialize=["sequences"])
def delta_chunks_kernel(
    net: Net,
    query_starts: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    sequences: tl.tensor,
    inverses: Rows,
    out: Rows,
) -> None:
    number = tl.program_id(2)
    sequence = _long_sequence(query_starts, sequences, number)
    while sequence >= 0:
        start = tl.load(query_starts + sequence)
        end = tl.load(query_starts + sequence + 1)
        _chunked_sequence(net, start, end, tl.load(sources + sequence), saves, inverses, out)
        number += tl.num_programs(2)
        sequence = _long_sequence(query_starts, sequences, number)


def pass_over_chunks(batch: StateBatch, net: DeltaNet, argument: Net, out: Tensor) -> None:
    most_long = min(len(batch.sources), len(out) // MAX_RECURRENT.value)
    delta_chunks_kernel[matrix_tiles(net, CHUNKED_BLOCK_V.value, most_long, MAX_CHUNKED_PROGRAMS)](
        net=argument,
        query_starts=batch.query_starts,
        sources=batch.sources,
        saves=batch.saves,
        sequences=len(batch.sources),
        inverses=rows_of(net.work),
        out=rows_of(out),
        num_warps=8,
        maxnreg=255,
    )


@triton.jit
def delta_norm_kernel(
    out: Rows, z: Rows, weight: tl.tensor, eps: tl.tensor, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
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


def normalize_and_gate(x: Tensor, net: DeltaNet, out: Tensor) -> None:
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
    )


def delta_net(x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
    argument = net_of(x, net)
    convolve(x, batch, net, argument)
    recur(batch, net, argument, out)
    if batch.max_query > MAX_RECURRENT.value:
        invert(x, batch, net, argument)
        pass_over_chunks(batch, net, argument, out)
    normalize_and_gate(x, net, out)
