"""The spec of Mamba-2, which is sharded by heads.

Ranks take whole groups of heads if there are enough groups. Otherwise several ranks replicate a group's B and
C and divide its heads, and the RMSNorm that spans the group needs an all-reduce of its sum of squares.
"""

from typing import NamedTuple

from tp_engine.declarations.activations import QKV, Buffer
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.sharding import HeadShare, head_share, round_up, scaled
from tp_engine.declarations.weights import Columns, Part, Role
from tp_engine.kv_cache.spec import RecurrentState
from tp_engine.layers.base import BlockSpec
from tp_engine.layers.recurrent import ALIGNED_COLUMNS, CONVOLVED, STRIP_COLUMNS, conv_taps

SQUARE_SUMS = Buffer("group_square_sums", "float32")  # [tokens, groups]


class Mamba2Shape(NamedTuple):
    """The sizes of a Mamba-2 layer on one rank."""

    groups: int
    heads: int
    head_dim: int
    state_size: int
    conv_kernel_size: int

    @property
    def width(self) -> int:
        """The width of x, of the gate z, and of the output."""
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The number of channels of the causal convolution: all of x, then all of B, then all of C."""
        return self.width + 2 * self.groups * self.state_size

    @property
    def head_floats(self) -> int:
        """The size of one head's state matrix. Each back end chooses the layout within it."""
        return self.state_size * round_up(self.head_dim, STRIP_COLUMNS)

    @property
    def matrix_floats(self) -> int:
        return self.heads * self.head_floats

    @property
    def floats(self) -> int:
        """The size of this layer's state: the matrices, and then the convolution's last inputs."""
        return self.matrix_floats + (self.conv_kernel_size - 1) * self.channels


class Mamba2Spec(BlockSpec, frozen=True):
    """Mamba-2, a selective state space model (SSM).

    Each head keeps a state matrix [state_size, head_dim]. Every token decays it, adds the outer product of B
    and x, and reads it with C. The heads of a group share B and C, as GQA's query heads share a KV head.
    """

    heads: int
    groups: int
    head_dim: int
    state_size: int
    conv_kernel_size: int  # The width of the causal convolution over x, B and C.
    conv_bias: bool = True
    bias: bool = False  # Whether in_proj and out_proj have biases.

    @property
    def max_tp_size(self) -> int:
        return self.heads

    @property
    def state_elements(self) -> int:
        """The size of all the heads' state matrices, with no padding."""
        return self.heads * self.state_size * self.head_dim

    def head_share(self, tp_size: int, rank: int) -> HeadShare:
        return head_share(self.heads, self.groups, tp_size, rank)

    def cuts_groups(self, tp_size: int) -> bool:
        """Whether some group is divided among ranks. Each rank then has heads of only one group."""
        return tp_size > self.groups

    def shape(self, tp_size: int, rank: int) -> Mamba2Shape:
        heads, groups, _ = self.head_share(tp_size, rank)
        return Mamba2Shape(len(groups), len(heads), self.head_dim, self.state_size, self.conv_kernel_size)

    def declare(self, scope: Scope) -> None:
        scope = scope.within(source="mamba.")
        heads, groups, _ = self.head_share(scope.tp_size, scope.rank)
        shape = self.shape(scope.tp_size, scope.rank)
        x = Part("x", scaled(heads, self.head_dim), self.heads * self.head_dim)
        b = Part("B", scaled(groups, self.state_size), self.groups * self.state_size)
        dt = Part("dt", heads, self.heads)
        convolved = [x, b, b.named("C")]
        inputs = [x.named("z"), *convolved, dt]

        scope.linear("in", [part.named(f"in_proj_{part.source}") for part in inputs], self.bias)
        scope.joined_vector("conv_weights", conv_taps(convolved, self.conv_kernel_size), Role.SCALE)
        if self.conv_bias:
            biases = [part.named(f"conv1d.{part.source}.bias") for part in convolved]
            scope.joined_vector("conv_bias", biases, Role.BIAS)
        scope.vector("A_log", dt.named("A_log"), Role.BIAS)
        scope.vector("dt_bias", dt.named("dt_bias"), Role.BIAS)
        scope.vector("D", dt.named("D"), Role.SCALE)
        scope.norm("group_norm", "norm", x.height, x.rows)
        scope.projection("out", "out_proj", Columns(x.rows, x.height), self.bias)

        scope.buffer(QKV, round_up(sum(len(part.rows) for part in inputs), ALIGNED_COLUMNS))
        scope.buffer(CONVOLVED, shape.channels)
        scope.state(RecurrentState(shape.floats))
        if self.cuts_groups(scope.tp_size):
            scope.buffer(SQUARE_SUMS, self.groups)
            scope.all_reduce(SQUARE_SUMS)
        scope.all_reduce()
