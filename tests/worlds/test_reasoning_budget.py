"""thinking_token_budget and structural tags on real ranks: with drafts, with overlap, and after a loss."""

import re
from dataclasses import replace
from queue import SimpleQueue

import pytest
import transformers

from tests.tiny import tiny_model
from tests.worlds.processes import PATIENCE, newest_world, ranks_of
from tp_engine import LLM, SamplingParams

OPEN, CLOSE = 273, 274
BUDGET = 40
PROMPT = "Hello, hello, hello.<think>"
# With these, the model never closes its reasoning by itself, and writes special tokens and broken UTF-8.
FREE = SamplingParams(seed=1, max_tokens=300, ignore_eos=True, logit_bias={CLOSE: -100})
TAG = {"type": "tag", "begin": "<a>", "content": {"type": "regex", "pattern": "[0-9]{30}"}, "end": "</a>"}
TAGGED = replace(FREE, structured_outputs={"structural_tag": {"format": TAG}}, thinking_token_budget=BUDGET)
REPEATING = replace(FREE, temperature=0, allowed_token_ids=[70, CLOSE], thinking_token_budget=BUDGET)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("reasoner"), max_position_embeddings=512)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["drafts", "overlap"])
def llm(model, request):
    options = {"speculative": "ngram", "num_draft_tokens": 6}
    if request.param == "overlap":
        options = {"speculative": "none", "overlap_steps": True}
    with LLM(model, device="cpu", max_tokens_in_paged_kvcache=2048, **options) as llm:
        yield llm


def generate(llm, params):
    return llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0]


def test_a_budget_closes_the_reasoning_and_changes_nothing_before_that(llm):
    free = generate(llm, FREE).token_ids
    limited = generate(llm, replace(FREE, thinking_token_budget=BUDGET)).token_ids
    assert (limited[: BUDGET + 1], limited.count(CLOSE), len(limited)) == ([*free[:BUDGET], CLOSE], 1, 300)
    assert generate(llm, replace(FREE, thinking_token_budget=300)).token_ids == free

    assert generate(llm, REPEATING).token_ids == [70] * BUDGET + [CLOSE] + [70] * (299 - BUDGET)
    stats = llm.engine.stats_logger.stats
    assert stats.accepted_draft_tokens or stats.overlapped_steps


def test_a_tag_binds_after_the_budget_and_both_outlive_a_killed_rank(llm):
    expected = generate(llm, TAGGED)
    assert re.fullmatch(r"\n*<a>[0-9]{30}</a>", expected.text.partition("</think>")[2])
    assert BUDGET <= expected.token_ids.index(CLOSE) <= BUDGET + 3  # A character is finished first.

    # The rank is killed from the thread that takes the tokens, so the request cannot have ended by then.
    job = llm.engine.prepare(PROMPT, TAGGED)
    (rank,) = ranks_of(newest_world()).values()
    output = job.choices[0].output
    job.choices[0].on_delta = lambda _: len(output.token_ids) == 3 and rank.kill()
    finished = SimpleQueue()
    llm.engine.submit([job], on_finish=finished.put)
    assert finished.get(timeout=PATIENCE).output.token_ids == expected.token_ids
