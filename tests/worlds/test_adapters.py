"""LoRA adapters that PEFT wrote, on real ranks, against PEFT."""

import copy
import json
import shutil
from dataclasses import replace
from functools import cache

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.reference import assert_matches, edit_json, load_reference, load_rounded
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, Outcome, answer, run_jobs
from tp_engine import LLM, InputError, LoRARequest, SamplingParams
from tp_engine.checkpoints.hf.adapters import ALLOWED_VALUES, WEIGHT_FILES, adapter_tensors
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions
from tp_engine.entrypoints.cli.main import main
from tp_engine.frontend.models import resolve

ON_CPU = SMALL | {"device": "cpu"}
GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)
PROMPT = list(range(5, 35))
NORMS = ["norm", "input_layernorm", "post_attention_layernorm"]
SAVED = ["embed_tokens", "lm_head", "gate_proj", "down_proj", *NORMS]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# By name: the family, and PEFT's settings.
ADAPTERS = {
    "all": ("llama", {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {
            "r": 4,
            "use_rslora": True,
            "target_modules": ["q_proj", "v_proj", "down_proj"],
            "rank_pattern": {"v_proj": 13},
            "alpha_pattern": {"1.self_attn.q_proj": 3, "down_proj": 5},
        },
    ),
    "one layer": ("llama", {"r": 3, "target_modules": ["up_proj", "o_proj"], "layers_to_transform": [1]}),
    "tables": ("llama", {"r": 5, "target_modules": ["embed_tokens", "lm_head"]}),
    "saved": ("llama", {"r": 2, "target_modules": ["q_proj"], "modules_to_save": SAVED}),
    "tied": ("gemma3", {"r": 3, "target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "untied": (
        "gemma3",
        {"r": 2, "target_modules": ["embed_tokens"], "modules_to_save": ["lm_head", *NORMS]},
    ),
    "trained table": ("gemma3", {"r": 2, "target_modules": ["lm_head"]}),
    "experts": ("qwen2_moe", {"r": 3, "target_modules": ["v_proj"], "target_parameters": STACKS}),
    "one stack": ("qwen2_moe", {"r": 5, "target_modules": [], "target_parameters": STACKS[1:]}),
    "all experts": ("mixtral", {"r": 2, "target_modules": "all-linear"}),
    "clamped": ("gpt_oss", {"r": 2, "target_modules": [], "target_parameters": STACKS}),
    "saved biases": ("gpt_oss", {"target_modules": ["q_proj"], "modules_to_save": ["v_proj", "o_proj"]}),
    "fused": ("phi3", {"r": 5, "target_modules": "all-linear"}),
    "beside experts": ("qwen2_moe", {"r": 4, "target_modules": ["q_proj", "o_proj", "shared_expert_gate"]}),
    "latent": ("deepseek_v3", {"r": 3, "target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]}),
    "wrapped": ("gemma3", {"r": 4, "target_modules": ["q_proj", "k_proj"]}),
}


def names_for(family):
    return [name for name, (of, _) in ADAPTERS.items() if of == family]


def mixed_batch(family, params=GREEDY, prompt=PROMPT):
    """One prompt for the base model and for each adapter, twice over, so that pages could be reused."""
    return [(prompt, replace(params, lora=name)) for name in [None, *names_for(family)] * 2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for family in {family for family, _ in ADAPTERS.values()}:
        tiny_model(folder / family, **FAMILIES[family])
    for name, (family, settings) in ADAPTERS.items():
        torch.manual_seed(len(name))
        config = peft.LoraConfig(init_lora_weights=False, **copy.deepcopy(settings))
        model = peft.get_peft_model(load_reference(folder / family), config)
        for key, parameter in model.named_parameters():
            if "modules_to_save" in key or (name == "trained table" and "embed_tokens" in key):
                parameter.data += 0.03 * torch.randn_like(parameter)
            elif "lora_embedding" in key:
                parameter.data *= 0.2
        model.save_pretrained(folder / name)
    convert(resolve_model(str(folder / "llama"), quantization="int4"), folder / "int4", tp_size=2)
    return folder


def options_for(folder, family, **more):
    return ON_CPU | {"lora_modules": {name: folder / name for name in names_for(family)}} | more


@pytest.fixture(scope="module")
def world(folder):
    @cache
    def run(ranks):
        def job(family, model=None, **options):
            return folder / (model or family), options_for(folder, family, **options), mixed_batch(family)

        jobs = {family: job(family) for family, _ in ADAPTERS.values()}
        jobs["int4"] = job("llama", "int4")
        jobs["troubled"] = job("llama", num_draft_tokens=2, inject_fault="kind=error,rank=0,rate=0.2")
        jobs["alone"] = job("llama", max_batch_size=1, overlap_steps=True)
        jobs["whole experts"] = job("qwen2_moe", expert_parallel=True, max_num_tokens=21)
        for family in ("llama", "mixtral") if ranks == 1 else ():
            brief = mixed_batch(family, replace(GREEDY, max_tokens=2), PROMPT[:3])
            jobs["triton", family] = *job(family, kernels="triton")[:2], brief[: len(brief) // 2]
        return {key: (outcome, jobs[key][2]) for key, outcome in run_jobs(ranks, jobs).items()}

    return run


def assert_each_matches(folder, family, outcome, requests, int4=False):
    assert outcome.error is None
    for request, output in zip(requests, outcome.outputs, strict=True):
        model = load_rounded(folder / family, "int4" if int4 else None)
        if name := request[1].lora:
            model = peft.PeftModel.from_pretrained(model, folder / name).get_base_model()
        assert_matches(model, Outcome([output]), [request])


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("family", sorted({family for family, _ in ADAPTERS.values()}))
def test_a_batch_that_mixes_adapters_matches_peft(world, folder, family, ranks):
    outcome, requests = world(ranks)[family]
    assert_each_matches(folder, family, outcome, requests)
    each_once = outcome.outputs[: len(requests) // 2]
    assert len({output.logprobs[0].value for output in each_once}) == len(each_once)
    # Only an adapter's own earlier request lends it pages.
    assert [output.cached_tokens for output in outcome.outputs] == [0] * len(each_once) + [28] * len(
        each_once
    )


@pytest.mark.parametrize("ranks", [1, 3])
def test_adapters_work_on_a_quantized_checkpoint(world, folder, ranks):
    assert_each_matches(folder, "llama", *world(ranks)["int4"], int4=True)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_adapters_match_through_the_triton_kernels(world, folder, family):
    assert_each_matches(folder, family, *world(1)["triton", family])


def test_adapted_experts_keep_their_bits_in_any_chunks_and_may_be_split_by_expert(world, folder):
    assert world(1)["whole experts"][0].bits == world(1)["qwen2_moe"][0].bits
    assert_each_matches(folder, "qwen2_moe", *world(3)["whole experts"])


@pytest.mark.parametrize("job", ["troubled", "alone"])
def test_neither_the_batch_nor_drafts_nor_failed_steps_change_a_bit(world, job):
    assert world(3)[job][0].bits == world(3)["llama"][0].bits


def test_adapters_are_back_after_a_lost_rank_and_are_chosen_as_in_vllm(world, folder):
    expected = world(1)["llama"][0]
    with LLM(folder / "llama", **options_for(folder, "llama", inject_fault="kind=kill,rank=0,step=8")) as llm:
        outcome = answer(llm, mixed_batch("llama"))
        assert (outcome.bits, outcome.stats["ranks_lost"]) == (expected.bits, 1)

        requests = [None, LoRARequest("all", 1), LoRARequest("my name", 2, str(folder / "patterns"))]
        results = llm.generate([PROMPT] * 3, GREEDY, lora_request=requests)
        assert [it.outputs[0].logprobs for it in results] == [it.logprobs for it in expected.outputs[:3]]
        with pytest.raises(InputError, match="no adapter named 'other'"):
            llm.generate([PROMPT], lora_request=LoRARequest("other"))
        with pytest.raises(InputError, match="is not loaded"):
            llm.generate([PROMPT], lora_request=LoRARequest("all", 1, str(folder / "fused")))


def test_the_plan_counts_adapters(folder, capsys):
    command = ["plan", str(folder / "llama"), "--json", "--device_memory", "2GiB"]
    assert main([*command, "--lora-modules", f"a={folder / 'all'}", f"b={folder / 'all'}"]) == 0
    terms = json.loads(capsys.readouterr().out)["ranks"][0]["terms"]
    stored = sum(it.nbytes for it in load_file(folder / "all" / "adapter_model.safetensors").values())
    assert terms["adapters"] == pytest.approx(2 * stored, rel=0.01)


def check(model, adapter):
    _, spec, _ = resolve(EngineOptions(model=str(model), lora_modules=[f"mine={adapter}"]), ranks=1)
    return spec


def test_an_unchanged_copy_of_the_embeddings_takes_no_memory(folder):
    assert "base_model.model.lm_head.base_layer.weight" in load_file(folder / "tables" / WEIGHT_FILES[0])
    assert check(folder / "llama", folder / "tables").adapters[0].replaced == ()
    assert check(folder / "gemma3", folder / "tied").adapters[0].replaced == ()


def test_experts_may_each_have_factors_of_their_own_as_before_transformers_5(folder, tmp_path):
    stacked = load_file(folder / "one stack" / WEIGHT_FILES[0])
    count = load_reference(folder / "qwen2_moe").config.num_experts
    by_expert = {}
    for name, tensor in stacked.items():
        each = (
            tensor.unflatten(0, (count, -1))
            if "lora_A" in name
            else tensor.unflatten(1, (-1, count)).movedim(2, 0)
        )
        for expert in range(count):
            by_expert[name.replace("experts.", f"experts.{expert}.down_proj.")] = (
                each[expert].contiguous().clone()
            )
    save_file(by_expert, tmp_path / WEIGHT_FILES[0])
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 5, "target_modules": ["down_proj"]}))
    specs = [check(folder / "qwen2_moe", adapter) for adapter in (tmp_path, folder / "one stack")]
    ours, theirs = (adapter_tensors(spec.adapters, spec.arch) for spec in specs)
    assert ours.keys() == theirs.keys()
    assert all(ours[name].load().equal(theirs[name].load()) for name in ours)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"trainable_token_indices": [3]},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "astra"},
        {"init_lora_weights": "OLoRA"},
        {"init_lora_weights": "not yet invented"},
        {"kasa_config": {}},
        {"use_a_variant_of_next_year": True},
        {"a_new_factor": 0},
        {"alora_invocation_tokens": [5]},
        {"lora_alpha": "big"},
        {"alpha_pattern": {"(": 1}},
    ],
)
def test_arithmetic_that_we_lack_is_refused_by_name(folder, tmp_path, change):
    adapter = shutil.copytree(folder / "all", tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(InputError, match=f"The adapter mine .*{next(iter(change))}"):
        check(folder / "llama", adapter)


def test_a_new_setting_that_is_off_is_accepted(folder, tmp_path):
    adapter = shutil.copytree(folder / "all", tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", use_new_variant=False, new_config=None, new_modules=[])
    check(folder / "llama", adapter)


@pytest.mark.filterwarnings("ignore:.*eva")
@pytest.mark.parametrize("init", ALLOWED_VALUES["init_lora_weights"])
def test_with_each_allowed_initialisation_peft_computes_plain_lora_on_the_same_base(folder, tmp_path, init):
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj"], init_lora_weights=init)
    model = peft.get_peft_model(load_reference(folder / "llama"), config).eval()
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    base = load_reference(folder / "llama").model.layers[0].self_attn.q_proj.weight
    generator = torch.Generator().manual_seed(0)
    a, b = (it["default"].weight.data.normal_(generator=generator) for it in (layer.lora_A, layer.lora_B))
    torch.testing.assert_close(layer(torch.eye(base.shape[1], dtype=base.dtype)).T, base + 2 * b @ a)
    model.save_pretrained(tmp_path)
    check(folder / "llama", tmp_path)


@pytest.mark.parametrize("sizes", [{"hidden_size": 48}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_an_adapter_for_another_model_is_refused(folder, tmp_path, sizes):
    with pytest.raises(InputError, match=r"The adapter mine .*for another model"):
        check(tiny_model(tmp_path, tokenizer=False, **sizes), folder / "patterns")


@pytest.mark.parametrize(
    ("tensor", "named"),
    [
        ("model.embed_tokens.lora_embedding_A", "lora_embedding_A"),
        ("lm_head.lora_A.weight", "pair"),
        ("lm_head.weight", "adds tokens to the vocabulary"),
        ("score.weight", "score.weight is not supported"),
    ],
)
def test_tensors_that_we_would_leave_out_are_refused(folder, tmp_path, tensor, named):
    adapter = shutil.copytree(folder / "all", tmp_path / "adapter")
    path = adapter / "adapter_model.safetensors"
    save_file(load_file(path) | {f"base_model.model.{tensor}": torch.ones(2, 2)}, path)
    with pytest.raises(InputError, match=named):
        check(folder / "llama", adapter)


def test_an_adapter_of_the_matrix_that_latent_attention_folds_is_refused(folder, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["kv_b_proj"])
    peft.get_peft_model(load_reference(folder / "deepseek_v3"), config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"kv_b_proj.*merge_and_unload"):
        check(folder / "deepseek_v3", tmp_path)
