"""The forward pass of the lightning indexer."""

from torch import Tensor

from tp_engine.declarations.scope import input_buffer
from tp_engine.kernels.ops import IndexKeys, IndexKeyWriter
from tp_engine.layers.indexer.spec import INDEX_CACHE, INDEX_INPUTS, INDEX_QUERIES, SELECTED, IndexerSpec
from tp_engine.model_executor.context import Context, StepInputs


class Indexer:
    """Caches each token's index key, and writes the positions that the token will attend to in `SELECTED`."""

    def __init__(self, spec: IndexerSpec, context: Context, cos_sin: Tensor) -> None:
        assert context.layer is not None
        own = context.within("indexer.")
        self.spec = spec
        self.context = context
        self.cos_sin = cos_sin
        self.q_proj = own.projection("queries")
        self.mla_q_proj = context.projection("queries")
        # The two query projections share an input buffer, unless their formats pad it differently.
        declared = context.weights.declared
        self.copies_latent = input_buffer(declared[f"{own.prefix}queries"]) != input_buffer(
            declared[f"{context.prefix}queries"]
        )
        self.in_proj = own.linear("inputs")
        self.table, (pages,) = context.cache.of(context.layer, INDEX_CACHE)
        self.keys = IndexKeys(pages)
        self.writer = IndexKeyWriter(
            pages=pages,
            norm=own.vector("key_norm"),
            norm_bias=own.vector("key_norm_bias"),
            norm_eps=spec.norm_eps,
            rope_interleave=spec.rope_interleave,
        )
        self.queries = context.buffer(INDEX_QUERIES)
        self.inputs = context.buffer(INDEX_INPUTS)
        self.selected = context.buffer(SELECTED)

    def forward(self, x: Tensor, step: StepInputs) -> None:
        """MLA's query projection must have run, which leaves the normed query latent in its input."""
        ops = self.context.ops
        tokens = len(x)
        if self.copies_latent:
            self.context.copy(self.mla_q_proj.input(tokens), self.q_proj.input(tokens))
        queries = self.q_proj(self.queries[:tokens])
        inputs = self.in_proj(x, self.inputs[:tokens])
        keys, head_weights = inputs.split_with_sizes([self.spec.head_dim, self.spec.heads], dim=1)
        ops.store_index_keys(queries, keys, self.cos_sin, step.rope_batch(self.table), self.writer)
        ops.select_keys(queries, head_weights, step.batches[self.table], self.keys, self.selected[:tokens])
