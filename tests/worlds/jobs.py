"""Run several engines in turn on one mpirun, which spares each of them the import of torch."""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from tests.interpreter import use_interpreter
from tp_engine import LLM, SamplingParams
from tp_engine.errors import TpEngineError
from tp_engine.launch import mpirun

ROOT = Path(__file__).parents[2]
SMALL = {"tokens_per_block": 4, "max_num_tokens": 24, "max_batch_size": 8, "max_tokens_in_paged_kvcache": 512}


@dataclass
class Outcome:
    outputs: list = field(default_factory=list)
    stats: dict = field(default_factory=dict)
    error: Exception | None = None

    @property
    def bits(self):
        return [(o.token_ids, o.logprobs, o.prompt_logprobs, o.text, o.finish_reason) for o in self.outputs]


def run_jobs(ranks, jobs, program="tests.worlds.jobs", python=sys.executable, timeout=900):
    """Each job is (model, options, [(prompt, params)]). Gives an Outcome under each job's key."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(jobs))
        module = [program, file.name]
        launcher = mpirun.command(ranks, module)[: -len(mpirun.python_command(module))]
        command = [*launcher, python, "-m", *module]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
        assert done.returncode == 0, done.stderr[-3000:]
        return {key: Outcome(*value) for key, value in pickle.loads(Path(file.name).read_bytes()).items()}


def mixed_requests(count, new_tokens, seed=0, vocab=290):
    """Shared prefixes and all sorts of lengths; greedy, sampled from odd ids, or penalised; with logprobs."""
    random = Random(seed)
    stems = [[random.randrange(3, vocab) for _ in range(length)] for length in (0, 9, 22)]
    styles = [
        {"temperature": 0},
        {"temperature": 0.9, "top_p": 0.9, "top_k": 40, "allowed_token_ids": range(3, vocab, 2)},
        {"temperature": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
        {"temperature": 0.2, "min_p": 0.05, "prompt_logprobs": 1},
    ]
    return [
        (
            random.choice(stems) + [random.randrange(3, vocab) for _ in range(random.randint(1, 30))],
            SamplingParams(
                max_tokens=random.randint(new_tokens // 2, new_tokens),
                seed=index,
                logprobs=2,
                ignore_eos=True,
                **styles[index % len(styles)],
            ),
        )
        for index in range(count)
    ]


def answer(llm, requests):
    prompts, params = zip(*requests, strict=True)
    outputs = [
        choice for result in llm.generate(prompts, params, use_tqdm=False) for choice in result.outputs
    ]
    return Outcome(outputs, llm.stats(), llm.engine.error)


if __name__ == "__main__":
    if os.environ.get("TRITON_INTERPRET"):
        use_interpreter()
    path, results = Path(sys.argv[1]), {}
    for key, (model, options, requests) in pickle.loads(path.read_bytes()).items():
        try:
            with LLM(model, **options) as llm:
                outcome = answer(llm, requests)
            results[key] = outcome.outputs, llm.stats(), outcome.error
        except TpEngineError as error:
            results[key] = [], {}, error
    path.write_bytes(pickle.dumps(results))
