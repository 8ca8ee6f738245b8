"""out[tokens, rows] = x[tokens, columns] @ weights.T, on packed weights that stay in their stored type.

A task takes a block of tokens and a part of the panels. It prepares those tokens' inputs in the thread's
scratch. Its tiles leave their sums there too, and these go through the row scales, the bias and any
activation on their way to `out`.
"""

import math
from typing import Any, NamedTuple

from numba import types
from numba.extending import register_jitable
from torch import Tensor

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.cpu.activation import ACTIVATIONS, Activation, activate
from tp_engine.kernels.cpu.float_tile import FloatTile
from tp_engine.kernels.cpu.inputs import prepare_inputs
from tp_engine.kernels.cpu.integer_tile import IntegerTile
from tp_engine.kernels.cpu.intrinsics import (
    I32,
    LANES,
    Floats,
    Ints,
    Rows,
    ceil_div,
    flatten,
    inlined,
    instruction,
    is_given,
    row_of,
)
from tp_engine.kernels.cpu.launch import Kernel, Launch, call_kernel, rows
from tp_engine.kernels.cpu.panels import PANEL, Packed, Panels, packing_of, panel_count, panels_of
from tp_engine.kernels.cpu.simd import load, load_upto, store_upto
from tp_engine.kernels.cpu.tile import THIN_ROWS, WIDEST, NextPanels, Operand, Shape, Tile
from tp_engine.kernels.cpu.workspace import BLOCK_TOKENS, TILE_FLOATS, TILE_ROWS, block_tokens
from tp_engine.kernels.ops import Matrix

PART_PANELS = 128  # So many take far longer to multiply than their inputs take to prepare.


class Work(NamedTuple):
    """A launch's tokens and panels, and how its tasks divide them."""

    tokens: int
    block: int  # Tokens in a task.
    first_panel: int
    end_panel: int
    parts: int  # That the panels are cut into.
    sources: Ints  # [tokens] the row of x that each token reads. If absent, its own.


@instruction(Ints)
def no_sources(b: Any) -> Any:
    return I32.as_pointer()(None)


def _tile_for(operand: Operand) -> type[Tile]:
    kind = operand.data.kind
    return IntegerTile if isinstance(kind, Packed) and kind.packing.is_integer else FloatTile


@instruction(types.void, Shape, Rows, Operand, Rows)
def _stream(b: Any, shape: Shape, a: Rows, operand: Operand, c: Rows) -> None:
    """A thin tile over several long panels, which the hardware prefetches best."""
    _tile_for(operand)(b, shape, a, operand, c, ahead=None).emit_all(THIN_ROWS)


@instruction(types.void, Shape, Rows, Operand, Rows, NextPanels)
def _multiply(b: Any, shape: Shape, a: Rows, operand: Operand, c: Rows, ahead: NextPanels) -> None:
    _tile_for(operand)(b, shape, a, operand, c, ahead).emit_all(TILE_ROWS)


@inlined
def _finish(sums: Floats, weights: Panels, activation: Activation, panel: int, out: Floats) -> None:
    """Store one token's sums for one panel."""
    low = load(sums, 0)
    high = load(sums, LANES)
    if is_given(weights.row_scales):
        low = low * weights.gain * load(weights.row_scales, panel * PANEL)
        high = high * weights.gain * load(weights.row_scales, panel * PANEL + LANES)
    if activation.linear:
        column = panel * LANES
        width = weights.rows // 2
        if is_given(weights.bias):
            low = low + load_upto(weights.bias, column, width)
            high = high + load_upto(weights.bias + width, column, width)
        store_upto(out, column, width, activate(low, high, activation))
    else:
        column = panel * PANEL
        if is_given(weights.bias):
            low = low + load_upto(weights.bias, column, weights.rows)
            high = high + load_upto(weights.bias, column + LANES, weights.rows)
        store_upto(out, column, weights.rows, low)
        store_upto(out, column + LANES, weights.rows, high)


