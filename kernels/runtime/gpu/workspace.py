"""The sizes of the Triton back end's workspace. The planner reads this module, so it does not import torch.

Kernels run one after another, so they all share one scratch buffer. Attention and the dense GEMMs cut their
work to fit it. The MoE and the sampler cannot, so it is as large as they need.
"""

import math

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.indexer.workspace import gpu_scores_shape
from tp_engine.kernels.mla.gpu.workspace import latent_scratch_bytes
from tp_engine.kernels.sizes import Extents, MatrixShape, MoEShape
from tp_engine.quantization.formats import FP8, ITEM_BYTES, PUBLISHED_FORMATS, WeightFormat

SCRATCH_LIMIT = 64 << 20  # The most bytes that are set aside for kernels that can do with less.
ALIGNMENT = 16  # Bytes.
SHORT_QUERY = 16  # A sequence with more tokens in a step takes the context pass, and shares no prefix pass.
KV_SPLITS = 32  # The most split-KV parts of a shared prefix, and the usual most of a sequence's own pages.
KV_PER_SPLIT = 64  # The fewest positions in a split-KV part.
SPLIT_TOKENS = 256  # However small the batch, the scratch has room to split a prompt of this many tokens.
COUNTERS = 4096  # The atomic counters of arrivals.py. No launch that is split has this many thread blocks.
SMALL_BATCH = 64  # Up to this many tokens, a GEMM is bound by reading its weights.
# These weights run on fp8 tensor cores, with fp8 activations, in any step of at least MIN_FP8_TOKENS.
FP8_GEMM_FORMATS = (FP8, PUBLISHED_FORMATS["fp8-block"])
MIN_FP8_TOKENS = 17
# The activations' types in which a small batch's norms may be folded into GEMMs. float16 lacks the range.
FOLDED_NORM_DTYPES = ("bfloat16", "float32")
BLOCK_TOKEN_UNIT = 4  # cuBLAS's block-fp8 GEMM takes only multiples of this many tokens.
K_SPLITS = 8  # The most parts that split-K cuts a GEMM into.
MIN_TILE_ROWS = 64  # The fewest rows of the weights that a GEMM's tile may have.
PAIR_TILES = (16, 32, 64, 128)  # The numbers of routed tokens that a tile of an MoE GEMM may have.
MAX_PAIR_TILE = 256  # The most that one of Humming's may have.
HUMMING_TILE = (256, 128)  # Humming would pad a matrix to multiples of this many rows and columns.
PAGE_TABLES = 64  # The most block tables that a model may have.
LOGIT_TILE = 2048  # The logits that one thread block of the sampler scans.
LOGIT_GROUP = 32  # The sampler keeps the maximum of each group of this many logits.
LOGIT_TILE_WORDS = 2 * LOGIT_TILE // LOGIT_GROUP + 4  # The words of the sampler's summary of one tile.
FLOAT32_BYTES = ITEM_BYTES["float32"]
INT32_BYTES = ITEM_BYTES["int32"]


def workspace_bytes(extents: Extents) -> int:
    """Return the bytes that `TritonOps` allocates when it is constructed."""
    columns = extents.gated_rows + gathered_columns(extents)
    activations = extents.tokens * columns * ITEM_BYTES[extents.dtype]
    integers = math.prod(groups_shape(extents)) + math.prod(splits_shape(extents)) + COUNTERS
    return scratch_bytes(extents) + activations + integers * INT32_BYTES


def packed_bytes(format: WeightFormat, rows: int, columns: int) -> int:
    """Return the bytes of a matrix's planes after `pack`."""
    packed = MatrixShape(format, rows, columns).packed
    return packed.format.size(rows, packed.columns)


def scratch_bytes(extents: Extents) -> int:
    """Return the size of the shared scratch buffer."""
    wanted = [
        _attention_bytes(extents),
        *(
            KV_SPLITS * min(extents.tokens, SHORT_QUERY) * heads * (width + 1) * FLOAT32_BYTES
            for heads, width in extents.shared_kv
        ),
        *(_matmul_bytes(extents, each.packed) for each in extents.matrices),
    ]
    needed = [_sampling_bytes(extents), *(_experts_bytes(extents, each) for each in extents.experts)]
    needed += [latent_scratch_bytes(extents, each) for each in extents.latents]
    needed.append(math.prod(gpu_scores_shape(extents)) * FLOAT32_BYTES)
    return round_up(max([min(SCRATCH_LIMIT, max(wanted)), *needed]), ALIGNMENT)


def gathered_columns(extents: Extents) -> int:
    """Return the columns of the widest act-order matrix, whose inputs must be permuted first."""
    return max((_gathered_columns(matrix) for matrix in extents.matrices), default=0)


