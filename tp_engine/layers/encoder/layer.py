"""The forward passes of an encoder's attention and MLP, on this rank's heads and columns."""

from torch import Tensor

from tp_engine.declarations.activations import GATES, QKV, UPDATE
from tp_engine.kernels.ops import EncoderAttention
from tp_engine.layers.encoder.spec import EncoderAttentionSpec, EncoderMlpSpec
from tp_engine.model_executor.context import Context, StepInputs


class EncoderAttentionBlock:
    """Attends both ways within each of a step's sequences, which are all whole."""

    def __init__(self, spec: EncoderAttentionSpec, context: Context) -> None:
        self.context = context
        self.attention = EncoderAttention(spec.head_dim, spec.head_dim**-0.5, spec.window)
        self.qkv_proj = context.linear("qkv")
        self.out = context.projection("out")
        self.cos_sin = context.rope_tables[spec.rope] if spec.rope else None
        self.qkv = context.buffer(QKV)[:, : self.qkv_proj.rows]
        self.update = context.buffer(UPDATE)

    def forward(self, x: Tensor, step: StepInputs) -> Tensor:
        assert step.encoder is not None
        ops = self.context.ops
        tokens = len(x)
        qkv = self.qkv_proj(x, self.qkv[:tokens])
        queries, keys, values = qkv.chunk(3, dim=1)
        if self.cos_sin is not None:
            ops.rope(qkv[:, : 2 * keys.shape[1]], self.attention.head_dim, self.cos_sin, step.rope_rows)
        ops.encoder_attention(
            queries, keys, values, step.encoder.bounds, self.attention, self.out.input(tokens)
        )
        output = self.out(self.update[:tokens])
        self.context.all_reduce(UPDATE)
        return output


class EncoderMlpBlock:
    """Computes an encoder's MLP, and all-reduces it."""

    def __init__(self, spec: EncoderMlpSpec, context: Context) -> None:
        self.context = context
        self.activation = spec.activation
        self.up = context.linear("up")
        self.down = context.projection("down")
        self.gate_up = context.buffer(GATES)[:, : self.up.rows] if spec.is_gated else None
        self.update = context.buffer(UPDATE)

    def forward(self, x: Tensor, step: StepInputs) -> Tensor:
        tokens = len(x)
        activated = self.down.input(tokens)
        if self.gate_up is None:
            self.context.ops.activate(self.up(x, activated), self.activation, activated)
        else:
            gate, up = self.up(x, self.gate_up[:tokens]).chunk(2, dim=1)
            self.context.ops.activate(gate, self.activation, activated, up)
        output = self.down(self.update[:tokens])
        self.context.all_reduce(UPDATE)
        return output
