"""The encoder kernels, on each back end."""

import pytest

from tp_engine.kernels.encoder.interface import ACTIVATIONS


@pytest.mark.parametrize(("bias", "residual"), [(True, "post"), (False, "pre"), (True, None)])
def test_layer_norm_centres_and_scales_rows(cases, bias, residual):
    case = cases.layer_norm(11, 100, bias, residual)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize(("activation", "is_gated"), [*((it, False) for it in ACTIVATIONS), ("gelu", True)])
def test_activations(cases, activation, is_gated):
    case = cases.activate(9, 150, activation, is_gated)
    assert case.error() <= case.tolerance


def test_rope_turns_each_head_by_its_tokens_row(cases):
    case = cases.rope(9, 3, 36)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize(
    ("head_dim", "options"),
    [(32, {"padding": 3}), (72, {"kv_heads": 1}), (6, {"window": 5}), (8, {"window": 70})],
)
def test_tokens_attend_both_ways_within_their_own_sequence(cases, head_dim, options):
    case = cases.encoder_attention([1, 33, 161, 2], 2, head_dim, **options)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("use_max", [False, True])
def test_pooling_reads_each_range_alone(cases, use_max):
    case = cases.pool([1, 40, 0, 3], 70, use_max)
    assert case.error() <= case.tolerance
