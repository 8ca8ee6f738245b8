"""The spec of Gated DeltaNet, which is sharded by value heads.

A key head is replicated on every rank that has one of its value heads.
"""

from typing import NamedTuple

from tp_engine.declarations.activations import QKV, Buffer
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.sharding import HeadShare, head_share, round_up, scaled
from tp_engine.declarations.weights import Columns, Part, Role
from tp_engine.kv_cache.spec import RecurrentState
from tp_engine.kv_cache.state_slots import LINE_FLOATS
from tp_engine.layers.base import BlockSpec
from tp_engine.layers.recurrent import ALIGNED_COLUMNS, CONVOLVED, STRIP_COLUMNS, conv_taps

WORK_FLOATS = 32  # Scratch floats that a back end may pass between its kernels, per token and value head.

WORK = Buffer("delta_work", "float32")  # [tokens, WORK_FLOATS * value heads]


class DeltaNetShape(NamedTuple):
    """The shape of a Gated DeltaNet layer's state on one rank. It is always float32."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int

    @property
    def channels(self) -> int:
        """The number of channels of the causal convolution: all of Q, then all of K, then all of V."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def head_floats(self) -> int:
        """The size of one value head's state matrix. Each back end chooses the layout within it."""
        return self.key_dim * round_up(self.value_dim, STRIP_COLUMNS)

    @property
    def matrix_floats(self) -> int:
        return self.value_heads * self.head_floats

    @property
    def floats(self) -> int:
        """The size of this layer's part of a slot.

        It holds the matrices, and then the convolution's last inputs as [conv_kernel_size - 1, channels],
        oldest first.
        """
        return round_up(self.matrix_floats + (self.conv_kernel_size - 1) * self.channels, LINE_FLOATS)


class DeltaNetSpec(BlockSpec, frozen=True, rename={"conv_kernel_size": "taps"}):
    """Gated DeltaNet linear attention.

    Each value head keeps a state matrix, which every token decays, updates by the delta rule and then reads.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int  # The width of the causal convolution over Q, K and V.

    @property
    def max_tp_size(self) -> int:
        return self.value_heads

    @property
    def state_elements(self) -> int:
        """The size of all the heads' state matrices, with no padding."""
        return self.value_heads * self.key_dim * self.value_dim

    def head_share(self, tp_size: int, rank: int) -> HeadShare:
        """Value heads share a key head as attention's query heads share a KV head."""
        return head_share(self.value_heads, self.key_heads, tp_size, rank)

    def shape(self, tp_size: int, rank: int) -> DeltaNetShape:
        value_heads, key_heads, _ = self.head_share(tp_size, rank)
        return DeltaNetShape(
            len(key_heads), len(value_heads), self.key_dim, self.value_dim, self.conv_kernel_size
        )

    def declare(self, scope: Scope) -> None:
        scope = scope.within(source="linear_attn.")
        value_heads, key_heads, _ = self.head_share(scope.tp_size, scope.rank)
        keys = Part("k", scaled(key_heads, self.key_dim), self.key_heads * self.key_dim)
        values = Part("v", scaled(value_heads, self.value_dim), self.value_heads * self.value_dim)
        per_head = Part("b", value_heads, self.value_heads)
        convolved = [keys.named("q"), keys, values]
        inputs = [*convolved, values.named("z"), per_head, per_head.named("a")]
        state = self.shape(scope.tp_size, scope.rank)

        scope.linear("in", [part.named(f"in_proj_{part.source}") for part in inputs])
        scope.joined_vector("taps", conv_taps(convolved, self.conv_kernel_size), Role.SCALE)
        scope.vector("log_rates", per_head.named("A_log"), Role.BIAS)
        scope.vector("time_bias", per_head.named("dt_bias"), Role.BIAS)
        # Unlike the model's other norms, this one multiplies by its stored weight as it is.
        scope.vector("head_norm", scope.whole("norm.weight", self.value_dim), Role.SCALE)
        scope.projection("out", "out_proj", Columns(values.rows, values.height))

        scope.buffer(QKV, round_up(sum(len(part.rows) for part in inputs), ALIGNED_COLUMNS))
        scope.buffer(CONVOLVED, state.channels)
        scope.buffer(WORK, WORK_FLOATS * len(value_heads))
        scope.state(RecurrentState(state.floats))
        scope.all_reduce()