@Kernel
def _matmul(
    task: int, scratch: Floats, x: Rows, weights: Panels, activation: Activation, out: Rows, work: Work
) -> None:
    block, part = divmod(task, work.parts)
    first_token = block * work.block
    tokens = min(work.block, work.tokens - first_token)
    tiles = ceil_div(tokens, TILE_ROWS)
    inputs = Rows(scratch + TILE_FLOATS, weights.input_stride)
    for tile in range(tiles):
        start = tokens * tile // tiles
        tile_rows = tokens * (tile + 1) // tiles - start
        for row in range(tile_rows):
            token = first_token + start + row
            source = work.sources[token] if is_given(work.sources) else token
            prepare_inputs(weights, row_of(x, source), row_of(inputs, start), row, tile_rows)

    all_panels = work.end_panel - work.first_panel
    first_panel = work.first_panel + all_panels * part // work.parts
    end_panel = work.first_panel + all_panels * (part + 1) // work.parts
    # A tile's panels lie `gap` apart, so each carries on a stream that the tile before was reading.
    gap = ceil_div(end_panel - first_panel, WIDEST[min(work.tokens, TILE_ROWS)])
    share_bytes = ceil_div(weights.panel_bytes, tiles)
    for panel in range(first_panel, first_panel + gap):
        panels = ceil_div(end_panel - panel, gap)
        operand = Operand(weights.data + panel * weights.panel_size, PANEL, gap * weights.panel_size)
        sums = Rows(scratch, panels * PANEL)
        for tile in range(tiles):
            token = tokens * tile // tiles
            shape = Shape(tokens * (tile + 1) // tiles - token, panels, weights.columns)
            a = Rows(row_of(inputs, token), inputs.stride)
            if work.tokens <= THIN_ROWS:
                _stream(shape, a, operand, sums)
            else:  # The tiles of these panels each fetch their share of the next ones.
                share = operand.data + (weights.panel_size + weights.panel_size * tile // tiles)
                _multiply(shape, a, operand, sums, NextPanels(share, share_bytes))
            for row in range(shape.rows):
                target = row_of(out, first_token + token + row)
                for place in range(panels):
                    _finish(
                        row_of(sums, row) + place * PANEL, weights, activation, panel + place * gap, target
                    )


@register_jitable
def even_block(tokens: int, most: int) -> int:
    """Whole tiles of tokens, about as many in each block. Both Python and kernels may call it."""
    return ceil_div(ceil_div(tokens, ceil_div(tokens, most)), TILE_ROWS) * TILE_ROWS


def kernel_for(matrix: Matrix) -> Kernel:
    return _matmul.reading(packing_of(matrix).pointer_type)


@instruction(types.void, int, Floats, Rows, Panels, Activation, Rows, Work)
def call_matmul(b: Any, address: Any, scratch: Any, *arguments: Any) -> None:
    """From another kernel, run the first task of the compiled matmul at `address`, whatever its format."""
    call_kernel(b, address, [address.type(0), scratch, *flatten(arguments)])


def _divide(tokens: int, panels: int, largest_block: int, threads: int) -> tuple[int, int]:
    """The tokens in a task, and the parts that the panels are cut into.

    Each part prepares its block's inputs again, and each block reads its part's weights again.
    """
    blocks = ceil_div(tokens, largest_block)
    if tokens >= BLOCK_TOKENS * threads:
        blocks = round_up(blocks, threads)
    block = ceil_div(tokens, blocks)
    parts = threads // math.gcd(threads, ceil_div(tokens, block))
    # A step of few tokens is bound by memory, which one long stream for each thread reads best. With more
    # tokens, smaller tasks even out the threads.
    if tokens > TILE_ROWS:
        parts *= max(1, min(8, panels // (parts * PART_PANELS)))
    return block, min(panels, parts)


def linear(x: Tensor, matrix: Matrix, out: Tensor, threads: int, activation: str | None = None) -> Launch:
    tokens = len(x)
    weights = panels_of(matrix)
    panels = panel_count(matrix)
    block, parts = _divide(tokens, panels, block_tokens(weights.input_stride), threads)
    return kernel_for(matrix)(
        ceil_div(tokens, block) * parts,
        x=rows(x),
        weights=weights,
        activation=ACTIVATIONS[activation],
        out=rows(out),
        work=Work(tokens=tokens, block=block, first_panel=0, end_panel=panels, parts=parts, sources=None),
    )
