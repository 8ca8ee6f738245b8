"""Models whose layers differ in their blocks, formats and caches, on real ranks."""

from dataclasses import replace
from functools import cache

import pytest

from tests.checkpoints.reference import assert_matches, load_reference, rounded
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, answer, mixed_requests, run_jobs
from tp_engine import LLM, InputError, SamplingParams
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.rope import NO_ROPE, Rope
from tp_engine.declarations.routing import Routing
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import EXPERT, Precision
from tp_engine.entrypoints.cli.main import main
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.prompts import PromptReader, Reading
from tp_engine.frontend.workers import WorkerPool
from tp_engine.layers.specs import AttentionSpec, DeltaNetSpec, MlpAndMoESpec, MlpSpec, MoESpec
from tp_engine.models.common import post_normed, pre_normed, sandwich_normed
from tp_engine.quantization.formats import FORMATS

RANKS = 3
ON_CPU = SMALL | {"device": "cpu", "speculative": "none"}
REQUESTS = mixed_requests(8, 30)
GREEDY = [(list(range(5, 40)), SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0))]

ROPE = Rope((1.0, 0.3, 0.1, 0.03))
PATCHWORK = Architecture(
    family="patchwork",
    vocab_size=301,
    hidden_size=100,
    max_positions=128,
    norm_eps=1e-5,
    layers=(
        pre_normed(AttentionSpec(6, 2, 16, 0.25, ROPE, window=7, has_sinks=True), MlpSpec(116)),
        post_normed(
            AttentionSpec(5, 1, 8, 0.3, NO_ROPE, qk_norm="all heads"),
            MoESpec(7, 52, Routing(top_k=3), shared=MlpSpec(70), split="tensor"),
        ),
        sandwich_normed(
            AttentionSpec(4, 4, 32, 0.2, ROPE, window=12),
            MlpAndMoESpec(MlpSpec(45, "gelu_tanh"), MoESpec(2, 20, Routing(top_k=1), split="expert")),
        ),
        pre_normed(
            DeltaNetSpec(key_heads=2, value_heads=4, key_dim=8, value_dim=12, conv_kernel_size=4), MlpSpec(20)
        ),
    ),
)
# By published name, after "model.layers.". They cut through Q, K and V.
MIXED_FORMATS = {
    "0.self_attn.q_proj": "int4",
    "0.self_attn.v_proj": "int8",
    "0.self_attn.o_proj": "int4",
    "1.self_attn.o_proj": "fp8",
    "0.mlp.down_proj": "int4",
    "1.mlp.down_proj": "int4",
}
# They cut through a layer's experts too.
ODD_EXPERTS = {
    f"model.layers.{layer}.mlp.experts.{EXPERT}.{it}_proj.weight": {1: FORMATS["int4"]}
    for layer in (1, 2)
    for it in ("gate", "up", "down")
}
ODD_EXPERTS[f"model.layers.2.mlp.experts.{EXPERT}.down_proj.weight"][0] = FORMATS["int8"]
MIXED = Precision(
    "float32",
    formats={f"model.layers.{name}.weight": FORMATS[it] for name, it in MIXED_FORMATS.items()},
    odd_experts=ODD_EXPERTS,
)
# The forward's, one gather of logits, and the point after it.
POINTS = len(Shard(PATCHWORK, MIXED).collectives) + 2
# Each fault has a good step after it, so none is blamed on a request.
AT_EACH_COLLECTIVE = [
    f"kind=error,rank={rank},collective={point},step={4 + 2 * (RANKS * point + rank)}"
    for point in range(POINTS)
    for rank in range(RANKS)
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    patchwork = ModelSpec("patchwork", "random", folder, PATCHWORK, MIXED, random_weights=True)
    convert(patchwork, folder / "patchwork", tp_size=2)
    published = tiny_model(folder / "qwen", **FAMILIES["qwen2_moe"])
    convert(replace(resolve_model(str(published)), precision=MIXED), folder / "mixed qwen", tp_size=2)
    tiny_model(folder / "gpt_oss", **FAMILIES["gpt_oss"])
    tiny_model(folder / "no pages", **FAMILIES["qwen3_next"] | {"layer_types": ["linear_attention"] * 3})
    return {path.name: path for path in folder.iterdir()}


@pytest.fixture(scope="module")
def world(models):
    @cache
    def run():
        def job(requests, **options):
            return models["patchwork"], ON_CPU | options, requests

        small_steps = {"max_batch_size": 2}
        jobs = {
            "clean": job(REQUESTS),
            "one at a time": job(REQUESTS, max_batch_size=1, max_num_tokens=5, enable_kv_cache_reuse=False),
            "each collective": job(REQUESTS, inject_fault=AT_EACH_COLLECTIVE, **small_steps),
            "drafts and a small pool": job(
                REQUESTS,
                speculative="ngram",
                num_draft_tokens=3,
                max_tokens_in_paged_kvcache=96,
                inject_fault=["kind=nan,rank=1,rate=0.05", "kind=oom,rank=2,rate=0.05"],
            ),
            "overlapped": job(REQUESTS, overlap_steps=True, inject_fault="kind=error,rank=1,rate=0.1"),
            "no pages": (
                models["no pages"],
                ON_CPU | {"inject_fault": "kind=error,rank=1,rate=0.2"},
                GREEDY * 2,
            ),
            "mixed qwen": (models["mixed qwen"], ON_CPU, GREEDY),
        }
        return run_jobs(RANKS, jobs)

    return run()


def test_a_patchwork_of_layers_is_planned(models, capsys):
    assert main(["plan", "--model", str(models["patchwork"]), "--tp_size", "3", "--device", "cpu"]) == 0
    assert "Fits" in capsys.readouterr().out


def test_a_failure_at_each_collective_on_each_rank_changes_no_bit(world):
    faulty = world["each collective"]
    assert {output.finish_reason for output in world["clean"].outputs} == {"length"}
    assert faulty.bits == world["clean"].bits
    assert faulty.stats["recovered_steps"] == len(AT_EACH_COLLECTIVE)


@pytest.mark.parametrize("job", ["one at a time", "drafts and a small pool", "overlapped"])
def test_a_requests_bits_depend_on_nothing_around_it(world, job):
    assert world[job].bits == world["clean"].bits
    assert (world[job].stats["pages_in_use"], world[job].stats["states_in_use"]) == (0, 0)


def test_a_model_that_mixes_formats_matches_transformers(world, models):
    model = load_reference(models["qwen"])
    layers = model.model.layers
    for name, format in MIXED_FORMATS.items():
        if name != "0.mlp.down_proj":  # Layer 0 has experts, and 1 an MLP.
            weight = layers.get_parameter(f"{name}.weight")
            weight.data = rounded(weight.data, "int8 by row" if format == "int8" else format)
    experts = layers[2].mlp.experts
    experts.gate_up_proj.data[1] = rounded(experts.gate_up_proj.data[1], "int4")
    experts.down_proj.data[1] = rounded(experts.down_proj.data[1], "int4")
    experts.down_proj.data[0] = rounded(experts.down_proj.data[0], "int8 by row")
    assert_matches(model, world["mixed qwen"], GREEDY)


def test_a_model_with_only_recurrent_states_needs_no_pages_and_reuses_prefixes(world, models):
    outcome = world["no pages"]
    model = load_reference(models["no pages"])
    model.config.use_cache = False
    assert_matches(model, outcome, GREEDY * 2)
    assert (outcome.stats["pages"], outcome.outputs[1].cached_tokens) == (0, 32)


def test_a_killed_rank_among_failing_steps_changes_no_bit_and_leaks_nothing(world, models):
    faults = ["kind=kill,rank=2,layer=1,step=12", "kind=error,rank=1,rate=0.1"]
    options = ON_CPU | {"speculative": "ngram", "num_draft_tokens": 3, "max_tokens_in_paged_kvcache": 128}
    with LLM(models["patchwork"], tp_size=RANKS, inject_fault=faults, **options) as llm:
        outcome = answer(llm, REQUESTS)
        first, again = (answer(llm, GREEDY) for _ in range(2))
    assert outcome.stats["ranks_lost"] == 1
    assert again.bits == first.bits
    assert again.outputs[0].cached_tokens >= 24
    assert (outcome.stats["pages_in_use"], outcome.stats["states_in_use"]) == (0, 0)
    assert outcome.bits == world["clean"].bits


def test_a_window_layer_frees_its_pages_and_offloaded_experts_give_the_same_bits(models):
    """gpt_oss has one full layer, and one with a window of 7."""
    long = [(list(range(5, 205)), SamplingParams(max_tokens=60, temperature=0, ignore_eos=True, logprobs=0))]
    with LLM(models["gpt_oss"], **ON_CPU) as llm:
        held = [llm.stats()["pages_in_use"] for _ in llm.stream(*long[0])]
        expected = answer(llm, long).bits
        needs = llm.engine.plan.ranks[0].total
    full_table = 260 // 4
    assert 200 // 4 < max(held) <= full_table + 3

    with LLM(models["gpt_oss"], device_memory=needs - 1_500_000, **ON_CPU) as llm:
        assert (len(llm.engine.plan.offload.expert_layers), llm.engine.plan.offload.layers) == (1, set())
        assert answer(llm, long).bits == expected


def test_per_layer_embeddings_refuse_a_prompt_with_no_token_ids(tmp_path):
    spec = resolve_model(str(tiny_model(tmp_path, tokenizer=False, **FAMILIES["gemma4"])))
    with pytest.raises(InputError, match="per-layer embeddings"):
        PromptReader(spec, None, WorkerPool()).read(
            {"prompt_embeds": [[0.0] * 100]}, Reading(16, None, False, None, RequestBudget())
        )
