"""The interface of MoE routing and the fused MoE: what a back end provides, and its arguments."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tp_engine.declarations.routing import Routing
from tp_engine.kernels.gemm.interface import Matrix

RELU_SQUARED = "relu2"  # The activation of experts that have an up projection but no gate.


@dataclass(frozen=True)
class Router:
    """One MoE layer's routing rule, with the weights that the rule uses."""

    rule: Routing
    choice_bias: Tensor | None = None  # [experts] float32: added to the scores, for the choice alone
    expert_scales: Tensor | None = None  # [experts] float32: multiplies each weight, last of all
    # With hash routing a table chooses, and the scores only weigh: [vocab, top_k] float32 expert ids. An
    # expert that a row names twice counts double, and the spare choice is another expert, with weight 0.
    token_experts: Tensor | None = None
    token_ids: Tensor | None = None  # [tokens] int32: the step's rows of that table


@dataclass(frozen=True)
class TopK:
    """The experts that each token goes to, best first. Both tensors are contiguous [tokens, top_k]."""

    ids: Tensor  # int32
    weights: Tensor  # float32


@dataclass(frozen=True)
class Experts:
    """The experts of one MoE layer that this rank holds in one pair of formats. There is at least one.

    The stacks may be in pinned host memory, and then only the chosen experts cross the bus.
    """

    gate_up: Matrix  # A gated stack of [2 * width, hidden].
    down: Matrix  # A stack of [hidden, at least width].
    expert_map: Tensor  # [all the layer's experts] int32: each one's index in the stacks, or -1
    # One of "silu", "gelu_tanh", "clamped_silu" or "clamped_swiglu". With g = min(gate, limit) and
    # u = clamp(up, -limit, limit), the last two are u * silu(g) and (u + 1) * g * sigmoid(1.702 * g).
    # With RELU_SQUARED or None, `gate_up` is an ungated [width, inputs]. LoRA's A and B run with None.
    activation: str | None
    limit: float = 0.0
    # The column of `down` that the first activated value multiplies. If sharding cuts through a quantization
    # group, the group's other columns multiply zeros.
    first_column: int = 0

    @property
    def width(self) -> int:
        """The intermediate size of one expert on this rank."""
        return self.gate_up.rows // 2 if self.gate_up.is_gated else self.gate_up.rows


class MoEOps(Protocol):
    """The part of `Ops` that serves MoE routing and the fused MoE."""

    def route(self, logits: Tensor, router: Router, out: TopK, sequence_of: Tensor) -> None:
        """Choose each token's top-k experts from float32 router logits [tokens, experts].

        A tie goes to the lowest index.

        Whatever the logits hold, each token gets distinct, valid experts. A NaN makes its weights NaN.
        A back end whose steps are padded gives the id -1, which is no expert, to each padding token.
        `sequence_of` is that of the step's `Batch`, where those tokens have -1.
        """

    def experts(self, x: Tensor, choices: TopK, experts: Experts, out: Tensor, accumulate: bool) -> None:
        """Run the fused MoE: each token goes through those of its top-k experts that `experts` holds.

        out is the sum over those experts of weight * down(activation(gate_up(x))).

        x is [tokens, gate_up.columns] and out is [tokens, hidden]. Both matrices add their biases. A token
        with no such choice gets zeros. With `accumulate`, the sum is added to what `out` holds.
        """

    def routed_linear(self, x: Tensor, ids: Tensor, stack: Matrix, expert_map: Tensor, out: Tensor) -> None:
        """Run one grouped GEMM: multiply each row of x by the matrix of an ungated stack that its id picks.

        `ids` is contiguous int32 [tokens, 1], and `expert_map` is as in `Experts`. A row whose matrix is not
        in the stack keeps what `out` holds. `out` has the type of x, or is float32.
        """
