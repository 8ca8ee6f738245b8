"""Starting, surviving faults under load, and stopping."""

import asyncio
import json
import os
import random
import socket
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest

from tests.server.running import MODEL, PATIENCE, serving, users_mpirun, wait_for
from tests.server.streams import open_streams
from tests.worlds.processes import exposed_listeners, is_gone
from tp_engine.entrypoints.cli.main import main

STREAMS = 256
TOKENS = 20
LONG_STREAM = 400
SMALL_POOL = "--max_tokens_in_paged_kvcache 4096"


def request(index):
    return {
        "prompt": [5, 6, 7, 8] * 3 + [3 + index % 32] * 3,  # Shared pages, and repeats to draft from.
        "max_tokens": TOKENS - index % 8,
        "temperature": index % 2,
        "seed": index % 32,
        "stop": "e",
        "extra_body": {"ignore_eos": True, "return_token_ids": True},
    }


async def storm(server, seed, on_first_chunk):
    """The text and finish reason of each stream that stays to its end. A third leave at random."""
    rng = random.Random(seed)
    first = [on_first_chunk]

    async def one(client, index, leaves_after):
        parts = []
        async with await client.completions.create(model=MODEL, stream=True, **request(index)) as stream:
            async for chunk in stream:
                if first:
                    first.pop()()
                if len(parts) == leaves_after:
                    return None
                parts.append(chunk.choices[0])
        return "".join(part.text for part in parts), parts[-1].finish_reason

    async with openai.AsyncOpenAI(**server.settings) as client:
        stays = [rng.randrange(TOKENS) if rng.random() < 1 / 3 else None for _ in range(STREAMS)]
        results = await asyncio.gather(*(one(client, index, stay) for index, stay in enumerate(stays)))
    return {index: result for index, result in enumerate(results) if result}


def health_until_exit(server):
    """Every status that /health gives from now on."""
    statuses = set()
    with suppress(ConnectionError):
        while True:
            statuses.add(server.fetch("/health")[1]["status"])
    return statuses


def test_streams_survive_faults_and_a_killed_rank_and_then_drain(server, model, tmp_path):
    plain = [server.complete(**request(index)).choices[0] for index in range(32)]
    hostfile = tmp_path / "hosts"
    os.mkfifo(hostfile)  # The server is starting until it has read this.
    flags = (
        f"--stats {tmp_path}/stats.json --hostfile {hostfile} {SMALL_POOL} --drain_timeout {PATIENCE} "
        "--speculative ngram --num_draft_tokens 3 "
        "--inject_fault kind=error,rank=1,rate=0.05 --inject_fault kind=nan,rank=0,rate=0.03"
    )
    with serving(model, tmp_path / "log", flags) as troubled:
        assert troubled.fetch("/health") == (503, {"status": "starting"})
        assert troubled.fetch("/v1/completions", {"prompt": "x"})[0] == 503
        hostfile.write_text("localhost slots=2\n")
        troubled.logged("serving tiny")
        for host, status in (("localhost:1", 200), ("[::1]", 200), ("localhost.example", 403)):
            assert troubled.fetch("/v1/models", None, {"Host": host})[0] == status

        streams = open_streams(troubled, LONG_STREAM)  # One on each API, under way when the rank is killed.
        beginnings = [next(stream) for stream in streams]
        for seed, on_first_chunk in enumerate([troubled.ranks()[1].kill, lambda: None]):
            results = asyncio.run(storm(troubled, seed, on_first_chunk))
            assert len(results) > STREAMS / 2
            assert results == {i: (plain[i % 32].text, plain[i % 32].finish_reason) for i in results}
            metrics = troubled.idle()
        texts = [first + "".join(stream) for first, stream in zip(beginnings, streams, strict=True)]
        assert texts == ["".join(stream) for stream in open_streams(server, LONG_STREAM)]
        assert metrics["ranks_lost_total"] == 1
        assert metrics["failed_steps_total"] > 0 and metrics["draft_tokens_total"] > 0

        front = psutil.Process(troubled.process.pid)
        processes = [front, *front.children(recursive=True)]
        follower = troubled.ranks()[1]
        follower.suspend()  # So that the drain lasts until it is resumed.
        last = troubled.send("/v1/completions", {"prompt": "drain", "max_tokens": 100, "ignore_eos": True})
        wait_for(lambda: troubled.metrics()["open_sequences"] == 1)
        for process in processes:  # As systemd does.
            process.terminate()
        troubled.logged("draining")
        assert troubled.fetch("/health") == (503, {"status": "draining"})
        assert troubled.fetch("/v1/completions", {"prompt": "x"})[0] == 503
        follower.resume()
        assert health_until_exit(troubled) <= {"draining"}
        assert json.load(last.getresponse())["usage"]["completion_tokens"] == 100
        assert troubled.process.wait(PATIENCE) == 0
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert (stats["pages_in_use"], stats["ranks_lost"]) == (0, 1)
    assert all(map(is_gone, processes))


def test_a_failed_engine_tells_its_clients_and_exits_with_status_1(model, tmp_path):
    with serving(model, tmp_path / "log", f"--tp_size 1 --on_rank_loss exit {SMALL_POOL}") as doomed:
        doomed.logged("serving tiny")
        (rank,) = doomed.ranks()
        rank.suspend()
        whole = doomed.send("/v1/completions", {"prompt": "x"})
        stream = doomed.complete("x", stream=True)
        wait_for(lambda: doomed.metrics()["open_sequences"] == 2)
        rank.kill()
        with pytest.raises(openai.APIError, match="on_rank_loss is exit"):
            list(stream)
        assert whole.getresponse().status == 500
        assert doomed.process.wait(PATIENCE) == 1


def test_under_the_users_mpirun_it_serves_drains_and_leaves_no_shared_memory(server, model, tmp_path):
    flags = f"{SMALL_POOL} --drain_timeout {PATIENCE}"
    with serving(model, tmp_path / "log", flags, launcher=users_mpirun()) as external:
        external.logged("serving tiny")
        leader, follower = ranks = external.ranks()
        assert external.complete("hello").choices == server.complete("hello").choices
        assert [exposed_listeners(rank) for rank in ranks] == [[], []]
        shared = [Path(it.path) for rank in ranks for it in rank.memory_maps() if "/dev/shm/" in it.path]
        assert shared and not any(path.exists() for path in shared)  # So a kill leaves none behind.

        follower.suspend()  # So that the drain lasts until it is resumed.
        last = external.send("/v1/completions", {"prompt": "drain", "max_tokens": 100, "ignore_eos": True})
        wait_for(lambda: external.metrics()["open_sequences"] == 1)
        leader.terminate()
        external.logged("draining")
        follower.resume()
        assert json.load(last.getresponse())["usage"]["completion_tokens"] == 100
        assert external.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "Give --api_key"),
        (["--api_key", ""], "is empty"),
        (["--api_key", "k", "--allow_no_api_key"], "Drop one"),
        (["--port", "70000"], "port must be"),
        ([], "Address already in use"),
    ],
)
def test_an_unsafe_or_unusable_address_is_refused_before_the_model_is_read(
    flags, message, capsys, monkeypatch
):
    monkeypatch.delenv("TP_ENGINE_API_KEY", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "./absent", "--port", str(taken.getsockname()[1]), *flags]) == 2
    assert message in capsys.readouterr().err
