"""Whole tiny models in 16 bits against transformers, as accuracy.py judges them.

The traffic passes through each regime of the matmuls: a long prompt, one token, and small batches.
"""

import copy
import json
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests.checkpoints.gguf_models import write_mixtral
from tests.checkpoints.quantized_models import MODELS, RECIPES, write_quantized
from tests.checkpoints.reference import reference_model
from tests.draft_layers import with_draft_layer
from tests.gpu_check.accuracy import Answer, check_accuracy
from tests.gpu_check.adapter import write_and_merge_adapter
from tests.gpu_check.faults import planted
from tests.gpu_check.outliers import add_outlier_channels
from tests.gpu_check.probes import PROBES
from tests.gpu_check.variants import ADAPTER, GGUF, from_arguments
from tests.interpreter import use_interpreter
from tests.tiny import FAMILIES, tiny_model
from tp_engine import LLM, SamplingParams
from tp_engine.benchmarks.drafter_cost import usual_config
from tp_engine.checkpoints.hf.published import declared_shapes
from tp_engine.checkpoints.overrides import NO_OVERRIDES
from tp_engine.checkpoints.resolve import resolve_model, with_drafter
from tp_engine.checkpoints.sources import open_source
from tp_engine.config.options import AUX_DRAFTERS
from tp_engine.declarations.aux_drafter import SOURCE_PREFIX
from tp_engine.declarations.shard import Shard
from tp_engine.kernels.cases.verdict import Check, describe
from tp_engine.kernels.runtime.gpu.workspace import SMALL_BATCH
from tp_engine.kv_cache.scales import find_kv_scales
from tp_engine.launch import external_mpirun, mpirun

TOP_LOGPROBS = 5
OWN_TOKENS = 6  # What each prompt of the batch adds to the long one.


class Size(NamedTuple):
    """How much the device can be asked to do."""

    options: dict
    config: dict  # Changes to each family's.
    long_prompt: int
    batch: int
    new_tokens: int
    has_outliers: bool = False


# Without the start-up check, a wrong kernel fails here and is not replaced. The `doctor` stage runs it.
SHARED_OPTIONS = {
    "tokens_per_block": 16,
    "max_batch_size": 80,
    "max_tokens_in_paged_kvcache": 2048,
    "startup_check": False,
}
SIZES = {
    "tiny": Size(
        SHARED_OPTIONS | {"device": "cpu", "kernels": "triton", "dtype": "float16", "max_num_tokens": 128},
        config={"vocab_size": 301},
        long_prompt=SMALL_BATCH + 2,
        batch=3,
        new_tokens=3,
    ),
    "full": Size(
        SHARED_OPTIONS | {"device": "cuda", "dtype": "bfloat16", "max_num_tokens": 256},
        config={},
        long_prompt=300,  # It takes two chunks.
        batch=20,  # Enough to share the prefix in attention.
        new_tokens=12,
    ),
}
# The CPU's own kernels, which in bfloat16 multiply integers.
SIZES["cpu"] = Size(
    SHARED_OPTIONS | {"device": "cpu", "dtype": "bfloat16", "max_num_tokens": 32},
    config={"vocab_size": 301},
    long_prompt=40,
    batch=2,
    new_tokens=6,
    has_outliers=True,
)
SIZES["cpu batch"] = SIZES["cpu"]._replace(
    options=SIZES["cpu"].options | {"max_num_tokens": 128}, long_prompt=16, batch=20, new_tokens=4
)
# The interpreter is slow. "one prompt" is just long enough for fp8 activations.
SIZES["one prompt"] = SIZES["tiny"]._replace(batch=0, new_tokens=1)
SIZES["brief"] = SIZES["tiny"]._replace(long_prompt=10, batch=2)


