"""The delta rule a chunk at a time, on tensor cores, for prompts.

A program holds VALUE_TILE rows of one head's matrix, and passes over one sequence's tokens in runs. A run
ends with its chunk (see delta_inverse.py), with the sequence, or at a token whose state is saved.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gpu.delta_layer import (
    CHUNK,
    MOST_RECURRENT,
    Net,
    columns_of,
    decays_between,
    gates_of,
    load_tile,
    matrix_tiles,
    product,
    tile_in_slot,
)
from tp_engine.kernels.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.ops import DeltaNet, StateBatch


@triton.jit
def _next_run(saves: tl.tensor, start: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tokens of the chunk that holds `start`, where the run from there stops, and its slot or -1."""
    chunk_start = start // CHUNK * CHUNK
    token = chunk_start + tl.arange(0, CHUNK)
    slots = tl.load(saves + token, (token >= start) & (token < end), other=-1)
    stop = tl.min(tl.where(slots >= 0, token + 1, tl.minimum(end, chunk_start + CHUNK)))
    return token, stop, tl.max(tl.where(token + 1 == stop, slots, -1)).to(tl.int64)


@triton.jit
def delta_chunks_kernel(
    net: Net,
    query_starts: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    inverses: Rows,
    out: Rows,
    VALUE_TILE: tl.constexpr,
) -> None:
    value = tl.program_id(0) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    start = tl.load(query_starts + sequence)
    end = tl.load(query_starts + sequence + 1)
    if end - start <= MOST_RECURRENT:
        return

    dtype: tl.constexpr = net.convolved.dtype.element_ty
    place = tl.arange(0, CHUNK)
    element = tl.arange(0, net.PADDED_KEY_DIM)[None, :]
    query_column, key_column, value_column = columns_of(net, head)
    in_slot, in_matrix = tile_in_slot(net, head, value)
    matrix = load_tile(net, tl.load(sources + sequence), in_slot, in_matrix)

    while start < end:
        token, stop, save = _next_run(saves, start, end)
        live = (token >= start) & (token < stop)
        live_keys = live[:, None] & (element < net.KEY_DIM)
        live_values = live[:, None] & (value < net.VALUE_DIM)[None, :]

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


def pass_over_chunks(batch: StateBatch, net: DeltaNet, argument: Net, out: Tensor) -> None:
    rows = 16 if out.dtype == torch.float32 else 32  # Without tensor cores, a product takes more registers.
    delta_chunks_kernel[matrix_tiles(len(batch.sources), net, rows)](
        net=argument,
        query_starts=batch.query_starts,
        sources=batch.sources,
        saves=batch.saves,
        inverses=rows_of(net.work),
        out=rows_of(out),
        VALUE_TILE=rows,
        num_warps=8,
        maxnreg=255,
    )
