"""Whole tiny models on the Triton kernels, in 16 bits, against transformers in float32.

The traffic passes through each regime of the matmuls: a long prompt, one token, and small batches.
"""

import copy
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch

from tests.checkpoints.gguf_models import write_mixtral
from tests.checkpoints.quantized_models import MODELS, RECIPES, write_quantized
from tests.checkpoints.reference import reference_model
from tests.draft_layers import with_draft_layer
from tests.gpu_check.adapter import write_and_merge_adapter
from tests.gpu_check.rounded_cache import logprobs_with_rounded_cache
from tests.gpu_check.variants import ADAPTER, GGUF, from_arguments
from tests.interpreter import use_interpreter
from tests.tiny import FAMILIES, tiny_model
from tp_engine import LLM, SamplingParams
from tp_engine.kernels.gpu.workspace import SMALL_BATCH
from tp_engine.kernels.verdict import Check, describe
from tp_engine.launch import external_mpirun

# In a logprob. transformers itself is up to 0.4 off in bfloat16, and 0.6 with activations rounded to fp8,
# as a long prompt's are from sm_89 on. The logprobs of a wrong position are mostly over 2.5 off.
TOLERANCE = {"float16": 0.03, "bfloat16": 0.6}
FP8_TOLERANCE = 1.0
FP8_CACHE_TOLERANCE = 0.4  # The reference rounds its cache too. In float16, an H100 was 0.18 off.
# Rounding can turn a near tie between two experts the other way. That changes its token, and a little those
# that attend to it. It belongs to one prompt, whereas a fault shows on all of them.
REROUTED_SHARE = 0.25  # Of the tokens.
ROUTED_PROMPTS = 3  # At most.
TOP_LOGPROBS = 5
OWN_TOKENS = 6  # What each prompt of the batch adds to the long one.


class Size(NamedTuple):
    """How much the device can be asked to do."""

    options: dict
    config: dict  # Changes to each family's.
    long_prompt: int
    batch: int
    new_tokens: int


LIMITS = {"tokens_per_block": 16, "max_batch_size": 80, "max_tokens_in_paged_kvcache": 2048}
SIZES = {
    "tiny": Size(
        LIMITS | {"device": "cpu", "kernels": "triton", "dtype": "float16", "max_num_tokens": 128},
        config={"vocab_size": 301},
        long_prompt=SMALL_BATCH + 2,
        batch=3,
        new_tokens=3,
    ),
    "full": Size(
        LIMITS | {"device": "cuda", "dtype": "bfloat16", "max_num_tokens": 256},
        config={},
        long_prompt=300,  # It takes two chunks.
        batch=20,  # Enough to share the prefix in attention.
        new_tokens=12,
    ),
}
SIZES["brief"] = SIZES["tiny"]._replace(long_prompt=10, batch=2)


