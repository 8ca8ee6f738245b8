"""The CPU's attention in a 16-bit model, whose float16 pages hold int16."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from tp_engine.kernels.attention import reference
from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm.cpu.dots import HOST_DOTS
from tp_engine.kernels.runtime.cpu.backend import NumbaOps

pytestmark = pytest.mark.skipif(not HOST_DOTS.has_pairs, reason="this processor multiplies no int16")
LAYER = Layer(heads=6, kv_heads=3, head_dim=32, page_size=16, cache="float16", has_kv_scales=True)
ONE_HEAD = Layer(heads=1, kv_heads=1, head_dim=64, page_size=32, cache="float16")
MIXED = [Span(0, 21), Span(9, 1), Span(1070, 19), Span(0, 1), Span(70, 2), Span(64, 1, shared=64)]


def integer_cases(threads=2):
    return Cases(partial(NumbaOps, threads=threads), "float32", "bfloat16")


@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 2},
        {"page_size": 64, "head_dim": 48, "page_gap": 48},
        {"heads": 40, "kv_heads": 40, "head_dim": 16},
        {"head_dim": 512, "heads": 2, "kv_heads": 1, "normalizes_values": True, "qk_norm": True},
        {"window": 13, "softcap": 1.5, "sinks": True},
        {"is_causal": False},
    ],
    ids=str,
)
def test_it_matches_a_reference_that_rounds_as_it_does(options):
    case = integer_cases().attention(replace(LAYER, **options), MIXED, padding=1)
    assert case.ops.holds_int16(case.attention)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("options", [{"page_size": 1}, {"head_dim": 24}, {"cache": "bfloat16"}], ids=str)
def test_other_pages_stay_floats(options):
    case = integer_cases().attention(replace(LAYER, **options), MIXED[:2])
    assert not case.ops.holds_int16(case.attention)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("window", [0, 700])
def test_a_row_has_the_same_bits_however_its_block_is_cut(window):
    """The steps are a prompt, a token split by KV tile or by head, and a batch that is cut by token."""

    def last_row(threads, new, others=1):
        spans = [Span(1600 - new, new), *[Span(40, 1)] * others]
        case = integer_cases(threads).attention(replace(LAYER, window=window), spans)
        case.run()
        case.run()  # A second launch finds the splits' counters as the first did.
        return case.out[new - 1]

    whole = last_row(1, 600)
    for step in ((1, 1, 0), (2, 1, 0), (3, 1, 1), (7, 1, 0), (2, 3, 0), (2, 1, 20)):
        assert torch.equal(last_row(*step), whole), step


def attend_to(qkv):
    """The outputs for one prompt [tokens, 3 * 64] without RoPE, and those of float64 with no rounding."""
    cases = integer_cases()
    case = cases.attention(ONE_HEAD, [Span(0, len(qkv))])
    cos_sin = cases.put(torch.tensor([1.0, 0.0]).repeat_interleave(32).expand(len(qkv), -1))
    case.ops.rope_and_attend(
        cases.put(qkv), cos_sin, case.batch.positions, case.batch, case.attention, case.out
    )
    return case.out.double(), reference.rope_and_attend(qkv, cos_sin, reference.unrounded(case.attention), 0)


def noise(tokens):
    return torch.randn(tokens, 3 * 64, generator=torch.Generator().manual_seed(0))


def test_it_is_more_accurate_than_a_bfloat16_cache_with_tokens_of_any_size():
    qkv = noise(1200)
    qkv[::7, 128:] *= 100
    qkv[::5, 128:] /= 1000
    qkv[::3, 64:128] *= 3
    out, exact = attend_to(qkv)
    _, from_bfloat16 = attend_to(torch.cat([qkv[:, :64], qkv[:, 64:].bfloat16().float()], dim=1))
    assert (out - exact).norm() < (from_bfloat16 - exact).norm() / 4


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.99, 8191.0, -16383.9])
def test_no_sum_overflows_when_every_number_is_the_largest(size):
    qkv = torch.full((600, 3 * 64), size)
    qkv[:, :64] = 1.99 / max(1.0, abs(size))
    out, exact = attend_to(qkv)
    torch.testing.assert_close(out, exact, rtol=2e-3, atol=1e-15)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [3, 64 + 3, 64 + 40, 128 + 3], ids=["query", "key", "late key", "value"])
def test_a_number_that_is_not_finite_spoils_the_tokens_that_see_it_and_no_earlier_one(column, bad):
    qkv = noise(40)
    qkv[21, column] = bad
    out, _ = attend_to(qkv)
    assert out[:21].isfinite().all()
    assert not out[21 : 22 if column < 64 else None].isfinite().any()
