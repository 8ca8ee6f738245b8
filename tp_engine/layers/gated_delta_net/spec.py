"""The gated delta net, split by value heads. A rank holds a copy of each key head that those use."""

from tp_engine.declarations.scope import Scope
from tp_engine.declarations.sharding import HeadShare, head_share, round_up, scaled
from tp_engine.declarations.weights import Columns, Part, Role
from tp_engine.kv_cache.state_spec import RecurrentState
from tp_engine.layers.base import BlockSpec

LARGEST_KEY_DIM = 256
ALIGNED_COLUMNS = 16  # So that an odd count of heads does not put rows at odd addresses.
WORK_FLOATS = 32  # What a back end may keep between its kernels, for each token and value head.


class DeltaNetSpec(BlockSpec, frozen=True, rename={"conv_kernel_size": "taps"}):
    """Linear attention: each value head keeps a matrix, which a token decays, corrects and then reads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int  # Of the causal convolution over Q, K and V.

    @property
    def max_tp_size(self) -> int:
        return self.value_heads

    def head_share(self, tp_size: int, rank: int) -> HeadShare:
        """Value heads share a key head as attention's query heads share a KV head."""
        return head_share(self.value_heads, self.key_heads, tp_size, rank)

    def declare(self, scope: Scope) -> None:
        scope = scope.within(source="linear_attn.")
        value_heads, key_heads, _ = self.head_share(scope.tp_size, scope.rank)
        keys = Part("k", scaled(key_heads, self.key_dim), self.key_heads * self.key_dim)
        values = Part("v", scaled(value_heads, self.value_dim), self.value_heads * self.value_dim)
        one_a_head = Part("b", value_heads, self.value_heads)
        convolved = [keys.named("q"), keys, values]
        inputs = [*convolved, values.named("z"), one_a_head, one_a_head.named("a")]
        state = RecurrentState(
            len(key_heads), len(value_heads), self.key_dim, self.value_dim, self.conv_kernel_size
        )

        scope.linear("in", [part.named(f"in_proj_{part.source}") for part in inputs])
        taps = [
            part.named(f"conv1d.{part.source}.{tap}")
            for tap in range(self.conv_kernel_size)
            for part in convolved
        ]
        scope.joined_vector("taps", taps, Role.SCALE)
        scope.vector("log_rates", one_a_head.named("A_log"), Role.BIAS)
        scope.vector("time_bias", one_a_head.named("dt_bias"), Role.BIAS)
        # Unlike the model's other norms, this one multiplies by its stored weight as it is.
        scope.vector("head_norm", scope.whole("norm.weight", self.value_dim), Role.SCALE)
        scope.projection("out", "out_proj", Columns(values.rows, values.height))

        scope.buffer("qkv", round_up(sum(len(part.rows) for part in inputs), ALIGNED_COLUMNS))
        scope.buffer("convolved", state.channels)
        scope.buffer("delta_work", WORK_FLOATS * len(value_heads), "float32")
        scope.state(state)
        scope.all_reduce()
