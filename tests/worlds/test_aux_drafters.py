"""EAGLE-3 and DFlash on real ranks. Their logits are their references', and they change no output."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from tests.aux_drafters import DFlash, Eagle3, mtp_logits
from tests.draft_layers import with_draft_layer
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, answer, mixed_requests, run_jobs
from tp_engine import LLM, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:.*past_key_values.*:FutureWarning")

PROMPT = list(range(40, 130, 3))  # Longer than a step, so that it is cut into chunks.
GREEDY = [(PROMPT, SamplingParams(temperature=0, ignore_eos=True, max_tokens=10, logprobs=0))]
# A drafter has the model's noise, so at a high temperature even a random one is often right.
REQUESTS = [
    (prompt, replace(params, temperature=4.0) if index % 4 else params)
    for index, (prompt, params) in enumerate(mixed_requests(12, 24))
]
SMALL_POOL = SMALL | {"device": "cpu", "max_seq_len": 80, "max_tokens_in_paged_kvcache": 112}
DRAFTS = 3
# By name: the model, the reference for a drafter of that model, and the layout that it is saved in.
DRAFTERS = {
    "eagle3": ("llama", Eagle3, "the_authors"),
    "eagle3 of speculators": (
        "llama",
        lambda it: Eagle3(it, own_embedding=True, norm_before_residual=True),
        "speculators",
    ),
    "eagle3.1 of two Qwen3 layers": (
        "llama",
        lambda it: Eagle3(it, "qwen3", layers=2, draft_vocab_size=None, fc_norm=True, norm_output=True),
        "speculators",
    ),
    "eagle3 for a hybrid": (
        "hybrid",
        lambda it: Eagle3(it, norm_before_fc=True, eagle_aux_hidden_state_layer_ids=[0, 2]),
        "the_authors",
    ),
    "dflash": ("llama", lambda it: DFlash(it, [0, 2, 3]), "the_authors"),
    "dflash of speculators": ("llama", lambda it: DFlash(it, [4]), "speculators"),
    "dflash for a hybrid": (
        "hybrid",
        lambda it: DFlash(it, [0, 1], ["sliding_attention", "full_attention"]),
        "transformers",
    ),
}
UNDER_FAULTS = ("eagle3", "dflash", "eagle3 for a hybrid", "dflash for a hybrid")


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    """Each drafter's reference, and the options that run it."""
    root = tmp_path_factory.mktemp("drafters")
    models = {
        "llama": tiny_model(root / "llama", num_hidden_layers=7),
        "hybrid": tiny_model(root / "hybrid", **FAMILIES["qwen3_5_text"]),
    }
    drafters = {}
    for name, (model, make, layout) in DRAFTERS.items():
        reference = make(models[model])
        folder = getattr(reference, f"save_as_{layout}")(root / name)
        options = {"speculative": name[:6], "draft_model": str(folder), "num_draft_tokens": DRAFTS}
        drafters[name] = reference, SMALL_POOL | options
    return drafters


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return with_draft_layer(tmp_path_factory.mktemp("mtp"), "deepseek_v3").folder


@pytest.fixture(scope="module")
def world(drafters, with_mtp):
    @cache
    def run(ranks):
        jobs = {"mtp": (with_mtp, SMALL_POOL | {"speculative": "mtp", "num_draft_tokens": DRAFTS}, GREEDY)}
        for name, (reference, options) in drafters.items():
            jobs[name] = reference.target_folder, options | {"overlap_steps": False}, GREEDY
        for name in UNDER_FAULTS:
            reference, options = drafters[name]
            model = reference.target_folder
            first_layer = len(reference.target.model.layers)
            faults = [
                f"kind=error,rank={ranks - 1},rate=0.1",
                "kind=nan,rank=0,layer=1,step=5",
                f"kind=oom,rank={ranks // 2},layer={first_layer},step=14",
            ]
            jobs[name, "faulty"] = model, options | {"inject_fault": faults, "overlap_steps": True}, REQUESTS
            jobs[model] = model, SMALL_POOL | {"speculative": "none"}, REQUESTS
        return run_jobs(ranks, jobs, "tests.worlds.draft_logits")

    return run


def assert_logits_match(reference_logits, outcome):
    """Every step's drafts follow the text that was known after it. The last steps have no room for all."""
    (output,) = outcome.outputs
    text = PROMPT + output.token_ids
    logits = torch.tensor(outcome.stats["draft_logits"])
    known = len(PROMPT) + 1
    for drafted in logits.split(DRAFTS):
        if known + DRAFTS >= len(text):
            break
        torch.testing.assert_close(drafted, reference_logits(text[:known], len(drafted)), atol=1e-4, rtol=0)
        pairs = zip(drafted.argmax(dim=1).tolist(), text[known:], strict=False)
        known += 1 + next((index for index, (draft, token) in enumerate(pairs) if draft != token), DRAFTS)
    assert known + DRAFTS >= len(text)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_mtp_layers_logits_are_those_of_transformers(world, with_mtp, ranks):
    assert_logits_match(partial(mtp_logits, with_mtp), world(ranks)["mtp"])


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", DRAFTERS)
def test_a_drafters_logits_are_those_of_its_reference(world, drafters, name, ranks):
    assert_logits_match(drafters[name][0].logits, world(ranks)[name])


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", UNDER_FAULTS)
def test_overlap_prefix_reuse_preemption_and_failed_steps_change_no_bit(world, drafters, name, ranks):
    faulty = world(ranks)[name, "faulty"]
    assert faulty.bits == world(ranks)[drafters[name][0].target_folder].bits
    stats = faulty.stats
    assert stats["recovered_steps"] == stats["failed_steps"] > 3
    assert any("/layer.py" in record["traceback"] and record["step"] == 14 for record in stats["failures"])
    assert stats["overlapped_steps"] > 0
    assert stats["preemptions"] > 0 or name == "dflash for a hybrid"  # Its window enlarges the pool.
    assert stats["cached_tokens"] > 0
    assert stats["accepted_draft_tokens"] > 10
    assert stats["pages_in_use"] == 0


@pytest.mark.parametrize("name", ["eagle3", "dflash for a hybrid"])
def test_a_rank_that_is_killed_in_the_drafter_changes_no_bit(world, drafters, name):
    reference, options = drafters[name]
    fault = f"kind=kill,rank=1,layer={len(reference.target.model.layers)},step=9"
    as_in_vllm = {"method": name[:6], "model": options["draft_model"], "num_speculative_tokens": DRAFTS}
    model = str(reference.target_folder)
    with LLM(model, tp_size=3, inject_fault=fault, speculative_config=as_in_vllm, **SMALL_POOL) as llm:
        outcome = answer(llm, REQUESTS[:6])
    assert outcome.bits == world(3)[reference.target_folder].bits[:6]
    assert (outcome.stats["ranks_lost"], outcome.stats["pages_in_use"]) == (1, 0)
