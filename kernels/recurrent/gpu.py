"""The Triton code that the recurrent layers share.

Each layer has two forms. The recurrent form goes token by token, and takes the sequences that have at most
MAX_RECURRENT tokens in the step, as in decoding and in verifying drafts. The chunked form takes the longer
ones, CHUNK tokens at a time on tensor cores. In both, a program holds some rows of one head's state matrix
in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.recurrent.interface import CausalConv, StateBatch
from tp_engine.kernels.runtime.gpu.host import cdiv, constant, next_power_of_2

CHUNK = tl.constexpr(32)
MAX_RECURRENT = tl.constexpr(16)
MIN_DOT_SIZE = 16  # The smallest dimension that `tl.dot` accepts.

CONV_TOKENS = tl.constexpr(8)  # Tokens in each program of the convolution.
MAX_RECURRENT_PROGRAMS = 4096  # This is several times what a large GPU runs at once.
MAX_CHUNKED_PROGRAMS = 768  # This is a few for each SM of a large GPU.
SCAN_SEQUENCES = tl.constexpr(128)  # How many sequences' lengths are read at a time.


class Matrices(NamedTuple):
    """A layer's state matrices in all the slots, as a kernel's argument. A head's is [ROWS, COLUMNS]."""

    base: tl.tensor
    slot_stride: tl.tensor
    ROWS: tl.constexpr
    COLUMNS: tl.constexpr
    PADDED_COLUMNS: tl.constexpr
    HEAD_FLOATS: tl.constexpr


def matrices_of(states: Tensor, *, rows: int, columns: int, head_floats: int) -> Matrices:
    return Matrices(
        base=states,
        slot_stride=states.stride(0),
        ROWS=constant(rows),
        COLUMNS=constant(columns),
        PADDED_COLUMNS=constant(max(MIN_DOT_SIZE, next_power_of_2(columns))),
        HEAD_FLOATS=constant(head_floats),
    )


class Convolution(NamedTuple):
    """A `CausalConv` with its input and the step's `StateBatch`, as a kernel's argument."""

    x: tl.tensor
    x_stride: tl.tensor
    weights: tl.tensor
    states: tl.tensor
    slot_stride: tl.tensor
    sequence_of: tl.tensor
    query_starts: tl.tensor
    sources: tl.tensor
    saves: tl.tensor
    KERNEL_SIZE: tl.constexpr
    CHANNELS: tl.constexpr


def convolution_of(x: Tensor, batch: StateBatch, conv: CausalConv) -> Convolution:
    return Convolution(
        x=x,
        x_stride=x.stride(0),
        weights=conv.weights,
        states=conv.states,
        slot_stride=conv.states.stride(0),
        sequence_of=batch.sequence_of,
        query_starts=batch.query_starts,
        sources=batch.sources,
        saves=batch.saves,
        KERNEL_SIZE=constant(conv.kernel_size),
        CHANNELS=constant(conv.channels),
    )


def recurrent_grid(batch: StateBatch, heads: int, rows: int, block: int) -> tuple[int, int, int]:
    """Return the recurrent form's grid, for programs that each hold `block` of a state's `rows`."""
    return _grid(cdiv(rows, block), heads, len(batch.sources), MAX_RECURRENT_PROGRAMS)


