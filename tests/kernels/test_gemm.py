"""Matmuls in every format, on both sides of each change of regime."""

import pytest

FORMATS = ["dense", "int8", "fp8", "int4"]


def build(cases, format, *args, **options):
    return cases.linear(cases.dtype if format == "dense" else format, *args, **options)


def margin_is_untouched(case):
    tokens, width = case.out.shape
    return case.out.as_strided((tokens, case.out.stride(0)), case.out.stride())[:, width:].isnan().all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 3, 17, 70])
def test_linear_matches_the_reference_at_ragged_sizes(cases, format, tokens):
    case = build(cases, format, tokens, 75, 96 if format == "int4" else 83, bias=tokens != 17)
    assert case.error() <= case.tolerance
    assert margin_is_untouched(case)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tokens", "activation"), [(1, "silu"), (5, "gelu_tanh"), (70, "silu")])
def test_gated_linear_pairs_each_gate_with_its_up(cases, format, tokens, activation):
    case = build(cases, format, tokens, 2 * 37, 64, activation, bias=True)
    assert case.error() <= case.tolerance
    assert margin_is_untouched(case)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "columns", "activation"), [(1, 2080, None), (2, 544, None), (2, 544, "silu")]
)
def test_long_rows_are_summed_across_their_parts(cases, format, tokens, columns, activation):
    case = build(cases, format, tokens, 10, columns, activation, bias=True)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("format", ["dense", "int8"])
@pytest.mark.parametrize("tokens", [1, 4, 70])
def test_logits_are_not_rounded_to_the_activations_type(cases, format, tokens):
    assert build(cases, format, tokens, 131, 64, logits=True).error() <= 3e-5
