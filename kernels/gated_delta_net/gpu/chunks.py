"""The delta rule a chunk at a time, on tensor cores, for prompts.

A program holds VALUE_TILE rows of one head's matrix, and passes over one sequence's tokens in runs. A run
ends with its chunk (see delta_inverse.py), with the sequence, or at a token whose state is saved.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gated_delta_net.gpu.arguments import (
    CHUNK,
    MAX_RECURRENT,
    Net,
    below,
    columns_of,
    decays_between,
    gates_of,
    load_tile,
    matrix_tiles,
    product,
    tile_in_slot,
)
from tp_engine.kernels.ops import DeltaNet, StateBatch
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of

VALUE_TILE = tl.constexpr(16)  # 32 rows spill registers on sm_90.
MAX_PROGRAMS = 768  # A few for each processor of a large card.
SCANNED = tl.constexpr(128)  # Sequences at a time.


@triton.jit
def _long_sequence(query_starts: tl.tensor, sequences: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The sequence that has this number among those that take the chunked form, or -1."""
    found = -1
    first = 0
    while (found < 0) & (first < sequences):
        sequence = first + tl.arange(0, SCANNED)
        starts = tl.load(query_starts + sequence, sequence < sequences, other=0)
        ends = tl.load(query_starts + sequence + 1, sequence < sequences, other=0)
        counted = tl.where(ends - starts > MAX_RECURRENT, 1, 0)
        found = tl.max(tl.where((counted == 1) & (tl.cumsum(counted, 0) == number + 1), sequence, -1))
        number -= tl.sum(counted)
        first += SCANNED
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
def _pass_over(
    net: Net,
    start: tl.tensor,
    end: tl.tensor,
    source: tl.tensor,
    saves: tl.tensor,
    inverses: Rows,
    out: Rows,
) -> None:
    value = tl.program_id(0) * VALUE_TILE + tl.arange(0, VALUE_TILE)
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
        live_values = live[:, None] & below(value[None, :], net.VALUE_DIM, VALUE_TILE)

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
        _pass_over(net, start, end, tl.load(sources + sequence), saves, inverses, out)
        number += tl.num_programs(2)
        sequence = _long_sequence(query_starts, sequences, number)


def pass_over_chunks(batch: StateBatch, net: DeltaNet, argument: Net, out: Tensor) -> None:
    most_long = min(len(batch.sources), len(out) // MAX_RECURRENT.value)
    delta_chunks_kernel[matrix_tiles(net, VALUE_TILE.value, most_long, MAX_PROGRAMS)](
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
