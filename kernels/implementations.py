"""The implementations of each operation, in order of preference.

The planner reads this module, so it does not import torch.

The start-up check tries them on the user's own machine, and an implementation that fails there gives way to
the next. Every operation ends with the plain torch reference, so a failure costs speed and not the service.
"""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field

from tp_engine.kernels.sizes import Extents

REFERENCE_SLICE = 2**21  # The reference works on about this many elements at a time.
REFERENCE_TEMPORARIES = 12  # At most this many tensors of that size are alive at once.
FLOAT64_BYTES = 8


class Operation(StrEnum):
    """A group of `Ops` methods that one implementation must serve together, since they share a layout."""

    NORM = "RMSNorm"
    ELEMENTWISE = "elementwise"
    REPLAY = "graph replay"  # It is checked before the GEMMs, which are timed in graphs.
    EMBEDDING = "embedding"
    GEMM = "GEMM"
    ROUTING = "MoE routing"
    MOE = "MoE"  # LoRA adapters run as experts too.
    ATTENTION = "attention"
    MLA = "MLA"
    INDEXER = "sparse indexer"
    DELTA_NET = "Gated DeltaNet"
    MAMBA2 = "Mamba-2"
    COMPRESSED_ATTENTION = "compressed attention"
    HYPER_CONNECTIONS = "hyper-connections"
    ENCODER = "encoder"
    LOGITS = "logit processing"
    SAMPLING = "sampling"


class Implementation(NamedTuple):
    """One way to run some operations.

    If it fails the start-up check for one of them, it is rejected for all.
    """

    name: str
    operations: tuple[Operation, ...]
    # A special implementation serves only some shapes, formats or cards, and is chosen call by call.
    is_special: bool = False


REFERENCE = Implementation("plain torch", tuple(Operation))

# gemm/gpu/dispatch.py says which calls each of these supports. They share one scratch buffer.
GEMV = Implementation("Triton GEMV", (Operation.GEMM,), is_special=True)
SCALED_MM = Implementation("torch._scaled_mm", (Operation.GEMM,), is_special=True)
FP8_GEMM = Implementation("Triton fp8 GEMM", (Operation.GEMM,), is_special=True)
BLOCK_SCALED_MM = Implementation("torch._scaled_mm with block scales", (Operation.GEMM,), is_special=True)
BLOCK_FP8_GEMM = Implementation("Triton block-fp8 GEMM", (Operation.GEMM,), is_special=True)
NORM_GEMV = Implementation("Triton GEMV with its RMSNorm", (Operation.GEMM,), is_special=True)
# The two ways to run a small batch from one block's projection to the next block's first GEMM.
FOLDED_NORM = Implementation("Triton GEMMs with the RMSNorm between", (Operation.GEMM,), is_special=True)
SEPARATE_NORM = Implementation("GEMMs with a separate RMSNorm", (Operation.GEMM,), is_special=True)
# Without it, a norm or an activation is launched before the quantizer of an fp8 GEMM.
FUSED_QUANTIZATION = Implementation("Triton fused fp8 quantization", (Operation.GEMM,), is_special=True)
CUBLAS = Implementation("cuBLAS", (Operation.GEMM,), is_special=True)
CUBLAS_TO_FLOAT32 = Implementation("cuBLAS with float32 results", (Operation.GEMM,), is_special=True)
DEQUANTIZED_CUBLAS = Implementation("cuBLAS on dequantized weights", (Operation.GEMM,), is_special=True)
SPLIT_K_GEMM = Implementation("Triton GEMM", (Operation.GEMM,), is_special=True)
UNSPLIT_GEMM = Implementation("Triton GEMM without split-K", (Operation.GEMM,))
# It has a layout of its own, so it is chosen for a matrix at every step size, before the weights load.
HUMMING = Implementation("Humming", (Operation.GEMM, Operation.MOE), is_special=True)
FP8_MOE = Implementation("Triton MoE with fp8 activations", (Operation.MOE,), is_special=True)
# Without it, the same kernels run, each after the one before has ended.
PDL = Implementation("programmatic dependent launch", (Operation.REPLAY,), is_special=True)
# It takes the long prompts of a step, and only where it has been timed as faster.
CUDNN_ATTENTION = Implementation("cuDNN paged attention", (Operation.ATTENTION,), is_special=True)
SPLIT_KV_ATTENTION = Implementation("Triton attention with split-KV decoding", (Operation.ATTENTION,))

