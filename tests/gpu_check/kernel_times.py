"""Where the time of each headline row goes: a profile of some steps, summed by kernel.

The model has Llama-3.1-8B's sizes but few layers, so that it starts quickly. A kernel's time for one launch
is the whole model's, and the share of the head and the sampler is larger than there.
"""

import json
import sys
import tempfile
from collections import defaultdict

from tp_engine import LLM, SamplingParams
from tp_engine.benchmarks.compare import gpu_suite
from tp_engine.worker.profiler import OPERATIONS

LAYERS = 4  # Their weights are many times the size of any L2 cache.
DECODE_STEPS = 16
MAX_NAME_LENGTH = 70  # A cuBLAS kernel's name runs to hundreds of characters.
# Changes to the model's config, and the engine's options.
SIZES = {
    "tiny": (gpu_suite.TINY_SHAPE, gpu_suite.TINY_LIMITS | {"device": "cpu"}),
    "full": ({"num_hidden_layers": LAYERS}, {"max_tokens_in_paged_kvcache": 2**18}),
}


def kernel_times(trace):
    """The microseconds of each launch, by kernel. A CPU's trace has its operations instead."""
    events = json.loads(trace.read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    operations = [event for event in events if event.get("name") in set(OPERATIONS) - {"rope_and_attend"}]
    times = defaultdict(list)
    for event in kernels or operations:
        times[event["name"][:MAX_NAME_LENGTH]].append(event["dur"])
    return times


def print_table(title, times):
    total = sum(map(sum, times.values()))
    print(f"\n{title}\n\n| Kernel | Launches | Microseconds each | Share |\n| --- | --- | --- | --- |")
    for name, durations in sorted(times.items(), key=lambda item: -sum(item[1])):
        spent = sum(durations)
        print(
            f"| {name} | {len(durations)} | {spent / len(durations):.1f} | {spent / total:.1%} |", flush=True
        )


def profile_workload(llm, workload):
    """Its prompts, and then a few steps of decoding."""
    prompts = [
        [3 + index % 200, 3 + index // 200] * (workload.input_len // 2) for index in range(workload.sequences)
    ]
    params = SamplingParams(max_tokens=DECODE_STEPS, temperature=0, ignore_eos=True)
    llm.start_profile()
    llm.generate(prompts, params, use_tqdm=False)
    (trace,) = llm.stop_profile()
    return kernel_times(trace)


def main(size):
    overrides, options = SIZES[size]
    options = options | {"speculative": "none"}
    for race in gpu_suite.LLAMA_HEADLINES[: 1 if size == "tiny" else None]:
        with (
            tempfile.TemporaryDirectory() as folder,
            LLM(
                str(gpu_suite.SHAPES / race.model),
                hf_overrides=overrides,
                profiler_dir=folder,
                startup_check=False,  # The stage `doctor` has run it.
                **race.options | options,
            ) as llm,
        ):
            for workload in (workload for workload in race.targets if workload.kind != "turn"):
                times = profile_workload(llm, workload.shrunk() if size == "tiny" else workload)
                assert times, "the trace holds no kernel"
                print_table(f"{race.label}, {workload.name}", times)


if __name__ == "__main__":
    main(*sys.argv[1:])
