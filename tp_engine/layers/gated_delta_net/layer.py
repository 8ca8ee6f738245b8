"""The forward pass of Gated DeltaNet on this rank's value heads."""

from torch import Tensor

from tp_engine.kernels.ops import DeltaNet
from tp_engine.layers.specs import DeltaNetSpec
from tp_engine.model_executor.context import Context, StepInputs


class DeltaNetBlock:
    """Projects the inputs, advances each sequence's recurrent state, and all-reduces the output."""

    def __init__(self, spec: DeltaNetSpec, context: Context) -> None:
        assert context.layer is not None
        self.context = context
        self.inputs = context.linear("in")
        self.out = context.projection("out")
        self.net = DeltaNet(
            shape=context.shard.states[context.layer],
            states=context.states.of_layer(context.layer),
            conv_weights=context.vector("taps").view(spec.conv_kernel_size, -1),
            A_log=context.vector("log_rates"),
            dt_bias=context.vector("time_bias"),
            norm=context.vector("head_norm"),
            norm_eps=context.shard.arch.norm_eps,
            convolved=context.buffers["convolved"],
            work=context.buffers["delta_work"],
        )

    def forward(self, x: Tensor, step: StepInputs) -> None:
        assert step.states is not None
        context = self.context
        tokens = len(x)
        inputs = context.buffers["qkv"][:tokens, : self.inputs.rows]

        self.inputs(x, inputs)
        context.ops.delta_net(inputs, step.states, self.net, self.out.input(tokens))
        self.out(context.buffers["update"][:tokens])
        context.collectives.run("update")