def chunked_grid(batch: StateBatch, heads: int, rows: int, block: int) -> tuple[int, int, int]:
    """Return the same for the chunked form."""
    max_sequences = min(len(batch.sources), len(batch.saves) // MAX_RECURRENT.value)
    return _grid(cdiv(rows, block), heads, max_sequences, MAX_CHUNKED_PROGRAMS)


def _grid(tiles: int, heads: int, sequences: int, max_programs: int) -> tuple[int, int, int]:
    """Return the grid (tiles of the state, heads, sequences).

    The last axis is capped, and each program loops over several sequences. A CUDA graph's step may be mostly
    padding, and even a program with nothing to do has to be scheduled.
    """
    return tiles, heads, max(1, min(sequences, max_programs // (tiles * heads)))


@triton.jit
def below(index: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return the mask index < SIZE. If TILE divides SIZE, the mask is a constant and takes no registers."""
    return tl.full(index.shape, 1, tl.int1) if SIZE % TILE == 0 else index < SIZE


@triton.jit
def state_tile(states: Matrices, head: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets in a slot of these rows of a head's state, [rows, padded columns], and a mask."""
    column = tl.arange(0, states.PADDED_COLUMNS)[None, :]
    offsets = head * states.HEAD_FLOATS + row[:, None] * states.COLUMNS + column
    mask = below(row[:, None], states.ROWS, row.shape[0]) & below(column, states.COLUMNS, column.shape[1])
    return offsets, mask


@triton.jit
def load_state(states: Matrices, slot: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load a tile of the state from a slot. Slot -1 gives zeros."""
    tile = states.base + slot.to(tl.int64) * states.slot_stride + offsets
    return tl.load(tile, mask & (slot >= 0), other=0.0)


@triton.jit
def convolve(
    conv: Convolution,
    bias: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    channel: tl.tensor,
    in_range: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the convolution and SiLU of these tokens [n, 1] and channels [1, m], and which results are real.

    Inputs from before the step come from the conv state in the sequence's source slot. A token whose state is
    saved writes its last inputs to its own slot. `bias` may be None.
    """
    sequence = tl.load(conv.sequence_of + token, token < tokens, other=-1)
    is_real = sequence >= 0
    live = is_real & in_range
    first = tl.load(conv.query_starts + sequence, is_real, other=0)
    source = tl.load(conv.sources + sequence, is_real, other=-1).to(tl.int64)
    save = tl.load(conv.saves + token, is_real, other=-1).to(tl.int64)
    conv_state = conv.states + channel

    acc = tl.zeros(live.shape, tl.float32)
    if bias is not None:
        acc += tl.load(bias + channel, in_range, other=0.0)
    for tap in tl.static_range(conv.KERNEL_SIZE):
        earlier = token - (conv.KERNEL_SIZE - 1 - tap)
        in_step = earlier >= first
        row = conv.x + earlier.to(tl.int64) * conv.x_stride
        inputs = tl.load(row + channel, live & in_step, other=0.0).to(tl.float32)
        if tap < conv.KERNEL_SIZE - 1:
            in_source = source * conv.slot_stride + (conv.KERNEL_SIZE - 1 + earlier - first) * conv.CHANNELS
            inputs += tl.load(conv_state + in_source, live & ~in_step & (source >= 0), other=0.0)
        if tap > 0:
            in_save = save * conv.slot_stride + (tap - 1) * conv.CHANNELS
            tl.store(conv_state + in_save, inputs, live & (save >= 0))
        acc += inputs * tl.load(conv.weights + tap * conv.CHANNELS + channel, in_range, other=0.0)
    return acc * tl.sigmoid(acc), live


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Computing 1 + small would lose the digits of a slow decay, so a Taylor series gives log1p there.
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(x > 0, x, 0.0) + log1p


@triton.jit
def decay_matrix(log_decay: tl.tensor) -> tl.tensor:
    """Return [CHUNK, CHUNK], whose entry (i, j) is the decay from token j to token i, or 0 if j is later.

    Each entry has a sum of its own. A difference of cumulative sums would be inexact after one steep decay.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    sums = tl.cumsum(tl.where(i > j, log_decay[:, None], 0.0), 0)
    return tl.where(i >= j, tl.exp(sums), 0.0)


@triton.jit
def dot(x: tl.tensor, y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Multiply two tiles with their operands rounded to `dtype`, without TF32."""
    return tl.dot(x.to(dtype), y.to(dtype), input_precision="ieee")


@triton.jit
def nth_chunked_sequence(query_starts: tl.tensor, sequences: tl.tensor, number: tl.tensor) -> tl.tensor:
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
def next_run(saves: tl.tensor, start: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the tokens of the chunk that holds `start`, the end of the run from there, and its save slot.

    The slot is -1 if the state after the run is not saved.
    """
    chunk_start = start // CHUNK * CHUNK
    token = chunk_start + tl.arange(0, CHUNK)
    slots = tl.load(saves + token, (token >= start) & (token < end), other=-1)
    stop = tl.min(tl.where(slots >= 0, token + 1, tl.minimum(end, chunk_start + CHUNK)))
    return token, stop, tl.max(tl.where(token + 1 == stop, slots, -1)).to(tl.int64)
