"""A server's weights and KV cache outlive its ranks, and nothing outlives its front."""

from pathlib import Path

import psutil

from tests.server.running import serving
from tests.tiny import tiny_model
from tests.worlds.processes import is_gone, keeper_of, shared_files, wait_until
from tp_engine.benchmarks.own_server import worlds_of

PROMPT = list(range(10, 40))
FLAGS = "--spare_world --speculative none --overlap_steps --max_tokens_in_paged_kvcache 512"


def held_files(keeper, name):
    """The keeper's descriptors of such memfds. Only their own user can open these paths."""
    paths = Path(f"/proc/{keeper.pid}/fd").iterdir()
    return [path for path in paths if f"tp-engine {name}" in str(path.readlink())]


def stream(server, after_first_token=lambda: None):
    tokens = []
    for chunk in server.complete(PROMPT, max_tokens=200, temperature=1, seed=0, stream=True):
        if not tokens:
            after_first_token()
        tokens += chunk.choices[0].token_ids
    return tokens


def test_memory_outlives_ranks_and_keepers_but_not_the_front(tmp_path):
    model = tiny_model(tmp_path / "model")
    with serving(model, tmp_path / "log", FLAGS) as server:
        server.logged("a spare world is ready")
        front = psutil.Process(server.process.pid)
        first, spare = worlds_of(front)
        for rank in (0, 1):
            assert shared_files(first[rank], "weights") == shared_files(spare[rank], "weights") != set()
            assert shared_files(first[rank], "cache") and not shared_files(spare[rank], "cache")
        clean = stream(server)
        turn = server.complete(PROMPT[::-1], max_tokens=11).choices[0].token_ids

        # With neither the files nor the first keeper, the spare goes on from where the streams were.
        for file in model.glob("*.safetensors"):
            file.unlink()
        keeper_of(front).kill()
        server.logged("the keeper has died")
        wait_until(lambda: len(held_files(wait_until(lambda: keeper_of(front)), "cache")) == 2)
        assert stream(server, first[1].kill) == clean
        server.logged("has taken over the weights and the KV cache")
        next_turn = server.complete([*PROMPT[::-1], *turn, 5])
        assert next_turn.usage.prompt_tokens_details.cached_tokens == 40

        # Every value of the cache becomes NaN, and the leader is killed.
        wait_until(lambda: server.metrics()["spare_worlds"])
        for path in held_files(keeper_of(front), "cache"):
            with path.open("r+b") as file:
                file.write(b"\xff" * path.stat().st_size)
        spare[0].kill()
        wait_until(lambda: server.metrics()["ranks_lost_total"] == 2)
        assert stream(server) == clean
        server.logged("action: drop the kept cache")

        keeper = keeper_of(front)
        folder = Path(keeper.cmdline()[-3])
        family = front.children(recursive=True)
        keeper.suspend()
        front.kill()
        wait_until(lambda: all(map(is_gone, family)))
        assert not folder.exists()
