"""The CPU's GEMM: out [tokens, rows] = x [tokens, columns] @ weights.T, on packed weights.

The weights stay in their stored type. A task takes a block of tokens and a part of the panels. It prepares
those tokens' inputs in the thread's scratch. Its tiles leave their sums there too, and the epilogue applies
the row scales, the bias and any activation on the way to `out`.
"""

import math
from typing import Any, NamedTuple

from numba import types
from numba.extending import register_jitable
from torch import Tensor

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.gemm.cpu.activation import ACTIVATIONS, SIDE_BY_SIDE, Activation, activate_panels
from tp_engine.kernels.gemm.cpu.float_tile import FloatTile
from tp_engine.kernels.gemm.cpu.inputs import prepare_inputs
from tp_engine.kernels.gemm.cpu.integer_tile import IntegerTile
from tp_engine.kernels.gemm.cpu.panels import PANEL, Packed, Panels, packing_of, panel_count, panels_of
from tp_engine.kernels.gemm.cpu.tile import PREFETCHES_IN_ORDER, WIDEST, NextPanels, Operand, Shape
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.cpu.intrinsics import (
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
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, call_kernel, rows
from tp_engine.kernels.runtime.cpu.simd import load, load_upto, store, store_upto
from tp_engine.kernels.runtime.cpu.workspace import BLOCK_TOKENS, TILE_FLOATS, TILE_ROWS, block_tokens

PART_PANELS = 128  # This many panels take far longer to multiply than their inputs take to prepare.
STREAM_LEAD = 4096  # How many bytes ahead of itself a task's only tile prefetches, with PREFETCHES_IN_ORDER.


class Work(NamedTuple):
    """A launch's tokens and panels, and how its tasks divide them."""

    tokens: int
    block: int  # Tokens in a task.
    first_panel: int
    end_panel: int
    parts: int  # The number of parts that the panels are cut into.
    sources: Ints  # [tokens] the row of x that each token reads. If it is null, each reads its own row.


class Tiles(NamedTuple):
    """How a task's tokens are shared among its tiles."""

    rows: int  # The fewest rows in any tile.
    longer: int  # The first `longer` tiles have one more row.


@instruction(Ints)
def no_sources(b: Any) -> Any:
    """Return the null pointer for `Work.sources`."""
    return I32.as_pointer()(None)


@instruction(types.void, Shape, Rows, Operand, Rows, NextPanels)
def _multiply(b: Any, shape: Shape, a: Rows, operand: Operand, c: Rows, ahead: NextPanels) -> None:
    kind = operand.data.kind
    tile = IntegerTile if isinstance(kind, Packed) and kind.packing.is_integer else FloatTile
    tile(b, shape, a, operand, c, ahead).emit_all()


@inlined
def _scale_and_shift(sums: Floats, weights: Panels, is_gated: bool, panel: int) -> None:
    """Apply the row scales and the bias to one token's sums for one panel."""
    low = load(sums, 0)
    high = load(sums, LANES)
    if is_given(weights.row_scales):
        low = low * weights.gain * load(weights.row_scales, panel * PANEL)
        high = high * weights.gain * load(weights.row_scales, panel * PANEL + LANES)
    if is_given(weights.bias) and is_gated:
        width = weights.rows // 2
        low = low + load_upto(weights.bias, panel * LANES, width)
        high = high + load_upto(weights.bias + width, panel * LANES, width)
    elif is_given(weights.bias):
        low = low + load_upto(weights.bias, panel * PANEL, weights.rows)
        high = high + load_upto(weights.bias, panel * PANEL + LANES, weights.rows)
    store(sums, 0, low)
    store(sums, LANES, high)


@inlined
def _finish(
    sums: Rows, shape: Shape, weights: Panels, activation: Activation, panel: int, gap: int, out: Rows
) -> None:
    """Run the epilogue on a tile's sums, and store them in `out`.

    The tile's first panel is `panel`, and the others lie `gap` apart.
    """
    is_gated = activation.linear != 0
    if is_given(weights.row_scales) or is_given(weights.bias):
        for row in range(shape.rows):
            for place in range(shape.panels):
                _scale_and_shift(row_of(sums, row) + place * PANEL, weights, is_gated, panel + place * gap)
    if is_gated:
        for first in range(0, shape.rows * shape.panels, SIDE_BY_SIDE):
            activate_panels(sums.data + first * PANEL, activation)
    for place in range(shape.panels):
        column = (panel + place * gap) * PANEL
        for row in range(shape.rows):
            values = row_of(sums, row) + place * PANEL
            if is_gated:
                store_upto(row_of(out, row), column // 2, weights.rows // 2, load(values, 0))
            else:
                store_upto(row_of(out, row), column, weights.rows, load(values, 0))
                store_upto(row_of(out, row), column + LANES, weights.rows, load(values, LANES))


@inlined
def _tile_start(tile: int, tiles: Tiles) -> int:
    return tile * tiles.rows + min(tile, tiles.longer)


@Kernel
def _matmul(
    task: int, scratch: Floats, x: Rows, weights: Panels, activation: Activation, out: Rows, work: Work
) -> None:
    block, part = divmod(task, work.parts)
    first_token = block * work.block
    tokens = min(work.block, work.tokens - first_token)
    tile_count = ceil_div(tokens, TILE_ROWS)
    tiles = Tiles(rows=tokens // tile_count, longer=tokens % tile_count)
    inputs = Rows(scratch + TILE_FLOATS, weights.input_stride)
    for tile in range(tile_count):
        start = _tile_start(tile, tiles)
        tile_rows = _tile_start(tile + 1, tiles) - start
        for row in range(tile_rows):
            token = first_token + start + row
            source = work.sources[token] if is_given(work.sources) else token
            prepare_inputs(weights, row_of(x, source), row_of(inputs, start), row, tile_rows)

    all_panels = work.end_panel - work.first_panel
    first_panel = work.first_panel + all_panels * part // work.parts
    end_panel = work.first_panel + all_panels * (part + 1) // work.parts
    # A tile's panels lie `gap` apart, so each carries on a stream that the tile before was reading.
    gap = ceil_div(end_panel - first_panel, WIDEST[min(tokens, TILE_ROWS)])
    # A panel's tiles each prefetch a share of the next one.
    share = ceil_div(weights.panel_size, tile_count)
    share_bytes = ceil_div(weights.panel_bytes, tile_count)
    lead = weights.panel_size
    if PREFETCHES_IN_ORDER and tile_count == 1:
        lead = STREAM_LEAD * weights.panel_size // weights.panel_bytes
    for panel in range(first_panel, first_panel + gap):
        panels = ceil_div(end_panel - panel, gap)
        operand = Operand(weights.data + panel * weights.panel_size, PANEL, gap * weights.panel_size)
        sums = Rows(scratch, panels * PANEL)
        for tile in range(tile_count):
            start = _tile_start(tile, tiles)
            shape = Shape(_tile_start(tile + 1, tiles) - start, panels, weights.columns)
            ahead = NextPanels(operand.data + (lead + tile * share), share_bytes)
            _multiply(shape, Rows(row_of(inputs, start), inputs.stride), operand, sums, ahead)
            own_out = Rows(row_of(out, first_token + start), out.stride)
            _finish(sums, shape, weights, activation, panel, gap, own_out)


@register_jitable
def even_block(tokens: int, most: int) -> int:
    """Return a block size, in whole tiles, that cuts the tokens into about equal blocks.

    Both Python and kernels may call it.
    """
    return ceil_div(ceil_div(tokens, ceil_div(tokens, most)), TILE_ROWS) * TILE_ROWS


def kernel_for(matrix: Matrix) -> Kernel:
    """Return the variant of the GEMM kernel for this matrix's packing."""
    return _matmul.reading(packing_of(matrix).pointer_type)


@instruction(types.void, int, Floats, Rows, Panels, Activation, Rows, Work)
def call_matmul(b: Any, address: Any, scratch: Any, *arguments: Any) -> None:
    """From another kernel, run the first task of the compiled GEMM at `address`, whatever its format."""
    call_kernel(b, address, [address.type(0), scratch, *flatten(arguments)])


def _divide(tokens: int, panels: int, largest_block: int, threads: int) -> tuple[int, int]:
    """Return the number of tokens in a task, and the number of parts that the panels are cut into.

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
    """Return the launch of a GEMM, with any gated activation fused into it."""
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
