"""Real ranks, with faults planted in every process: the engine answers rightly, or says why it cannot."""

import json
import logging
import subprocess
import sys

import pytest
import torch
import transformers

from tests.startup_check import planted
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, answer, mixed_requests
from tp_engine import LLM
from tp_engine.errors import EngineError, InputError

CHECKING = "checking the kernels on this machine"
REQUESTS = mixed_requests(6, new_tokens=8)
OPTIONS = SMALL | {"startup_check": True, "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), **FAMILIES["qwen3_next"])
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "tp_engine")
    return caplog


def run(model, **options):
    with LLM(model, **OPTIONS | options) as llm:
        return answer(llm, REQUESTS)


def assert_is_right(model, outcome):
    """Each logprob is that of transformers on the same 16-bit weights, and a greedy token its likeliest."""
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for (prompt, params), output in zip(REQUESTS, outcome.outputs, strict=True):
        tokens = torch.tensor(output.token_ids)
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
        assert output.cumulative_logprob == pytest.approx(float(expected.sum()), abs=0.05)
        if params.temperature == 0 and not params.frequency_penalty:
            assert output.token_ids == logits.argmax(1).tolist()


def test_a_sound_engine_is_checked_once_and_its_recovery_checks_nothing(model, empty_cache, log):
    first = run(model, tp_size=2, inject_fault=["kind=kill,rank=1,step=6"])
    assert log.text.count(CHECKING) == 1 and "start-up check:" not in log.text
    assert first.stats["ranks_lost"] == 1
    assert_is_right(model, first)
    damaged, *_ = sorted(empty_cache.iterdir(), key=lambda path: path.stat().st_size)  # Of the graphs.
    damaged.write_text("{")

    log.clear()
    assert run(model, tp_size=2).bits == first.bits
    assert CHECKING not in log.text and json.loads(damaged.read_text())


def test_after_every_kind_of_fault_the_engine_answers_rightly(model, empty_cache, tmp_path, monkeypatch, log):
    faults = (
        planted.norm_crashes,
        planted.integer_products_4_percent_off,
        planted.garbage_in_the_last_moe_rows,
        planted.router_hangs,
        planted.sampler_ignores_probabilities,
        planted.graph_replays_a_stale_input,
        planted.wrong_all_reduce,
    )
    with LLM(model, **OPTIONS | {"startup_check": False}) as llm:  # This compiles the kernels, too.
        sound = answer(llm, REQUESTS)
    planted.plant_on_import(monkeypatch, tmp_path / "site", *faults)
    faulty = run(model, tp_size=2, startup_check_timeout=15, inject_fault=["kind=error,rank=1,step=4"])

    warnings = "\n".join(record.message for record in log.records if record.levelno == logging.WARNING)
    for finding in (
        "over MPI, an all-reduce in float32 of 256 elements is wrong",
        "Numba RMSNorm is not used on this machine: RMSNorm of 100 with a residual, 1 tokens",
        "the process died (Segmentation fault)",
        "Numba integer tiles is not used on this machine: GEMM",
        "Numba routing is not used on this machine: routing among 7",
        "no result after 15 s",
        "Numba float32 tiles is not used on this machine: 4 of 7 experts",
        "Numba sampler is not used on this machine: top-k and top-p sampling",
        "plain torch runs GEMM, MLA, MoE, MoE routing, RMSNorm, embedding, sampling",
        "a replayed step of 1 tokens differs from the eager one",
    ):
        assert finding in warnings
    assert faulty.stats["failed_steps"] == 1
    assert [output.token_ids for output in faulty.outputs] == [output.token_ids for output in sound.outputs]
    assert_is_right(model, faulty)


def test_collectives_that_the_user_chose_and_that_are_wrong_stop_the_start(model, tmp_path, monkeypatch):
    planted.plant_on_import(monkeypatch, tmp_path / "site", planted.wrong_all_reduce)
    with pytest.raises(EngineError, match=r"does not start: over MPI, an all-reduce .* is wrong on rank 0"):
        LLM(model, tp_size=2, collectives="mpi")


def test_collectives_that_hang_are_tried_again_without_peer_access(model, tmp_path, monkeypatch, log):
    planted.plant_on_import(monkeypatch, tmp_path / "site", planted.peer_access_hangs)
    outcome = run(model, tp_size=2, startup_check=False, startup_check_timeout=3)
    assert "did not end in 3 s" in log.text and "NCCL_P2P_DISABLE=1" in log.text
    assert_is_right(model, outcome)


def test_doctor_reports_a_fault_and_its_selection_can_be_pinned(
    model, empty_cache, tmp_path, monkeypatch, log
):
    planted.plant_on_import(monkeypatch, tmp_path / "site", planted.integer_products_4_percent_off)
    selection = tmp_path / "selection.json"
    command = [
        "doctor",
        str(model),
        "--dtype",
        "bfloat16",
        "--pp_size",
        "2",
        "--save_selection",
        str(selection),
    ]
    done = subprocess.run(
        [sys.executable, "-m", "tp_engine.entrypoints.cli", *command], capture_output=True, text=True
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert "FAIL  start-up check: Numba integer tiles is not used on this machine: GEMM of" in done.stdout
    assert "GEMM: Numba float32 tiles" in done.stdout and "replayed steps equal eager ones" in done.stdout
    assert str(tmp_path) not in done.stdout

    assert_is_right(model, run(model, startup_check=False, kernel_selection=selection))
    selection.write_text('{"rejected": {"Numba integer tile": ""}}')
    with pytest.raises(
        InputError, match=r"names 'Numba integer tile', which is not one of: .*Numba integer tiles"
    ):
        run(model, kernel_selection=selection)


def test_a_model_whose_every_output_is_nan_does_not_start(tmp_path):
    folder = tiny_model(tmp_path, tokenizer=False)
    broken = transformers.AutoModelForCausalLM.from_pretrained(folder)
    broken.model.norm.weight.data[3] = torch.nan
    broken.save_pretrained(folder)
    with pytest.raises(EngineError, match="not finite for any token that was tried"):
        LLM(folder)
