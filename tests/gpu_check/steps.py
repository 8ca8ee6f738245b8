"""What happens around a forward: mixed steps, overlap, and each way to choose a token."""

import logging
import re
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from tests.checkpoints.reference import reference_model
from tests.gpu_check import models
from tests.gpu_check.variants import from_arguments
from tests.interpreter import use_interpreter
from tests.tiny import FAMILIES, tiny_model
from tp_engine import LLM, SamplingParams
from tp_engine.kernels.verdict import Check, describe
from tp_engine.launch import external_mpirun

PROMPT = [5, 6, 7, 8]
FAVOURED = (10, 100, 200)  # With a bias, so that penalties decide between them.
PENALTY = 2.0  # Well over the tolerance, so that a count which lags by a token shows.


class Steps:
    """Each check runs on the same engine, which overlaps its steps."""

    def __init__(self, llm, reference, size):
        self.llm = llm
        self.reference = reference
        self.size = size
        self.tolerance = models.TOLERANCE[size.options["dtype"]]
        self.greedy = SamplingParams(max_tokens=2 * size.new_tokens, temperature=0, ignore_eos=True)

    def decoding_beside_a_long_prompt(self):
        long_prompt = [3 + index % 280 for index in range(self.size.options["max_num_tokens"] + 9)]
        prompts = [PROMPT, PROMPT[:2], long_prompt]
        results = self.llm.generate(prompts, self.greedy, use_tqdm=False)
        outputs = [result.outputs[0].token_ids for result in results]
        return self._close(max(map(self._shortfall, prompts, outputs)))

    def plain_sampling_draws_what_whole_logits_do(self):
        """Logprobs need whole logits. Without them, each rank draws from its slice."""
        plain = replace(self.greedy, temperature=3, seed=0)
        tokens = self._answer(plain).token_ids
        return Check(tokens == self._answer(replace(plain, logprobs=0)).token_ids, str(tokens))

    def top_k_and_top_p(self):
        output = self._answer(replace(self.greedy, temperature=5, top_k=4, top_p=0.9, seed=0, logprobs=4))
        places = [sum(value > own.value for _, value in own.top) for own in output.logprobs]
        return Check(0 < max(places) < 4, f"the tokens' places were {places}")

    def penalties_overlap(self):
        params = replace(self.greedy, frequency_penalty=PENALTY, logit_bias=dict.fromkeys(FAVOURED, 100))
        before = self.llm.stats()["overlapped_steps"]
        tokens = self._answer(params).token_ids
        if self.llm.stats()["overlapped_steps"] - before != len(tokens) - 1:
            return Check(False, "some steps did not overlap")
        return self._close(self._shortfall(PROMPT, tokens, params))

    def grammars_overlap(self):
        pattern = f"[0-9]{{{self.greedy.max_tokens}}}"
        params = SamplingParams(max_tokens=64, temperature=1, seed=0, structured_outputs={"regex": pattern})
        before = self.llm.stats()["overlapped_steps"]
        output = self._answer(params)
        overlapped = self.llm.stats()["overlapped_steps"] - before
        figures = output.error or f"{output.text!r}, with {overlapped} steps overlapped"
        return Check(re.fullmatch(pattern, output.text) is not None and overlapped > 0, figures)

    def no_step_failed_or_ran_eagerly(self):
        stats = self.llm.stats()
        problems = models.unmet_expectations(self.llm.engine.options, stats, capture_fails=False)
        causes = [failure["cause"] for failure in stats["failures"]]
        return Check(not problems, "; ".join([f"{stats['steps']} steps", *problems, *causes[:1]]))

    def _answer(self, params):
        return self.llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0]

    def _shortfall(self, prompt, tokens, params=None):
        """How far below the best, by transformers' logits, the worst of these greedy tokens is."""
        assert len(tokens) == self.greedy.max_tokens, "a request ended early"
        with torch.no_grad():
            logits = self.reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        for position, row in enumerate(logits if params else ()):
            for token, bias in params.logit_bias.items():
                row[token] += bias
            for token, count in Counter(tokens[:position]).items():
                row[token] -= count * params.frequency_penalty
        return (logits.amax(1) - logits[range(len(tokens)), tokens]).max().item()

    def _close(self, error):
        return Check(error <= self.tolerance, f"{error:.4f} of {self.tolerance} allowed")


def forbid_waits():
    """Make a step fail if it waits for the GPU before it is collected. This reaches ranks under mpirun."""
    from tp_engine.worker.model_runner import ModelRunner

    @contextmanager
    def waits_are_errors():
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    ModelRunner.launch = waits_are_errors()(ModelRunner.launch)
    ModelRunner.sample = waits_are_errors()(ModelRunner.sample)


def show_the_all_reduces_choice():
    class Verdicts(logging.Handler):
        def emit(self, record):
            line = record.getMessage()
            if "one shot" in line:  # A machine with no NVLink has nothing to try.
                print(Check("never" not in line or "NVLink" in line, line), flush=True)

    logging.getLogger("tp_engine").addHandler(Verdicts())
    logging.getLogger("tp_engine").setLevel(logging.INFO)


def main(size_name, variants):
    size = models.SIZES[size_name]
    if size_name == "full":
        forbid_waits()
    else:
        use_interpreter()
    external_mpirun.take_place()
    show_the_all_reduces_choice()
    for variant in variants:
        with tempfile.TemporaryDirectory() as folder:
            model = tiny_model(Path(folder), **FAMILIES[variant.model] | size.config)
            switches = {"overlap_steps": True, "enable_kv_cache_reuse": False}
            with LLM(model, **size.options | switches | variant.options) as llm:
                steps = Steps(llm, reference_model(model), size)
                for name in (name for name in vars(Steps) if not name.startswith("_")):
                    try:
                        passed, figures = getattr(steps, name)()
                    except Exception as error:
                        traceback.print_exc()
                        passed, figures = False, describe(error)
                    print(Check(passed, f"{variant}: {name.replace('_', ' ')}: {figures}"), flush=True)


if __name__ == "__main__":
    main(*from_arguments(*sys.argv[1:]))
