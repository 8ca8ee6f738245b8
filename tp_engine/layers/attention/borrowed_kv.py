"""A stage's copy of the cache of a layer that an earlier stage runs."""

from tp_engine.declarations.hand_over import lent_buffer
from tp_engine.layers.attention.layer import paged_attention
from tp_engine.layers.specs import AttentionSpec
from tp_engine.model_executor.context import Context, StepInputs


class BorrowedKV:
    """Stores the keys and values that were handed over, just as the layer that made them did."""

    def __init__(self, spec: AttentionSpec, context: Context) -> None:
        assert context.layer is not None
        self.context = context
        self.lent = context.buffers[lent_buffer(context.layer)]
        self.cos_sin = context.rope_tables[spec.rope]
        self.attention, self.table = paged_attention(spec, context)
        self.query_width = self.attention.heads * spec.head_dim

    def store(self, step: StepInputs) -> None:
        context = self.context
        tokens = len(step.token_ids)
        qkv = context.buffers["qkv"][:tokens, : self.query_width + self.lent.shape[1]]
        context.copy(self.lent[:tokens], qkv[:, self.query_width :])  # No one reads the queries.
        context.ops.rope_and_store(qkv, self.cos_sin, step.rope_batch(self.table), self.attention)
