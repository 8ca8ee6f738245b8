"""The plan against the memory that an engine takes in its largest steps. The leader runs in this process."""

import gc
import json
import sys
import tempfile
from pathlib import Path

import torch

from tests.interpreter import use_interpreter
from tp_engine import LLM, SamplingParams
from tp_engine.benchmarks.compare import gpu_suite
from tp_engine.kernels.cases.verdict import Check
from tp_engine.planner.plan import show_bytes

NOT_TENSORS = ("collectives", "CUDA graphs", "runtime reserve")
MIN_SHARE = 0.9  # Of the planned tensors. A plan far above the peak wastes KV pages.
# torch counts cuBLAS's workspaces, two of 32 MiB for each stream, and its own rounding, as allocated. The
# plan has them in its runtime reserve.
ALLOCATOR_ALLOWANCE = 256 * 2**20
WORST = SamplingParams(max_tokens=3, temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=20)
# Changes to Llama-3.1-8B's config, and the engine's options.
SIZES = {
    "tiny": (
        gpu_suite.TINY_SHAPE | {"vocab_size": 4096},
        gpu_suite.TINY_LIMITS
        | {"device": "cpu", "kernels": "triton", "dtype": "float16", "max_num_tokens": 8},
    ),
    "full": ({"num_hidden_layers": 2}, gpu_suite.LIMITS | {"max_tokens_in_paged_kvcache": 65536}),
    "whole": ({}, gpu_suite.LIMITS),
}


def live_tensors(device_type):
    """The bytes of each storage that Python holds, by its address."""
    gc.unfreeze()  # The leader freezes what it has loaded, which hides it from `get_objects`.
    gc.collect()
    tensors = [o for o in gc.get_objects() if type(o) is torch.Tensor and o.device.type == device_type]
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def run_largest_steps(llm):
    limits = llm.engine.plan.limits
    length = limits.max_num_tokens // limits.max_batch_size
    prompts = [[3 + index] * length for index in range(limits.max_batch_size)]
    for result in llm.generate(prompts, WORST, use_tqdm=False):
        assert result.outputs[0].error is None, result.outputs[0].error
    assert llm.stats()["failed_steps"] == 0, llm.stats()


def check_tensors(plan, on_gpu):
    planned = sum(size for name, size in plan.terms.items() if name not in NOT_TENSORS)
    if on_gpu:
        used = torch.cuda.max_memory_allocated()
        most = planned + ALLOCATOR_ALLOWANCE
    else:  # torch keeps no peak for a CPU.
        used = sum(live_tensors("cpu").values())
        most = planned
    text = f"tensors take {show_bytes(used)}, and the plan has {show_bytes(planned)}"
    return Check(MIN_SHARE * planned <= used <= most, text)


def check_card(plan, free_before):
    """Every tensor that a step freed is still in torch's cache, so this is the peak."""
    used = free_before - torch.cuda.mem_get_info()[0]
    beyond_torch = used - torch.cuda.max_memory_reserved()
    text = (
        f"the card has {show_bytes(used)} less free, {show_bytes(beyond_torch)} of it beyond torch's "
        f"allocator, and the plan has {show_bytes(plan.total)}"
    )
    return Check(used <= plan.total, text)


def main(size, format):
    if size == "tiny":
        use_interpreter()
    changes, options = SIZES[size]
    config = json.loads((gpu_suite.SHAPES / gpu_suite.LARGE / "config.json").read_text()) | changes
    quantization = None if format == "none" else format
    free_before = torch.cuda.mem_get_info()[0] if size == "whole" else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with LLM(
            folder, random_weights=True, quantization=quantization, startup_check=False, **options
        ) as llm:
            run_largest_steps(llm)
            plan = llm.engine.plan.ranks[0]
            print(check_tensors(plan, on_gpu=size != "tiny"), flush=True)
            if free_before is not None:
                print(check_card(plan, free_before), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
