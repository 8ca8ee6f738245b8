"""The admin routes of a real server with two API processes."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from tests.checkpoints.reference import load_reference
from tests.server.running import serving
from tests.tiny import tiny_model
from tests.worlds.processes import wait_until
from tests.worlds.trainer import Trainer

PROMPT = list(range(5, 25))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("admin"))


@pytest.fixture(scope="module")
def server(folder):
    flags = "--enable_admin_routes --api_key secret --api_server_count 2 --tp_size 1"
    with serving(folder, folder / "log", flags, key="secret") as server:
        wait_until(lambda: server.fetch("/health")[0] == 200)
        yield server


def post(server, route, body=None):
    status, reply = server.fetch(f"/{route}", body or {})
    assert status == 200, reply
    return reply


def test_the_routes_need_the_key_refuse_browsers_and_name_bad_input(server):
    assert server.fetch("/pause", {}, {"Authorization": "Bearer wrong"})[0] == 401
    assert server.fetch("/pause", {}, {"Origin": "https://example.com"})[0] == 403
    assert server.fetch("/is_paused") == (200, {"is_paused": False})
    group = {"master_address": "127.0.0.1", "master_port": server.port, "rank_offset": 1, "world_size": 3}
    for route, body, cause in [
        ("/sleep?level=x", {}, "level"),
        ("/wake_up?tags=all", {}, "tags"),
        ("/update_weights_from_disk", {"model_path": 1}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "no\0where"}, "not a folder"),
        ("/init_weight_transfer_engine", {"init_info": group}, "world_size 2"),
        ("/start_weight_update", {}, "No trainer"),
    ]:
        status, reply = server.fetch(route, body)
        assert (status, cause in reply["error"]["message"]) == (400, True), reply


def test_an_adapter_is_a_model_from_its_load_to_its_unload(server, folder, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False, r=2, target_modules=["q_proj", "lm_head"])
    model = peft.get_peft_model(load_reference(folder), config)
    model.save_pretrained(tmp_path)
    adapter = {"lora_name": "sql", "lora_path": str(tmp_path)}
    post(server, "v1/load_lora_adapter", adapter)
    assert server.fetch("/v1/load_lora_adapter", adapter)[0] == 400
    assert server.fetch("/v1/load_lora_adapter", adapter | {"lora_name": "tiny"})[0] == 400
    assert [it.id for it in server.client.models.list()] == ["tiny", "sql"]
    body = {"model": "sql", "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    (logprob,) = post(server, "v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
    expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max().item()
    assert logprob == pytest.approx(expected, abs=1e-3)
    post(server, "v1/unload_lora_adapter", {"lora_name": "sql"})
    assert server.fetch("/v1/completions", body)[0] == 404
    assert server.fetch("/v1/unload_lora_adapter", {"lora_name": "sql"})[0] == 404


def test_a_request_waits_for_an_update_of_one_tensor(server, folder):
    model = load_reference(folder)
    model.model.norm.weight.data *= 0.5
    server.complete(PROMPT)
    trainer = Trainer(lambda route, body: post(server, route, body))
    post(server, "pause?mode=keep")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.complete, PROMPT, max_tokens=1, logprobs=0)
        post(server, "start_weight_update")
        trainer.send({"model.norm.weight": model.model.norm.weight})
        post(server, "finish_weight_update", {"weight_version": "7"})
        assert not waiting.done()
        post(server, "resume")
        (logprob,) = waiting.result().choices[0].logprobs.token_logprobs
    expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max().item()
    assert logprob == pytest.approx(expected, abs=1e-3)
    assert server.fetch("/weight_info") == (200, {"weight_version": "7"})
