"""Routing, and mixtures of experts."""

import math
from dataclasses import replace

import pytest
import torch

from tp_engine.declarations.routing import Routing
from tp_engine.kernels.gemm.cases import format_for
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.ops import Router
from tp_engine.kernels.sizes import MatrixShape

INF = math.inf
NAN = math.nan
GROUPED = Routing(top_k=3, scoring="sigmoid", scale=2.5, groups=3, top_groups=2)


def route(cases, logits, rule):
    ops = cases.start(tokens=len(logits))
    choices = cases.blank_choices(len(logits), rule.top_k)
    ops.route(cases.put(torch.tensor(logits)), Router(rule), choices, cases.integers([0] * len(logits)))
    return choices


@pytest.mark.parametrize(
    ("experts", "rule", "options"),
    [
        (1, Routing(top_k=1), {}),
        (7, Routing(top_k=7, normalize=False), {}),
        (130, Routing(top_k=8), {"expert_scales": True}),
        (21, GROUPED, {"choice_bias": True}),
        (20, Routing(top_k=3, normalize=False, groups=5, top_groups=2, group_top_k=1), {}),
        (37, Routing(top_k=6, scoring="sqrt_softplus", scale=1.5), {"choice_bias": True}),
        (7, Routing(top_k=3, scoring="sqrt_softplus"), {"hashed": True}),
        (9, Routing(top_k=2, scoring="sigmoid", normalize=False), {"choice_bias": True}),
    ],
)
def test_each_rule_chooses_and_weighs_as_the_reference_does(each_back_end, experts, rule, options):
    case = each_back_end.route(19, experts, rule, **options)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("rule", [Routing(top_k=3), GROUPED])
def test_ties_go_to_the_lowest_expert_and_the_lowest_group(each_back_end, rule):
    choices = route(each_back_end, [[0.0] * 6, [0.0, 1.0, 0.0, 1.0, 0.0, 1.0]], rule)
    assert choices.ids.tolist() == [[0, 1, 2], [1, 3, 5] if rule.groups == 1 else [1, 3, 0]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [Routing(top_k=3), GROUPED])
def test_broken_logits_give_distinct_valid_experts_and_a_nan_reaches_the_weights(each_back_end, rule):
    logits = [[NAN] * 6, [3, 2, 1, 0, -1, NAN], [-INF] * 6, [INF, 0, INF, 1, -INF, 2], [3e38, -3e38] * 3]
    choices = route(each_back_end, logits, rule)
    for chosen in choices.ids.tolist():
        assert len(set(chosen) & set(range(6))) == 3
    assert choices.weights[:2].isnan().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_sigmoids_that_all_underflow_give_weights_of_zero(each_back_end):
    choices = route(each_back_end, [[-200.0] * 6], Routing(top_k=2, scoring="sigmoid", normalize=True))
    assert choices.weights.abs().max() < 1e-10


@pytest.mark.parametrize("format", ["dense", "int8", "fp8", "int4"])
@pytest.mark.parametrize("tokens", [1, 45])
def test_experts_match_the_reference_at_ragged_sizes(each_back_end, format, tokens):
    format = each_back_end.model_dtype if format == "dense" else format
    case = each_back_end.experts(Mixture(format, experts=3, hidden=43, width=37, bias=True), tokens)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu_tanh"},
        {"activation": "clamped_swiglu", "limit": 0.7, "bias": True},
        {"activation": "clamped_silu", "limit": 0.7},
        {"down_format": "int4", "first_column": 27},
        {"activation": "relu2", "down_format": "int4", "first_column": 27},
        {"experts": 2, "top_k": 2},
        {"experts": 70, "top_k": 9, "held": (69, 3, 35)},
    ],
    ids=str,
)
def test_layer_options_match_the_reference(each_back_end, options):
    case = each_back_end.experts(Mixture(each_back_end.model_dtype, **options), 7, accumulate=True)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize(("format", "tokens"), [("int4", 1), ("int4", 40), ("act-order", 7)])
def test_a_grouped_gemm_alone_leaves_the_tokens_of_other_experts_as_they_are(each_back_end, format, tokens):
    shape = MatrixShape(format_for(format), 37, 256)
    case = each_back_end.routed_linear(shape, 5, tokens, bias=True, logits=tokens == 40)
    assert case.error() <= case.tolerance


def test_a_rank_that_gets_no_token_gives_zeros(each_back_end):
    case = each_back_end.experts(Mixture(each_back_end.model_dtype, held=(4,), bias=True), 3)
    case.choices.ids.copy_(torch.tensor([0, 2]))
    case.run()
    assert not case.out.any()


def test_an_expert_that_no_token_chose_is_not_read(each_back_end):
    case = each_back_end.experts(Mixture(each_back_end.model_dtype), 3)
    case.choices.ids.copy_(torch.tensor([3, 1]))
    for stack in case.experts.gate_up, case.experts.down:
        stack.data[::2].view(torch.uint8).fill_(0xFF)  # NaN in every type, a scale's too.
    assert case.error() <= case.tolerance


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", [{}, {"activation": "clamped_swiglu", "limit": 0.7}], ids=str)
def test_a_nan_reaches_its_own_token_and_no_other(each_back_end, options):
    case = each_back_end.experts(Mixture("int4", **options), 6)
    case.x[1, 5] = NAN
    case.choices.weights[4] = NAN
    case.run()
    assert case.out.isnan().any(dim=1).tolist() == [False, True, False, False, True, False]


def test_a_replay_follows_new_choices(each_back_end):
    case = each_back_end.experts(Mixture(each_back_end.model_dtype, held=(0, 1, 2)), 9)
    case.run()
    replay = case.ops.capture(case.run)
    case.choices.ids.copy_(torch.tensor([2, 4]))
    assert replace(case, run=replay).error() <= case.tolerance


@pytest.mark.parametrize("format", ["float16", "act-order"])
@pytest.mark.parametrize(("real", "padding"), [(0, 1), (2, 5)])
def test_padding_chooses_no_expert_and_gets_zeros(triton_cases, format, real, padding):
    case = triton_cases.experts(Mixture(format), real + padding)
    logits = triton_cases.random(real + padding, 5)
    sequence_of = triton_cases.integers([0] * real + [-1] * padding)
    case.ops.route(logits, Router(Routing(top_k=2)), case.choices, sequence_of)
    assert (case.choices.ids[:real] >= 0).all() and (case.choices.ids[real:] == -1).all()
    case.x[real:] = torch.nan
    case.run()
    assert not case.out[real:].any()
    torch.testing.assert_close(case.out[:real].double(), case.expected()[:real], atol=0.02, rtol=0)
