"""Ranks that are killed or stopped under an engine that started them."""

import os
import resource
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import psutil
import pytest

from tests.worlds.jobs import SMALL, answer, mixed_requests
from tests.worlds.processes import PATIENCE, exposed_listeners, is_gone, newest_world, ranks_of, wait_until
from tp_engine import LLM, EngineError, SamplingParams
from tp_engine.frontend.supervisor import growth
from tp_engine.frontend.supervisor.hang_detector import HangDetector
from tp_engine.launch import private_network

OPTIONS = SMALL | {"device": "cpu", "speculative": "none"}
REQUESTS = mixed_requests(4, 120)
POISON = 295


class HangClock:
    """Lets time pass for the hang detector only when a test says so, and only as fast as ranks answer.

    So a busy machine can neither be taken for a hang, nor change who is blamed for one.
    """

    def __init__(self, monkeypatch):
        self.live_ranks = None  # Set it to start the clock. A verdict stops it.
        heard = set()
        heard_heartbeat = HangDetector.heard_heartbeat
        tick = HangDetector.tick

        def note_heartbeat(detector, heartbeat):
            heard.add(heartbeat.rank)
            heard_heartbeat(detector, heartbeat)

        def tick_if_all_answered(detector, *arguments):
            if self.live_ranks is None or not self.live_ranks <= heard:
                return None
            heard.clear()
            if loss := tick(detector, *arguments):
                self.live_ranks = None
            return loss

        monkeypatch.setattr(HangDetector, "heard_heartbeat", note_heartbeat)
        monkeypatch.setattr(HangDetector, "tick", tick_if_all_answered)


def stream_all(llm, meanwhile=lambda: None):
    """REQUESTS' outputs, checked against what was streamed."""
    jobs = [llm.engine.prepare(*request) for request in REQUESTS]
    deltas = [[] for _ in jobs]
    for job, own in zip(jobs, deltas, strict=True):
        job.choices[0].on_delta = own.append
    finished = SimpleQueue()
    llm.engine.submit(jobs, on_finish=finished.put)
    meanwhile()
    for _ in jobs:
        finished.get(timeout=PATIENCE)
    outputs = [job.choices[0].output for job in jobs]
    for output, own in zip(outputs, deltas, strict=True):
        assert [token for delta in own for token in delta.token_ids] == output.token_ids
    return outputs


def bits(outputs):
    return [(o.token_ids, o.logprobs, o.prompt_logprobs, o.text, o.finish_reason) for o in outputs]


def tokens(outputs):
    return [output.token_ids for output in outputs]


@pytest.fixture(scope="module")
def clean(tiny):
    with LLM(tiny, tp_size=2, **OPTIONS) as llm:
        return answer(llm, REQUESTS).outputs


def test_streams_outlive_a_stopped_rank_a_killed_follower_a_killed_leader_and_their_folder(
    tiny, clean, monkeypatch, tmp_path
):
    folder = tmp_path / "started here"
    folder.mkdir()
    (folder / "hosts").write_text("localhost slots=2\n")
    monkeypatch.chdir(folder)
    clock = HangClock(monkeypatch)
    kills = ["kind=kill,rank=1,step=20", "kind=kill,rank=0,step=50"]
    with LLM(tiny, tp_size=2, hostfile="hosts", heartbeat_timeout=2, inject_fault=kills, **OPTIONS) as llm:
        shutil.rmtree(folder)
        ranks_of(newest_world())[1].suspend()
        clock.live_ranks = {0}
        outputs = stream_all(llm)
        assert llm.engine.state == "ready"
    assert bits(outputs) == bits(clean)
    stats = llm.stats()
    losses = [(record["kind"], record["ranks"]) for record in stats["failures"]]
    assert losses == [("hang", [1]), ("lost", [1]), ("lost", [0])]
    assert (stats["ranks_lost"], stats["tp_size"], stats["pages_in_use"]) == (3, 2, 0)


def test_shrinking_reshards_and_carries_on_and_then_grows_back(tiny, clean, monkeypatch):
    monkeypatch.setattr(growth, "FIRST_PAUSE", 0)
    monkeypatch.setattr(growth, "POLL_SECONDS", 0.02)
    needs_to_grow = growth._needs_to_grow
    monkeypatch.setattr(growth, "_needs_to_grow", lambda _: False)
    kill = "kind=kill,rank=1,step=20"
    with LLM(tiny, tp_size=2, on_rank_loss="shrink", inject_fault=kill, **OPTIONS) as llm:
        outputs = stream_all(llm)
        assert (llm.engine.state, llm.stats()["tp_size"]) == ("degraded", 1)
        shrunken = newest_world()
        monkeypatch.setattr(growth, "_needs_to_grow", needs_to_grow)
        wait_until(lambda: llm.engine.state == "ready" and is_gone(shrunken))
        assert bits(stream_all(llm)) == bits(clean)
        assert (llm.stats()["tp_size"], llm.stats()["ranks_lost"]) == (2, 1)
    assert tokens(outputs) == tokens(clean)


