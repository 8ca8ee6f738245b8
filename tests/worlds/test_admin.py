"""Pausing, sleeping and new weights, on real ranks with a spare and a keeper, against transformers."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.reference import assert_matches, edit_json, load_reference
from tests.tiny import tiny_model
from tests.worlds.jobs import SMALL, Outcome
from tests.worlds.processes import is_gone, ranks_of, wait_until
from tests.worlds.trainer import Trainer
from tp_engine import LLM, InputError, SamplingParams
from tp_engine.frontend.admin.receiver import nccl_id_in, unpacked

PROMPT = list(range(5, 35))
GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)
LONG = replace(GREEDY, max_tokens=200)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, tp_size=2, device="cpu", spare_world=True, **SMALL) as llm:
        yield llm


def complete(llm, params=GREEDY):
    return llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0]


def assert_runs(llm, model, params=GREEDY):
    assert_matches(model, Outcome([complete(llm, params)]), [(PROMPT, params)])


def start_stream(llm, params=LONG):
    """Return a job once it has a token."""
    job = llm.engine.prepare(PROMPT, params)
    llm.engine.submit([job])
    wait_until(lambda: job.choices[0].output.token_ids)
    return job


def finished(job):
    wait_until(lambda: not job.open_choices)
    return job.choices[0].output


def own_ranks(llm):
    """Those of the world that is serving or loading, and not the spare's."""
    worlds = list(llm.engine._supervisor.replicas[0].starter._worlds)
    with suppress(psutil.NoSuchProcess):
        return ranks_of(psutil.Process(worlds[0]._process.pid)) if worlds and worlds[0]._process else {}
    return {}


def test_a_pause_keeps_finishes_or_aborts_the_running_requests(llm):
    whole = complete(llm, LONG)
    job = start_stream(llm)
    llm.pause_generation(mode="keep")
    cancelled, later = (llm.engine.prepare(PROMPT, GREEDY) for _ in range(2))
    llm.engine.submit([cancelled, later])
    llm.engine.cancel([cancelled])
    assert finished(cancelled).finish_reason == "cancelled"
    assert llm.is_paused()
    assert later.choices[0].output.token_ids == []
    llm.resume_generation()
    assert (finished(job).token_ids, finished(job).logprobs) == (whole.token_ids, whole.logprobs)
    assert finished(later).token_ids == whole.token_ids[:6]

    job = start_stream(llm)
    llm.pause_generation(mode="wait")
    assert job.choices[0].output.finish_reason == "length"
    llm.resume_generation()
    assert complete(llm).cached_tokens == 0

    job = start_stream(llm, replace(LONG, n=64, temperature=1))
    llm.pause_generation()
    assert job.choices[-1].output.finish_reason == "abort"
    llm.resume_generation()
    with pytest.raises(InputError, match="mode"):
        llm.pause_generation(mode="later")


def test_an_update_from_disk_is_all_or_nothing_and_outlives_its_files(llm, tiny, tmp_path):
    new = tiny_model(tmp_path / "new", seed=1)
    other = shutil.copytree(new, tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=0.1)
    with pytest.raises(InputError, match="another architecture"):
        llm.update_weights_from_disk(other)
    torch.save(load_file(other / "model.safetensors"), other / "pytorch_model.bin")
    (other / "model.safetensors").unlink()
    with pytest.raises(InputError, match="only safetensors"):
        llm.update_weights_from_disk(other)

    # Only the ranks can find this fault, since they are the first to read the numbers.
    tensors = {name: it.bfloat16() for name, it in load_file(new / "model.safetensors").items()}
    tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    damaged = shutil.copytree(new, tmp_path / "damaged")
    save_file(tensors, damaged / "model.safetensors")
    job = start_stream(llm)
    with pytest.raises(InputError, match=r"was not made.*NaN"):
        llm.update_weights_from_disk(damaged, "damaged")
    assert job.choices[0].output.finish_reason == "length"
    assert llm.get_weight_version() == "default"
    assert_runs(llm, load_reference(tiny))

    ranks = own_ranks(llm).values()
    llm.sleep()
    assert all(map(is_gone, ranks))
    llm.update_weights_from_disk(new, "one")
    model = load_reference(new)
    shutil.rmtree(new)
    waiting = llm.engine.prepare(PROMPT, GREEDY)
    llm.engine.submit([waiting])
    llm.wake_up(["weights"])
    assert llm.is_sleeping()
    llm.wake_up(["kv_cache"])
    assert (llm.is_sleeping(), llm.get_weight_version()) == (False, "one")
    assert_matches(model, Outcome([finished(waiting)]), [(PROMPT, GREEDY)])


def test_a_trainers_update_survives_a_rank_that_is_killed_in_its_middle(llm, tmp_path, caplog):
    model = load_reference(tiny_model(tmp_path, seed=2))
    first, *rest = model.state_dict().items()
    before = complete(llm)
    trainer = Trainer(lambda name, body: getattr(llm, name)(body), chunk_bytes=10_000)
    llm.start_weight_update()
    trainer.send(dict(rest))
    assert complete(llm).logprobs == before.logprobs
    trainer.send(dict([first]))
    old = own_ranks(llm)[1]
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(llm.finish_weight_update, "two")
        wait_until(lambda: is_gone(old) and own_ranks(llm).get(1)).kill()
        update.result()
    assert "tried again" in caplog.text
    assert_runs(llm, model)
    own_ranks(llm)[1].kill()
    assert_runs(llm, model)

    llm.start_weight_update()
    trainer.send({"model.nothing.weight": torch.ones(4)})
    with pytest.raises(InputError, match=r"the update has left-over tensors: model\.nothing"):
        llm.finish_weight_update()
    llm.start_weight_update()
    with pytest.raises(InputError, match="NaN"):
        trainer.send({"model.norm.weight": model.model.norm.weight * torch.nan})
    with pytest.raises(InputError, match="No update is under way"):
        llm.finish_weight_update()
    assert llm.get_weight_version() == "two"


def test_a_packed_transfer_pads_each_tensor_but_not_the_end_of_a_chunk():
    stream = torch.arange(100, dtype=torch.uint8)
    chunks = [stream[:20], stream[32:64], stream[64:82]]

    def receive(size):
        assert size == len(chunks[0])
        return chunks.pop(0)

    tensors = [it.tolist() for it in unpacked([3, 4, 40, 2], 40, receive)]
    assert tensors == [[0, 1, 2], [16, 17, 18, 19], list(range(32, 72)), [80, 81]]


def test_the_nccl_id_is_found_without_unpickling():
    class NotToBeLoaded:
        def __reduce__(self):
            return pytest.fail, (bytes(range(128)),)

    assert nccl_id_in(pickle.dumps(NotToBeLoaded())) == bytes(range(128))
