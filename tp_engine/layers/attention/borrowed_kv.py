"""Cross-layer KV sharing under pipeline parallelism.

A stage keeps its own copy of the KV cache of any layer that it reads but an earlier stage runs.
"""

from tp_engine.declarations.activations import QKV
from tp_engine.declarations.hand_over import lent_buffer
from tp_engine.layers.attention.layer import paged_attention
from tp_engine.layers.specs import AttentionSpec
from tp_engine.model_executor.context import Context, StepInputs


class BorrowedKV:
    """Writes keys and values from the previous stage to the KV cache, exactly as their own layer did."""

    def __init__(self, spec: AttentionSpec, context: Context) -> None:
        assert context.layer is not None
        self.context = context
        self.lent = context.buffer(lent_buffer(context.layer))
        self.qkv = context.buffer(QKV)
        self.cos_sin = context.rope_tables[spec.rope]
        self.attention, self.table = paged_attention(spec, context)
        self.query_width = self.attention.heads * spec.head_dim

    def store(self, step: StepInputs) -> None:
        context = self.context
        tokens = len(step.token_ids)
        qkv = self.qkv[:tokens, : self.query_width + self.lent.shape[1]]
        context.copy(self.lent[:tokens], qkv[:, self.query_width :])  # The query columns are unused.
        context.ops.rope_and_store(qkv, self.cos_sin, step.rope_batch(self.table), self.attention)
