"""The CPU kernels' block sizes, and the size of the workspace that follows from them.

The planner reads this module, so it does not import torch.
"""

import math

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.indexer import workspace as indexer
from tp_engine.kernels.mla.cpu.workspace import absorbed_floats, shared_kv_scratch_floats
from tp_engine.kernels.sizes import Extents, MatrixShape
from tp_engine.quantization.formats import SMALLEST_GROUP, WeightFormat

ROW_ALIGNMENT = 32  # A packed matrix has a multiple of this many rows: whole panels at any vector width.
LINE_FLOATS = 16  # The floats in a cache line, and in the widest vector.

WORD_BYTES = 4
FLOAT_CODES = ("float32", "fp8")  # These span too many powers of two to be read as integers.
INT16_SPAN = 256  # The most columns of int16 that share a scale.
INT16_HEADER_WORDS = 1  # A span of int16 begins with its float32 scale.
INT16_TURN = 16  # The columns in one iteration of a tile's loop over int16.
INT8_SPAN = 32
CHUNK = 32  # This many numbers of a span are rounded side by side.
FP8_AS_INT8 = WeightFormat("int8", scales="float16", group=INT8_SPAN, has_row_scales=True)

SPAN = 512  # Positions whose scores attention holds at once.
SCORE_STRIDE = SPAN + 48  # A tile may write one panel past the span.
TASK_ROWS = 96  # (token, query head) pairs in one attention task.
RUN_ROOM = SPAN * TASK_ROWS + 4 * LINE_FLOATS  # For the most runs in a span, and to stagger their five lists.
TASKS_PER_THREAD = 3  # Attention aims for this many tasks for each thread, to balance the load.

TILE_ROWS = 6  # The most tokens in a tile.
TILE_FLOATS = 512
BLOCK_TOKENS = 48  # A GEMM's task may take at least this many tokens, however long their rows are.
# The floats of inputs that a task reads again for each panel. They should stay in L2.
BLOCK_FLOATS = 64 * 1024
EXPERT_TOKENS = 1024  # A step's tokens go through the experts this many at a time.


def block_tokens(input_stride: int) -> int:
    """Return the most tokens in one task of a GEMM, in whole tiles."""
    return max(BLOCK_TOKENS, BLOCK_FLOATS // input_stride // TILE_ROWS * TILE_ROWS)


def padded_stride(columns: int) -> int:
    """Return a padded row stride. Rows a power of two apart would compete for the same cache sets."""
    return round_up(columns, LINE_FLOATS) + LINE_FLOATS


def integer_row_bytes(format: WeightFormat, columns: int) -> int:
    """Return the bytes of a packed row, for a format without groups that is multiplied as integers.

    Any per-row scale is not counted.
    """
    if format.is_quantized:
        return round_up(columns, INT8_SPAN)
    header_bytes = INT16_HEADER_WORDS * WORD_BYTES * math.ceil(columns / INT16_SPAN)
    return 2 * round_up(columns, INT16_TURN) + header_bytes


def becomes_int8(format: WeightFormat, columns: int) -> bool:
    """Whether a matrix is rewritten as FP8_AS_INT8 for integer tiles, as gemm/cpu/fp8.py describes."""
    is_plain_fp8 = format.codes == "fp8" and not (format.block or format.has_row_scales)
    return is_plain_fp8 and math.gcd(format.group, columns) % INT8_SPAN == 0


def packed_bytes(format: WeightFormat, rows: int, columns: int, is_exact: bool) -> int:
    """Return the bytes of a matrix after `pack`.

    Unless `is_exact`, this assumes integer tiles, whose panels are never smaller.
    """
    format, columns = format.with_sorted_columns(columns)
    rows = round_up(rows, ROW_ALIGNMENT)
    if not is_exact and becomes_int8(format, columns):
        return max(FP8_AS_INT8.size(rows, columns), format.size(rows, columns))
    if is_exact or format.group or format.codes in FLOAT_CODES:
        return format.size(rows, columns)
    column_scales = 0 if format.is_quantized else WORD_BYTES * round_up(columns, CHUNK)
    return rows * integer_row_bytes(format, columns) + format.size(rows, 0) + column_scales


def parked_shape(extents: Extents, threads: int) -> tuple[int, int]:
    """Return the shape of the buffer for split attention's partial results.

    It has a row for each token and KV head that may be split among threads, with its softmax states.
    """
    spans = math.ceil(extents.context / SPAN) if threads > 1 else 1
    return TASKS_PER_THREAD * threads, spans * _query_group(extents) * _softmax_state_floats(extents)


def expert_buffers(extents: Extents) -> tuple[int, int]:
    """Return how many int32 and how many float32 the MoE needs, for its sorted tokens and its results."""
    integers = 0
    floats = 0
    for shape in extents.experts:
        pairs = min(EXPERT_TOKENS, extents.tokens_for(shape)) * shape.top_k
        down = shape.down.packed
        integers = max(integers, shape.held + 1 + 2 * pairs)
        floats = max(floats, pairs * (padded_stride(down.columns) + padded_stride(down.rows)))
    return integers, floats


def scratch_floats(extents: Extents) -> int:
    """Return the size of each thread's scratch, which the kernels use in turn."""
    rows = max(TASK_ROWS, _query_group(extents))
    attention = rows * (2 * SCORE_STRIDE + 3 * _softmax_state_floats(extents)) + 5 * RUN_ROOM
    sampling = extents.vocab + LINE_FLOATS
    needs = [attention, sampling, *(shared_kv_scratch_floats(it.cached_dim) for it in extents.latents)]
    needs += [shared_kv_scratch_floats(head_dim) for _, head_dim in extents.shared_kv]
    needs += map(indexer.cpu_scratch_floats, extents.indexers)
    needs += [_matmul_floats(matrix, extents.tokens) for matrix in extents.matrices]
    for shape in extents.experts:
        needs += [_matmul_floats(matrix, extents.tokens) for matrix in (shape.gate_up, shape.down)]
    return round_up(max(needs), 1024)


def workspace_bytes(extents: Extents, threads: int) -> int:
    """Return the bytes that `NumbaOps` allocates when it is constructed."""
    tasks, parked_floats = parked_shape(extents, threads)
    arrivals = 8 * tasks
    shared_floats = tasks * parked_floats + sum(expert_buffers(extents)) + absorbed_floats(extents)
    shared_floats += math.prod(indexer.cpu_scores_shape(extents))
    return arrivals + 4 * (threads * scratch_floats(extents) + shared_floats)


def _matmul_floats(matrix: MatrixShape, tokens: int) -> int:
    """Return the scratch for a block of prepared GEMM inputs, on any CPU.

    The longest rows are those of float tiles with small groups.
    """
    columns = matrix.packed.columns
    longest_row = padded_stride(max(columns + 2 * columns // SMALLEST_GROUP, INT16_SPAN))
    return TILE_FLOATS + min(tokens * longest_row, max(BLOCK_FLOATS, BLOCK_TOKENS * longest_row))


def _query_group(extents: Extents) -> int:
    return math.ceil(extents.heads / extents.kv_heads)


def _softmax_state_floats(extents: Extents) -> int:
    """Return the floats of one query row's online-softmax state, at any vector width."""
    return round_up(extents.head_dim, ROW_ALIGNMENT) + 2 * LINE_FLOATS
