"""The specs of every kind of block, as plain data. `registry.py` maps each to the class that runs it.

A block reads the normed hidden states, and returns its complete output on every rank.
"""

from tp_engine.layers.attention.spec import AttentionSpec
from tp_engine.layers.compressed_attention.spec import CompressedAttentionSpec
from tp_engine.layers.encoder.spec import EncoderAttentionSpec, EncoderMlpSpec
from tp_engine.layers.gated_delta_net.spec import DeltaNetSpec
from tp_engine.layers.mamba2.spec import Mamba2Spec
from tp_engine.layers.mla.spec import MLASpec
from tp_engine.layers.mlp.spec import MlpSpec
from tp_engine.layers.moe.spec import MlpAndMoESpec, MoESpec
from tp_engine.layers.per_layer_embedding.spec import LayerEmbeddingSpec, LayerInputSpec

AnyBlockSpec = (
    AttentionSpec
    | MLASpec
    | DeltaNetSpec
    | CompressedAttentionSpec
    | Mamba2Spec
    | MlpSpec
    | MoESpec
    | MlpAndMoESpec
    | LayerEmbeddingSpec
    | LayerInputSpec
    | EncoderAttentionSpec
    | EncoderMlpSpec
)

__all__ = [
    "AnyBlockSpec",
    "AttentionSpec",
    "CompressedAttentionSpec",
    "DeltaNetSpec",
    "EncoderAttentionSpec",
    "EncoderMlpSpec",
    "LayerEmbeddingSpec",
    "LayerInputSpec",
    "MLASpec",
    "Mamba2Spec",
    "MlpAndMoESpec",
    "MlpSpec",
    "MoESpec",
]
