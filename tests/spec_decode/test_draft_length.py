"""The draft length follows acceptance and load. Times here are made up, not measured."""

import math
from array import array
from types import SimpleNamespace

import pytest

from tp_engine.declarations.own_drafters import DraftModelSpec
from tp_engine.messages import Request, RequestParams
from tp_engine.scheduler.sequence import Sequence
from tp_engine.spec_decode.ngram import continuation
from tp_engine.spec_decode.policy import Speculator

PARAMS = RequestParams(temperature=0)


def decoding(tokens, id=0):
    seq = Sequence(Request(id, list(tokens), 1, 1000, PARAMS, 0))
    seq.computed = len(tokens) - 1
    seq.planned = seq.computed
    return seq


def draft_lengths(sequences, accept):
    speculator = Speculator(None, 15, is_fixed=False)
    for tokens in (1, 2, 4, 8, 16, 32, 64, 128):  # Bound by memory up to about 8 tokens.
        speculator.times.record(tokens, math.hypot(1, tokens / 8))
    running = {id: decoding([1, 2, 3, 4, 5] * 8, id) for id in range(sequences)}
    lengths = []
    for _ in range(30):
        speculator._search_credit = 1  # So that no length depends on the clock.
        speculator.prepare(SimpleNamespace(running=running, stages=1), 512)
        lengths.append(len(running[0].drafts))
        for seq in running.values():
            speculator.note(seq, seq.drafts, accepted=len(seq.drafts) * accept)
            seq.drafts = []
    return lengths


def test_drafts_grow_while_they_are_accepted():
    lengths = draft_lengths(1, accept=True)
    assert 0 < lengths[0] < lengths[-1]


def test_drafts_shrink_when_they_are_not():
    lengths = draft_lengths(1, accept=False)
    assert lengths[-1] < lengths[0]


def test_nothing_is_drafted_once_arithmetic_bounds_the_step():
    assert set(draft_lengths(32, accept=True)) == {0}


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 9, 1, 2], [3, 4]),
        ([7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2], [3, 8, 1, 2]),  # The longer match wins over the later one.
        ([5, 5, 5], [5, 5]),
        ([1, 2, 3], []),
        ([256, 512, 0, 9, 1, 2], []),  # The bytes of [1, 2] occur, but not on a token's edge.
    ],
)
def test_ngram_proposes_what_followed_before(tokens, drafts):
    assert continuation(array("i", tokens)) == drafts


def test_with_overlap_ngram_drafts_start_after_the_token_that_is_being_sampled():
    assert continuation(array("i", [1, 2, 3, 4, 5, 9, 1, 2]), unknown=1) == [4, 5]


def drafter_lengths(sequences, pass_seconds, steps=1):
    speculator = Speculator(DraftModelSpec(vocab_size=10), 8, is_fixed=False)
    for tokens in (1, 2, 4, 8, 16, 32, 64, 128):
        speculator.times.record(tokens, math.hypot(1, tokens / 8))
    speculator.pass_seconds = pass_seconds
    running = {id: decoding([1, 2, 3], id) for id in range(sequences)}
    return [speculator.prepare(SimpleNamespace(running=running, stages=1), 512).length for _ in range(steps)]


def test_a_drafter_drafts_less_as_it_gets_dearer_and_nothing_under_load():
    assert drafter_lengths(1, 0.01) > drafter_lengths(1, 0.3) > drafter_lengths(1, 2) == [0]
    assert drafter_lengths(32, 0.01) == [0]


def test_a_drafter_that_once_seemed_slow_is_measured_again():
    assert any(drafter_lengths(1, 2, steps=200))
