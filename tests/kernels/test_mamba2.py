"""The kernels of Mamba-2, against the float64 recurrence."""

from dataclasses import replace

import pytest
import torch

from tp_engine.kernels.attention.cases import Span
from tp_engine.layers.mamba2.spec import Mamba2Shape

ODD = Mamba2Shape(groups=2, heads=4, head_dim=12, state_size=10, conv_kernel_size=4)
WIDE = Mamba2Shape(groups=1, heads=2, head_dim=72, state_size=32, conv_kernel_size=2)


def test_prompts_drafts_and_decoding_in_one_padded_step(cases):
    """They start at nothing, within the convolution's reach of it, and after a state saved inside a chunk."""
    case = cases.mamba2(ODD, [Span(2, 1), Span(0, 50), Span(21, 4), Span(1, 20)], padding=2)
    assert case.error() < case.tolerance


def test_heads_wider_than_a_tile_with_no_bias_and_no_norm(each_back_end):
    case = each_back_end.mamba2(WIDE, [Span(18, 1), Span(1, 17)], conv_bias=False, norm=False)
    assert case.error() < case.tolerance


def test_a_state_of_over_128_elements_is_multiplied_in_parts(triton_cases):
    case = triton_cases.mamba2(ODD._replace(groups=1, heads=1, state_size=200), [Span(0, 20)])
    assert case.error() < case.tolerance


def test_a_head_that_forgets_everything_at_one_token_stays_exact(each_back_end):
    case = each_back_end.mamba2(ODD, [Span(0, 20), Span(3, 3)])
    inputs, *_ = case.run.args
    inputs[[7, 21], -1] = 60  # The last head's decay is then exp(-160).
    assert case.error() < case.tolerance


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("column", [ODD.width, 2 * ODD.width, -1], ids=["x", "B", "dt"])
def test_one_sequences_nan_does_not_reach_the_others_in_its_chunk(each_back_end, column):
    case = each_back_end.mamba2(ODD, [Span(0, 17), Span(0, 3), Span(0, 17)])
    inputs, *_ = case.run.args
    inputs[17, column] = torch.nan
    case.run()
    assert case.out.isnan().any(dim=1).nonzero().flatten().tolist() == [17, 18, 19]


def test_on_a_cpu_a_tokens_bits_do_not_depend_on_where_its_step_began(numba_cases):
    case = numba_cases.mamba2(WIDE._replace(heads=16), [Span(0, 60)])  # Its convolution takes two tasks.
    inputs, batch, layer, whole = case.run.args
    assert case.error() < case.tolerance
    (snapshot, _) = (batch.saves >= 0).nonzero().flatten().tolist()
    rest = replace(
        batch,
        query_starts=torch.tensor([0, 59 - snapshot], dtype=torch.int32),
        sources=batch.saves[snapshot : snapshot + 1],
        saves=torch.full_like(batch.saves, -1),
    )
    out = torch.empty_like(whole[snapshot + 1 :])
    case.ops.mamba2(inputs[snapshot + 1 :], rest, layer, out)
    assert out.equal(whole[snapshot + 1 :])
