"""Each kind of vision tower on the Triton kernels, against transformers."""

import sys
import tempfile
import traceback

from tests.interpreter import use_interpreter
from tests.tiny_vision import tiny_vision_model
from tests.worlds.image_jobs import answer, check, rounds_of
from tp_engine import LLM
from tp_engine.kernels.cases.verdict import Check, describe
from tp_engine.launch import external_mpirun

FAMILIES = ("idefics3", "gemma3", "qwen3_vl", "qwen3_5", "mistral3", "gemma4")
OPTIONS = {"dtype": "float16", "max_num_tokens": 32, "max_batch_size": 2, "max_seq_len": 128}
OPTIONS |= {"max_tokens_in_paged_kvcache": 512, "speculative": "none", "startup_check": False}
TOLERANCE = 0.05  # Of a logprob in float16.


def main(size, *families):
    """`size` is "full" for the GPU, or "tiny" for Triton's interpreter."""
    where = {"device": "cuda"}
    if size == "tiny":
        use_interpreter()
        where = {"device": "cpu", "kernels": "triton", "enforce_eager": True}
    external_mpirun.take_place()
    for family in families or FAMILIES:
        try:
            with tempfile.TemporaryDirectory() as folder:
                model = tiny_vision_model(folder, family)
                with LLM(folder, **OPTIONS, **where) as llm:
                    check(model, answer(llm, rounds_of(family)[:1]), TOLERANCE)
            verdict = Check(True, f"{family} with two images")
        except Exception as error:
            traceback.print_exc()
            verdict = Check(False, f"{family} with two images: {describe(error)}")
        print(verdict, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
