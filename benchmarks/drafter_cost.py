"""What a speculative step with an EAGLE-3 or a DFlash drafter costs, as a multiple of a plain step.

    python -m tp_engine.benchmarks.drafter_cost HuggingFaceTB/SmolLM2-1.7B-Instruct

The drafter has the usual shape for the model, and both have random weights. So almost every draft is
rejected, which does not change a step's work: each verifies a fixed number of drafts, and makes the next.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

from tp_engine.benchmarks.speculation import Call, time_call
from tp_engine.checkpoints.overrides import Overrides
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions, SamplingParams
from tp_engine.declarations.architecture import Architecture
from tp_engine.entrypoints.llm import LLM
from tp_engine.layers.specs import MlpSpec

EAGLE3_VOCAB_SIZE = 32_000
DFLASH_LAYERS = 5
PROMPT_TOKENS = 128


def usual_config(method: str, arch: Architecture) -> dict[str, Any]:
    """Return the config of a drafter whose layers have the sizes of the model's, as published ones do."""
    attention = arch.attentions[0]
    config = {
        "vocab_size": arch.vocab_size,
        "hidden_size": arch.hidden_size,
        "intermediate_size": next(block.width for block in arch.blocks() if isinstance(block, MlpSpec)),
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
    }
    depth = len(arch.layers)
    if method == "eagle3":
        return config | {
            "num_hidden_layers": 1,
            "draft_vocab_size": min(EAGLE3_VOCAB_SIZE, arch.vocab_size),
            "eagle_aux_hidden_state_layer_ids": [depth // 8, depth // 2, depth - 1],
        }
    layer_ids = [index * depth // DFLASH_LAYERS for index in range(DFLASH_LAYERS)]
    own = {"block_size": 16, "mask_token_id": 0, "target_layer_ids": layer_ids}
    return config | {"num_hidden_layers": DFLASH_LAYERS, "dflash_config": own}


def step_seconds(llm: LLM, call: Call) -> float:
    """Return the mean time of one call's decoding steps."""
    accepted_before = llm.stats()["accepted_draft_tokens"]
    timing = time_call(llm, call)
    accepted = int(llm.stats()["accepted_draft_tokens"] - accepted_before)
    return timing.decoding_seconds / (len(timing.token_ids[0]) - 1 - accepted)


def measure(engines: list[dict[str, Any]], call: Call, runs: int) -> list[float]:
    """Start these engines, let them take turns, and return the median step time of each."""
    with ExitStack() as stack:
        llms = [stack.enter_context(LLM(**options)) for options in engines]
        times = [[step_seconds(llm, call) for llm in llms] for _ in range(1 + runs)]
    return [median(each) for each in zip(*times[1:], strict=True)]  # The first run is a warm-up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a model with a dense MLP; only its config is read")
    parser.add_argument("--method", choices=("eagle3", "dflash"), default="eagle3")
    parser.add_argument("--drafts", type=int, default=3, help="drafts in each step")
    parser.add_argument("--steps", type=int, default=32, help="steps in each run")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--apart", action="store_true", help="start one engine at a time, to save memory")
    parser.add_argument("--options", type=json.loads, default={}, help="more engine options, as JSON")
    args = parser.parse_args()

    overrides = Overrides.of(EngineOptions(model=args.model, **args.options))
    arch = resolve_model(args.model, config_only=True, overrides=overrides).arch
    prompt = Random(0).choices(range(arch.vocab_size), k=PROMPT_TOKENS)
    call = Call([prompt], SamplingParams(temperature=0, max_tokens=1 + args.steps, ignore_eos=True))
    length = PROMPT_TOKENS + 1 + args.steps
    limits = {"max_seq_len": length, "max_batch_size": 1, "max_tokens_in_paged_kvcache": 4 * length}
    common = {"model": args.model, "random_weights": True, **limits, **args.options}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(usual_config(args.method, arch)))
        drafting = {"speculative": args.method, "draft_model": folder, "num_draft_tokens": args.drafts}
        engines = [common | {"speculative": "none"}, common | drafting]
        groups = [[options] for options in engines] if args.apart else [engines]
        plain, speculative = (seconds for group in groups for seconds in measure(group, call, args.runs))
    print(
        f"{args.method} with {args.drafts} drafts: a step takes {1000 * speculative:.2f} ms, "
        f"and a plain step {1000 * plain:.2f} ms, which is {speculative / plain:.2f}x"
    )


if __name__ == "__main__":
    main()
