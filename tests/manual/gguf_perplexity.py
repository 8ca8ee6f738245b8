"""Compares the engine's perplexity and memory on GGUF files with llama.cpp's perplexity and the files' sizes.

    python -m tests.manual.gguf_perplexity LLAMA_CPP_BIN FILE.gguf ...

llama-perplexity cuts a text into chunks and scores the second half of each, and so does this.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from tp_engine import LLM, SamplingParams
from tp_engine.frontend.text import load_tokenizer

TEXT = topics["execmodel"] + topics["types"]


def their_perplexity(args: argparse.Namespace, model: Path) -> float:
    with tempfile.NamedTemporaryFile("w") as text:
        text.write(TEXT)
        text.flush()
        sizes = ["-c", args.context, "-b", args.context, "--chunks", args.chunks, "-t", args.threads]
        command = [args.bin / "llama-perplexity", "-m", model, "-f", text.name, "--no-warmup", *sizes]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def our_perplexity(llm: LLM, context: int, chunks: int) -> float:
    tokenizer = load_tokenizer(llm.engine.spec)
    ids = tokenizer.encode(TEXT)
    bos = tokenizer.encode("")  # If the model has one, it replaces each chunk's first token.
    prompts = [bos + ids[start + len(bos) : start + context] for start in range(0, chunks * context, context)]
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scored = [it.value for result in results for it in result.prompt_logprobs[context // 2 + 1 :]]
    return math.exp(-sum(scored) / len(scored))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tp_size", type=int, default=1)
    args = parser.parse_args()
    worst = 0.0
    for model in args.models:
        with LLM(model, tp_size=args.tp_size, max_seq_len=2 * args.context) as llm:
            ours = our_perplexity(llm, args.context, args.chunks)
            memory = sum(rank.terms["weights"] for rank in llm.engine.plan.ranks) / model.stat().st_size
        theirs = their_perplexity(args, model)
        worst = max(worst, ours / theirs)
        print(
            f"{model.name}: perplexity {ours:.3f}, llama.cpp's {theirs:.3f}; memory {memory:.3f} of the file"
        )
    return 0 if worst < 1.01 else 1


if __name__ == "__main__":
    sys.exit(main())
