"""A delta net as its kernels take it, and what they all compute from it.

A head's matrix is stored as [value_dim, key_dim], so that reading it sums along rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import DeltaNet
from tp_engine.kernels.runtime.gpu.host import cdiv, constant, next_power_of_2
from tp_engine.layers.gated_delta_net.spec import WORK_FLOATS

CHUNK = tl.constexpr(WORK_FLOATS)  # Tokens. The work buffer holds a row of a chunk's inverse for each.
MAX_RECURRENT = tl.constexpr(16)  # A sequence with more tokens than this in a step takes the chunked form.
MIN_DOT = 16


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
