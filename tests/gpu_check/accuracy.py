"""Whether an engine's answers are as accurate as its number type allows.

transformers in float32 gives the right logprobs. transformers in the engine's own type, on the same model and
the same tokens, shows how large an honest rounding error is, and the engine's error is held to a multiple of
that. No token is left out.

Rounding to fp8 is noisy enough to hide a matmul whose scale is a few percent off. But noise has no direction,
and a wrong scale has one. So the errors are also projected on the change that a larger scale would make.
"""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import torch

from tests.gpu_check.oracle import (
    Oracle,
    expert_ids_of,
    picking_shortfalls,
    picks_of,
    routing_shortfalls,
    with_scaled_matrices,
)
from tp_engine.kernels.cases.verdict import Check
from tp_engine.kernels.ops import torch_dtype

MEAN_FACTOR = 2  # The mean error of each regime, over transformers' own.
WORST_FACTOR = 3  # The worst token's, over transformers' worst. A few ruined rows hardly move a mean.
ROUTING_FACTOR = 2  # Two scores may each be as far off as transformers' worst, and so change places.
MAX_SCALE_ERROR = 0.02  # Of the matmuls, as the projection estimates it.
SCALE_DEVIATIONS = 6  # The limit is at least this many standard errors of that estimate.
SCALE_STEP = 0.01  # By which the matrices are scaled, to see what that does to the logprobs.


class Answer(NamedTuple):
    """A greedy request that has run with logprobs."""

    regime: str  # Which kernels made its output, such as "small batch".
    prompt: list
    output: object  # A CompletionOutput

    @property
    def tokens(self):
        """Those that went through the model."""
        return self.prompt + self.output.token_ids[:-1]


class Position(NamedTuple):
    """Differences from the right logprobs, in the `_compared_values` of one position."""

    regime: str
    ours: torch.Tensor
    theirs: torch.Tensor  # Of transformers in the engine's type.
    per_scale: torch.Tensor  # The derivative of the right values by the scale of the matmuls.


class Figure(NamedTuple):
    """One measure of the engine's error."""

    name: str
    value: float
    limit: float
    format: str = "{:.2f}x"  # Most are multiples of transformers' own error.

    @property
    def passed(self):
        return abs(self.value) <= self.limit

    def __str__(self):
        text = f"{self.name} {self.format.format(self.value)}"
        return text if self.passed else f"{text} (OVER {self.format.format(self.limit)})"


