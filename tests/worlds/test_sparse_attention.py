"""DeepSeek V3.2 and GLM-5 far past `index_topk`, on real ranks. test_parity.py has their short prompts."""

from dataclasses import replace
from random import Random

import pytest

from tests.checkpoints.reference import assert_matches, load_reference, reference_model, rounded
from tests.draft_layers import with_draft_layer
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, answer, mixed_requests, run_jobs
from tp_engine import LLM, SamplingParams
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.declarations.weights import Precision
from tp_engine.quantization.formats import FORMATS

ON_CPU = SMALL | {"device": "cpu", "speculative": "none"}
REQUESTS = mixed_requests(4, 24) * 2  # The second half finds its prompts in the prefix cache.
SCORED = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
LONG = [(Random(0).choices(range(3, 290), k=200), SCORED)]
FAULTS = ["kind=error,rank=1,rate=0.1", "kind=nan,rank=0,rate=0.05"]
INDEX_QUERIES = "layers.2.self_attn.indexer.wq_b.weight"
VARIANTS = {
    "one at a time": {"max_batch_size": 1, "max_num_tokens": 5, "enable_kv_cache_reuse": False},
    "drafts, failures and a small pool": {
        "speculative": "ngram",
        "max_tokens_in_paged_kvcache": 96,
        "kv_host_cache_bytes": 2**20,
        "inject_fault": FAULTS,
    },
    "overlapped": {"overlap_steps": True, "inject_fault": FAULTS},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    glm = FAMILIES["glm_moe_dsa"] | {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2}
    tiny_model(folder / "glm", **glm)
    # Only the indexer's query projection pads its input, so it cannot share MLA's buffer.
    mixed = Precision("float32", formats={f"model.{INDEX_QUERIES}": FORMATS["int4"]})
    convert(replace(resolve_model(str(folder / "glm")), precision=mixed), folder / "converted", tp_size=2)
    return {
        "converted": folder / "converted",
        "deepseek_v32": tiny_model(folder / "deepseek_v32", **FAMILIES["deepseek_v32"]),
        "glm": folder / "glm",
        "with MTP": with_draft_layer(folder, "deepseek_v32"),
    }


@pytest.fixture(scope="module")
def world(models):
    glm = models["glm"]
    jobs = {name: (models[name], ON_CPU, LONG) for name in ("deepseek_v32", "glm", "converted")}
    jobs |= {name: (glm, ON_CPU | options, REQUESTS) for name, options in (VARIANTS | {"clean": {}}).items()}
    # The middle stage both receives picks and sends its own.
    jobs["stages"] = glm, ON_CPU | {"pp_partition": "1,2,1", "inject_fault": FAULTS}, LONG
    greedy = [(LONG[0][0][:40], SamplingParams(max_tokens=30, temperature=0, ignore_eos=True, logprobs=0))]
    jobs["mtp"] = models["with MTP"].folder, ON_CPU | {"speculative": "mtp", "num_draft_tokens": 2}, greedy
    return {name: (outcome, jobs[name][2]) for name, outcome in run_jobs(3, jobs).items()}


@pytest.mark.parametrize("name", ["deepseek_v32", "glm"])
def test_a_long_prompt_matches_transformers(world, models, name):
    assert_matches(reference_model(models[name]), *world[name])


def test_a_checkpoint_whose_indexer_has_a_format_of_its_own_matches_transformers(world, models):
    model = load_reference(models["glm"])
    weight = model.model.get_parameter(INDEX_QUERIES)
    weight.data = rounded(weight.data, "int4")
    assert_matches(model, *world["converted"])


def test_shared_picks_cross_pipeline_stages(world, models):
    assert_matches(reference_model(models["glm"]), *world["stages"])
    assert world["stages"][0].stats["failed_steps"] > 0


@pytest.mark.parametrize("name", VARIANTS)
def test_a_requests_bits_depend_on_nothing_around_it(world, name):
    assert world[name][0].bits == world["clean"][0].bits
    assert world["clean"][0].stats["cached_tokens"] > 0


def test_the_mtp_layer_runs_its_own_indexer(world, models):
    outcome, requests = world["mtp"]
    assert_matches(reference_model(models["with MTP"].folder), outcome, requests)
    counts = models["with MTP"].count_drafts(requests[0][0], outcome.outputs[0].token_ids, 2)
    assert outcome.stats["accepted_draft_tokens"] == counts[1] > 0


def test_a_killed_rank_changes_no_bit(world, models):
    with LLM(models["glm"], tp_size=3, inject_fault="kind=kill,rank=2,layer=1,step=15", **ON_CPU) as llm:
        outcome = answer(llm, REQUESTS)
    assert outcome.stats["ranks_lost"] == 1
    assert outcome.bits == world["clean"][0].bits
