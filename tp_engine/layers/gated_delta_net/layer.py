"""The forward pass of Gated DeltaNet on this rank's value heads."""

from torch import Tensor

from tp_engine.declarations.activations import QKV, UPDATE
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.ops import DeltaNet
from tp_engine.layers.gated_delta_net.spec import WORK, DeltaNetSpec
from tp_engine.layers.recurrent import CONVOLVED
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.input_norm import AppliesInputNorm


class DeltaNetBlock(AppliesInputNorm):
    """Projects the inputs, advances each sequence's recurrent state, and all-reduces the output."""

    def __init__(self, spec: DeltaNetSpec, context: Context) -> None:
        assert context.layer is not None
        self.context = context
        self.in_proj = context.linear("in")
        self.out = context.projection("out")
        self.inputs = context.buffer(QKV)[:, : self.in_proj.rows]
        self.update = context.buffer(UPDATE)
        self.net = DeltaNet(
            shape=spec.shape(context.shard.tp_size, context.shard.rank),
            states=context.states.of_layer(context.layer),
            conv_weights=context.vector("taps").view(spec.conv_kernel_size, -1),
            A_log=context.vector("log_rates"),
            dt_bias=context.vector("time_bias"),
            norm=context.vector("head_norm"),
            norm_eps=context.shard.arch.norm_eps,
            convolved=context.buffer(CONVOLVED),
            work=context.buffer(WORK),
        )

    def forward(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> Tensor:
        assert step.states is not None
        context = self.context
        tokens = len(x)

        inputs = self.in_proj(x, self.inputs[:tokens], norm)
        context.ops.delta_net(inputs, step.states, self.net, self.out.input(tokens))
        output = self.out(self.update[:tokens])
        context.all_reduce(UPDATE)
        return output
