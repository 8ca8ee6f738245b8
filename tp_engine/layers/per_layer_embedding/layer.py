"""The forward pass of Gemma 4's per-layer embeddings (PLE)."""

from torch import Tensor

from tp_engine.declarations.activations import UPDATE
from tp_engine.layers.per_layer_embedding.spec import (
    INPUT_GATES,
    LAYER_EMBEDDINGS,
    LAYER_INPUTS,
    LayerEmbeddingSpec,
    LayerInputSpec,
)
from tp_engine.model_executor.context import Context, StepInputs


class LayerEmbeddingBlock:
    """layer_inputs = (norm(projection(x) / sqrt(hidden)) + table[ids] * sqrt(width)) / sqrt(2)"""

    def __init__(self, spec: LayerEmbeddingSpec, context: Context) -> None:
        self.context = context
        self.width = spec.width
        self.projection = context.linear("layer_projection")
        self.norm_weight = context.vector("layer_projection_norm")
        self.inputs = context.buffer(LAYER_INPUTS)
        self.embeddings = context.buffer(LAYER_EMBEDDINGS)
        # Scaling an RMSNorm's input changes only how much its epsilon weighs.
        self.eps = context.shard.arch.norm_eps * context.shard.arch.hidden_size

    def forward(self, x: Tensor, step: StepInputs) -> Tensor:
        context = self.context
        inputs = self.projection(x, self.inputs[: len(x)])  # [tokens, layers * width]
        embeddings = self.embeddings[: len(x)]
        each_layer = inputs.view(-1, self.width)

        context.ops.norm(each_layer, self.norm_weight, self.eps, each_layer)
        context.embed("layer_embedding", step, self.width**0.5, embeddings)
        context.all_reduce(LAYER_EMBEDDINGS)
        context.ops.add(embeddings, inputs, out_scale=0.5**0.5)
        return inputs


class LayerInputBlock:
    """projection(gelu(gate x) * this layer's columns of `layer_inputs`)"""

    def __init__(self, spec: LayerInputSpec, context: Context) -> None:
        assert context.layer is not None
        self.context = context
        self.gate = context.linear("input_gate")
        self.projection = context.projection("input_projection")
        self.inputs = context.buffer(LAYER_INPUTS).narrow(1, context.layer * spec.width, spec.width)
        self.gates = context.buffer(INPUT_GATES)
        self.update = context.buffer(UPDATE)

    def forward(self, x: Tensor, step: StepInputs) -> Tensor:
        context = self.context
        tokens = len(x)
        gated = self.projection.input(tokens)

        gates = self.gate(x, self.gates[:tokens])
        context.copy(self.inputs[:tokens], gated)
        context.ops.gate(gates, "gelu_tanh", gated)
        return self.projection(self.update[:tokens])
