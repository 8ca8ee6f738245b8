"""The delta rule token by token, for the sequences that decode or verify drafts.

A program holds VALUE_TILE rows of one head's matrix in registers: it reads them once, and writes them once
for each state that is saved.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gated_delta_net.gpu.arguments import (
    MAX_RECURRENT,
    Net,
    columns_of,
    gates_of,
    load_tile,
    matrix_tiles,
    tile_in_slot,
)
from tp_engine.kernels.ops import DeltaNet, StateBatch
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of

VALUE_TILE = tl.constexpr(32)
MAX_PROGRAMS = 4096  # Several times what a large card runs at once.


@triton.jit
def _pass_over(
    net: Net, token: tl.tensor, end: tl.tensor, source: tl.tensor, saves: tl.tensor, out: Rows
) -> None:
    value = tl.program_id(0) * VALUE_TILE + tl.arange(0, VALUE_TILE)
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
            _pass_over(net, start, end, tl.load(sources + sequence), saves, out)
        sequence = tl.where(start < end, sequence + tl.num_programs(2), sequences)  # Padding comes last.


def recur(batch: StateBatch, net: DeltaNet, argument: Net, out: Tensor) -> None:
    delta_recurrence_kernel[matrix_tiles(net, VALUE_TILE.value, len(batch.sources), MAX_PROGRAMS)](
        net=argument,
        query_starts=batch.query_starts,
        sources=batch.sources,
        saves=batch.saves,
        sequences=len(batch.sources),
        out=rows_of(out),
        num_warps=4,
        maxnreg=255,
    )
