"""Compares the decoding speed of GGUF files with that of the same model in the engine's own int4.

    python -m tests.manual.gguf_speed MODEL FILE.gguf ...

MODEL is the unquantized original. The engines take turns at one stream, so that they meet the same noise.
"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tp_engine import LLM, SamplingParams

PROMPT = list(range(100, 116))
GREEDY = SamplingParams(max_tokens=48, temperature=0, ignore_eos=True)
OPTIONS = {"tp_size": 1, "max_seq_len": 256, "max_batch_size": 1, "speculative": "none"}


def tokens_a_second(llm):
    started = time.perf_counter()
    llm.generate([PROMPT], GREEDY, use_tqdm=False)
    return GREEDY.max_tokens / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with ExitStack() as stack:
        engines = {"int4": stack.enter_context(LLM(args.model, quantization="int4", **OPTIONS))}
        engines |= {file.name: stack.enter_context(LLM(file, **OPTIONS)) for file in args.files}
        rounds = [[tokens_a_second(llm) for llm in engines.values()] for _ in range(1 + args.rounds)]
    speeds = [median(each) for each in zip(*rounds[1:], strict=True)]
    for name, speed in zip(engines, speeds, strict=True):
        print(f"{name}: {speed:.1f} tokens/s, {speed / speeds[0]:.2f} of int4's")


if __name__ == "__main__":
    main()
