"""Embedding, normalisation and the other row operations, and the check that `doctor` runs."""

import pytest
import torch

from tp_engine.kernels.cases.standard import standard_cases
from tp_engine.kernels.cases.verdict import check_kernel
from tp_engine.kernels.norm import reference


@pytest.mark.parametrize("format", ["dense", "int8", "fp8", "int4"])
@pytest.mark.parametrize("width", [22, 600])
def test_embed_scales_held_rows_and_zeroes_the_others(cases, format, width):
    case = cases.embed(cases.dtype if format == "dense" else format, tokens=11, rows=37, width=width)
    assert case.error() <= case.tolerance
    assert not case.out[-2:].any() and case.out[:-2].any()


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(1, 6), (19, 72), (3, 2100)])
def test_norm_matches_the_reference(cases, tokens, width, residual):
    case = cases.norm(tokens, width, residual)
    assert case.error() <= case.tolerance


def test_norm_works_in_place_and_leaves_the_sum_in_the_residual(cases):
    ops = cases.start(tokens=3)
    x = cases.activations(3, 40)
    residual = cases.activations(3, 40)
    weight = cases.put(cases.random(40))
    total = x + residual
    ops.norm(x, weight, 1e-6, x, residual)
    assert torch.equal(residual, total)
    torch.testing.assert_close(
        x.double(), reference.norm(total, weight, 1e-6), rtol=cases.tolerance, atol=1e-6
    )


def test_norm_survives_values_whose_squares_overflow_float16(cases):
    ops = cases.start(tokens=1)
    x = cases.blank(1, 64).fill_(30000)
    ops.norm(x, cases.put(torch.ones(64)), 1e-6, x)
    torch.testing.assert_close(x, torch.ones_like(x))


@pytest.mark.parametrize(("tokens", "width"), [(1, 6), (19, 1100)])
def test_a_norm_in_shards_equals_the_whole_norm(cases, tokens, width):
    case = cases.split_norm(tokens, width)
    assert case.error() <= case.tolerance


def test_add_scales_the_branch_and_then_the_sum(cases):
    case = cases.add(19, 37)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("activation", ["sigmoid", "silu", "gelu_tanh", "relu", "clamped_silu"])
@pytest.mark.parametrize("one_gate", [False, True])
def test_gate_takes_a_gate_for_each_column_or_one_for_the_row(each_back_end, activation, one_gate):
    case = each_back_end.gate(19, 37, activation, one_gate, limit=0.7 * ("clamped" in activation))
    assert case.error() <= case.tolerance


def test_rows_are_scaled_by_the_interval_that_their_position_is_in(each_back_end):
    case = each_back_end.scale_by_position(19, 37)
    assert case.error() <= case.tolerance


def test_the_quick_check_passes_on_a_sound_back_end(numba_cases):
    checks = [check_kernel(name, build) for name, build in standard_cases(numba_cases).items()]
    assert len(checks) > 10
    assert [check.text for check in checks if not check.passed] == []


def test_the_quick_check_fails_a_kernel_whose_runs_differ_within_the_tolerance(triton_cases, monkeypatch):
    back_end = type(triton_cases.start())
    norm = back_end.norm
    gains = iter([1, 1.002])

    def unsteady(ops, x, weight, *others):
        norm(ops, x, weight * next(gains), *others)

    monkeypatch.setattr(back_end, "norm", unsteady)
    check = check_kernel("norm", lambda: triton_cases.norm(2, 8))
    assert not check.passed
    assert "two runs on the same inputs differ" in check.text


def test_a_kernel_that_writes_nothing_has_an_infinite_error(triton_cases, monkeypatch):
    monkeypatch.setattr(type(triton_cases.start()), "norm", lambda *args: None)
    assert triton_cases.norm(2, 8).error() == float("inf")