def check_accuracy(model, dtype, answers, records=None, fp8_cache_scales=None):
    """`model` is transformers' in float32, and `records` has each answer's from `Probes.records`."""
    exact = Oracle(model, torch.float32, fp8_cache_scales)
    narrow = Oracle(model, torch_dtype(dtype), fp8_cache_scales)
    scaled = Oracle(with_scaled_matrices(model, 1 + SCALE_STEP))
    config = model.config.get_text_config()
    groups = getattr(config, "n_group", 1), getattr(config, "topk_group", 1)
    groups += (1,) if config.model_type == "deepseek_v2" else ()

    positions = []
    shortfalls = defaultdict(list)  # By MoE layer: of our expert ids, for each token.
    score_errors = defaultdict(list)  # By MoE layer: transformers' worst, in each answer.
    indexing = defaultdict(list)  # By indexer's layer: (our worst shortfall, transformers' worst error).
    for answer, own_records in zip(answers, records or [None] * len(answers), strict=True):
        reports = _reported_logprobs(answer)
        first = len(answer.tokens) - len(reports)
        right = exact.run(answer.tokens, own_records, first)
        rounded = narrow.run(answer.tokens, own_records, first)
        # The derivative is taken without fp8, whose jumps would swamp it.
        smooth = own_records and [record._replace(fp8_parts=()) for record in own_records]
        has_fp8 = fp8_cache_scales is not None or any(record.fp8_parts for record in own_records or ())
        before = Oracle(model).run(answer.tokens, smooth, first) if has_fp8 else right
        after = scaled.run(answer.tokens, smooth, first)

        for row, (regime, ids, ours) in enumerate(reports):
            expected, theirs, low, high = (
                _compared_values(each.logprobs[row], ids) for each in (right, rounded, before, after)
            )
            positions.append(Position(regime, ours - expected, theirs - expected, (high - low) / SCALE_STEP))
        for layer, scores in right.router_scores.items():
            shortfalls[layer] += routing_shortfalls(
                scores, expert_ids_of(own_records, layer), *groups
            ).tolist()
            score_errors[layer].append((rounded.router_scores[layer] - scores).abs().max().item())
        for layer, scores in right.index_scores.items():
            error = (rounded.index_scores[layer] - scores)[scores.isfinite()].abs().max()
            indexing[layer].append((picking_shortfalls(scores, picks_of(own_records, layer)).max(), error))

    figures = _logprob_figures(positions)
    if shortfalls:
        worst = max(max(shortfalls[layer]) / max(score_errors[layer]) for layer in shortfalls)
        figures.append(Figure("routing", worst, ROUTING_FACTOR))
    if indexing:
        by_layer = (torch.tensor(pairs).amax(0) for pairs in indexing.values())
        figures.append(
            Figure("indexer", max(float(ours / theirs) for ours, theirs in by_layer), ROUTING_FACTOR)
        )
    usual = fmean(position.theirs.abs().mean() for position in positions)
    text = f"{', '.join(map(str, figures))}, where transformers' mean error is {usual:.2g}"
    return Check(all(figure.passed for figure in figures), text)


def _reported_logprobs(answer):
    """For each position with logprobs: its regime, some token ids, and the engine's `_compared_values`."""
    output = answer.output
    reports = []
    for token, logprob in zip(answer.prompt[1:], (output.prompt_logprobs or [None])[1:], strict=False):
        best = max((value for _, value in logprob.top), default=None)
        reports.append(("prompt", token, logprob, best))
    for token, logprob in zip(output.token_ids, output.logprobs, strict=True):
        reports.append((answer.regime, token, logprob, logprob.value))  # A greedy token must be the best.
    return [
        (
            regime,
            [token, *(id for id, _ in logprob.top)],
            torch.tensor([logprob.value, *(value for _, value in logprob.top), best]),
        )
        for regime, token, logprob, best in reports
    ]


def _compared_values(logprobs, ids):
    """Those of some tokens, and the highest of all, in case the engine has missed the likeliest token."""
    return torch.cat([logprobs[ids], logprobs.amax(0, keepdim=True)])


def _logprob_figures(positions):
    ours = torch.stack([position.ours.abs().mean() for position in positions])
    theirs = torch.stack([position.theirs.abs().mean() for position in positions])
    figures = []
    for regime in dict.fromkeys(position.regime for position in positions):
        own = torch.tensor([position.regime == regime for position in positions])
        # In a regime of a few tokens, transformers' own mean may be low by luck.
        usual = max(theirs[own].mean(), theirs.mean())
        figures.append(Figure(f"mean in {regime}", float(ours[own].mean() / usual), MEAN_FACTOR))
    figures.append(Figure("worst token", float(ours.max() / theirs.max()), WORST_FACTOR))

    return [*figures, _scale_error(positions)]


def _scale_error(positions):
    """The change in the matmuls' scale that best explains the engine's errors, by least squares."""
    norm = sum(position.per_scale @ position.per_scale for position in positions)
    ours = torch.stack([position.ours @ position.per_scale for position in positions]) / norm
    theirs = torch.stack([position.theirs @ position.per_scale for position in positions]) / norm
    # Where a norm follows every block, as in Gemma, a scale changes little, and so is hard to estimate.
    limit = max(MAX_SCALE_ERROR, SCALE_DEVIATIONS * float(theirs.norm()))
    return Figure("matmul scale", float(ours.sum()), limit, "{:+.1%}")
