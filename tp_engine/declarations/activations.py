"""Activation buffers as typed constants, and the buffers that the decoder and several blocks share.

A block's spec defines a `Buffer` constant for each activation that it needs, and declares its width with
`Scope.buffer`. The class that runs the block gets the tensor with `Context.buffer`, and keeps it in a field.
"""

from typing import NamedTuple


class Buffer(NamedTuple):
    """The identity of an activation buffer, which has one row per token of a step.

    Blocks run one after another, so all that declare the same buffer share one tensor.
    """

    name: str
    dtype: str | None = None  # None means the activation dtype.


class BufferSize(NamedTuple):
    """The width of an activation buffer: the most that any block has declared for it."""

    columns: int
    feeds_matmul: bool = False
    has_padding: bool = False  # Some columns are never written, and must stay zero.

    @classmethod
    def for_matmul(cls, written: int, read: int) -> "BufferSize":
        """Return the size of a GEMM input of `read` columns, of which only `written` are ever written."""
        return cls(read, feeds_matmul=True, has_padding=read > written)


RESIDUAL = Buffer("residual")  # [tokens, hidden]: the residual stream
NORMED = Buffer("normed")  # [tokens, padded hidden]: a block's input, and at last the final hidden states
UPDATE = Buffer("update")  # [tokens, hidden]: a block's output
QKV = Buffer("qkv")  # The fused input projection of an attention or another token mixer.
GATES = Buffer("gates")  # An MLP's gate projection, when it cannot be fused with the up projection.
ADAPTER_IDS = Buffer("adapters", "int32")  # [tokens, 1]: each token's LoRA adapter
ADAPTER_WEIGHTS = Buffer("adapter_weights", "float32")  # [tokens, 1]: all ones
# These are declared only if an adapter changes the embedding, the LM head, a norm or routed experts.
ADAPTER_ROWS = Buffer("adapter_rows", "int32")  # [tokens, 1]: each token's row in an adapted embedding table
LOW_RANK = Buffer("low_rank")  # [tokens, rank]: the embeddings in LoRA's A
HEAD_ADAPTER_IDS = Buffer("head_adapters", "int32")  # [logit rows, 1]: each row's adapter
NORM_WEIGHTS = Buffer("norm_weights", "float32")  # [tokens, hidden]: the weight of each token's norm
ROUTED_INPUT = Buffer("routed_input")  # [routed tokens, padded hidden]
ROUTED_ADAPTER_IDS = Buffer(
    "routed_adapters", "int32"
)  # [routed tokens, 1]: the id of an adapter and an expert
ROUTED_GATES = Buffer("routed_gates")  # [routed tokens, 2 * width]: the gate and up projections
ROUTED_OUTPUT = Buffer("routed_output")  # [routed tokens, hidden]
