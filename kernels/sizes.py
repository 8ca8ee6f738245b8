"""The shapes and limits from which a back end sizes its workspace.

The planner reads this module, so it does not import torch.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Weight
from tp_engine.layers.compressed_attention.spec import CompressedAttentionSpec
from tp_engine.layers.indexer.spec import IndexerShape
from tp_engine.layers.specs import MLASpec
from tp_engine.quantization.formats import WeightFormat


class MatrixShape(NamedTuple):
    """The format and size of a weight matrix, as one rank stores it."""

    format: WeightFormat
    rows: int
    columns: int

    @property
    def packed(self) -> "MatrixShape":
        """The shape after `Ops.pack`, which sorts the columns of an act-order matrix into padded groups."""
        format, columns = self.format.with_sorted_columns(self.columns)
        return MatrixShape(format, self.rows, columns)


class MoEShape(NamedTuple):
    """The sizes of one `ops.Experts`. A stack that `routed_linear` reads counts as both of its matrices."""

    experts: int  # The number of experts in the whole layer.
    held: int  # The number in this rank's stacks.
    top_k: int
    gate_up: MatrixShape
    down: MatrixShape
    is_head: bool = False  # An adapter of the LM head sees only the rows whose logits are computed.


class MLAShape(NamedTuple):
    """The sizes of one MLA layer on one rank."""

    heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    value_dim: int

    @property
    def query_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def cached_dim(self) -> int:
        return self.kv_lora_rank + self.qk_rope_head_dim


@dataclass(frozen=True)
class Extents:
    """The largest inputs that one rank's kernels will see."""

    tokens: int
    sequences: int
    context: int
    heads: int  # The most query heads in any layer.
    kv_heads: int  # The fewest KV heads in any layer, which gives the largest GQA group.
    head_dim: int  # The largest in any layer.
    vocab: int
    logit_rows: int
    dtype: str  # The activations' type.
    matrices: frozenset[MatrixShape]  # The matrices that `linear` and `gated_linear` read.
    gated_rows: int = 0  # The rows of the largest gated matrix among them.
    experts: frozenset[MoEShape] = frozenset()
    latents: frozenset[MLAShape] = frozenset()
    indexers: frozenset[IndexerShape] = frozenset()
    shared_kv: frozenset[tuple[int, int]] = frozenset()  # The heads and head_dim of compressed attention.
    is_mla_sparse: bool = False  # Whether every MLA layer attends only to an indexer's picks.
    # Whether the CPU's GEMMs may round their inputs to integers. In a float32 model they may not.
    may_round_inputs: bool = False

    def tokens_for(self, shape: MoEShape) -> int:
        """Return the most tokens that go through these experts at once."""
        return self.logit_rows if shape.is_head else self.tokens

    @classmethod
    def of(cls, shard: Shard, limits: Limits) -> "Extents":
        return replace(
            _of_the_model(shard),
            tokens=limits.max_num_tokens,
            sequences=limits.max_batch_size,
            context=limits.max_seq_len,
            logit_rows=limits.logit_rows,
            dtype=limits.activation_dtype,
        )


@lru_cache(64)
def _of_the_model(shard: Shard) -> Extents:
    """Return the extents that do not depend on the limits.

    They are cached, because the planner tries many limits on each shard.
    """
    attentions = shard.arch.attentions + shard.arch.draft_attentions
    shares = [attention.head_share(shard.tp_size, shard.rank) for attention in attentions]
    matrices = [weight for weight in shard.weights if weight.columns and not weight.is_only_looked_up]
    dense = [weight for weight in matrices if not weight.experts]
    # Each gate_up is followed by its down.
    stacks = [weight for weight in matrices if weight.experts and not weight.is_routed_alone]
    pairs = [
        *zip(stacks[::2], stacks[1::2], strict=True),
        *((it, it) for it in matrices if it.is_routed_alone),
    ]
    experts = frozenset(
        MoEShape(
            experts=gate_up.sparsity.experts,
            held=gate_up.count,
            top_k=1 if gate_up.is_routed_alone else gate_up.sparsity.top_k,
            gate_up=_shape_of(gate_up),
            down=_shape_of(down),
            is_head=gate_up.adapts_head,
        )
        for gate_up, down in pairs
    )
    return Extents(
        tokens=1,
        sequences=1,
        context=1,
        heads=max((len(share.queries) for share in shares), default=1),
        kv_heads=min((len(share.kv) for share in shares), default=1),
        head_dim=max((attention.head_dim for attention in attentions), default=1),
        vocab=shard.arch.vocab_size,
        logit_rows=1,
        dtype=shard.precision.dtype,
        matrices=frozenset(
            MatrixShape(weight.format, it.rows, it.columns) for weight in dense for it in weight.packed_shapes
        ),
        gated_rows=max((weight.rows for weight in dense if weight.is_gated), default=0),
        experts=experts,
        may_round_inputs=shard.precision.dtype != "float32",
        indexers=frozenset(filter(None, (block.indexer_shape for block in shard.arch.blocks()))),
        shared_kv=frozenset(
            (len(block.own_heads(shard.tp_size, shard.rank)), block.head_dim)
            for block in shard.arch.blocks()
            if isinstance(block, CompressedAttentionSpec)
        ),
        is_mla_sparse=all(attention.indexer for attention in shard.arch.mla_layers),
        latents=frozenset(mla_shape(attention, shard) for attention in shard.arch.mla_layers),
    )


def mla_shape(attention: MLASpec, shard: Shard) -> MLAShape:
    return MLAShape(
        heads=len(attention.own_heads(shard.tp_size, shard.rank)),
        kv_lora_rank=attention.kv_lora_rank,
        qk_nope_head_dim=attention.qk_nope_head_dim,
        qk_rope_head_dim=attention.qk_rope_head_dim,
        value_dim=attention.value_dim,
    )


def _shape_of(weight: Weight) -> MatrixShape:
    return MatrixShape(weight.format, weight.rows, len(weight.stored_columns))