def test_a_request_that_kills_its_world_fails_alone_and_the_next_time_at_once(tiny, clean, caplog):
    poison = ([POISON], SamplingParams(max_tokens=4))
    with LLM(tiny, inject_fault=f"kind=kill,rank=0,token={POISON}", stats="/dev/full", **OPTIONS) as llm:
        poisoned, healthy = answer(llm, [poison, REQUESTS[0]]).outputs
        ranks_lost = llm.stats()["ranks_lost"]
        (again,) = answer(llm, [poison]).outputs
    assert "ends every world that runs it: rank 0 died on signal 9" in poisoned.error
    assert (again.error, llm.stats()["ranks_lost"]) == (poisoned.error, ranks_lost)
    assert healthy.token_ids == clean[0].token_ids
    # Statistics that do not fit on their disk go to the log, and cost the caller nothing.
    assert "No space left on device" in caplog.text and f'"ranks_lost": {ranks_lost}' in caplog.text


@contextmanager
def no_descriptor_left():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(int(path.name) for path in Path("/proc/self/fd").iterdir())
    with ExitStack() as undo:
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 1, limits[1]))
        undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        with suppress(OSError):
            while True:
                undo.callback(os.close, os.dup(0))
        yield


def test_a_new_world_needs_no_free_descriptor_and_not_the_same_environment_or_inode(
    tiny, clean, monkeypatch, tmp_path
):
    model = Path(shutil.copytree(tiny, tmp_path / "model"))
    with LLM(model, inject_fault="kind=kill,rank=0,step=20", **OPTIONS) as llm:
        Path(shutil.copy(tiny / "model.safetensors", tmp_path)).replace(model / "model.safetensors")
        monkeypatch.setenv("PYTHONHOME", "/nowhere")
        with no_descriptor_left():
            outputs = stream_all(llm)
    assert tokens(outputs) == tokens(clean)
    assert llm.stats()["ranks_lost"] == 1


@pytest.mark.parametrize("changed", ["model", "draft"])
def test_weights_that_are_rewritten_in_place_reach_no_request(tiny, clean, tmp_path, changed):
    model, draft = (Path(shutil.copytree(tiny, tmp_path / name)) for name in ("model", "draft"))
    path = tmp_path / changed / "model.safetensors"
    # A write to a page that is dirty already changes none of the file's times.
    weights = np.memmap(path, np.float32, offset=path.stat().st_size - 2**17)
    weights *= 1
    with LLM(model, **OPTIONS | {"speculative": "draft", "draft_model": draft}) as llm:
        (rank,) = ranks_of(newest_world()).values()
        assert not [mapping.path for mapping in rank.memory_maps() if str(tmp_path) in mapping.path]
        weights *= -1
        assert tokens(stream_all(llm)) == tokens(clean)
        rank.suspend()
        outputs = stream_all(llm, meanwhile=rank.kill)
    assert llm.engine.state == "failed"
    for output in outputs:
        assert f"{path} has changed since this job loaded it" in output.error
        assert not output.token_ids


def test_a_hang_names_the_rank_that_lags_and_exit_does_not_restart(tiny, monkeypatch):
    clock = HangClock(monkeypatch)

    def start_clock_at_the_hang():
        wait_until(lambda: llm.engine.stats_logger.stats.steps == 3)
        clock.live_ranks = {0, 1}

    hang = "kind=hang,rank=1,layer=1,step=3"
    with LLM(tiny, tp_size=2, heartbeat_timeout=2, on_rank_loss="exit", inject_fault=hang, **OPTIONS) as llm:
        outputs = stream_all(llm, meanwhile=start_clock_at_the_hang)
        assert llm.engine.state == "failed"
    assert isinstance(llm.engine.error, EngineError)
    assert all("done no work for 4 s: rank 1 lags" in output.error for output in outputs)


def test_idle_ranks_sleep_listen_to_no_network_leave_no_files_and_never_outlive_their_world(tiny, caplog):
    with LLM(tiny, tp_size=2, collectives="torch", on_rank_loss="exit", **OPTIONS) as llm:
        answer(llm, REQUESTS[:1])
        mpirun = newest_world()
        ranks = ranks_of(mpirun).values()
        for rank in ranks:  # One that waits inside MPI is always running.
            wait_until(lambda rank=rank: rank.status() == psutil.STATUS_SLEEPING)
            assert not exposed_listeners(rank)
        if subprocess.run(private_network.PREFIX).returncode == 0:
            assert not exposed_listeners(mpirun)
        else:
            assert "mpirun listens on every interface" in caplog.text
        segments = [Path(m.path) for rank in ranks for m in rank.memory_maps() if "sm_segment" in m.path]
        assert segments and not any(path.exists() for path in segments)  # So a kill leaves none behind.

        for rank in ranks:
            rank.suspend()
        mpirun.kill()
        wait_until(lambda: llm.engine.state == "failed")
    assert len(ranks) == 2 and all(map(is_gone, ranks))
