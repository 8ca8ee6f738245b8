"""The forward pass of Mamba-2 on this rank's heads."""

from torch import Tensor

from tp_engine.declarations.activations import QKV, UPDATE
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.mamba2.interface import Mamba2
from tp_engine.layers.mamba2.spec import SQUARE_SUMS, Mamba2Spec
from tp_engine.layers.recurrent import CONVOLVED
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.input_norm import AppliesInputNorm


class Mamba2Block(AppliesInputNorm):
    """Projects the inputs, advances each sequence's recurrent state, and all-reduces the output."""

    def __init__(self, spec: Mamba2Spec, context: Context) -> None:
        assert context.layer is not None
        shard = context.shard
        self.context = context
        self.in_proj = context.linear("in")
        self.out = context.projection("out")
        self.inputs = context.buffer(QKV)[:, : self.in_proj.rows]
        self.update = context.buffer(UPDATE)
        self.cut_norm = CutGroupNorm(spec, context) if spec.cuts_groups(shard.tp_size) else None
        self.mamba = Mamba2(
            shape=spec.shape(shard.tp_size, shard.rank),
            states=context.states.of_layer(context.layer),
            conv_weights=context.vector("conv_weights").view(spec.conv_kernel_size, -1),
            conv_bias=context.optional_vector("conv_bias"),
            A_log=context.vector("A_log"),
            dt_bias=context.vector("dt_bias"),
            D=context.vector("D"),
            norm=None if self.cut_norm else context.vector("group_norm"),
            norm_eps=shard.arch.norm_eps,
            convolved=context.buffer(CONVOLVED),
        )

    def forward(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> Tensor:
        assert step.states is not None
        tokens = len(x)
        scanned = self.out.input(tokens)  # [tokens, heads * head_dim]

        inputs = self.in_proj(x, self.inputs[:tokens], norm)
        self.context.ops.mamba2(inputs, step.states, self.mamba, scanned)
        if self.cut_norm:
            self.cut_norm(scanned)
        output = self.out(self.update[:tokens])
        self.context.all_reduce(UPDATE)
        return output


class CutGroupNorm:
    """The RMSNorm of a group whose heads are on several ranks.

    Each rank writes its sum of squares in its own group's column, and zeros in the others, so one all-reduce
    serves every group.
    """

    def __init__(self, spec: Mamba2Spec, context: Context) -> None:
        self.context = context
        _, (self.group,), _ = spec.head_share(context.shard.tp_size, context.shard.rank)
        self.width = spec.heads // spec.groups * spec.head_dim
        self.weight = context.vector("group_norm")
        self.square_sums = context.buffer(SQUARE_SUMS)

    def __call__(self, x: Tensor) -> None:
        context = self.context
        square_sums = self.square_sums[: len(x)]
        own_sums = square_sums[:, self.group]
        if square_sums.shape[1] > 1:
            context.clear(square_sums)
        context.ops.square_sums(x, own_sums)
        context.all_reduce(SQUARE_SUMS)
        context.ops.norm_by(x, own_sums, self.width, self.weight, context.shard.arch.norm_eps)
