"""At one tp_size the CPU gives the same bits whatever the batch, the chunks, the pages or the threads."""

import pytest

from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import answer, mixed_requests, run_jobs
from tp_engine import LLM
from tp_engine.kernels.runtime.cpu.workspace import SPAN

ALONE = {"max_batch_size": 1, "enable_kv_cache_reuse": False, "speculative": "none"}
CROWDED = {"max_num_tokens": 61, "tokens_per_block": 8}


def with_long_prefix(requests):
    """Longer than one span of attention, and shared by two groups."""
    return [
        ([7 + index % 2, *(3 + i % 277 for i in range(SPAN + 44)), *prompt], params)
        for index, (prompt, params) in enumerate(requests)
    ]


def test_a_real_model_on_two_threads(monkeypatch):
    requests, outcomes = with_long_prefix(mixed_requests(3, 6)) + mixed_requests(8, 10), []
    for threads, options in ((1, ALONE), (2, CROWDED)):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", **options) as llm:
            outcomes.append(answer(llm, requests))
    assert outcomes[0].bits == outcomes[1].bits
    assert outcomes[1].stats["cached_tokens"] > SPAN


CASES = {
    "gemma2": {},
    "qwen3": {"quantization": "int4", "kv_cache_dtype": "fp8"},
    "llama": {"dtype": "float16"},
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    requests, jobs = with_long_prefix(mixed_requests(12, 20)), {}
    for family, options in CASES.items():
        model = tiny_model(
            tmp_path_factory.mktemp(family), **FAMILIES[family] | {"max_position_embeddings": 2 * SPAN}
        )
        for name, limits in (("alone", ALONE), ("crowded", CROWDED)):
            jobs[family, name] = model, {"device": "cpu"} | options | limits, requests
    return run_jobs(1, jobs)


@pytest.mark.parametrize("family", CASES)
def test_windows_soft_caps_and_other_formats(world, family):
    assert len(world[family, "alone"].outputs) == 12
    assert world[family, "alone"].bits == world[family, "crowded"].bits
