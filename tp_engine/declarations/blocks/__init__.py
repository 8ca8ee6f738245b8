"""The blocks that layers are made of, as plain data. `tp_engine.model.blocks` has the class that runs each.

A block reads the normed hidden state, and leaves its whole output in the buffer `update` on every rank.
"""

from tp_engine.declarations.blocks.attention import AttentionSpec
from tp_engine.declarations.blocks.delta_net import DeltaNetSpec
from tp_engine.declarations.blocks.experts import ExpertsSpec, MlpAndExpertsSpec
from tp_engine.declarations.blocks.latent_attention import LatentAttentionSpec
from tp_engine.declarations.blocks.layer_inputs import LayerEmbeddingSpec, LayerInputSpec
from tp_engine.declarations.blocks.mlp import MlpSpec

AnyBlockSpec = (
    AttentionSpec
    | LatentAttentionSpec
    | DeltaNetSpec
    | MlpSpec
    | ExpertsSpec
    | MlpAndExpertsSpec
    | LayerEmbeddingSpec
    | LayerInputSpec
)

__all__ = [
    "AnyBlockSpec",
    "AttentionSpec",
    "DeltaNetSpec",
    "ExpertsSpec",
    "LatentAttentionSpec",
    "LayerEmbeddingSpec",
    "LayerInputSpec",
    "MlpAndExpertsSpec",
    "MlpSpec",
]
