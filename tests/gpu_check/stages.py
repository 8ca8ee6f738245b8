"""What `make gpu-check` runs. A family joins through tests/tiny.py, and a kernel through kernels/cases."""

import json
from importlib.util import find_spec

from tests.gpu_check.jobs import Job
from tests.gpu_check.variants import ADAPTER, PUBLISHED, QUANTIZATIONS, Variant, to_arguments
from tests.tiny import FAMILIES
from tp_engine.benchmarks.compare import gpu_suite
from tp_engine.launch import mpirun

# The operations whose candidates take longest to compile are checked in jobs of their own.
CANDIDATE_PARTS = ("GEMM", "MoE", "the rest")
SELECTION_FILE = "selection.json"
MODEL_JOBS = 12  # Compiling takes most of the time, and each process compiles on one core.
QUANTIZED_FAMILIES = ("llama-biases-tied", "qwen2_moe")
DRILLS = ["kind=error,rank=1,step=2", "kind=kill,rank=1,step=6"]
FEATURES = [
    Variant("llama", {"dtype": "float16"}),
    Variant("qwen2", {"kv_cache_dtype": "fp8", "dtype": "float16"}),
    Variant("llama", {"speculative": "ngram"}),
    Variant("llama", {"speculative": "draft", "num_draft_tokens": 3}),  # The model drafts for itself.
    Variant("qwen3_next", {"speculative": "ngram", "num_draft_tokens": 3, "tp_size": 3}),
    Variant("deepseek_v3", {"speculative": "mtp", "num_draft_tokens": 3}),
    Variant("qwen3_next", {"speculative": "mtp", "num_draft_tokens": 2, "tp_size": 2}),
    Variant("llama", {"speculative": "eagle3", "num_draft_tokens": 3, "tp_size": 2}),
    Variant("llama", {"speculative": "dflash", "num_draft_tokens": 7}),
    Variant("latent-fp8", {"tp_size": 3}),
    Variant("sparse-fp8", {"tp_size": 3}),
    Variant("llama", {"lora_modules": [ADAPTER]}),
    Variant("qwen2_moe", {"tp_size": 3, "expert_parallel": True}),
    Variant("qwen2_moe", {"tp_size": 3, "expert_parallel": False}),
    Variant("gptq-act-order", {"tp_size": 3}),
]


def _python(module, *arguments):
    return mpirun.python_command([module, *arguments])


def _variants_on_ranks(ranks, size, variants):
    """Under mpirun the same ranks serve engine after engine, and the probes reach them."""
    return mpirun.command(ranks, ["tests.gpu_check.models", *to_arguments(size, variants)])


def _size(tiny):
    return "tiny" if tiny else "full"


def kernels(tiny):
    """Each kernel against the reference, twice over: at small, odd sizes and at a real model's."""
    return [
        Job(f"kernels, {cases}", _python("tests.gpu_check.kernels", _size(tiny), cases))
        for cases in (["standard"] if tiny else ["standard", "large"])
    ]


def candidates(tiny, folder):
    """Every implementation that the start-up check could choose for the models of the headline rows."""
    jobs = []
    for index, race in enumerate(gpu_suite.HEADLINES[: 1 if tiny else None]):
        for part in CANDIDATE_PARTS[: 1 if tiny else None]:
            if part != "MoE" or race.model in (gpu_suite.MOE, gpu_suite.MLA):
                arguments = ["check", _size(tiny), str(folder), str(index), part]
                command = _python("tests.gpu_check.candidates", *arguments)
                jobs.append(Job(f"candidates, {race.label}, {part}", command))
    return jobs


def ranking(tiny, folder):
    """The times of those candidates, which need the card to themselves."""
    command = _python("tests.gpu_check.candidates", "rank", _size(tiny), str(folder))
    return Job("ranking", command, shows_output=True)


def doctor(tiny):
    """The start-up check, on samples of every kernel. It fails if any implementation is rejected."""
    return [] if tiny else [Job("doctor", _python("tp_engine.entrypoints.cli", "doctor"), shows_output=True)]


def models(tiny):
    """Each family and weight format against transformers: eager, and then with graphs and overlap."""
    if tiny:
        pairs = [(QUANTIZED_FAMILIES[0], None)]
    else:
        pairs = [(model, None) for model in [*FAMILIES, *PUBLISHED]]
        pairs += [(family, quantization) for family in QUANTIZED_FAMILIES for quantization in QUANTIZATIONS]
    jobs = []
    for index in range(min(MODEL_JOBS, len(pairs))):
        variants = [
            Variant(
                family, {"quantization": quantization, "enforce_eager": eager, "overlap_steps": not eager}
            )
            for family, quantization in pairs[index::MODEL_JOBS]
            for eager in (True, False)
        ]
        jobs.append(Job(f"models {index + 1}", _variants_on_ranks(1, _size(tiny), variants)))
    return jobs


def features(tiny):
    """What changes a step's kernels or its graphs, each against transformers."""
    images = [] if tiny else [Job("images", mpirun.command(1, ["tests.gpu_check.images", "full"]))]
    return images + [
        Job(f"features {index + 1}", _variants_on_ranks(variant.options.get("tp_size", 1), "full", [variant]))
        for index, variant in enumerate([] if tiny else FEATURES)
    ]


