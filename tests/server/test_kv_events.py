"""A subscriber that applies the KV events knows what the engine's prefix cache holds."""

from random import Random

import msgspec
import psutil
import pytest
import zmq

from tests.server.running import serving
from tests.worlds.processes import wait_until
from tp_engine.benchmarks.own_server import worlds_of
from tp_engine.config import EngineOptions
from tp_engine.errors import InputError

PAGE = 4


class Subscriber:
    """Knows each cached page by all the tokens up to its end, as a router does."""

    def __init__(self, context, folder):
        self.replays = context.socket(zmq.DEALER)
        self.replays.setsockopt(zmq.RCVTIMEO, 100_000)
        self.replays.connect(f"ipc://{folder}/replay")
        self.live = context.socket(zmq.SUB)
        self.live.subscribe(b"kv")
        self.live.connect(f"ipc://{folder}/events")
        self.batches = []
        self.prefixes = {None: ()}
        self.mediums = {}
        self.seen = set()

    def catch_up(self):
        self.replays.send_multipart([b"", len(self.batches).to_bytes(8)])
        while (frames := self.replays.recv_multipart())[-1]:
            assert int.from_bytes(frames[-2]) == len(self.batches)
            self.batches.append(frames[-1])
            for event in msgspec.msgpack.decode(frames[-1])[1]:
                self.apply(event)

    def apply(self, event):
        self.seen.add((event["type"], event.get("medium")))
        if event["type"] == "AllBlocksCleared":
            self.mediums.clear()
        parent = event.get("parent_block_hash")
        for index, block in enumerate(event.get("block_hashes", ())):
            if event["type"] == "BlockRemoved":
                assert self.mediums.pop(block) == event["medium"]
                continue
            assert block not in self.mediums and event["block_size"] == PAGE
            self.mediums[block] = event["medium"]
            self.prefixes[block] = (*self.prefixes[parent], *event["token_ids"][index * PAGE :][:PAGE])
            parent = block

    def expected_hit(self, prompt):
        self.catch_up()
        cached = {self.prefixes[block] for block in self.mediums}
        hit = 0
        while hit + PAGE < len(prompt) and tuple(prompt[: hit + PAGE]) in cached:
            hit += PAGE
        return hit


def test_a_subscriber_predicts_every_hit_through_eviction_a_kill_and_a_reset(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv")
    config = {
        "enable_kv_cache_events": True,
        "endpoint": f"ipc://{folder}/events",
        "replay_endpoint": f"ipc://{folder}/replay",
        "topic": "kv",
    }
    flags = (
        "--spare_world --max_seq_len 64 --max_tokens_in_paged_kvcache 128 --kv_host_cache_bytes 40KB "
        f"--api_key key --enable_admin_routes --kv_events_config {msgspec.json.encode(config).decode()}"
    )
    random = Random(0)
    texts = [[random.randrange(5, 200) for _ in range(48)] for _ in range(12)]
    hits = []
    with zmq.Context() as context, serving(model, folder / "log", flags, key="key") as server:
        context.setsockopt(zmq.LINGER, 0)
        subscriber = Subscriber(context, folder)
        server.logged("serving tiny")
        for turn in range(90):
            if turn == 40:
                wait_until(lambda: server.metrics()["spare_worlds"])
                worlds_of(psutil.Process(server.process.pid))[0][0].kill()
                server.complete([3], max_tokens=1)
            if turn == 70:
                assert server.fetch("/reset_prefix_cache", {})[0] == 200
            prompt = random.choice(texts)[: random.randrange(20, 49)]
            hits.append(subscriber.expected_hit(prompt))
            usage = server.complete(prompt, max_tokens=6).usage
            assert usage.prompt_tokens_details.cached_tokens == hits[-1], turn
        subscriber.catch_up()
        topic, sequence, batch = subscriber.live.recv_multipart(zmq.NOBLOCK)
        assert (topic, batch) == (b"kv", subscriber.batches[int.from_bytes(sequence)])
        context.destroy()
    assert any(hits[40:44]) and not hits[70]
    assert len(subscriber.seen) == 5


@pytest.mark.parametrize("config", [{"endpoint": "5557"}, {"publisher": "kafka"}, {"topics": ""}, {"hwm": 0}])
def test_bad_settings_are_named(config):
    with pytest.raises(InputError, match=next(iter(config))):
        EngineOptions(model="any", kv_events_config=config)