def run_traffic(llm, size, lora):
    """One long prompt alone, and then a batch that continues it. Gives an `Answer` for each."""
    random = Random(0)
    long_prompt = random.choices(range(3, 290), k=size.long_prompt)
    batch = [long_prompt + random.choices(range(3, 290), k=OWN_TOKENS) for _ in range(size.batch)]
    greedy = {"max_tokens": size.new_tokens, "temperature": 0, "ignore_eos": True, "logprobs": TOP_LOGPROBS}
    greedy["lora"] = lora
    results = llm.generate(
        [long_prompt], SamplingParams(**greedy, prompt_logprobs=TOP_LOGPROBS), use_tqdm=False
    )
    results += llm.generate(batch, SamplingParams(**greedy), use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    for output in outputs:
        if len(output.token_ids) != size.new_tokens:
            raise RuntimeError(f"a request ended early: {output.error}")
    alone, *together = outputs
    in_batch = [Answer("small batch", *pair) for pair in zip(batch, together, strict=True)]
    return [Answer("one token", long_prompt, alone), *in_batch]


def compare_graphs():
    """Whether each graph that the probes saw replayed gave the bits of an eager forward."""
    replays = len(PROBES.graph_differences)
    different = sum(map(bool, PROBES.graph_differences))
    if different:
        return Check(False, f"{different} of {replays} graph replays DIFFER from eager")
    return Check(True, f"{replays} graph replays equal eager" if replays else "")


def unmet_expectations(options, stats, capture_fails):
    """Right tokens prove nothing of a feature that did not run."""
    kinds = [fault.kind for fault in options.faults]
    shares_gpus = 0 < torch.cuda.device_count() < stats["tp_size"] * stats["pp_size"]
    uses_mpi = options.collectives == "mpi" or (options.collectives == "auto" and shares_gpus)
    is_eager = options.enforce_eager or (uses_mpi and options.device != "cpu") or capture_fails
    has_good_drafts = options.speculative in ("draft", "mtp")
    expectations = {
        "a step failed": stats["failed_steps"] == kinds.count("error"),
        "the failed step was not recovered": stats["recovered_steps"] == kinds.count("error"),
        f"{stats['ranks_lost']} ranks were lost": stats["ranks_lost"] == kinds.count("kill"),
        "no step overlapped": stats["overlapped_steps"] > 0 or not options.overlap_steps,
        "no graph was replayed": stats["graph_steps"] > 0 or is_eager,
        "a step with no fault ran eagerly": stats["steps"] - stats["graph_steps"] <= len(kinds) or is_eager,
        "a graph was replayed after a failed capture": stats["graph_steps"] == 0 or not capture_fails,
        "no draft was accepted": stats["accepted_draft_tokens"] > 0 or not has_good_drafts,
    }
    return [problem for problem, is_met in expectations.items() if not is_met]


def write_model(folder, name, size):
    """What the engine loads, and what transformers does: a quantized file has a twin of float32 weights."""
    if name in FAMILIES:
        settings = FAMILIES[name] | size.config
        model = tiny_model(folder, tokenizer=False, **settings)
        if size.has_outliers:
            add_outlier_channels(model, settings)
        return model, model
    if name == GGUF:
        return write_mixtral(folder)
    recipe = RECIPES[name]
    return write_quantized(tiny_model(folder / "original", **MODELS[recipe.model]), folder, recipe)


def write_drafter(folder, model, method):
    """A drafter of the usual shape with random weights. The model's output must not depend on it."""
    spec = resolve_model(str(model))
    config = usual_config(method, spec.arch)
    if method == "eagle3":
        config["draft_vocab_size"] = spec.arch.vocab_size // 2
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shapes = declared_shapes(with_drafter(spec, method, str(folder), True, NO_OVERRIDES).arch)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name.removeprefix(SOURCE_PREFIX): torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        for name, shape in shapes.items()
        if name.startswith(SOURCE_PREFIX)
    }
    if "d2t" in tensors:
        tensors["d2t"] = torch.arange(len(tensors["d2t"]))
    save_file(tensors, folder / "model.safetensors")
    return folder


def check_model(folder, variant, size, capture_fails):
    if variant.options.get("speculative") == "mtp":
        model = twin = with_draft_layer(folder, variant.model).folder
    else:
        model, twin = write_model(folder, variant.model, size)
    quantization = variant.options.get("quantization")
    reference = reference_model(twin, quantization)
    options = {"speculative": "none"} | size.options | variant.options  # A drill counts on its steps.
    if options.get("speculative") == "draft":
        options["draft_model"] = str(model)
    if options.get("speculative") in AUX_DRAFTERS:
        options["draft_model"] = str(write_drafter(folder / "drafter", model, options["speculative"]))
    lora = ADAPTER if "lora_modules" in options else None
    if lora:
        reference = copy.deepcopy(reference)
        write_and_merge_adapter(folder / lora, reference)
        options["lora_modules"] = [f"{lora}={folder / lora}"]

    PROBES.reset()
    with planted(variant.fault), LLM(model, **options) as llm:
        answers = run_traffic(llm, size, lora)
        problems = unmet_expectations(llm.engine.options, llm.stats(), capture_fails)
    records = PROBES.records([(answer.prompt, answer.tokens) for answer in answers])
    scales = fp8_cache_scales(llm.engine.spec) if options.get("kv_cache_dtype") == "fp8" else None
    checks = [check_accuracy(reference, options["dtype"], answers, records, scales), compare_graphs()]
    texts = [check.text for check in checks if check.text]
    passed = all(check.passed for check in checks) and not problems
    return Check(passed, f"{variant}: {'; '.join([*texts, *problems])}")


def fp8_cache_scales(spec):
    """The scales that the engine gives its KV cache, for the whole model."""
    shard = Shard(spec.arch, spec.precision, adapters=spec.adapters)
    return find_kv_scales(open_source(spec).read, shard, "fp8")


def main(size, variants, capture_fails=False):
    sizes = [SIZES[variant.size or size] for variant in variants]
    on_gpu = any(each.options["device"] == "cuda" for each in sizes)
    is_interpreted = any(each.options.get("kernels") == "triton" for each in sizes)
    if is_interpreted:
        use_interpreter()
    if mpirun.users_launch():
        PROBES.install(triton=on_gpu or is_interpreted)
    external_mpirun.take_place()
    for variant, own_size in zip(variants, sizes, strict=True):
        try:
            with tempfile.TemporaryDirectory() as folder:
                check = check_model(Path(folder), variant, own_size, capture_fails)
        except Exception as error:
            traceback.print_exc()
            check = Check(False, f"{variant}: {describe(error)}")
        print(check, flush=True)


if __name__ == "__main__":
    main(*from_arguments(*sys.argv[1:]))