def cpu(tiny):
    """This machine's CPU kernels, which differ with its instruction set: each one, and then each family."""
    if tiny:  # The test suite runs all of this.
        return []
    if not find_spec("numba"):
        return [
            Job("cpu", [], skipped_because='Numba is missing. Add ARGS="numba llvmlite" to make gpu-wheels')
        ]
    variants = [Variant(family, {}) for family in FAMILIES]
    return [
        Job("cpu kernels", _python("tests.gpu_check.kernels", "cpu", "standard")),
        Job("cpu models", _variants_on_ranks(1, "cpu", variants)),
    ]


def steps(tiny):
    """Mixed steps, overlap and each kind of sampling, on one rank and on two. Offload."""
    if tiny:
        return []

    def arguments(**options):
        return ["tests.gpu_check.steps", *to_arguments("full", [Variant("llama", options)])]

    return [
        Job("steps, with no wait for the device", mpirun.command(1, arguments())),
        # With two cards, these ranks try the one-shot all-reduce.
        Job("steps, on two ranks", _python(*arguments(tp_size=2))),
        Job("offload", mpirun.command(1, ["tests.gpu_check.offload", "full"])),
    ]


def drills(tiny):
    """Two ranks, on one card if there is only one, across a failed step and a killed rank."""
    jobs = []
    for collectives in ["torch"] if tiny else ["torch", "mpi"]:
        options = {"tp_size": 2, "collectives": collectives, "inject_fault": DRILLS, "overlap_steps": True}
        options["startup_check"] = not tiny  # The world that replaces the killed one finds its verdict.
        arguments = to_arguments("brief" if tiny else "full", [Variant("llama", options)])
        jobs.append(Job(f"two ranks over {collectives}", _python("tests.gpu_check.models", *arguments)))
    if not tiny:
        jobs += [_pipeline_drill("torch", tp_size=2), _pipeline_drill("mpi", tp_size=1)]
        jobs.append(Job("spoiled capture", mpirun.command(1, ["tests.gpu_check.capture"])))
    return jobs


def _pipeline_drill(collectives, tp_size):
    """Gemma 4 hands the most from stage to stage. A receiver fails a step, and a sender is killed."""
    faults = [f"kind=error,rank={2 * tp_size - 1},step=2", f"kind=kill,rank={tp_size - 1},step=6"]
    options = {"tp_size": tp_size, "pp_size": 2, "collectives": collectives, "inject_fault": faults}
    arguments = to_arguments("full", [Variant("gemma4", options)])
    return Job(f"two stages over {collectives}", _python("tests.gpu_check.models", *arguments))


def memory(tiny):
    """The plan against the tensors of two of Llama-3.1-8B's layers. It also compiles what `speed` runs."""
    return [
        Job(f"memory, {format}", mpirun.command(1, ["tests.gpu_check.memory", _size(tiny), format]))
        for format in (["none"] if tiny else ["none", "int4", "fp8"])
    ]


def whole_card():
    """The plan against all that the card loses, which can be measured only while nothing else runs."""
    return Job("memory, whole card", mpirun.command(1, ["tests.gpu_check.memory", "whole", "none"]))


def _ranked_options(folder):
    """An engine's options, as JSON. The stages `candidates` and `doctor` do the start-up check's work."""
    selection = folder / SELECTION_FILE
    return json.dumps(
        {"startup_check": False, "kernel_selection": str(selection) if selection.exists() else None}
    )


def recovery(folder):
    """The pause after a killed rank, which needs the card to itself."""
    return Job("recovery", _python("tests.gpu_check.recovery", "full", _ranked_options(folder)))


def kernel_times(tiny):
    """Each kernel's time in the steps of the headline rows, which also needs the card to itself."""
    return Job(
        "kernel times", mpirun.command(1, ["tests.gpu_check.kernel_times", _size(tiny)]), shows_output=True
    )


def speculation(folder):
    """A step that verifies 3 of EAGLE-3's drafts and makes 3 more. The target is 1.25x a plain step."""
    model = str(gpu_suite.SHAPES / "llama-3.1-8b")
    flags = ["--steps", "128", "--apart", "--options", _ranked_options(folder)]
    command = _python("tp_engine.benchmarks.drafter_cost", model, *flags)
    return Job("EAGLE-3 for Llama-3.1-8B", command, shows_output=True)


def speed(tiny, seconds, folder):
    flags = ["--suite", "gpu", "--time_limit", f"{max(1, seconds):.0f}", "--output_dir", str(folder)]
    if (folder / SELECTION_FILE).exists():  # The stage `candidates` has done the start-up check's work.
        flags += ["--kernel_selection", str(folder / SELECTION_FILE), "--no_startup_check"]
    if tiny:
        flags += ["--tiny", "--device", "cpu"]
    return Job("speed", _python("tp_engine.entrypoints.cli", "compare", *flags), shows_output=True)


SIDE_BY_SIDE = {
    "kernels": kernels,
    "doctor": doctor,
    "models": models,
    "features": features,
    "steps": steps,
    "drills": drills,
    "memory": memory,
    "cpu": cpu,
}
NAMES = ["candidates", *SIDE_BY_SIDE, "speed", "recovery", "speculation", "profile"]
