"""The forward pass of Gemma 4's per-layer embeddings (PLE)."""

from torch import Tensor

from tp_engine.layers.specs import LayerEmbeddingSpec, LayerInputSpec
from tp_engine.model_executor.context import Context, StepInputs


class LayerEmbeddingBlock:
    """layer_inputs = (norm(projection(x) / sqrt(hidden)) + table[ids] * sqrt(width)) / sqrt(2)"""

    def __init__(self, spec: LayerEmbeddingSpec, context: Context) -> None:
        self.context = context
        self.width = spec.width
        self.projection = context.linear("layer_projection")
        self.norm_weight = context.vector("layer_projection_norm")
        # Scaling an RMSNorm's input changes only how much its epsilon weighs.
        self.eps = context.shard.arch.norm_eps * context.shard.arch.hidden_size

    def forward(self, x: Tensor, step: StepInputs) -> None:
        context = self.context
        inputs = context.buffers["layer_inputs"][: len(x)]  # [tokens, layers * width]
        embeddings = context.buffers["layer_embeddings"][: len(x)]
        each_layer = inputs.view(-1, self.width)

        self.projection(x, inputs)
        context.ops.norm(each_layer, self.norm_weight, self.eps, each_layer)
        context.embed("layer_embedding", step, self.width**0.5, embeddings)
        context.collectives.run("layer_embeddings")
        context.ops.add(embeddings, inputs, out_scale=0.5**0.5)


class LayerInputBlock:
    """projection(gelu(gate x) * this layer's columns of `layer_inputs`)"""

    def __init__(self, spec: LayerInputSpec, context: Context) -> None:
        assert context.layer is not None
        self.context = context
        self.gate = context.linear("input_gate")
        self.projection = context.projection("input_projection")
        self.inputs = context.buffers["layer_inputs"].narrow(1, context.layer * spec.width, spec.width)

    def forward(self, x: Tensor, step: StepInputs) -> None:
        context = self.context
        tokens = len(x)
        gates = context.buffers["input_gates"][:tokens]
        gated = self.projection.input(tokens)

        self.gate(x, gates)
        context.copy(self.inputs[:tokens], gated)
        context.ops.gate(gates, "gelu_tanh", gated)
        self.projection(context.buffers["update"][:tokens])