def run_traffic(llm, size, seed, lora):
    """One long prompt alone, and then a batch that continues it. Gives each prompt with its output."""
    random = Random(seed)
    long_prompt = random.choices(range(3, 290), k=size.long_prompt)
    batch = [long_prompt + random.choices(range(3, 290), k=OWN_TOKENS) for _ in range(size.batch)]
    greedy = {"max_tokens": size.new_tokens, "temperature": 0, "ignore_eos": True, "logprobs": TOP_LOGPROBS}
    greedy["lora"] = lora
    results = llm.generate([long_prompt], SamplingParams(**greedy, prompt_logprobs=0), use_tqdm=False)
    results += llm.generate(batch, SamplingParams(**greedy), use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    for output in outputs:
        if len(output.token_ids) != size.new_tokens:
            raise RuntimeError(f"a request ended early: {output.error}")
    return list(zip([long_prompt, *batch], outputs, strict=True))


def errors_by_regime(reference, answers, kv_dtype):
    """The error at each position. transformers is fed our tokens, so a near tie does not derail it."""
    errors = {"long prompt": [], "one token": [], "small batch": []}
    for index, (prompt, output) in enumerate(answers):
        tokens = prompt + output.token_ids
        with torch.no_grad():
            ids = torch.tensor([tokens[:-1]])
            expected = logprobs_with_rounded_cache(reference, ids, kv_dtype)[0]  # [positions, vocab]
        for position, ours in enumerate((output.prompt_logprobs or [None])[1:]):
            errors["long prompt"].append(abs(ours.value - expected[position, tokens[position + 1]].item()))
        for row, token, ours in zip(
            expected[len(prompt) - 1 :], output.token_ids, output.logprobs, strict=True
        ):
            pairs = [(ours.value, row[token]), (ours.value, row.max())]
            pairs += [(value, row[id]) for id, value in ours.top]
            worst = max(abs(value - theirs.item()) for value, theirs in pairs)
            errors["small batch" if index else "one token"].append(worst)
    return errors


def judged_error(errors, has_experts):
    """The worst, less any that a different choice of experts may explain."""
    excused = round(REROUTED_SHARE * len(errors)) if has_experts else 0
    return sorted(errors)[-1 - excused]


def unmet_expectations(options, stats, capture_fails):
    """Right tokens prove nothing of a feature that did not run."""
    kinds = [fault.kind for fault in options.faults]
    shares_gpus = 0 < torch.cuda.device_count() < stats["tp_size"] * stats["pp_size"]
    uses_mpi = options.collectives == "mpi" or (options.collectives == "auto" and shares_gpus)
    is_eager = options.enforce_eager or uses_mpi or capture_fails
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
        model = tiny_model(folder, tokenizer=False, **FAMILIES[name] | size.config)
        return model, model
    if name == GGUF:
        return write_mixtral(folder)
    recipe = RECIPES[name]
    return write_quantized(tiny_model(folder / "original", **MODELS[recipe.model]), folder, recipe)


def check_model(folder, variant, size, capture_fails):
    if variant.options.get("speculative") == "mtp":
        model = twin = with_draft_layer(folder, variant.model).folder
    else:
        model, twin = write_model(folder, variant.model, size)
    quantization = variant.options.get("quantization")
    reference = reference_model(twin, quantization)
    options = size.options | variant.options
    if options.get("speculative") == "draft":
        options["draft_model"] = str(model)
    lora = ADAPTER if "lora_modules" in options else None
    if lora:
        reference = copy.deepcopy(reference)
        write_and_merge_adapter(folder / lora, reference)
        options["lora_modules"] = [f"{lora}={folder / lora}"]
    has_experts = any("experts" in name for name, _ in reference.named_parameters())
    rounds_activations = "fp8" in (quantization or variant.model) and size.options["device"] == "cuda"
    kv_dtype = options.get("kv_cache_dtype", "float32")
    tolerance = FP8_TOLERANCE if rounds_activations else TOLERANCE[options["dtype"]]
    if kv_dtype == "fp8":
        tolerance = max(tolerance, FP8_CACHE_TOLERANCE)

    attempts = []
    with LLM(model, **options) as llm:
        for seed in range(ROUTED_PROMPTS if has_experts else 1):
            by_regime = errors_by_regime(reference, run_traffic(llm, size, seed, lora), kv_dtype)
            errors = {regime: judged_error(each, has_experts) for regime, each in by_regime.items()}
            attempts.append(", ".join(f"{regime} {error:.4f}" for regime, error in errors.items()))
            is_close = all(error <= tolerance for error in errors.values())
            if is_close:
                break
        problems = unmet_expectations(llm.engine.options, llm.stats(), capture_fails)
    figures = f"{variant}: {'; on other prompts, '.join(attempts)}, of {tolerance} allowed"
    return Check(is_close and not problems, "; ".join([figures, *problems]))


def main(size, variants, capture_fails=False):
    if size == "tiny":
        use_interpreter()
    external_mpirun.take_place()
    for variant in variants:
        try:
            with tempfile.TemporaryDirectory() as folder:
                check = check_model(Path(folder), variant, SIZES[size], capture_fails)
        except Exception as error:
            traceback.print_exc()
            check = Check(False, f"{variant}: {describe(error)}")
        print(check, flush=True)


if __name__ == "__main__":
    main(*from_arguments(*sys.argv[1:]))
