"""DeepSeek V3.2, V4 and GLM-5 far past `index_topk`, on real ranks. test_parity.py has short prompts."""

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
V4_RATIOS = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}}
# The second prompt finds 256 tokens in the prefix cache, and the windows that end there.
V4_LONG = [(LONG[0][0] + LONG[0][0][:length], replace(SCORED, prompt_logprobs=None)) for length in (180, 70)]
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
    v4 = tiny_model(folder / "v4", **FAMILIES["deepseek_v4"] | V4_RATIOS)
    convert(resolve_model(str(v4)), folder / "v4 converted", tp_size=2)
    return {
        "v4": v4,
        "v4 converted": folder / "v4 converted",
        "v4 in small pages": tiny_model(folder / "small", **FAMILIES["deepseek_v4"]),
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
    usual_pages = {"device": "cpu", "max_num_tokens": 50, "max_batch_size": 1}
    jobs["v4"] = models["v4 converted"], usual_pages, V4_LONG
    jobs["v4 stages"] = models["v4"], usual_pages | {"pp_size": 3, "inject_fault": FAULTS}, V4_LONG
    for name, options in (VARIANTS | {"clean": {}}).items():
        jobs[f"v4, {name}"] = models["v4 in small pages"], ON_CPU | options, REQUESTS
    jobs["v4 with an fp8 cache"] = models["v4"], usual_pages | {"kv_cache_dtype": "fp8"}, V4_LONG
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


@pytest.mark.parametrize("name", ["v4", "v4 stages"])
def test_v4_matches_transformers_at_its_published_ratios(world, models, name):
    assert_matches(reference_model(models["v4"]), *world[name])
    assert world[name][0].stats["cached_tokens"] >= 256


def test_v4_refuses_an_fp8_cache(world):
    assert "cannot take --kv_cache_dtype fp8" in str(world["v4 with an fp8 cache"][0].error)


@pytest.mark.parametrize("family", ["", "v4, "])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_requests_bits_depend_on_nothing_around_it(world, family, name):
    clean, _ = world[family + "clean"]
    assert world[family + name][0].bits == clean.bits
    assert clean.stats["cached_tokens"] > 0


def test_the_mtp_layer_runs_its_own_indexer(world, models):
    outcome, requests = world["mtp"]
    assert_matches(reference_model(models["with MTP"].folder), outcome, requests)
    counts = models["with MTP"].count_drafts(requests[0][0], outcome.outputs[0].token_ids, 2)
    assert outcome.stats["accepted_draft_tokens"] == counts[1] > 0


@pytest.mark.parametrize(("model", "clean"), [("glm", "clean"), ("v4 in small pages", "v4, clean")])
def test_a_killed_rank_changes_no_bit(world, models, model, clean):
    with LLM(models[model], tp_size=3, inject_fault="kind=kill,rank=2,layer=1,step=15", **ON_CPU) as llm:
        outcome = answer(llm, REQUESTS)
    assert outcome.stats["ranks_lost"] == 1
    assert outcome.bits == world[clean][0].bits
