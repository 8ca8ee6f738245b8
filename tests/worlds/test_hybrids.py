"""Models with recurrent layers on real ranks: their states survive whatever happens around a request."""

from dataclasses import replace

import peft
import pytest
import torch

from tests.checkpoints.gguf_hybrid import write_qwen35
from tests.checkpoints.quantized_models import RECIPES, Recipe, write_quantized
from tests.checkpoints.reference import assert_matches, load_reference, reference_model
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, mixed_requests, run_jobs
from tp_engine import LLM, InputError, SamplingParams
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model

RANKS = 3
ON_CPU = SMALL | {"device": "cpu", "speculative": "none"}
GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)
PROMPT = list(range(5, 35))
# Its output is drawn from two tokens, so that drafts from its own past are often right.
REPETITIVE = SamplingParams(max_tokens=30, seed=1, logprobs=2, ignore_eos=True, logit_bias={7: 30, 8: 28})
REQUESTS = [*mixed_requests(8, 24), (PROMPT, replace(REPETITIVE, n=3))]
FAULTS = [
    "kind=error,rank=1,rate=0.04",
    "kind=nan,rank=2,rate=0.03",
    "kind=oom,rank=0,rate=0.03",
]
TROUBLE = {"max_tokens_in_paged_kvcache": 128, "max_batch_size": 4, "inject_fault": FAULTS}
TROUBLES = {
    "drafts": TROUBLE | {"speculative": "ngram", "num_draft_tokens": 3},
    "overlapped": TROUBLE | {"overlap_steps": True},
    "host cache": TROUBLE | {"kv_host_cache_bytes": "4MB", "max_batch_size": 2},
}
WHOLE_GROUPS = {"hidden_size": 128, "linear_key_head_dim": 32, "linear_value_head_dim": 64, "head_dim": 32}
WHOLE_GROUPS |= {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 128}
WHOLE_GROUPS |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mlp_only_layers": [0, 1, 2]}
# By family. As published, the small projections to b and a are not quantized.
QUANTIZED = {"qwen3_next": "awq", "qwen3_5_text": "fp8-by-block"}
FILES = (*QUANTIZED, "gguf", "nemotron_h")
# Granite 4's small models have one group, which every rank shares, and no experts.
SMALL_GRANITE = FAMILIES["granitemoehybrid"] | {"mamba_n_groups": 1, "num_local_experts": 0}
SMALL_GRANITE |= {"mamba_proj_bias": True, "mamba_conv_bias": False, "position_embedding_type": "rope"}


def write_published(folder, family):
    usual = RECIPES[QUANTIZED[family]]

    def writer_for(module):
        return usual.writer_for("any_proj" if module.endswith(("_qkvz", "_qkv", "_z")) else module)

    original = tiny_model(folder / "original", **FAMILIES[family] | WHOLE_GROUPS)
    return write_quantized(original, folder, Recipe(usual.settings, writer_for))


def write_nemotron(folder):
    """In NVFP4, with groups of 16 that the ranks' edges cut."""
    usual = RECIPES["modelopt"]
    sizes = {"hidden_size": 96, "mamba_head_dim": 24, "moe_latent_size": 48, "moe_intermediate_size": 80}
    sizes |= {"moe_shared_expert_intermediate_size": 80, "intermediate_size": 80}
    original = tiny_model(folder / "original", **FAMILIES["nemotron_h"] | sizes)
    return write_quantized(original, folder, usual)


def two_turns(model):
    text = torch.tensor([PROMPT])
    for _ in range(12):
        text = torch.cat([text, reference_model(model)(text).logits[:, -1:].argmax(-1)], dim=1)
    return [(PROMPT, replace(GREEDY, max_tokens=12)), ([*text[0].tolist(), 5, 6], GREEDY)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrids")
    tiny_model(folder / "next", **FAMILIES["qwen3_next"])
    convert(resolve_model(str(folder / "next")), folder / "converted", tp_size=2)
    tiny_model(folder / "llama")
    torch.manual_seed(0)
    modules = ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]
    config = peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False)
    peft.get_peft_model(load_reference(folder / "next"), config).save_pretrained(folder / "adapter")
    nemotron = tiny_model(folder / "nemotron", **FAMILIES["nemotron_h"])
    convert(resolve_model(str(nemotron)), folder / "converted nemotron", tp_size=2)
    granite = tiny_model(folder / "granite", **SMALL_GRANITE)
    config = peft.LoraConfig(r=4, target_modules=["in_proj", "input_linear"], init_lora_weights=False)
    peft.get_peft_model(load_reference(granite), config).save_pretrained(folder / "granite adapter")
    quantized = {family: write_published(folder / family, family) for family in QUANTIZED}
    quantized["gguf"] = write_qwen35(folder / "gguf")
    quantized["nemotron_h"] = write_nemotron(folder / "nvfp4")
    return {path.name: path for path in folder.iterdir()} | quantized


