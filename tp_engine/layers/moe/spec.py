"""The spec of a mixture of experts (MoE).

Every rank routes every token, so even expert parallelism needs only an all-reduce, and no all-to-all.
"""

import sys
from typing import Self

from msgspec.structs import replace

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.routing import Routing
from tp_engine.declarations.scope import HeldExperts, Scope
from tp_engine.declarations.sharding import TILE, round_up, share, tiled_share
from tp_engine.declarations.weights import Columns, Role, Sparsity
from tp_engine.layers.base import BlockSpec, ExpertSplit
from tp_engine.layers.mlp.spec import UNGATED_ACTIVATIONS, MlpSpec

# The load imbalance assumed for expert parallelism: in a small step, the busiest rank gets more than its
# share of the routed tokens.
UNEVEN_ROUTING = 1.25
SWIGLU_ALPHA = 1.702  # In clamped_swiglu, the gate is multiplied by this inside the sigmoid.

ROUTER_LOGITS = Buffer("router_logits", "float32")  # [tokens, experts]
SHARED_GATE = Buffer("shared_gate")  # [tokens, 1]: the logit of the shared expert's gate
DENSE_OUTPUT = Buffer("dense_output")  # [tokens, hidden]: the output of an MLP that is added to an MoE's
LATENT_INPUT = Buffer("latent_input")  # [tokens, padded latent_size]: what a latent MoE's experts read


class MoESpec(BlockSpec, frozen=True, tag="ExpertsSpec"):
    """An MoE layer: the weighted sum of each token's top-k experts, plus any shared expert.

    With `split` "tensor", a rank holds a slice of every expert's intermediate size, `width`. With "expert"
    (expert parallelism), it holds some of the `count` experts whole.

    With a `latent_size` it is Nemotron's latent MoE, whose routed experts run at that width between two
    projections. Every rank has both. The second is linear, so each rank applies it to its own partial sums,
    and the layer still needs only one all-reduce.
    """

    count: int
    width: int
    routing: Routing
    activation: str = "silu"  # or gelu_tanh, or relu2 with no gate, or one that is clamped at `limit`
    limit: float = 0.0
    bias: bool = False  # Whether the router and the experts have biases.
    has_choice_bias: bool = False
    has_expert_scales: bool = False
    shared: MlpSpec | None = None
    has_shared_gate: bool = False  # Whether the shared expert's output is multiplied by a sigmoid gate.
    split: ExpertSplit | None = None  # None picks whichever balances the ranks better.
    latent_size: int = 0
    hashed_tokens: int = 0  # With hash routing, the rows of the table that gives each token id its experts.

    @property
    def max_tp_size(self) -> int:
        return self.shared.max_tp_size if self.shared else sys.maxsize

    def with_expert_split(self, split: ExpertSplit | None, tp_size: int) -> Self:
        return replace(self, split=split or self.split_for(tp_size))

    def split_for(self, tp_size: int) -> ExpertSplit:
        """Choose between tensor and expert parallelism for `tp_size` ranks."""
        if self.width < tp_size:
            return "expert"
        if self.split or tp_size == 1:
            return self.split or "tensor"
        # Compare the busiest rank's work with the mean, under each split. A slice costs whole GEMM tiles.
        widest_slice = round_up(len(tiled_share(self.width, tp_size, 0)), TILE)
        by_tensor = widest_slice * tp_size / round_up(self.width, TILE)
        by_expert = len(share(self.count, tp_size, 0)) * tp_size / self.count
        return "tensor" if by_tensor <= by_expert * UNEVEN_ROUTING else "expert"

    @property
    def choice_buffers(self) -> tuple[Buffer, Buffer]:
        """The buffers for the top-k ids and weights.

        They must be contiguous and hold valid expert ids, so only layers with the same top-k and expert count
        share them.
        """
        sizes = f"{self.routing.top_k}.{self.count}"
        return Buffer(f"topk_ids.{sizes}", "int32"), Buffer(f"topk_weights.{sizes}", "float32")

    def declare(self, scope: Scope) -> None:
        scope = scope.within(source="mlp.")
        self._declare_router(scope)
        routed = scope.at_width(self.latent_size or scope.hidden_size)
        is_gated = self.activation not in UNGATED_ACTIVATIONS
        columns = routed.expert_stacks("experts", "experts", self._local_experts(scope), self.bias, is_gated)
        if self.latent_size:
            scope.linear("to_latent", [scope.whole("fc1_latent_proj", self.latent_size)])
            scope.matmul_input(LATENT_INPUT, self.latent_size, columns)
            scope.projection("from_latent", "fc2_latent_proj", Columns.whole(self.latent_size))
            scope.buffer(DENSE_OUTPUT, scope.hidden_size)
        if self.shared:
            self.shared.declare_weights(scope.within("shared.", "shared_expert."))
        if self.has_shared_gate:
            scope.linear("shared_gate", [scope.whole("shared_expert_gate", 1)], role=Role.ROUTER)
            scope.buffer(SHARED_GATE, 1)
        scope.all_reduce()

    def _local_experts(self, scope: Scope) -> HeldExperts:
        sparsity = Sparsity(self.routing.top_k, self.count)
        if self.split_for(scope.tp_size) == "tensor":
            return HeldExperts(range(self.count), Columns(scope.split(self.width), self.width), sparsity)
        numbers = share(self.count, scope.tp_size, scope.rank)
        return HeldExperts(numbers, Columns.whole(self.width), sparsity)

    def _declare_router(self, scope: Scope) -> None:
        scope.linear("router", [scope.whole("gate", self.count)], self.bias, Role.ROUTER)
        if self.has_choice_bias:
            scope.vector("choice_bias", scope.whole("gate.e_score_correction_bias", self.count), Role.BIAS)
        if self.has_expert_scales:
            scope.vector("expert_scales", scope.whole("gate.per_expert_scale", self.count), Role.SCALE)
        if self.hashed_tokens:
            table = scope.whole("gate.tid2eid", self.hashed_tokens * self.routing.top_k)
            scope.vector("token_experts", table, Role.BIAS)
        topk_ids, topk_weights = self.choice_buffers
        scope.buffer(ROUTER_LOGITS, self.count)
        scope.buffer(topk_ids, self.routing.top_k)
        scope.buffer(topk_weights, self.routing.top_k)
        if scope.shares_routing:
            scope.broadcast(topk_ids)
            scope.broadcast(topk_weights)


class MlpAndMoESpec(BlockSpec, frozen=True, tag="MlpAndExpertsSpec"):
    """Gemma 4's feed-forward, norm(MLP) + norm(MoE).

    The two outputs are normed separately, so each needs its own all-reduce. The router and the experts each
    read the residual stream through a norm of their own.
    """

    mlp: MlpSpec
    experts: MoESpec

    @property
    def max_tp_size(self) -> int:
        return min(self.mlp.max_tp_size, self.experts.max_tp_size)

    def with_expert_split(self, split: ExpertSplit | None, tp_size: int) -> Self:
        return replace(self, experts=self.experts.with_expert_split(split, tp_size))

    def declare(self, scope: Scope) -> None:
        self.mlp.declare(scope)
        scope.norm("dense_out_norm", "post_feedforward_layernorm_1")
        scope.buffer(DENSE_OUTPUT, scope.hidden_size)

        router_scale = scope.whole("mlp.gate.scale", scope.hidden_size)
        scope.vector("router_norm", router_scale, Role.SCALE, factor=scope.hidden_size**-0.5)
        scope.norm("experts_norm", "pre_feedforward_layernorm_2")
        self.experts.declare(scope)
        scope.norm("experts_out_norm", "post_feedforward_layernorm_2")
