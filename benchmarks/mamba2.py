"""Times Mamba-2 layers of Nemotron 3 Nano's real size on the CPU: python -m tp_engine.benchmarks.mamba2

The model has six Mamba-2 layers, the one attention layer that the engine needs, a small vocabulary, and
random bfloat16 weights. It takes about a minute.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from tp_engine import LLM
from tp_engine.benchmarks.compare import machine
from tp_engine.benchmarks.compare.workloads import Workload
from tp_engine.benchmarks.delta_net import RUNS, generate, layer_seconds
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.kernels.cases.standard import Cases

CONFIG = {
    "model_type": "nemotron_h",
    "dtype": "bfloat16",
    "hybrid_override_pattern": "MMM*MMM",
    "vocab_size": 4096,
    "hidden_size": 2688,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "eos_token_id": None,
}
# Each prompt ends in the middle of a page, so that a run which repeats it has little to compute again.
STREAMS = (
    Workload("a short context", sequences=1, input_len=8, output_len=65, kind="decode"),
    Workload("a long context", sequences=1, input_len=2048 + 10, output_len=65, kind="decode"),
    Workload("a batch", sequences=4, input_len=8, output_len=33, kind="decode"),
)


def decoding_rate(llm: LLM, stream: Workload) -> float:
    """Return the tokens a second after each sequence's first. Every run has the same prompts."""
    first_token = replace(stream, output_len=1)
    prompts = stream.prompts(llm.engine.spec, draw=0)
    generate(llm, first_token, prompts)
    seconds = median(
        generate(llm, stream, prompts) - generate(llm, first_token, prompts) for _ in range(RUNS)
    )
    return stream.sequences * (stream.output_len - 1) / seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        spec = resolve_model(folder, random_weights=True)
        with LLM(folder, random_weights=True, device="cpu", speculative="none") as llm:
            rates = [decoding_rate(llm, stream) for stream in STREAMS]
    limits = machine.in_own_process(60, machine.measure, "cpu", False)
    print(limits)
    for stream, rate in zip(STREAMS, rates, strict=True):
        most = stream.limit(spec, spec.precision.dtype, limits.bandwidth, limits.matmul_rate)
        print(f"{stream}: {rate:.1f} tokens/s, {rate / most:.0%} of what the machine allows", flush=True)

    shape = spec.arch.recurrent_layers[0].shape(tp_size=1, rank=0)
    for position, (in_prompt, decoded) in layer_seconds(Cases.mamba2, shape).items():
        print(
            f"A Mamba-2 layer without its GEMMs, at {position:,} tokens: "
            f"{in_prompt * 1e6:.1f} us a token in a prompt, {decoded * 1e6:.0f} us in decoding"
        )


if __name__ == "__main__":
    main()
