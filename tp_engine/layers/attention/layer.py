"""The forward pass of grouped-query attention (GQA) on this rank's heads."""

from dataclasses import replace

from torch import Tensor

from tp_engine.declarations.activations import QKV, UPDATE
from tp_engine.declarations.hand_over import lent_buffer
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.ops import Attention
from tp_engine.layers.attention.spec import QK_SQUARE_SUMS, AttentionSpec
from tp_engine.model_executor.context import Context, ImageInputs, StepInputs
from tp_engine.model_executor.input_norm import DenseBlock


def paged_attention(spec: AttentionSpec, context: Context) -> tuple[Attention, int]:
    """Return the attention kernels' arguments for this layer, and the index of its block table."""
    cache_layer = context.layer if spec.reads_cache_of is None else spec.reads_cache_of
    assert cache_layer is not None
    table, (keys, values) = context.cache.of(cache_layer)
    scales = context.kv_scales(cache_layer)
    key_scales, value_scales = (None, None) if scales is None else scales
    norms_each_head = spec.qk_norm == "each head"
    attention = Attention(
        keys=keys,
        values=values,
        heads=len(spec.head_share(context.shard.tp_size, context.shard.rank).queries),
        scale=spec.scale,
        window=spec.window,
        is_causal=spec.is_causal,
        softcap=spec.softcap,
        q_norm=context.vector("q_norm") if norms_each_head else None,
        k_norm=context.optional_vector("k_norm") if norms_each_head else None,
        norm_eps=context.shard.arch.norm_eps,
        normalizes_values=spec.normalizes_values,
        sinks=context.optional_vector("sinks"),
        writes_cache=spec.reads_cache_of is None,
        key_scales=key_scales,
        value_scales=value_scales,
    )
    context.table_layers.setdefault(table, attention)
    return attention, table


class AttentionBlock(DenseBlock):
    """Projects Q, K and V, writes K and V to the paged KV cache, attends, and all-reduces the output."""

    def __init__(self, spec: AttentionSpec, context: Context) -> None:
        assert context.layer is not None
        self.context = context
        self.qkv_proj = context.linear("qkv")
        self.out = context.projection("out")
        self.first, self.last = self.qkv_proj, self.out
        # The shape is [tokens, (heads + 2 * kv_heads) * head_dim], and any output gates follow.
        self.qkv = context.buffer(QKV)[:, : self.qkv_proj.rows]
        self.update = context.buffer(UPDATE)
        self.has_output_gate = spec.has_output_gate
        self.query_scale = spec.query_scale
        self.cos_sin = context.rope_tables[spec.rope]
        self.wide_norm = WideQKNorm(spec, context) if spec.qk_norm == "all heads" else None
        self.attention, self.table = paged_attention(spec, context)
        # This is None unless a later pipeline stage reads this layer's KV cache.
        self.lent = context.optional_buffer(lent_buffer(context.layer))
        vision = context.shard.arch.vision
        self.within_images = None  # The attention of an image's tokens, if they see each other in this layer.
        if vision and (vision.bidirectional == "all" or (vision.bidirectional == "window" and spec.window)):
            self.within_images = replace(self.attention, is_causal=False)

    def forward(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> Tensor:
        self.until_projection(x, step, norm)
        output = self.out(self.update[: len(x)])
        self.context.all_reduce(UPDATE)
        return output

    def until_projection(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> None:
        context = self.context
        tokens = len(x)
        batch = step.batches[self.table]
        attended = self.out.input(tokens)  # [tokens, heads * head_dim]

        qkv = self.qkv_proj(x, self.qkv[:tokens], norm)
        gates = None
        if self.has_output_gate:
            gates = qkv[:, -attended.shape[1] :]
            qkv = qkv[:, : -attended.shape[1]]
        if scale := self.query_scale:
            context.ops.scale_by_position(
                qkv[:, : attended.shape[1]], batch.positions, scale.beta, scale.interval
            )
        if self.wide_norm:
            self.wide_norm(qkv)
        if self.lent is not None:
            context.copy(qkv[:, attended.shape[1] :], self.lent[:tokens])
        if step.images is None:
            context.ops.rope_and_attend(qkv, self.cos_sin, step.rope_rows, batch, self.attention, attended)
        else:
            self._attend_with_images(qkv, step, step.images, attended)
        if gates is not None:
            context.ops.gate(gates, "sigmoid", attended)

    def _attend_with_images(self, qkv: Tensor, step: StepInputs, images: ImageInputs, out: Tensor) -> None:
        """Attend causally, and then again for each image whose tokens see each other."""
        ops = self.context.ops
        queries = qkv[:, : out.shape[1]]
        cos_sin = self.cos_sin if images.cos_sin is None else images.cos_sin
        ops.rope_and_store(qkv, cos_sin, step.rope_batch(self.table), self.attention)
        ops.attend(queries, step.batches[self.table], self.attention, out)
        if self.within_images:
            for rows, batches in images.blocks:
                ops.attend(queries[rows], batches[self.table], self.within_images, out[rows])

    def store(self, x: Tensor, step: StepInputs) -> None:
        """Only write the keys and values of x [tokens, padded hidden] to the KV cache, as drafters do."""
        qkv = self.qkv_proj(x, self.qkv[: len(x)])
        if self.has_output_gate:
            qkv = qkv[:, : -self.out.input(len(x)).shape[1]]
        self.context.ops.rope_and_store(qkv, self.cos_sin, step.rope_batch(self.table), self.attention)


class WideQKNorm:
    """OLMo 2's QK-norm, which spans all heads and so needs an all-reduce of the sums of squares."""

    def __init__(self, spec: AttentionSpec, context: Context) -> None:
        share = spec.head_share(context.shard.tp_size, context.shard.rank)
        self.context = context
        self.owns_kv = share.owns_kv
        self.q_weight = context.vector("q_norm")
        self.k_weight = context.vector("k_norm")
        self.square_sums = context.buffer(QK_SQUARE_SUMS)
        self.q_width = spec.heads * spec.head_dim
        self.k_width = spec.kv_heads * spec.head_dim

    def __call__(self, qkv: Tensor) -> None:
        ops = self.context.ops
        eps = self.context.shard.arch.norm_eps
        queries = qkv.narrow(1, 0, len(self.q_weight))
        keys = qkv.narrow(1, len(self.q_weight), len(self.k_weight))
        q_sums, k_sums = self.square_sums[: len(qkv)].unbind(1)

        ops.square_sums(queries, q_sums)
        if self.owns_kv:
            ops.square_sums(keys, k_sums)
        else:  # A replicated KV head must count only once.
            self.context.clear(k_sums)
        self.context.all_reduce(QK_SQUARE_SUMS)
        ops.norm_by(queries, q_sums, self.q_width, self.q_weight, eps)
        ops.norm_by(keys, k_sums, self.k_width, self.k_weight, eps)