def groups_shape(extents: Extents) -> tuple[int, int, int]:
    """Return the shape of the prefix groups: 3 aligned int32 tensors for each table, and a spare set."""
    return PAGE_TABLES + 1, 3, round_up(extents.sequences, ALIGNMENT // INT32_BYTES)


def splits_shape(extents: Extents) -> tuple[int, int, int]:
    """Return the shape of the split-KV plans: 6 aligned int32 tensors for each table, and a spare set."""
    return PAGE_TABLES + 1, 6, round_up(extents.sequences + 1, ALIGNMENT // INT32_BYTES)


def most_pair_tiles(pairs: int, held: int, tile_pairs: int) -> int:
    """Return the most MoE tiles that any routing of `pairs` routed tokens needs.

    At worst, each expert's last tile holds a single token.
    """
    experts_in_use = min(pairs, held)
    return experts_in_use + (pairs - experts_in_use) // tile_pairs


def suits_humming(matrix: MatrixShape, dtype: str) -> bool:
    """Whether Humming can multiply by a matrix, in no more memory than it takes in our own layout."""
    format = matrix.format
    if dtype == "float32" or matrix.rows % HUMMING_TILE[0] or matrix.columns % HUMMING_TILE[1]:
        return False
    if format.codes == "e2m1":  # In float16 it would flush the smaller of MXFP4's scales.
        return format in (PUBLISHED_FORMATS["mxfp4"], PUBLISHED_FORMATS["nvfp4"]) and dtype == "bfloat16"
    if format.codes != "int4" or format.scales not in ("float16", "bfloat16") or format.offsets == "mins":
        return False
    is_plain = format == WeightFormat("int4", format.scales, format.group, format.offsets)
    return is_plain and format.group.bit_count() == 1


def humming_experts_bytes(tokens: int, experts: MoEShape, dtype: str) -> int:
    """Return the scratch that an MoE step of this many tokens takes on Humming."""
    pairs = tokens * experts.top_k
    # The inputs, the product of gate and up, the gated values, and the results.
    columns = experts.gate_up.columns + experts.gate_up.rows + experts.down.columns + experts.down.rows
    sorted_pairs = 2 * pairs + min(pairs, experts.held) * (MAX_PAIR_TILE + 1) + 1
    return pairs * columns * ITEM_BYTES[dtype] + sorted_pairs * INT32_BYTES + 8 * ALIGNMENT


def _gathered_columns(matrix: MatrixShape) -> int:
    packed = matrix.packed
    return packed.columns if packed.format.is_permuted else 0


def _attention_bytes(extents: Extents) -> int:
    queries = min(extents.tokens, max(SPLIT_TOKENS, extents.sequences * SHORT_QUERY)) * extents.heads
    parts = 2 * min(KV_SPLITS, math.ceil(extents.context / KV_PER_SPLIT)) + 1
    return parts * queries * (extents.head_dim + 1) * FLOAT32_BYTES


def _sampling_bytes(extents: Extents) -> int:
    return extents.logit_rows * math.ceil(extents.vocab / LOGIT_TILE) * LOGIT_TILE_WORDS * FLOAT32_BYTES


def _matmul_bytes(extents: Extents, matrix: MatrixShape) -> int:
    split_sums = K_SPLITS * min(extents.tokens, SMALL_BATCH) * matrix.rows * FLOAT32_BYTES
    if suits_humming(matrix, extents.dtype):  # It may need contiguous copies of a token's inputs and results.
        split_sums = max(split_sums, (matrix.rows + matrix.columns) * ITEM_BYTES[extents.dtype])
    # A folded norm's sums of squares lie before the partial sums, with a row for each tile of the matrix.
    split_sums += math.ceil(matrix.rows / MIN_TILE_ROWS) * SMALL_BATCH * FLOAT32_BYTES
    wanted = split_sums + _fp8_input_bytes(round_up(extents.tokens, BLOCK_TOKEN_UNIT), matrix)
    if matrix.format in FP8_GEMM_FORMATS and matrix.format.group:  # cuBLAS reads a transposed copy of these.
        wanted += matrix.rows * (matrix.columns // matrix.format.group) * FLOAT32_BYTES
    if matrix.format == WeightFormat(extents.dtype) or extents.tokens <= SMALL_BATCH:
        return wanted
    return max(wanted, matrix.rows * matrix.columns * ITEM_BYTES[extents.dtype])  # The expanded weights.


def fp8_token_bytes(format: WeightFormat, columns: int) -> int:
    """Return the bytes of one token's inputs to a matrix as fp8, with their scales."""
    return columns + FLOAT32_BYTES * (columns // format.group if format.group else 1)


def _fp8_input_bytes(tokens: int, matrix: MatrixShape) -> int:
    """Return the bytes of a matrix's inputs as fp8, or 0 if they are never rounded to it."""
    if matrix.format not in FP8_GEMM_FORMATS:
        return 0
    return tokens * fp8_token_bytes(matrix.format, matrix.columns) + 4 * ALIGNMENT


def _experts_bytes(extents: Extents, experts: MoEShape) -> int:
    pairs = extents.tokens_for(experts) * experts.top_k
    widths = [
        _gathered_columns(experts.gate_up),
        experts.down.packed.columns,  # The gated values.
        _gathered_columns(experts.down),
        experts.down.rows,  # The results.
    ]
    activations = sum(round_up(pairs * width * ITEM_BYTES[extents.dtype], ALIGNMENT) for width in widths)
    sorted_pairs = max(most_pair_tiles(pairs, experts.held, size) * (size + 1) for size in PAIR_TILES)
    rounded = max(_fp8_input_bytes(extents.tokens, experts.gate_up), _fp8_input_bytes(pairs, experts.down))
    ours = activations + (sorted_pairs + 1) * INT32_BYTES + 3 * ALIGNMENT + rounded
    if suits_humming(experts.gate_up, extents.dtype):  # Humming's steps are cut to fit, down to one token.
        return max(ours, humming_experts_bytes(1, experts, extents.dtype))
    return ours
