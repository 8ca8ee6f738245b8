"""The checks of whole models in 16 bits: they pass a sound engine, and catch each fault that is planted."""

import re

import pytest
import torch

from tests.gpu_check.environment import ROOT
from tests.gpu_check.jobs import Report
from tests.gpu_check.matrix import run_variants
from tests.gpu_check.oracle import routing_shortfalls
from tests.gpu_check.variants import Variant
from tests.tiny import FAMILIES

FP8 = {"quantization": "fp8"}
# In bfloat16 on the CPU's integer matmuls, with outlier channels, unless they have a size of their own.
FAMILY_VARIANTS = {family: Variant(family, {}) for family in FAMILIES}
SOUND = {
    "an fp8 KV cache": Variant("qwen2", {"kv_cache_dtype": "fp8"}),
    "fp8 activations": Variant("llama", FP8, "one prompt", "card_with_fp8"),
    "block-fp8 activations": Variant("fp8-by-block", {}, "one prompt", "card_with_fp8"),
    "a padded MoE batch": Variant("mixtral", {}, "cpu batch", "padded_steps"),
    "drafts in an MoE": Variant("deepseek_v3", {"speculative": "mtp", "num_draft_tokens": 3}),
}
# By the figure that must give each away.
FAULTS = {
    "mean in prompt": Variant("llama", {}, fault="matmuls_4_percent_off"),
    "matmul scale": Variant("llama", FP8, "one prompt", "fp8_scale_5_percent_off"),
    "worst token": Variant("mixtral", {}, "cpu batch", "garbage_in_padded_moe_rows"),
    "indexer": Variant("deepseek_v32", {}, fault="indexer_ignores_a_head"),
    "routing": Variant("deepseek_v3", {}, fault="router_skips_an_expert"),
}
STALE_GRAPH = Variant("llama", {}, fault="graph_replays_stale_positions")
WRONG_SUMS = Variant("llama", {}, fault="wrong_all_reduce")
SOUND_ON_TWO_RANKS = [
    Variant("qwen2_moe", {"inject_fault": ["kind=error,rank=1,step=4"]}),
    Variant("qwen2", {"quantization": "int4"}, "tiny"),  # Triton, through each matmul regime.
    Variant("gemma2", FP8, "tiny"),
]


def verdicts_of(ranks, variants, folder, module="tests.gpu_check.models"):
    """The report's lines for each variant, by its name."""
    report = Report(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        run_variants(ranks, "cpu", variants, report, module)
    lines = report.path.read_text().splitlines()
    verdicts = {str(variant): [line for line in lines if f": {variant}: " in line] for variant in variants}
    assert all(verdicts.values()), lines
    return verdicts


@pytest.fixture(scope="module")
def verdict(tmp_path_factory):
    variants = [*FAMILY_VARIANTS.values(), *SOUND.values(), *FAULTS.values(), STALE_GRAPH]
    verdicts = verdicts_of(1, variants, tmp_path_factory.mktemp("one-rank"))
    return lambda variant: verdicts[str(variant)][0]


@pytest.fixture(scope="module")
def verdict_on_two_ranks(tmp_path_factory):
    verdicts = verdicts_of(2, [*SOUND_ON_TWO_RANKS, WRONG_SUMS], tmp_path_factory.mktemp("two-ranks"))
    return lambda variant: verdicts[str(variant)][0]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_outliers_is_accurate_in_bfloat16_and_its_graphs_equal_eager(verdict, family):
    line = verdict(FAMILY_VARIANTS[family])
    assert line.startswith("ok") and "graph replays equal eager" in line, line


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_engine_passes_with(verdict, name):
    assert verdict(SOUND[name]).startswith("ok"), verdict(SOUND[name])


@pytest.mark.slow
@pytest.mark.parametrize("variant", SOUND_ON_TWO_RANKS, ids=str)
def test_a_sound_engine_passes_on_two_ranks(verdict_on_two_ranks, variant):
    assert verdict_on_two_ranks(variant).startswith("ok"), verdict_on_two_ranks(variant)


@pytest.mark.parametrize("figure", FAULTS, ids=lambda figure: FAULTS[figure].fault)
def test_a_planted_fault_is_caught_by_the_figure_that_is_meant_for_it(verdict, figure):
    assert re.match(rf"FAIL.*{figure} \S+ \(OVER", verdict(FAULTS[figure])), verdict(FAULTS[figure])


def test_a_graph_that_replays_a_stale_input_is_caught(verdict):
    assert re.match("FAIL.*graph replays DIFFER from eager", verdict(STALE_GRAPH)), verdict(STALE_GRAPH)


@pytest.mark.slow
def test_a_wrong_all_reduce_is_caught(verdict_on_two_ranks):
    assert re.match(r"FAIL.*mean in prompt \S+ \(OVER", verdict_on_two_ranks(WRONG_SUMS))


def test_a_sampler_that_ignores_the_probabilities_is_caught(tmp_path):
    sound = Variant("llama", {"max_num_tokens": 256})
    faulty = sound._replace(fault="sampler_ignores_probabilities")
    verdicts = verdicts_of(1, [sound, faulty], tmp_path, "tests.gpu_check.steps")
    assert all(line.startswith("ok") for line in verdicts[str(sound)]), verdicts
    (failure,) = (line for line in verdicts[str(faulty)] if line.startswith("FAIL"))
    assert "draws follow the probabilities: in 4096 draws" in failure


@pytest.mark.parametrize(
    ("ids", "groups", "shortfall"),
    [
        ([0, 2], (1, 1), 0),
        ([0, 3], (1, 1), 0.2),
        ([0, 0], (1, 1), torch.inf),
        ([2, 3], (3, 1), 0),  # Expert 0 is the best, but its group is not.
        ([0, 1], (3, 1), 0.2),
        ([0, 2], (3, 1), torch.inf),
        ([2, 3], (3, 2), 0.2),  # These are right if the last group displaces the first.
    ],
)
def test_a_routing_shortfall_is_the_gap_to_the_routers_own_choice(ids, groups, shortfall):
    scores = torch.tensor([[0.9, 0.1, 0.8, 0.6, 0.3, 0.3]])
    assert routing_shortfalls(scores, torch.tensor([ids]), *groups).item() == pytest.approx(shortfall)
