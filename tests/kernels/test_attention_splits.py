"""How the Triton back end shares out attention among the SMs, and that the splits give right results."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.kernels.conftest import DEVICE
from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.runtime.gpu.target import Target

ONE_HEAD = Layer(heads=1, kv_heads=1, page_size=16)


def checked_table(spans, layer=ONE_HEAD, padding=0, num_sms=4):
    """Run a step on a small card, compare it with the reference, and return how it was shared out."""
    cases = Cases(partial(TritonOps, DEVICE, target=Target(80, num_sms)), "float16")
    case = cases.attention(layer, spans, padding, with_rope=True)
    assert case.error() <= case.tolerance
    assert not case.ops.counters.any()
    return case.ops.attention.prepared[0]


def decode_counts(spans, **options):
    return checked_table(spans, **options).splits.counts[: len(spans)].tolist()


def context_counts(spans, **options):
    return checked_table(spans, **options).work.counts[: len(spans)].tolist()


def test_a_long_context_among_short_ones_gets_most_of_the_programs():
    assert decode_counts([Span(40, 1), Span(700, 1), Span(200, 1), Span(5, 40)]) == [1, 5, 2, 0]


@pytest.mark.parametrize("new", [1, 3])
def test_a_program_finishes_one_sequence_and_begins_the_next(new):
    """Three sequences of six tiles, and one more for each start, make four shares of six."""
    layer = replace(ONE_HEAD, heads=2, sinks=True)
    assert decode_counts([Span(380, new)] * 3, layer=layer, num_sms=2) == [1, 2, 2]


def test_padding_takes_no_share_of_the_splits():
    assert decode_counts([Span(400, 1)], padding=20) == [7]


def test_splits_go_by_the_positions_that_a_sequence_reads_itself():
    assert decode_counts([Span(600, 1)], layer=replace(ONE_HEAD, window=200)) == [4]
    sharing = [Span(600, 1), *[Span(260, 1, shared=256)] * 7]
    assert decode_counts(sharing) == [2] + [1] * 7


@pytest.mark.parametrize(
    "options",
    [{}, {"sinks": True, "softcap": 2.0}, {"window": 300}, {"cache": "fp8", "has_kv_scales": True}],
    ids=str,
)
def test_a_short_turn_on_a_long_context_is_split(options):
    """The turn has two tiles of queries, and lies between a decoding sequence and a fresh prompt."""
    layer = Layer(heads=5, kv_heads=1, head_dim=24, page_size=16, **options)
    counts = context_counts([Span(9, 1), Span(900, 30), Span(0, 20)], layer=layer, padding=2, num_sms=8)
    assert counts[0] == counts[2] == 1 < counts[1]


def test_several_turns_are_split_by_their_contexts():
    layer = replace(ONE_HEAD, heads=2, kv_heads=2)
    longer, shorter = context_counts([Span(1000, 17), Span(400, 20)], layer=layer, num_sms=16)
    assert longer > shorter > 1


def test_a_program_takes_several_tiles_when_many_sequences_are_long():
    spans = [Span(0, 17), *[Span(3, 2)] * 40]
    assert checked_table(spans, num_sms=1).work.starts[len(spans)] == len(spans)


def test_a_bidirectional_turn_is_split_too():
    layer = replace(ONE_HEAD, is_causal=False)
    assert context_counts([Span(500, 20)], layer=layer) == [4]


def test_a_prompt_that_fills_the_card_is_not_split():
    assert context_counts([Span(300, 128)], layer=replace(ONE_HEAD, heads=4)) == [1]


@pytest.mark.parametrize("new", [1, 20])
def test_one_set_of_launches_follows_the_lengths_on_the_device(triton_cases, new):
    """A graph repeats the launches with the same arguments, after a kernel has corrected the lengths."""
    case = triton_cases.attention(ONE_HEAD, [Span(600, new)])

    def forward():
        case.ops.prepare(case.batch, case.attention)
        case.run()

    case.batch.context_lens.fill_(new + 3)
    forward()
    replay = case.ops.capture(forward)
    case.batch.context_lens.fill_(600 + new)
    replay()
    assert case.measure()[0] <= case.tolerance


@pytest.mark.parametrize("new", [1, 20])
def test_a_layer_unlike_the_prepared_one_gets_splits_of_its_own(triton_cases, new):
    case = triton_cases.attention(ONE_HEAD, [Span(600, new), Span(300, 1)])
    case.ops.prepare(case.batch, replace(case.attention, heads=64, window=70))
    before = case.ops.attention.prepared[0].splits.starts[:3].clone()
    assert case.error() <= case.tolerance
    assert torch.equal(case.ops.attention.prepared[0].splits.starts[:3], before)