@pytest.fixture(scope="module")
def world(models):
    model = models["next"]
    plain = {"enable_kv_cache_reuse": False}
    adapted = [(PROMPT, GREEDY), (PROMPT, replace(GREEDY, lora="adapter"))]
    drafting = {"speculative": "draft", "draft_model": str(models["llama"]), "num_draft_tokens": 2}
    jobs = {
        "clean": (model, ON_CPU | plain, REQUESTS),
        **{name: (model, ON_CPU | options, REQUESTS) for name, options in TROUBLES.items()},
        "two turns": (model, ON_CPU | {"max_batch_size": 1}, two_turns(model)),
        "drafted": (model, ON_CPU | drafting, [(PROMPT, GREEDY)]),
        "converted": (models["converted"], ON_CPU, [(PROMPT, GREEDY)]),
        "adapter": (model, ON_CPU | {"lora_modules": {"adapter": models["adapter"]}}, adapted),
        "stages": (model, ON_CPU | TROUBLES["drafts"] | {"pp_size": RANKS}, [(PROMPT, GREEDY)] * 6),
        "Mamba-2 clean": (models["nemotron"], ON_CPU | plain, REQUESTS),
        "Mamba-2 drafts": (models["nemotron"], ON_CPU | TROUBLES["drafts"], REQUESTS),
        "Mamba-2 stages": (models["converted nemotron"], ON_CPU | {"pp_size": RANKS}, [(PROMPT, GREEDY)]),
        "Mamba-2 adapter": (
            models["granite"],
            ON_CPU | {"lora_modules": {"adapter": models["granite adapter"]}},
            adapted,
        ),
        **{name: (models[name][0], ON_CPU | {"dtype": "float32"}, [(PROMPT, GREEDY)]) for name in FILES},
    }
    return run_jobs(RANKS, jobs)


@pytest.mark.parametrize("trouble", [*TROUBLES, "Mamba-2 drafts"])
def test_failing_steps_a_small_pool_and_reuse_change_no_bit_and_leak_nothing(world, trouble):
    outcome = world[trouble]
    assert [output.finish_reason for output in outcome.outputs] == ["length"] * 11
    assert outcome.bits == world["clean" if trouble in TROUBLES else "Mamba-2 clean"].bits
    assert outcome.stats["failed_steps"] >= outcome.stats["steps"] // 20
    assert outcome.stats["cached_tokens"] >= 2 * 28
    assert (outcome.stats["pages_in_use"], outcome.stats["states_in_use"]) == (0, 0)


@pytest.mark.parametrize("run", ["drafts", "Mamba-2 drafts"])
def test_that_run_has_preemptions_and_drafts_that_stand_and_fall(world, run):
    stats = world[run].stats
    assert stats["preemptions"] > 0
    assert 0 < stats["accepted_draft_tokens"] < stats["draft_tokens"]


def test_a_chats_second_turn_goes_on_from_the_first(world, models):
    assert_matches(reference_model(models["next"]), world["two turns"], two_turns(models["next"]))
    assert world["two turns"].outputs[1].cached_tokens == 40


def test_a_checkpoint_matches_when_resharded(world, models):
    assert_matches(reference_model(models["next"]), world["converted"], [(PROMPT, GREEDY)])


def test_stages_with_only_a_delta_net_or_only_attention_match(world, models):
    assert_matches(reference_model(models["next"]), world["stages"], [(PROMPT, GREEDY)] * 6)
    assert world["stages"].stats["states_in_use"] == 0


def test_a_checkpoint_with_one_branch_in_each_layer_matches_in_stages(world, models):
    assert_matches(reference_model(models["nemotron"]), world["Mamba-2 stages"], [(PROMPT, GREEDY)])


@pytest.mark.parametrize(
    ("base", "adapter", "run"),
    [("next", "adapter", "adapter"), ("granite", "granite adapter", "Mamba-2 adapter")],
)
def test_an_adapter_of_the_fused_projections_matches_and_shares_no_snapshot(
    world, models, base, adapter, run
):
    merged = peft.PeftModel.from_pretrained(load_reference(models[base]), models[adapter])
    outcome = world[run]
    for model, output in zip((reference_model(models[base]), merged), outcome.outputs, strict=True):
        assert_matches(model, replace(outcome, outputs=[output]), [(PROMPT, GREEDY)])


@pytest.mark.parametrize("family", FILES)
def test_quantized_files_match_the_numbers_that_they_stand_for(world, models, family):
    assert_matches(load_reference(models[family][1]), world[family], [(PROMPT, GREEDY)])


def test_a_draft_model_with_attention_alone_may_draft(world, models):
    assert_matches(reference_model(models["next"]), world["drafted"], [(PROMPT, GREEDY)])
    assert world["drafted"].stats["draft_tokens"] > 0


@pytest.mark.parametrize("name", ["next", "nemotron"])
def test_a_draft_model_with_recurrent_layers_is_refused_by_name(models, name):
    with pytest.raises(InputError, match="cannot be a draft model, since it has recurrent layers"):
        LLM(models[name], draft_model=models[name], device="cpu")
