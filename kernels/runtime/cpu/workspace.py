"""The CPU kernels' block sizes, and the memory that follows from them. No torch: the planner reads this."""

import math

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.mla.cpu.workspace import absorbed_floats, latent_scratch_floats
from tp_engine.kernels.sizes import Extents, MatrixShape
from tp_engine.quantization.formats import SMALLEST_GROUP, WeightFormat

ROW_ALIGNMENT = 32  # A packed matrix has a multiple of this many rows: whole panels at any vector width.
LINE_FLOATS = 16  # In a cache line, and in the widest vector.

WORD_BYTES = 4
FLOAT_CODES = ("float32", "fp8")  # Never multiplied as integers: they span too many powers of two.
INT16_SPAN = 256  # The most columns of int16 that share a scale.
INT16_HEADER_WORDS = 1  # A span of int16 begins with its float32 scale.
INT16_TURN = 16  # Columns in one turn of a tile's loop over int16.
INT8_SPAN = 32
CHUNK = 32  # Numbers of a span that are rounded side by side.

SPAN = 512  # Positions whose scores attention holds at once.
SCORE_STRIDE = SPAN + 48  # A tile may write one panel past the span.
TASK_ROWS = 96  # (token, query head) pairs in one attention task.
RUN_ROOM = SPAN * TASK_ROWS + 4 * LINE_FLOATS  # For the most runs in a span, and to stagger their four lists.
TASKS_PER_THREAD = 3  # Attention wants as many, to even out the threads.

TILE_ROWS = 6  # The most tokens in a tile.
TILE_FLOATS = 512
BLOCK_TOKENS = 48  # The fewest that are cut off for a matmul's task.
BLOCK_FLOATS = 64 * 1024  # Of inputs that a task reads again for each panel; they should stay in L2.
EXPERT_TOKENS = 1024  # A step's tokens go through the experts this many at a time.


def block_tokens(input_stride: int) -> int:
    """The most tokens in one task of a matmul, in whole tiles."""
    return max(BLOCK_TOKENS, BLOCK_FLOATS // input_stride // TILE_ROWS * TILE_ROWS)


def padded_stride(columns: int) -> int:
    """Rows that lie a power of two apart would compete for the same sets of the cache."""
    return round_up(columns, LINE_FLOATS) + LINE_FLOATS


def integer_row_bytes(format: WeightFormat, columns: int) -> int:
    """Of a format without groups that is multiplied as integers, less any row scale."""
    if format.is_quantized:
        return round_up(columns, INT8_SPAN)
    header_bytes = INT16_HEADER_WORDS * WORD_BYTES * math.ceil(columns / INT16_SPAN)
    return 2 * round_up(columns, INT16_TURN) + header_bytes


def packed_bytes(format: WeightFormat, rows: int, columns: int, is_exact: bool) -> int:
    """If not `is_exact`, this is for integer tiles, whose panels are never smaller."""
    format, columns = format.with_sorted_columns(columns)
    rows = round_up(rows, ROW_ALIGNMENT)
    if is_exact or format.group or format.codes in FLOAT_CODES:
        return format.size(rows, columns)
    column_scales = 0 if format.is_quantized else WORD_BYTES * round_up(columns, CHUNK)
    return rows * integer_row_bytes(format, columns) + format.size(rows, 0) + column_scales


def parked_shape(extents: Extents, threads: int) -> tuple[int, int]:
    """The attention tasks that may be split among threads, and the floats of one token's records in each."""
    spans = math.ceil(extents.context / SPAN) if threads > 1 else 1
    return TASKS_PER_THREAD * threads, spans * _query_group(extents) * _record_floats(extents)


def expert_buffers(extents: Extents) -> tuple[int, int]:
    """How many int32 and how many float32 hold the buckets and the results of `experts`."""
    integers = 0
    floats = 0
    for shape in extents.experts:
        pairs = min(EXPERT_TOKENS, extents.tokens) * shape.top_k
        down = shape.down.packed
        integers = max(integers, shape.held + 1 + 2 * pairs)
        floats = max(floats, pairs * (padded_stride(down.columns) + padded_stride(down.rows)))
    return integers, floats


def scratch_floats(extents: Extents) -> int:
    """Each thread's scratch, which the kernels use in turn."""
    rows = max(TASK_ROWS, _query_group(extents))
    attention = rows * (SCORE_STRIDE + 3 * _record_floats(extents)) + 4 * RUN_ROOM
    sampling = extents.vocab + LINE_FLOATS
    needs = [attention, sampling, *map(latent_scratch_floats, extents.latents)]
    needs += [_matmul_floats(matrix, extents.tokens) for matrix in extents.matrices]
    for shape in extents.experts:
        needs += [_matmul_floats(matrix, extents.tokens) for matrix in (shape.gate_up, shape.down)]
    return round_up(max(needs), 1024)


def workspace_bytes(extents: Extents, threads: int) -> int:
    tasks, parked_floats = parked_shape(extents, threads)
    arrivals = 8 * tasks
    shared_floats = tasks * parked_floats + sum(expert_buffers(extents)) + absorbed_floats(extents)
    return arrivals + 4 * (threads * scratch_floats(extents) + shared_floats)


def _matmul_floats(matrix: MatrixShape, tokens: int) -> int:
    """Room for a block of prepared inputs on any processor. The longest rows are floats in small groups."""
    columns = matrix.packed.columns
    longest_row = padded_stride(max(columns + 2 * columns // SMALLEST_GROUP, INT16_SPAN))
    return TILE_FLOATS + min(tokens * longest_row, max(BLOCK_FLOATS, BLOCK_TOKENS * longest_row))


def _query_group(extents: Extents) -> int:
    return math.ceil(extents.heads / extents.kv_heads)


def _record_floats(extents: Extents) -> int:
    """Room for a row's record (see softmax.py) at any vector width."""
    return round_up(extents.head_dim, ROW_ALIGNMENT) + 2 * LINE_FLOATS
