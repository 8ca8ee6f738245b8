"""The delta net's kernels, against the float64 recurrence."""

from dataclasses import replace

import pytest
import torch

from tp_engine.kernels.attention.cases import Span
from tp_engine.layers.gated_delta_net.spec import DeltaNetShape

ODD = DeltaNetShape(key_heads=1, value_heads=2, key_dim=10, value_dim=12, conv_kernel_size=4)
WIDE = DeltaNetShape(key_heads=2, value_heads=2, key_dim=32, value_dim=72, conv_kernel_size=2)


def test_prompts_drafts_and_decoding_in_one_padded_step(cases):
    """They start at nothing, within the convolution's reach of it, and after a state saved inside a chunk."""
    case = cases.delta_net(ODD, [Span(2, 1), Span(0, 50), Span(21, 4), Span(1, 20)], padding=2)
    assert case.error() < case.tolerance


def test_heads_wider_than_a_tile(each_back_end):
    case = each_back_end.delta_net(WIDE, [Span(18, 1), Span(1, 17)])
    assert case.error() < case.tolerance


def test_a_few_programs_take_many_sequences_in_turn(triton_cases, monkeypatch):
    from tp_engine.kernels.recurrent import gpu

    monkeypatch.setattr(gpu, "SCAN_SEQUENCES", type(gpu.SCAN_SEQUENCES)(2))
    for limit in ("MAX_CHUNKED_PROGRAMS", "MAX_RECURRENT_PROGRAMS"):
        monkeypatch.setattr(gpu, limit, 2 * ODD.value_heads)
    case = triton_cases.delta_net(ODD, [Span(0, new) for new in (17, 1, 2, 17, 1, 17)], padding=3)
    assert case.error() < case.tolerance


def test_a_repeated_token_keeps_the_chunked_form_exact(triton_cases):
    """Equal keys at full strength are the worst case of a chunk's inverse."""
    case = triton_cases.delta_net(ODD, [Span(0, 32)])
    x, *_ = case.run.args
    x[:] = x[0].clone()
    x[:, -2 * ODD.value_heads : -ODD.value_heads] = 8
    assert case.error() < case.tolerance


@pytest.mark.parametrize("column", [ODD.key_dim, -1], ids=["key", "decay"])
def test_one_sequences_nan_does_not_reach_the_others_in_its_chunk(each_back_end, column):
    case = each_back_end.delta_net(ODD, [Span(0, 17), Span(0, 3), Span(0, 17)])
    x, *_ = case.run.args
    x[17, column] = torch.nan
    case.run()
    assert case.out.isnan().any(dim=1).nonzero().flatten().tolist() == [17, 18, 19]


def test_on_a_cpu_a_tokens_bits_do_not_depend_on_where_its_step_began(numba_cases):
    case = numba_cases.delta_net(WIDE, [Span(0, 60)])
    x, batch, net, whole = case.run.args
    case.run()
    (snapshot, _) = (batch.saves >= 0).nonzero().flatten().tolist()
    rest = replace(
        batch,
        query_starts=torch.tensor([0, 59 - snapshot], dtype=torch.int32),
        sources=batch.saves[snapshot : snapshot + 1],
        saves=torch.full_like(batch.saves, -1),
    )
    out = torch.empty_like(whole[snapshot + 1 :])
    case.ops.delta_net(x[snapshot + 1 :], rest, net, out)
    assert out.equal(whole[snapshot + 1 :])
