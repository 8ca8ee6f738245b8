"""Real MPI ranks against transformers, in float32. tests/gpu_check has each family in 16 bits."""

from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch
import transformers

from tests.checkpoints.reference import assert_matches, reference_model
from tests.gpu_check.accuracy import Answer, check_accuracy
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, run_jobs
from tp_engine import SamplingParams
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
SCORED = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
SHORT = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0)
_random = Random(0)
STEM = [_random.randrange(3, 290) for _ in range(30)]
REQUESTS = [([*STEM, 5, 6, 7], GREEDY), ([*STEM[:25], 9], GREEDY), (STEM[::-1], SCORED)]
BRIEF = [(STEM[:18], SHORT), ([*STEM[:17], 9], SHORT)]  # The interpreter is slow.
SAMPLED = {"max_tokens": 4, "temperature": 2, "seed": 1}
# The last prompt takes three chunks, beside the others' decoding.
STYLES = {
    "plain": [(STEM[:2], SAMPLED), (STEM[:3], SAMPLED), (STEM[:18], SAMPLED | {"max_tokens": 1})],
    "history": [
        (STEM[:2], SAMPLED | {"frequency_penalty": 2, "logit_bias": {7: 99, 200: 99}, "top_k": 5}),
        (STEM[:3], SAMPLED | {"structured_outputs": {"regex": "[0-9]{40}"}}),
        (STEM[:18], SAMPLED | {"max_tokens": 1}),
    ],
}
# In a layer, and as the step ends. Step 3 is launched behind step 2, and falls with it.
IN_OVERLAPPED_STEPS = ["kind=nan,rank=1,layer=1,step=2", "kind=error,rank=0,collective=6,step=5"]
# Between them these reach every Triton kernel. The interpreter is slow, so `make parity` has the others.
ON_TRITON = ("qwen2", "olmo2-one-kv-head", "gpt_oss", "qwen3_5_text", "deepseek_v3")
WITH_EXPERTS = ("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "gpt_oss", "glm4_moe", "gemma4_text")
# The original length of this longrope is 16, which the second sequence outgrows as it decodes.
AROUND_16 = [(STEM[:6], GREEDY), (STEM[:13], GREEDY), (STEM[:20], GREEDY)]
TEXTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n" * 3]
NARROW = ("float16", "bfloat16")
WITH_TOP_LOGPROBS = [(prompt, replace(GREEDY, logprobs=5)) for prompt, _ in REQUESTS]
QUANTIZATIONS = ("int8", "int4", "fp8")
QUANTIZED = [  # (family, quantization, whether it is split by expert)
    ("qwen2_moe", "int4", False),
    ("gpt_oss", "int4", False),
    ("glm4_moe", "int8", True),
    ("gemma4_text", "fp8", False),
    ("gemma4", "int4", None),
    ("olmo2", "int4", None),
    ("qwen3_5", "int4", None),
]


def with_embeddings(folder):
    """STEM as ids, as embeddings, and as ids with two runs of embeddings. The last differs at position 21."""
    table = reference_model(folder).get_input_embeddings().weight.detach()
    is_id = [not (3 <= position < 9 or 18 <= position < 27) for position in range(len(STEM))]
    ids = [token if flag else 1 for token, flag in zip(STEM, is_id, strict=True)]
    mixed = {"prompt_token_ids": ids, "prompt_is_token_ids": is_id}
    prompts = [
        STEM,
        {"prompt_embeds": table[STEM]},
        mixed | {"prompt_embeds": table[STEM] * ~torch.tensor(is_id)[:, None]},
        mixed | {"prompt_embeds": table[[*STEM[:21], 7, *STEM[22:]]]},
    ]
    return [(prompt, GREEDY) for prompt in prompts]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    models = {name: tiny_model(folder / name, **settings) for name, settings in FAMILIES.items()}
    for name, quantization in (("converted", None), ("converted-int4", "int4")):
        convert(resolve_model(str(models["llama"]), quantization=quantization), folder / name, 2, 1)
        models[name] = folder / name
    models["two experts"] = tiny_model(folder / "two", "mixtral", num_local_experts=2, num_experts_per_tok=1)
    models["converted-experts"] = folder / "converted-experts"
    convert(resolve_model(str(models["gpt_oss"])), models["converted-experts"], tp_size=2)
    return models


@pytest.fixture(scope="module")
def world(models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    real = [(tokenizer.encode(text), GREEDY) for text in TEXTS]

    @cache
    def run(ranks):
        options = SMALL | {"device": "cpu"}
        names = models if ranks in (1, 3) else ["llama", "converted"]
        jobs = {name: (models[name], options, REQUESTS) for name in names}
        jobs["real"] = SMOL, {"dtype": "float32", "device": "cpu", "max_num_tokens": 32}, real
        for quantization in QUANTIZATIONS if ranks in (1, 3) else ():
            jobs[quantization] = models["llama"], options | {"quantization": quantization}, REQUESTS
        if ranks == 3:
            jobs["embeddings"] = models["llama"], options, with_embeddings(models["llama"])
            jobs["two experts"] = models["two experts"], options | {"expert_parallel": True}, REQUESTS
            for name in WITH_EXPERTS:
                for by_expert in (False, True):
                    split = options | {"expert_parallel": by_expert}
                    jobs[name, by_expert] = models[name], split, BRIEF
            for name, quantization, by_expert in QUANTIZED:
                changes = {"quantization": quantization, "expert_parallel": by_expert}
                jobs[name, quantization] = models[name], options | changes, REQUESTS
        if ranks == 1:
            jobs["longrope"] = models["phi3-longrope"], options, AROUND_16
            jobs["fp8 cache"] = models["llama"], options | {"kv_cache_dtype": "fp8"}, REQUESTS
            jobs["one big page"] = models["gemma2"], {"device": "cpu", "tokens_per_block": 512}, REQUESTS
        if ranks == 2:  # On a GPU where there is one, and otherwise in the interpreter.
            jobs |= {
                ("triton", name): (models[name], SMALL | {"kernels": "triton"}, BRIEF) for name in ON_TRITON
            }
            for name, style in STYLES.items():
                requests = [(prompt, SamplingParams(**params, ignore_eos=True)) for prompt, params in style]
                usual = SMALL | {"device": "cpu", "max_num_tokens": 8, "speculative": "none"}
                faulty = {"kernels": "triton", "overlap_steps": True, "inject_fault": IN_OVERLAPPED_STEPS}
                jobs[name, "usual"] = models["llama"], usual, requests
                jobs[name, "faulty"] = models["llama"], usual | faulty, requests
            # The same goes for these, in the CPU's own kernels. Two ranks share a card if there is only one.
            drills = {"inject_fault": ["kind=error,rank=1,step=4", "kind=nan,rank=0,layer=1,step=9"]}
            jobs |= {
                dtype: (models["llama"], SMALL | drills | {"dtype": dtype}, WITH_TOP_LOGPROBS)
                for dtype in NARROW
            }
        return {key: (outcome, jobs[key][2]) for key, outcome in run_jobs(ranks, jobs).items()}

    return run


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers_with_reuse_and_chunking(world, models, family, ranks):
    outcome, requests = world(ranks)[family]
    assert_matches(reference_model(models[family]), outcome, requests)
    assert outcome.outputs[1].cached_tokens == 24


@pytest.mark.parametrize("family", ON_TRITON)
def test_each_family_matches_through_the_triton_kernels(world, models, family):
    assert_matches(reference_model(models[family]), *world(2)["triton", family])


@pytest.mark.parametrize("style", STYLES)
def test_triton_gives_the_cpus_tokens_across_failures_in_mixed_and_overlapped_steps(world, style):
    usual, _ = world(2)[style, "usual"]
    faulty, _ = world(2)[style, "faulty"]
    assert faulty.bits == usual.bits
    assert {output.finish_reason for output in faulty.outputs} == {"length"}
    batches = [record["batch"] for record in faulty.stats["failures"]]
    assert len(batches) == 2
    assert all(1 < batch["sequences"] < batch["tokens"] for batch in batches)
    assert faulty.stats["overlapped_steps"] >= 4
    assert faulty.stats["graph_steps"] == faulty.stats["steps"] - 2


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_a_real_model_matches_at_any_tp_size(world, ranks):
    assert_matches(reference_model(SMOL), *world(ranks)["real"])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_a_checkpoint_matches_at_its_own_tp_size_and_resharded(world, models, ranks):
    assert_matches(reference_model(models["llama"]), *world(ranks)["converted"])


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_match_when_split_by_tensor_and_by_expert(world, models, family, by_expert):
    assert_matches(reference_model(models[family]), *world(3)[family, by_expert])


def test_a_rank_with_no_expert_still_joins_in(world, models):
    assert_matches(reference_model(models["two experts"]), *world(3)["two experts"])


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_checkpoint_with_experts_matches_when_resharded(world, models, ranks):
    assert_matches(reference_model(models["gpt_oss"]), *world(ranks)["converted-experts"])


@pytest.mark.parametrize(("family", "quantization"), [row[:2] for row in QUANTIZED])
def test_quantized_experts_and_newer_blocks_match(world, models, family, quantization):
    assert_matches(reference_model(models[family], quantization), *world(3)[family, quantization])


def test_embeddings_stand_for_any_of_a_prompts_tokens_and_enter_its_prefix_hashes(world, models):
    outcome, _ = world(3)["embeddings"]
    as_ids = [(prompt, GREEDY) for prompt in (STEM, STEM, STEM, [*STEM[:21], 7, *STEM[22:]])]
    assert_matches(reference_model(models["llama"]), outcome, as_ids)
    assert [output.cached_tokens for output in outcome.outputs] == [0, 0, 0, 20]


def test_longrope_takes_the_factors_of_each_sequences_own_length(world, models):
    outcome, requests = world(1)["longrope"]
    model = reference_model(models["phi3-longrope"])
    for (prompt, _), output in zip(requests, outcome.outputs, strict=True):
        for index, (token, logprob) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
            so_far = torch.tensor([prompt + output.token_ids[:index]])
            best = model(so_far).logits[0, -1].log_softmax(-1).max(-1)
            assert (token, logprob.value) == (
                best.indices.item(),
                pytest.approx(best.values.item(), abs=1e-3),
            )


@pytest.mark.parametrize("dtype", NARROW)
def test_16_bit_types_stay_close_to_transformers_across_failed_steps(world, models, dtype):
    outcome, requests = world(2)[dtype]
    assert outcome.stats["recovered_steps"] == 2
    answers = [
        Answer("output", prompt, output)
        for (prompt, _), output in zip(requests, outcome.outputs, strict=True)
    ]
    check = check_accuracy(reference_model(models["llama"]), dtype, answers)
    assert check.passed, check.text


def test_a_page_larger_than_the_context_matches(world, models):
    assert_matches(reference_model(models["gemma2"]), *world(1)["one big page"])


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", [*QUANTIZATIONS, "converted-int4"])
def test_quantized_shards_match_transformers_on_weights_rounded_the_same_way(world, models, name, ranks):
    assert_matches(reference_model(models["llama"], name.removeprefix("converted-")), *world(ranks)[name])


def test_an_8_bit_cache_stays_close(world):
    scores = [world(1)[name][0].outputs[2].prompt_logprobs[1:] for name in ("fp8 cache", "llama")]
    errors = [abs(ours.value - exact.value) for ours, exact in zip(*scores, strict=True)]
    assert 0 < sum(errors) / len(errors) < 0.2
