"""The class that runs each block of `tp_engine.declarations.blocks`."""

from collections.abc import Callable
from typing import Any

from tp_engine.declarations import blocks
from tp_engine.declarations.blocks.base import BlockSpec
from tp_engine.model.blocks.attention import AttentionBlock
from tp_engine.model.blocks.delta_net import DeltaNetBlock
from tp_engine.model.blocks.experts import ExpertsBlock, MlpAndExpertsBlock
from tp_engine.model.blocks.latent_attention import LatentAttentionBlock
from tp_engine.model.blocks.layer_inputs import LayerEmbeddingBlock, LayerInputBlock
from tp_engine.model.blocks.mlp import MlpBlock
from tp_engine.model.context import Block, Context

BLOCKS: dict[type[BlockSpec], Callable[[Any, Context], Block]] = {
    blocks.AttentionSpec: AttentionBlock,
    blocks.LatentAttentionSpec: LatentAttentionBlock,
    blocks.DeltaNetSpec: DeltaNetBlock,
    blocks.MlpSpec: MlpBlock,
    blocks.ExpertsSpec: ExpertsBlock,
    blocks.MlpAndExpertsSpec: MlpAndExpertsBlock,
    blocks.LayerEmbeddingSpec: LayerEmbeddingBlock,
    blocks.LayerInputSpec: LayerInputBlock,
}


def build_block(spec: BlockSpec, context: Context) -> Block:
    return BLOCKS[type(spec)](spec, context)
