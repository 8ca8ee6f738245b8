"""Profiles of real ranks, from Python and the server. test_commands.py has one from the command line."""

import json
from collections import Counter
from unittest import mock

import pytest
import torch
from starlette.testclient import TestClient

from tests.worlds.jobs import SMALL
from tests.worlds.processes import newest_world, ranks_of
from tp_engine import LLM, SamplingParams
from tp_engine.config.compat.vllm_names import own_options
from tp_engine.entrypoints.server.access import Access
from tp_engine.entrypoints.server.app import Service
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import EngineError, InputError
from tp_engine.model_executor.ranges import Ranges

PROMPT = [5, 6, 7]
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=1)
MAX_STEPS = 4
FAILING_TOKEN = 299


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles") / "traces"


@pytest.fixture(scope="module")
def llm(tiny, folder):
    """Two stages, which take the profiler's commands in different ways."""
    profiling = {"profiler_dir": str(folder), "profiler_delay_steps": 1, "profiler_max_steps": MAX_STEPS}
    faults = [f"kind=error,rank=1,layer=1,token={FAILING_TOKEN}"]
    options = SMALL | {"device": "cpu", "speculative": "none", "enable_nvtx": True, "inject_fault": faults}
    with LLM(tiny, pp_size=2, **options, **profiling) as llm:
        yield llm


def answer(llm, prompt=PROMPT):
    return llm.generate([prompt], GREEDY, use_tqdm=False)[0].outputs[0]


def ranges_in(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "user_annotation"]


def is_within(inner, outer):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 0.01


def test_each_rank_writes_its_steps_layers_blocks_and_operations_and_the_answer_stays(llm):
    before = answer(llm)
    llm.start_profile("run-1")
    during = answer(llm)
    traces = llm.stop_profile()
    assert during.logprobs == before.logprobs == answer(llm).logprobs

    assert len(traces) == 2
    for rank, trace in enumerate(traces):
        assert trace.name.startswith("run-1-") and trace.name.endswith(f"-rank{rank}.pt.trace.json")
        ranges = ranges_in(trace)
        counts = Counter(
            "step" if it["name"].endswith(": 1 tokens, 1 sequences") else it["name"] for it in ranges
        )
        for name in ("step", "forward", f"layer {rank}", "attention", "mlp", "gated_linear"):
            assert counts[name] == MAX_STEPS, counts
        first = {it["name"]: it for it in sorted(ranges, key=lambda it: -it["ts"])}
        assert is_within(first["gated_linear"], first["mlp"]) and is_within(
            first["mlp"], first[f"layer {rank}"]
        )


def test_a_profile_outlasts_failed_steps(llm):
    llm.start_profile()
    assert answer(llm, [FAILING_TOKEN]).error
    answer(llm)
    assert all(map(ranges_in, llm.stop_profile()))


def test_misuse_is_refused_in_words(llm):
    with pytest.raises(InputError, match="No profile has been started"):
        llm.stop_profile()
    with pytest.raises(InputError, match="profile_prefix"):
        llm.start_profile("../elsewhere")
    llm.start_profile()
    with pytest.raises(InputError, match="started already"):
        llm.start_profile()
    with pytest.raises(EngineError, match="fewer steps than profiler_delay_steps"):
        llm.stop_profile()


def test_a_folder_that_cannot_be_written_costs_only_the_profile(llm, folder):
    folder.mkdir(exist_ok=True)
    moved = folder.rename(folder.with_name("moved"))
    folder.touch()
    llm.start_profile()
    assert len(answer(llm).token_ids) == GREEDY.max_tokens
    with pytest.raises(EngineError, match="on rank 0, FileExistsError"):
        llm.stop_profile()
    folder.unlink()
    moved.rename(folder)


def client_of(llm, **keywords):
    service = Service(ServerSettings(served_model_name=["tiny"]), Access(["key"], False), **keywords)
    service.llm = llm
    return TestClient(service.app(), headers={"authorization": "Bearer key"})


def test_the_routes_need_a_key_and_no_web_page_and_exist_only_if_asked_for(llm, folder):
    assert client_of(llm).post("/start_profile").status_code == 404
    client = client_of(llm, may_profile=True)
    assert client.post("/start_profile", headers={"authorization": "Bearer other"}).status_code == 401
    assert client.post("/start_profile", headers={"origin": "https://page.example"}).status_code == 403
    assert client.post("/stop_profile").status_code == 400

    assert client.post("/start_profile").status_code == 200
    answer(llm)
    names = client.post("/stop_profile").json()["traces"]
    assert len(names) == 2 and all(ranges_in(folder / name) for name in names)


def test_a_killed_rank_loses_the_profile_but_not_the_request(llm):
    """It comes last, since it replaces the world."""
    llm.start_profile()
    ranks_of(newest_world())[1].kill()
    assert len(answer(llm).token_ids) == GREEDY.max_tokens
    with pytest.raises(EngineError, match="ranks that held it"):
        llm.stop_profile()


def test_vllms_profiler_config_sets_our_options():
    config = {"profiler": "torch", "torch_profiler_dir": "traces", "max_iterations": 5}
    assert own_options({"profiler_config": config}) == {"profiler_dir": "traces", "profiler_max_steps": 5}


def test_ranges_reach_nvtx_in_order_and_are_closed_after_a_failure():
    ranges = Ranges(enqueue=lambda call: call())
    ranges.markers.append(torch.cuda.nvtx.range)
    with (
        mock.patch.object(torch.cuda.nvtx, "_nvtx") as nvtx,
        pytest.raises(ZeroDivisionError),
        ranges.on_host("step"),
        ranges.among_kernels("layer 0"),
    ):
        raise ZeroDivisionError
    push, pop = mock.call.rangePushA, mock.call.rangePop
    assert nvtx.mock_calls == [push("step"), push("layer 0"), pop(), pop()]


def test_with_no_tool_listening_nothing_is_queued_among_the_kernels():
    enqueue = mock.Mock()
    with Ranges(enqueue).among_kernels("layer 0"):
        pass
    enqueue.assert_not_called()
