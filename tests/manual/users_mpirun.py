"""Each way in which a server under the user's mpirun ends: python -m tests.manual.users_mpirun

They race against mpirun's own clock, which is why CI does not run them.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import psutil

from tests.server.running import PATIENCE, serving, users_mpirun, wait_for
from tests.tiny import tiny_model
from tests.worlds.processes import is_gone

TOKENS = 3000  # They take several times as long as mpirun waits.


def terminate_mpirun(mpirun, ranks):
    mpirun.terminate()


def terminate_everything_as_systemd_does(mpirun, ranks):
    for process in (mpirun, *ranks):
        process.terminate()
    for process in (mpirun, *ranks):
        process.resume()


def kill_a_rank(mpirun, ranks):
    ranks[1].kill()


def kill_the_leader_during_the_drain(mpirun, ranks):
    mpirun.terminate()
    wait_for(lambda: mpirun.status() == psutil.STATUS_STOPPED)
    ranks[0].kill()


ENDINGS = {  # Each with whether the open request finishes.
    terminate_mpirun: True,
    terminate_everything_as_systemd_does: True,
    kill_a_rank: False,
    kill_the_leader_during_the_drain: False,
}


def check(model, log, ending, drains):
    shared_before = set(os.listdir("/dev/shm"))  # noqa: PTH208
    with serving(model, log, "--speculative none --drain_timeout 100", launcher=users_mpirun()) as server:
        server.logged("serving tiny")
        mpirun = psutil.Process(server.process.pid)
        ranks = server.ranks()
        request = server.send("/v1/completions", {"prompt": "x", "max_tokens": TOKENS, "ignore_eos": True})
        wait_for(lambda: server.metrics()["running"] == 1)
        began = time.monotonic()
        ending(mpirun, ranks)
        if drains:
            assert json.load(request.getresponse())["usage"]["completion_tokens"] == TOKENS
        status = server.process.wait(PATIENCE)
    print(f"{ending.__name__}: status {status} after {time.monotonic() - began:.1f} s", flush=True)
    wait_for(lambda: all(map(is_gone, ranks)))
    assert set(os.listdir("/dev/shm")) <= shared_before  # noqa: PTH208
    assert ("draining" in log.read_text()) if drains else status != 0
    assert ending is not kill_a_rank or "To outlive the loss of a rank" in log.read_text()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny = tiny_model(folder / "model", max_position_embeddings=2 * TOKENS)
        for case in ENDINGS.items():
            check(tiny, folder / "log", *case)
    print("It drained where it could, and left no process and nothing in /dev/shm.")
