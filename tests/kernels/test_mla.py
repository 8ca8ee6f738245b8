"""Latent attention's kernels, in both forms, against the float64 reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.kernels.conftest import DEVICE
from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.mla.cases import MLALayer
from tp_engine.kernels.mla.gpu import workspace as latent_workspace
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.sizes import MLAShape

ODD = MLALayer()
# A latent this much wider than a head is what makes a long prompt cheaper to decompress.
WIDE = MLALayer(
    MLAShape(heads=2, kv_lora_rank=72, qk_nope_head_dim=16, qk_rope_head_dim=8, value_dim=24), page_size=16
)
MANY_HEADS = MLALayer(
    MLAShape(heads=35, kv_lora_rank=32, qk_nope_head_dim=8, qk_rope_head_dim=4, value_dim=8)
)
CASES = {
    "one token, in parts": (ODD, [Span(70, 1)], 0),
    "drafts, a shared prefix and padding": (ODD, [Span(9, 3), Span(14, 1, shared=8), Span(0, 1)], 2),
    "halves and gaps": (
        replace(ODD, rope_interleave=False, page_gap=24, has_kv_scales=True),
        [Span(5, 18)],
        0,
    ),
    "more heads than a tile": (MANY_HEADS, [Span(5, 1)], 0),
    "prompts beside decoding": (replace(WIDE, context=256), [Span(3, 1), Span(37, 30), Span(0, 17)], 1),
}


@pytest.mark.parametrize("name", CASES)
def test_latent_attention_matches_the_reference(each_back_end, name):
    case = each_back_end.latent_attention(*CASES[name])
    assert case.error() <= case.tolerance


def test_an_8_bit_cache_of_latents_matches_a_reference_that_rounds_its_own(each_back_end):
    layer = replace(WIDE, cache="fp8", has_kv_scales=True)
    case = each_back_end.latent_attention(layer, [Span(6, 2), Span(0, 17)])
    assert case.error() <= case.tolerance


def decompressed_sequences(case, count):
    return (case.ops.latent_attention.prompts.key_tiles[: count + 1].diff() > 0).tolist()


def test_triton_expands_a_prompt_only_where_that_is_less_work(triton_cases):
    """Here a pair saves 104 multiplications, and expanding a cached position takes 2,880."""
    spans = [Span(0, 2), Span(48, 17), Span(48, 24, shared=48)]
    case = triton_cases.latent_attention(replace(WIDE, context=256), spans)
    assert case.error() <= case.tolerance
    assert decompressed_sequences(case, len(spans)) == [False, False, True]


def test_triton_decompresses_in_rounds_and_absorbs_the_prompts_that_do_not_fit(triton_cases, monkeypatch):
    monkeypatch.setattr(latent_workspace, "ABSORBED_TOKENS", 16)
    case = triton_cases.latent_attention(WIDE, [Span(0, 17)] * 3)
    passes = case.ops.latent_attention
    passes.scratch = passes.scratch[
        : passes.decompressed_rows * latent_workspace.decompressed_dim(WIDE.shape) * 2
    ]
    assert case.error() <= case.tolerance
    assert decompressed_sequences(case, 3) == [True, True, False]


@pytest.mark.parametrize(("cache", "tiles"), [(None, [1, 2, 1]), ("fp8", [1, 3, 1])])
def test_on_hopper_heads_and_draft_tokens_share_a_tile(cache, tiles):
    """Five heads of six tokens are 30 rows, and those of 14 tokens are 70. The long context is split."""
    cases = Cases(partial(TritonOps, DEVICE, target=Target(90, 8)), "float16")
    spans = [Span(300, 6), Span(9, 14), Span(20, 1)]
    case = cases.latent_attention(replace(ODD, cache=cache, has_kv_scales=True), spans, padding=2)
    assert case.error() <= case.tolerance
    work = case.ops.latent_attention.work
    assert work.counts[0] > 1
    assert (work.starts[:4].diff() // work.counts[:3]).tolist() == tiles


def test_triton_splits_a_sequence_whose_tokens_lie_in_two_chunks(triton_cases, monkeypatch):
    monkeypatch.setattr(latent_workspace, "ABSORBED_TOKENS", 4)
    case = triton_cases.latent_attention(ODD, [Span(3, 2), Span(200, 4)])
    assert case.error() <= case.tolerance
    assert case.ops.latent_attention.work.counts[1] > 1


def test_on_the_cpu_a_tokens_bits_do_not_depend_on_its_chunk(numba_cases):
    whole = numba_cases.latent_attention(MANY_HEADS, [Span(0, 131)])
    whole.run()
    for new in (1, 7):
        part = numba_cases.latent_attention(MANY_HEADS, [Span(131 - new, new)])
        part.run()
        assert torch.equal(part.out, whole.out[-new:])
