"""The forward pass of multi-head latent attention (MLA) on this rank's heads."""

from torch import Tensor

from tp_engine.declarations.activations import QKV, UPDATE
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.ops import MLA
from tp_engine.layers.indexer.layer import Indexer
from tp_engine.layers.indexer.spec import SELECTED
from tp_engine.layers.mla.spec import LATENTS, MLASpec
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.input_norm import AppliesInputNorm


class MLABlock(AppliesInputNorm):
    """Caches each token's latent and RoPE key, attends, and all-reduces the output projection."""

    def __init__(self, spec: MLASpec, context: Context) -> None:
        assert context.layer is not None
        self.spec = spec
        self.context = context
        self.latent_proj = context.linear("latents")
        self.q_proj = LowRankQueries(spec, context) if spec.q_lora_rank else context.linear("queries")
        self.out = context.projection("out")
        self.cos_sin = context.rope_tables[spec.rope]
        self.table, (pages,) = context.cache.of(context.layer)
        self.attention = MLA(
            pages=pages,
            key_weights=context.weights.matrices[f"{context.prefix}expansion.keys"],
            value_weights=context.weights.matrices[f"{context.prefix}expansion.values"],
            norm=context.vector("latent_norm"),
            norm_eps=spec.norm_eps,
            scale=spec.scale,
            rope_interleave=spec.rope_interleave,
            cache_scales=context.kv_scales(context.layer),
            selected=context.buffer(SELECTED) if spec.indexer else None,
        )
        self.indexer = None
        if spec.indexer and not spec.indexer.is_shared:
            self.indexer = Indexer(spec.indexer, context, self.cos_sin)
        shape = self.attention.shape
        self.latents = context.buffer(LATENTS)
        self.queries = context.buffer(QKV)[:, : shape.heads * shape.query_dim]
        self.update = context.buffer(UPDATE)

    def forward(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> Tensor:
        context = self.context
        attention = self.attention
        tokens = len(x)
        batch = step.batches[self.table]

        latents = self.latent_proj(x, self.latents[:tokens], norm)
        queries = self.q_proj(x, self.queries[:tokens])
        if self.indexer:
            self.indexer.forward(x, step)
        if scale := self.spec.query_scale:
            context.ops.scale_by_position(queries, batch.positions, scale.beta, scale.interval)
        context.ops.store_latents(
            queries, latents[:, : self.spec.cached_dim], self.cos_sin, step.rope_batch(self.table), attention
        )
        context.ops.attend_to_latents(queries, batch, attention, self.out.input(tokens))
        output = self.out(self.update[:tokens])
        context.all_reduce(UPDATE)
        return output


class LowRankQueries:
    """The low-rank query path, q_b_proj(norm(q_a_proj(x))). q_a_proj is fused into the GEMM that computes the
    latents, so its output is already in the `LATENTS` buffer.
    """

    def __init__(self, spec: MLASpec, context: Context) -> None:
        self.ops = context.ops
        self.compressed = context.buffer(LATENTS).narrow(1, spec.cached_dim, spec.q_lora_rank)
        self.norm_weight = context.vector("query_norm")
        self.eps = spec.norm_eps
        self.projection = context.projection("queries")

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        tokens = len(x)
        self.ops.norm(self.compressed[:tokens], self.norm_weight, self.eps, self.projection.input(tokens))
        return self.projection(out)
