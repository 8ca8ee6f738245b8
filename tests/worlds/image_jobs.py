"""Like jobs.py, for prompts whose images are already spans, so that no processor is needed."""

import os
import pickle
import sys
from pathlib import Path
from queue import SimpleQueue

import torch
from msgspec.structs import replace

from tests.interpreter import use_interpreter
from tests.tiny_vision import prompt_with, random_images, reference_logprobs
from tp_engine import LLM, SamplingParams

# With so few tokens the output repeats, which gives drafts, and it never has an image's placeholder.
ALLOWED = [50, 51, 52]
PARAMS = SamplingParams(temperature=0, max_tokens=10, logprobs=0, ignore_eos=True, allowed_token_ids=ALLOWED)


def images_of(family):
    """The images of five prompts. The third differs from the first only in one pixel of its last image."""
    first, second = random_images(family)
    changed = second.copy()
    changed[-1, -1] ^= 128
    return [[first, second], [second, first], [first, changed], [first, second], []]


def rounds_of(family):
    prompts = [prompt_with(family, images) for images in images_of(family)]
    return [prompts[:2], prompts[2:]]


def check(model, outputs, tolerance=1e-3):
    """Compare the outputs for `rounds_of` with transformers' logprobs, and with its choice of token."""
    family = model.config.model_type
    for images, output in zip(images_of(family), outputs, strict=False):
        prompt, _ = prompt_with(family, images)
        tokens = output.token_ids
        assert len(tokens) == 10, output
        expected = reference_logprobs(model, prompt + tokens[:-1], images)[len(prompt) - 1 :]
        ours = torch.tensor([it[token].logprob for it, token in zip(output.logprobs, tokens, strict=True)])
        assert (ours - expected[range(10), tokens]).abs().max() < tolerance
        assert (ours - expected[:, ALLOWED].amax(1)).abs().max() < tolerance


def answer(llm, rounds, params=PARAMS):
    """Run each round's (tokens, spans) together, and return all the outputs."""
    outputs = []
    for prompts in rounds:
        jobs = [llm.engine.prepare(tokens, params) for tokens, _ in prompts]
        for job, (_, spans) in zip(jobs, prompts, strict=True):
            job.choices[0].request = replace(job.choices[0].request, spans=spans)
        finished = SimpleQueue()
        llm.engine.submit(jobs, on_finish=finished.put)
        for _ in jobs:
            finished.get(timeout=600)
        outputs += [job.choices[0].output for job in jobs]
    return outputs


if __name__ == "__main__":
    if os.environ.get("TRITON_INTERPRET"):
        use_interpreter()
    path, results = Path(sys.argv[1]), {}
    for key, (model, options, rounds) in pickle.loads(path.read_bytes()).items():
        with LLM(model, **options) as llm:
            outputs = answer(llm, rounds)
        results[key] = outputs, llm.stats(), llm.engine.error
    path.write_bytes(pickle.dumps(results))
