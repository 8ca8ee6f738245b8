"""The lightning indexer's kernels, and MLA over its picks, against the float64 reference."""

import math
from dataclasses import replace

import pytest
import torch

from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.indexer import workspace
from tp_engine.kernels.indexer.cases import IndexerLayer
from tp_engine.kernels.mla.cases import MLALayer
from tp_engine.layers.indexer.spec import IndexerShape

POOLED = IndexerLayer(
    IndexerShape(heads=35, head_dim=16, top_k=4, tokens_per_entry=4), page_size=8, page_gap=8
)
SELECTIONS = {
    "around top_k, with padding": (IndexerLayer(), [Span(7, 4), Span(50, 1, shared=4), Span(0, 1)], 2),
    "a long context": (IndexerLayer(IndexerShape(3, 8, top_k=300), page_size=64), [Span(4200, 1)], 0),
    "pooled keys": (POOLED, [Span(2, 2), Span(18, 2), Span(101, 3)], 0),
    "one head, whose scores are mostly zero": (IndexerLayer(IndexerShape(1, 8, top_k=30)), [Span(60, 3)], 0),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_the_picks_are_exactly_the_references(each_back_end, name):
    assert each_back_end.select_keys(*SELECTIONS[name]).error() == 0


def test_a_step_with_more_tokens_than_rows_of_scores_runs_in_rounds(each_back_end, monkeypatch):
    monkeypatch.setattr(workspace, "GPU_SCORE_BYTES", 1)
    monkeypatch.setattr(workspace, "CPU_TOKENS", 16)
    assert each_back_end.select_keys(IndexerLayer(), [Span(0, 16), Span(30, 2)]).error() == 0


def test_scores_that_are_not_finite_still_give_distinct_visible_entries(each_back_end):
    case = each_back_end.select_keys(IndexerLayer(), [Span(40, 3)])
    head_weights = case.run.args[1]
    head_weights[:, 0] = torch.tensor([math.nan, math.inf, -math.inf])
    case.run()
    assert (
        (case.out.diff() > 0).all()
        and case.out.min() >= 0
        and (case.out[:, -1].cpu() <= torch.arange(40, 43)).all()
    )


@pytest.mark.parametrize("rope_interleave", [False, True])
def test_keys_are_normed_rotated_and_stored(each_back_end, rope_interleave):
    layer = IndexerLayer(IndexerShape(heads=19, head_dim=22, top_k=9), page_gap=8)
    case = each_back_end.store_index_keys(layer, [Span(6, 3), Span(0, 1)], 10, rope_interleave, padding=1)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize(("top_k", "spans"), [(9, [Span(0, 18), Span(30, 1)]), (70, [Span(200, 1)])])
def test_sparse_mla_attends_only_to_the_picks(each_back_end, top_k, spans):
    case = each_back_end.latent_attention(MLALayer(top_k=top_k), spans, padding=1)
    assert case.error() <= case.tolerance


def test_sparse_mla_survives_garbage_from_a_failed_stage(each_back_end):
    case = each_back_end.latent_attention(replace(MLALayer(), top_k=4), [Span(20, 1)])
    case.run.args[2].selected.copy_(torch.tensor([-(2**31), -1, 21, 2**31 - 1]))
    case.run()
    assert case.out.isfinite().all()