TRITON = (
    Implementation("Triton RMSNorm", (Operation.NORM,)),
    Implementation("Triton elementwise", (Operation.ELEMENTWISE,)),
    Implementation("Triton embedding", (Operation.EMBEDDING,)),
    GEMV,
    SCALED_MM,
    FP8_GEMM,
    BLOCK_SCALED_MM,
    BLOCK_FP8_GEMM,
    NORM_GEMV,
    FOLDED_NORM,
    SEPARATE_NORM,
    FUSED_QUANTIZATION,
    HUMMING,
    CUBLAS,
    CUBLAS_TO_FLOAT32,
    DEQUANTIZED_CUBLAS,
    SPLIT_K_GEMM,
    UNSPLIT_GEMM,
    Implementation("Triton routing", (Operation.ROUTING,)),
    FP8_MOE,
    Implementation("Triton MoE", (Operation.MOE,)),
    CUDNN_ATTENTION,
    SPLIT_KV_ATTENTION,
    Implementation("Triton context FMHA alone", (Operation.ATTENTION,)),
    Implementation("Triton MLA", (Operation.MLA,)),
    Implementation("Triton sparse indexer", (Operation.INDEXER,)),
    Implementation("Triton Gated DeltaNet", (Operation.DELTA_NET,)),
    Implementation("Triton Mamba-2", (Operation.MAMBA2,)),
    Implementation("Triton compressed attention", (Operation.COMPRESSED_ATTENTION,)),
    Implementation("Triton hyper-connections", (Operation.HYPER_CONNECTIONS,)),
    Implementation("Triton encoder", (Operation.ENCODER,)),
    Implementation("Triton logit processing", (Operation.LOGITS,)),
    Implementation("Triton sampler", (Operation.SAMPLING,)),
    PDL,
    Implementation("CUDA graphs", (Operation.REPLAY,)),
)

# On a CPU the weights are packed for one kind of tile, so all operations that read them switch together.
READERS_OF_WEIGHTS = (Operation.EMBEDDING, Operation.GEMM, Operation.MOE, Operation.MLA)
INTEGER_TILES = Implementation("Numba integer tiles", (*READERS_OF_WEIGHTS, Operation.ATTENTION))

NUMBA = (
    Implementation("Numba RMSNorm", (Operation.NORM,)),
    Implementation("Numba elementwise", (Operation.ELEMENTWISE,)),
    INTEGER_TILES,
    Implementation("Numba float32 tiles", READERS_OF_WEIGHTS),
    Implementation("Numba routing", (Operation.ROUTING,)),
    Implementation("Numba attention", (Operation.ATTENTION,)),
    Implementation("Numba sparse indexer", (Operation.INDEXER,)),
    Implementation("Numba Gated DeltaNet", (Operation.DELTA_NET,)),
    Implementation("Numba Mamba-2", (Operation.MAMBA2,)),
    Implementation("Numba compressed attention", (Operation.COMPRESSED_ATTENTION,)),
    Implementation("Numba hyper-connections", (Operation.HYPER_CONNECTIONS,)),
    Implementation("Numba encoder", (Operation.ENCODER,)),
    Implementation("Numba logit processing", (Operation.LOGITS,)),
    Implementation("Numba sampler", (Operation.SAMPLING,)),
    Implementation("recorded launches", (Operation.REPLAY,)),
)

IMPLEMENTATION_NAMES = tuple(it.name for it in (*TRITON, *NUMBA))


def implementations_of(triton: bool, may_round_inputs: bool) -> tuple[Implementation, ...]:
    """Return a back end's implementations.

    A float32 model may not round its GEMM inputs, so it has no integer tiles.
    """
    if triton:
        return TRITON
    return tuple(it for it in NUMBA if may_round_inputs or it is not INTEGER_TILES)


class Selection(Struct, frozen=True, forbid_unknown_fields=True):
    """The start-up check's result: where this machine departs from the order of preference.

    All the ranks of a world have the same selection.
    """

    rejected: dict[str, str] = field(default_factory=dict)  # Why each implementation failed, by its name.
    # The implementation that was timed as clearly faster than the preferred one, by a GEMM's description.
    fastest: dict[str, str] = field(default_factory=dict)

    def allows(self, implementation: Implementation) -> bool:
        return implementation.name not in self.rejected

    def general(self, operation: Operation, implementations: tuple[Implementation, ...]) -> Implementation:
        """Return the first implementation that is allowed and supports every call of the operation."""
        for implementation in implementations:
            is_general = operation in implementation.operations and not implementation.is_special
            if is_general and self.allows(implementation):
                return implementation
        return REFERENCE

    def on_reference(self, implementations: tuple[Implementation, ...]) -> frozenset[Operation]:
        """The operations that have only the plain torch reference left."""
        return frozenset(it for it in Operation if self.general(it, implementations) is REFERENCE)


AS_PREFERRED = Selection()


def reference_workspace_bytes(extents: Extents) -> int:
    """Return an upper bound on the memory that the torch reference allocates.

    Its attention expands the keys and values of one head at a time.
    """
    head_width = max([2 * extents.head_dim, *(it.cached_dim + it.query_dim for it in extents.latents)])
    head_width = max([head_width, *(it.head_dim for it in extents.indexers)])
    slices = REFERENCE_TEMPORARIES * max(REFERENCE_SLICE, extents.vocab)
    return FLOAT64_BYTES * (slices + 3 * extents.context * head_width)
