"""Describes how an MoE router turns its logits into top-k expert ids and weights."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Routing:
    """A model family's routing rule. All of its arithmetic is float32.

    1. Scores are the softmax of the logits over all experts, or the sigmoid of each, or the square root
       of its softplus.
    2. Experts are ranked by score plus any choice bias. With several groups, each a run of experts, only
       the `top_groups` whose `group_top_k` best rank values sum highest take part.
    3. The weights are the scores of the `top_k` best, divided by their sum if `normalize`, times `scale`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_top_k: Literal[1, 2] = 2
