"""Trains a model with GRPO through TRL's vLLM client, and compares the server's logprobs with the trainer's.

It needs the `trl` package. The client runs unchanged, but the three functions that it takes from vLLM are
replaced with ones that use Gloo, so that no GPU is needed. A rank is killed in the middle of the second
update.
"""

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

from tests.server.running import serving
from tests.worlds.processes import wait_until
from tests.worlds.trainer import open_group, reserve_port

PROMPTS = ["The capital of France is", "Once upon a time"]
GROUP = 4
TEMPERATURE = 0.8
TOLERANCE = 1e-3


def import_client(listener):
    def trainer_init(info):
        return SimpleNamespace(group=SimpleNamespace(store=None), gloo=open_group(listener))

    def broadcast_packed(iterator, group, src, post_iter_func):
        packed = torch.cat([post_iter_func(item).flatten().view(torch.uint8) for item in iterator])
        for chunk in packed.split(2**30):
            group.gloo.broadcast(chunk, src).wait()

    importlib.import_module("trl.import_utils").is_vllm_available = lambda **_: True
    stand_ins = {
        "vllm.utils.network_utils": SimpleNamespace(get_ip=lambda: "127.0.0.1"),
        "vllm.distributed.weight_transfer.nccl_common": SimpleNamespace(trainer_init=trainer_init),
        "vllm.distributed.weight_transfer.packed_tensor": SimpleNamespace(
            packed_nccl_broadcast_producer=broadcast_packed
        ),
        "trl.generation.vllm_generation": mock.Mock(),  # The colocated engine, which is not used.
    }
    sys.modules.update(stand_ins)
    from trl.generation.vllm_client import VLLMClient

    return VLLMClient


def trainers_logprobs(model, samples):
    for number, completion in enumerate(samples["completion_ids"]):
        prompt = samples["prompt_ids"][number // GROUP]
        logits = model(torch.tensor([prompt + completion[:-1]])).logits[0, len(prompt) - 1 :]
        yield (logits / TEMPERATURE).log_softmax(-1)[range(len(completion)), completion]


def largest_gap(ours, samples):
    theirs = torch.tensor([it for sequence in samples["logprobs"] for (it,) in sequence])
    return (torch.cat(ours).detach() - theirs).abs().max().item()


def check_other_calls(client):
    reply = client.chat([[{"role": "user", "content": "Hello"}]], n=2, max_tokens=2)
    assert len(reply["completion_ids"]) == 2
    scored = client.get_sequence_logprobs([[5, 6, 7, 8]], [2], top_logprobs=2)
    assert scored["actual_token_ids"] == [[[7], [8]]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=3e-3)
    listener = reserve_port()
    flags = "--enable_admin_routes --dtype float32 --logprobs_mode processed_logprobs --max_seq_len 256"
    with tempfile.TemporaryDirectory() as folder, serving(args.model, Path(folder, "log"), flags) as server:
        wait_until(lambda: server.fetch("/health")[0] == 200)
        client = import_client(listener)(
            f"http://127.0.0.1:{server.port}", group_port=listener.getsockname()[1]
        )
        client.init_communicator(device="cuda")  # The client only checks the device's name.
        check_other_calls(client)
        for step in range(args.steps + 1):
            samples = client.generate(PROMPTS, n=GROUP, temperature=TEMPERATURE, max_tokens=12)
            logprobs = list(trainers_logprobs(model, samples))
            gap = largest_gap(logprobs, samples)
            print(f"after {step} steps, the logprobs differ by at most {gap:.1e}", flush=True)
            assert gap < TOLERANCE
            if step == args.steps:
                return

            lengths = [len(tokenizer.decode(it)) for it in samples["completion_ids"]]
            rewards = -torch.tensor(lengths, dtype=torch.float32).view(-1, GROUP)
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
            ratios = torch.stack([(it - it.detach()).exp().mean() for it in logprobs])
            optimizer.zero_grad()
            (-advantages.flatten() * ratios).mean().backward()
            optimizer.step()
            with torch.no_grad():
                moved = largest_gap(list(trainers_logprobs(model, samples)), samples)
            assert moved > 10 * TOLERANCE, "Stale weights would pass the comparison."

            began_at = time.monotonic()
            with client.weight_update():
                client.update_model_params(model)
                if step == 1:
                    server.ranks()[1].kill()
            client.reset_prefix_cache()
            client.reset_encoder_cache()
            print(
                f"the step moved them by {moved:.1e}, and its update took {time.monotonic() - began_at:.1f} s"
            )


if __name__ == "__main__":
    main()
