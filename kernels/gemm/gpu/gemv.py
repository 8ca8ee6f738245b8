"""The GEMV for a single token, in any weight format: out [1, width] from x [1, columns].

It is bound by memory bandwidth. A thread block takes only a few rows, so that thousands of blocks are in
flight. Each thread, or lane, loads 16 bytes of a row at a time and keeps its own sum until the end.

`norm_gemv` folds the residual add and the RMSNorm that come before into the same launch. Every thread block
must then normalize the whole token itself, so there are fewer blocks, and each takes many tiles in turn.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import Activation, Output, finish, output_of, store_tile, tile_rows
from tp_engine.kernels.gemm.gpu.formats import (
    Weights,
    code_biases,
    codes_per_load,
    has_biases,
    load_codes,
    load_groups,
    prefetch_codes,
    scaled_run,
    weights_of,
)
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.norm.gpu import NormArguments, add_and_normalize, norm_arguments
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.arrivals import is_last_to_arrive
from tp_engine.kernels.runtime.gpu.conversions import widen
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target

MAX_NORMED_COLUMNS = 16384  # The widest token that `norm_gemv` can hold in registers.
COLUMNS_PER_WARP = 1024  # In `norm_gemv`, where they take 32 registers of each thread.
REGISTERS_PER_SM = 1 << 16


class GemvTile(NamedTuple):
    """The part of the matrix that one thread block reads in each step of its loop."""

    rows: int
    lanes: int
    run: int  # Weights in one lane's load.
    warps: int


def gemv_tile(target: Target, matrix: Matrix) -> GemvTile:
    size = target.gemv_size(matrix.format)
    run = codes_per_load(matrix)
    lanes = min(32 * size.warps, next_power_of_2(cdiv(matrix.columns, run)))
    return GemvTile(rows=size.loads // lanes, lanes=lanes, run=run, warps=size.warps)


@triton.jit
def multiply_rows(x: tl.tensor, weights: Weights, rows: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Multiply one token by these rows, and return float32 [1, rows] without the per-row scales."""
    BLOCK_K: tl.constexpr = TILE.lanes * TILE.run
    total = tl.full([TILE.rows, BLOCK_K // scaled_run(weights.GROUP, TILE.run)], 0.0, tl.float32)
    for start in range(0, weights.columns, BLOCK_K):
        inputs = _load_runs(x, start + tl.arange(0, TILE.lanes) * TILE.run, weights.columns, TILE.run)
        total += _multiply_runs(inputs, weights, rows, start, TILE)
    return tl.sum(total, 1)[None, :]


@triton.jit
def _multiply_runs(
    inputs: tl.tensor, weights: Weights, rows: tl.tensor, start: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Multiply inputs [1, lanes, run] by a tile of weights, and return each run's sum, [rows, runs]."""
    BLOCK_K: tl.constexpr = TILE.lanes * TILE.run
    # Products are summed over a run of columns before its scale multiplies them. A load may hold two runs.
    RUN: tl.constexpr = scaled_run(weights.GROUP, TILE.run)
    codes = widen(load_codes(weights, rows, start, BLOCK_K), tl.float32)
    inputs = tl.reshape(inputs, [1, BLOCK_K // RUN, RUN])
    sums = tl.sum(tl.reshape(codes, [TILE.rows, BLOCK_K // RUN, RUN]) * inputs, 2)
    if has_biases(weights.CODES):
        sums -= tl.sum(code_biases(weights.CODES, RUN) * inputs, 2)
    if weights.GROUP > 0:
        scales, shifts = load_groups(weights, rows, start, BLOCK_K, RUN)
        sums *= scales
        if weights.groups.HAVE_SHIFTS:
            sums += shifts * tl.sum(inputs, 2)
    return sums


@triton.jit
def _load_runs(x: tl.tensor, first: tl.tensor, columns: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Load [1, lanes, RUN] inputs, from each lane's `first` column on.

    Joining 16-byte pieces keeps a run in the thread that holds its weights. One long load would be spread
    over several threads, and the weights would follow it through shared memory.
    """
    if RUN * x.dtype.element_ty.primitive_bitwidth <= 128:
        column = first[None, :, None] + tl.arange(0, RUN)[None, None, :]
        runs = tl.load(x + column, column < columns, other=0.0).to(tl.float32)
    else:
        low = _load_runs(x, first, columns, RUN // 2)
        high = _load_runs(x, first + RUN // 2, columns, RUN // 2)
        runs = tl.reshape(tl.permute(tl.join(low, high), 0, 1, 3, 2), [1, first.shape[0], RUN])
    return runs


@triton.jit
def gemv_kernel(x: tl.tensor, weights: Weights, out: Output, TILE: tl.constexpr) -> None:
    tile = tl.program_id(0)
    rows = tile_rows(tile, out, TILE.rows)
    prefetch_codes(weights, rows, 0, TILE.lanes * TILE.run)
    wait_for_previous_kernel()
    sums = multiply_rows(x, weights, rows, TILE)
    token = tl.arange(0, 1)
    store_tile(out, finish(sums, rows, weights.row_scales, weights.bias, out), tile, token, token == 0)


def gemv(target: Target, x: Tensor, matrix: Matrix, activation: Activation | None, out: Tensor) -> None:
    tile = gemv_tile(target, matrix)
    gemv_kernel[(cdiv(matrix.rows, tile.rows),)](
        x=x,
        weights=weights_of(matrix, target),
        out=output_of(out, activation),
        TILE=tile,
        num_warps=tile.warps,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["tiles"])
def norm_gemv_kernel(
    norm: NormArguments,
    x: Rows,
    weights: Weights,
    out: Output,
    counter: tl.tensor,
    tiles: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    BLOCK_K: tl.constexpr = TILE.lanes * TILE.run  # This is a whole row.
    blocks = tl.num_programs(0)
    prefetch_codes(weights, tile_rows(tl.program_id(0), out, TILE.rows), 0, BLOCK_K)
    wait_for_previous_kernel()

    dtype: tl.constexpr = x.base.dtype.element_ty
    first = tl.arange(0, TILE.lanes) * TILE.run
    states = _load_runs(norm.x.base, first, norm.x.width, TILE.run)
    states += _load_runs(norm.residual.base, first, norm.x.width, TILE.run)
    total = states.to(dtype)
    states = total.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(tl.sum(states * states, 2), 1) / norm.x.width + norm.eps)[:, None, None]

    # The sum replaces the residual in place, so only the last block to have read the residual may store it.
    if is_last_to_arrive(counter, blocks):
        only_token = tl.full([1, 1], 0, tl.int32)
        add_and_normalize(norm, x, only_token, tl.arange(0, BLOCK_K)[None, :], only_token == 0)

    inputs = total.to(tl.float32) * inverse_rms * _load_runs(norm.weight, first, norm.x.width, TILE.run)
    inputs = inputs.to(dtype).to(tl.float32)

    token = tl.arange(0, 1)
    for tile in range(tl.program_id(0), tiles, blocks):
        rows = tile_rows(tile, out, TILE.rows)
        prefetch_codes(weights, tile_rows(tile + blocks, out, TILE.rows), 0, BLOCK_K)
        sums = tl.sum(_multiply_runs(inputs, weights, rows, 0, TILE), 1)[None, :]
        store_tile(out, finish(sums, rows, weights.row_scales, weights.bias, out), tile, token, token == 0)


def norm_gemv(
    target: Target,
    norm: InputNorm,
    x: Tensor,
    matrix: Matrix,
    activation: Activation | None,
    out: Tensor,
    counter: Tensor,
) -> None:
    """Apply `norm` into x and multiply, in one launch. `counter` is one of those of arrivals.py."""
    run = codes_per_load(matrix)
    width = max(run, next_power_of_2(matrix.columns))
    warps = max(1, width // COLUMNS_PER_WARP)
    registers = 168 if warps <= 4 else 128  # A wide block would otherwise have an SM to itself.
    rows = 4 if matrix.format.bits < 8 and warps <= 4 else 2
    tile = GemvTile(rows=rows, lanes=width // run, run=run, warps=warps)
    blocks_per_sm = REGISTERS_PER_SM // (32 * warps * registers)
    tiles = cdiv(matrix.rows, tile.rows)
    # All the blocks fit the card at once, and each takes about as many tiles as any other.
    tiles_per_block = cdiv(tiles, target.num_sms * blocks_per_sm)
    norm_gemv_kernel[(cdiv(tiles, tiles_per_block),)](
        norm=norm_arguments(norm.update, norm.weight, norm.eps, norm.residual),
        x=rows_of(x),
        weights=weights_of(matrix, target),
        out=output_of(out, activation),
        counter=counter,
        tiles=tiles,
        TILE=tile,
        num_warps=tile.warps,
        maxnreg=registers,
        launch_pdl=target.uses_pdl,
    )
