"""Pausing, sleeping and new weights, on real ranks with a spare and a keeper, against transformers."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import peft
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints.reference import assert_matches, edit_json, load_reference
from tests.tiny import tiny_model
from tests.worlds.jobs import SMALL, Outcome
from tests.worlds.processes import is_gone, ranks_of, wait_until
from tests.worlds.trainer import Trainer
from tp_engine import LLM, InputError, LoRARequest, SamplingParams
from tp_engine.frontend.admin.receiver import nccl_id_in, unpacked

PROMPT = list(range(5, 35))
GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)
LONG = replace(GREEDY, max_tokens=200)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(
        tiny, tp_size=2, device="cpu", spare_world=True, logprobs_mode="processed_logprobs", **SMALL
    ) as llm:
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


def test_processed_logprobs_are_those_of_the_distribution_that_is_sampled(llm, tiny):
    settings = {"temperature": 0.7, "top_k": 8, "top_p": 0.8, "repetition_penalty": 1.3}
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=10, prompt_logprobs=0, seed=1, **settings)
    output = complete(llm, params)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(8),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    tokens = torch.tensor([PROMPT + output.token_ids])
    logits = load_reference(tiny)(tokens).logits.detach()
    assert output.prompt_logprobs[1].value == pytest.approx(
        logits[0, 0].log_softmax(0)[PROMPT[1]].item(), abs=1e-3
    )
    for at, logprob in enumerate(output.logprobs, len(PROMPT)):
        expected = processors(tokens[:, :at], logits[:, at - 1])[0].log_softmax(0)
        assert logprob.value == pytest.approx(expected[tokens[0, at]].item(), abs=1e-3)
        possible = {id: value for id, value in logprob.top if value > -1e30}
        assert possible == pytest.approx(
            {id: it for id, it in enumerate(expected.tolist()) if it > -1e30}, abs=1e-3
        )


def save_adapter(tiny, folder, seed, **settings):
    torch.manual_seed(seed)
    model = peft.get_peft_model(load_reference(tiny), peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    return model


def test_a_hundred_adapters_come_and_go_under_traffic(llm, tiny, tmp_path):
    shapes = [{"r": 8, "target_modules": "all-linear"}, {"r": 3, "target_modules": ["v_proj", "down_proj"]}]
    models = [save_adapter(tiny, tmp_path / str(seed), seed, **shapes[seed % 2]) for seed in range(3)]
    alone = complete(llm, LONG)
    streams = [start_stream(llm)]
    for turn in range(100):
        llm.add_lora(LoRARequest("a", lora_path=str(tmp_path / str(turn % 3))))
        assert_runs(llm, models[turn % 3], replace(GREEDY, lora="a", max_tokens=2))
        assert llm.remove_lora("a")
        if not streams[-1].open_choices:
            streams.append(start_stream(llm))
        if turn == 10:
            memory = {rank: rank.memory_info().rss for rank in own_ranks(llm).values()}
    for stream in map(finished, streams):
        assert (stream.token_ids, stream.logprobs) == (alone.token_ids, alone.logprobs)
    assert all(rank.memory_info().rss < before + 2**23 for rank, before in memory.items())
    assert len(list(llm.engine.admin._files._root.iterdir())) <= 2

    # An open request keeps its slot, and a rank that is replaced needs none of the user's files.
    llm.add_lora(LoRARequest("a", lora_path=str(tmp_path / "1")))
    llm.pause_generation()
    params = replace(GREEDY, lora="a")
    open_job, late_job = (llm.engine.prepare(PROMPT, params) for _ in range(2))
    llm.engine.submit([open_job])
    llm.remove_lora("a")
    llm.add_lora(LoRARequest("b", lora_path=str(tmp_path / "2")))
    llm.engine.submit([late_job])
    assert "unloaded" in finished(late_job).error
    shutil.rmtree(tmp_path)
    own_ranks(llm)[1].kill()
    llm.resume_generation()
    assert_matches(models[1], Outcome([finished(open_job)]), [(PROMPT, params)])
    assert_runs(llm, models[2], replace(GREEDY, lora="b"))
    assert llm.list_loras() == {"b"}
    with pytest.raises(InputError, match="no adapter named 'a'"):
        complete(llm, params)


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
