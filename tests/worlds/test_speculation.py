"""Drafts of every kind on real ranks. They may change the number of steps, and nothing else."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import tiny_model
from tests.worlds.jobs import SMALL, mixed_requests, run_jobs
from tp_engine import SamplingParams

GREEDY = SamplingParams(temperature=0, logprobs=1, ignore_eos=True, max_tokens=24)
CONTEXT = 64
CYCLE = [3 + ord(letter) - ord("!") for letter in "abcdefg"]
LOOPING = [*CYCLE, *CYCLE, CYCLE[0]]  # The model below goes round this cycle, so every proposer is right.
FAULTS = ["kind=error,rank=1,rate=0.05", "kind=oom,rank=0,rate=0.02", "kind=nan,rank=1,rate=0.03"]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["abcdefgabc"]}},
    "required": ["a"],
    "additionalProperties": False,
}
PROPOSERS = ("ngram", "draft", "medusa")


def endings():
    """Each way to end, at each offset of a run of accepted drafts."""
    for offset in range(1, 7):
        yield LOOPING, replace(GREEDY, max_tokens=offset + 1)
        yield LOOPING, replace(GREEDY, stop_token_ids=[CYCLE[offset]])
        yield LOOPING, replace(GREEDY, stop="abcdefga"[offset : offset + 2])
        yield (CYCLE * 9)[: CONTEXT - offset - 1], replace(GREEDY, max_tokens=None)


REQUESTS = [
    (LOOPING, GREEDY),
    (LOOPING, replace(GREEDY, temperature=0.7, seed=1)),
    (LOOPING, replace(GREEDY, json_schema=SCHEMA)),
    *endings(),
    (LOOPING, replace(GREEDY, allowed_token_ids=CYCLE[:4])),
    (LOOPING, replace(GREEDY, allowed_token_ids=CYCLE[:4], grammar="start: /[b-g]{9}/")),
    *mixed_requests(16, 12),
]


def fit(parameters, loss):
    optimizer = torch.optim.Adam(parameters, 0.02)
    for _ in range(25):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model fitted briefly to CYCLE, a noisy copy of it to draft with, and Medusa heads fitted to it."""
    folder, text = tmp_path_factory.mktemp("speculation"), torch.tensor([CYCLE * 9])
    torch.manual_seed(0)
    target, draft = tiny_model(folder / "target"), tiny_model(folder / "draft")
    model = transformers.AutoModelForCausalLM.from_pretrained(target)
    fit(model.lm_head.parameters(), lambda: model(text, labels=text).loss)
    model.save_pretrained(target)
    weights = load_file(target / "model.safetensors")
    save_file(
        {name: w + 0.004 * torch.randn_like(w) for name, w in weights.items()}, draft / "model.safetensors"
    )

    nan_draft = shutil.copytree(draft, folder / "nan")
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, nan_draft / "model.safetensors")

    states, heads = model.model(text).last_hidden_state[0].detach(), {}
    for head in range(3):
        block, out = torch.nn.Linear(96, 96), torch.nn.Linear(96, 301, bias=False)

        def loss(block=block, out=out, ahead=head + 2):
            logits = out(states + torch.nn.functional.silu(block(states)))
            return torch.nn.functional.cross_entropy(logits[:-ahead], text[0, ahead:])

        fit([*block.parameters(), *out.parameters()], loss)
        heads |= {
            f"{head}.0.linear.weight": block.weight,
            f"{head}.0.linear.bias": block.bias,
            f"{head}.1.weight": out.weight,
        }
    (folder / "medusa").mkdir()
    save_file(
        {name: w.detach() for name, w in heads.items()}, folder / "medusa" / "medusa_lm_head.safetensors"
    )
    return folder


@pytest.fixture(scope="module")
def world(models):
    def job(proposer, requests=REQUESTS, **options):
        drafter = {"draft_model": models / proposer} if proposer in ("draft", "medusa") else {}
        limits = {
            "device": "cpu",
            "max_seq_len": CONTEXT,
            "max_num_tokens": 40,
            "max_tokens_in_paged_kvcache": 112,
        }
        return models / "target", SMALL | limits | drafter | {"speculative": proposer} | options, requests

    jobs = {"plain": job("none"), "plain int8": job("none", quantization="int8")}
    jobs["nan draft"] = job("draft", REQUESTS[:3], draft_model=models / "nan", num_draft_tokens=3)
    for proposer in PROPOSERS:
        jobs[proposer, "fixed"] = job(proposer, num_draft_tokens=3)
        jobs[proposer, "alone"] = job(
            proposer, REQUESTS[:1], num_draft_tokens=3, overlap_steps=proposer != "ngram"
        )
        jobs[proposer, "faulty"] = job(
            proposer, num_draft_tokens=5, inject_fault=FAULTS, kv_host_cache_bytes=10**5, overlap_steps=True
        )
        jobs[proposer, "overlapped"] = job(proposer, num_draft_tokens=3, overlap_steps=True)
        jobs[proposer, "adaptive"] = job(proposer, max_batch_size=2)
        jobs[proposer, "int8"] = job(proposer, num_draft_tokens=2, quantization="int8")
        jobs[proposer, "stages"] = job(proposer, REQUESTS[:8], num_draft_tokens=3, pp_size=2)
    jobs["plain stages"] = job("none", REQUESTS[:8], pp_size=2)
    return run_jobs(2, jobs)


@pytest.mark.parametrize("proposer", PROPOSERS)
def test_drafts_go_down_a_pipeline_and_change_no_bit(world, proposer):
    outcome = world[proposer, "stages"]
    assert outcome.bits == world["plain stages"].bits
    assert outcome.stats["accepted_draft_tokens"] > outcome.stats["draft_tokens"] / 2
    assert outcome.stats["overlapped_steps"] > 0


@pytest.mark.parametrize("setting", ["fixed", "overlapped", "faulty", "adaptive", "int8"])
@pytest.mark.parametrize("proposer", PROPOSERS)
def test_outputs_are_those_of_plain_decoding_bit_for_bit(world, proposer, setting):
    outcome, plain = world[proposer, setting], world["plain int8" if setting == "int8" else "plain"]
    assert outcome.error is None
    assert {output.finish_reason for output in plain.outputs} == {"stop", "length"}
    assert outcome.bits == plain.bits
    assert outcome.stats["pages_in_use"] == 0
    if setting != "adaptive":  # How much that drafts depends on the clock.
        assert outcome.stats["accepted_draft_tokens"] > 20
    assert (outcome.stats["failed_steps"] > 0) == (setting == "faulty")
    if setting == "overlapped":
        assert outcome.stats["overlapped_steps"] > outcome.stats["steps"] / 3


@pytest.mark.parametrize("proposer", PROPOSERS)
def test_good_drafts_take_a_fraction_of_the_steps(world, proposer):
    assert world[proposer, "alone"].stats["steps"] <= 9


def test_a_draft_model_that_gives_nan_is_turned_off_once(world):
    outcome = world["nan draft"]
    assert outcome.bits == world["plain"].bits[:3]
    (record,) = outcome.stats["failures"]
    assert record["kind"] == "nan"
    assert "turn speculation off" in record["action"]
