"""Maps each block spec in `tp_engine.layers.specs` to the class that runs it."""

from collections.abc import Callable
from typing import Any

from tp_engine.layers import specs
from tp_engine.layers.attention.layer import AttentionBlock
from tp_engine.layers.base import BlockSpec
from tp_engine.layers.compressed_attention.layer import CompressedAttentionBlock
from tp_engine.layers.encoder.layer import EncoderAttentionBlock, EncoderMlpBlock
from tp_engine.layers.gated_delta_net.layer import DeltaNetBlock
from tp_engine.layers.mamba2.layer import Mamba2Block
from tp_engine.layers.mla.layer import MLABlock
from tp_engine.layers.mlp.layer import MlpBlock
from tp_engine.layers.moe.layer import LatentMoEBlock, MlpAndMoEBlock, MoEBlock, build_moe
from tp_engine.layers.per_layer_embedding.layer import LayerEmbeddingBlock, LayerInputBlock
from tp_engine.model_executor.context import Block, Context

BLOCKS: dict[type[BlockSpec], Callable[[Any, Context], Block]] = {
    specs.AttentionSpec: AttentionBlock,
    specs.MLASpec: MLABlock,
    specs.DeltaNetSpec: DeltaNetBlock,
    specs.CompressedAttentionSpec: CompressedAttentionBlock,
    specs.Mamba2Spec: Mamba2Block,
    specs.MlpSpec: MlpBlock,
    specs.MoESpec: build_moe,
    specs.MlpAndMoESpec: MlpAndMoEBlock,
    specs.LayerEmbeddingSpec: LayerEmbeddingBlock,
    specs.LayerInputSpec: LayerInputBlock,
    specs.EncoderAttentionSpec: EncoderAttentionBlock,
    specs.EncoderMlpSpec: EncoderMlpBlock,
}
# The blocks whose last step is to all-reduce their output in `UPDATE`. The residual stream may take that step
# over, and fuse it with the next norm. A subclass is not among them unless it is listed.
END_WITH_ALL_REDUCE = frozenset(
    [AttentionBlock, MLABlock, DeltaNetBlock, Mamba2Block, MlpBlock, MoEBlock, LatentMoEBlock]
)


def build_block(spec: BlockSpec, context: Context) -> Block:
    return BLOCKS[type(spec)](spec, context)
