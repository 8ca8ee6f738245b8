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
from tests.gpu_check.faults import planted
from tests.gpu_check.oracle import Oracle
from tests.gpu_check.variants import from_arguments
from tests.interpreter import use_interpreter
from tests.tiny import FAMILIES, tiny_model
from tp_engine import LLM, SamplingParams
from tp_engine.kernels.cases.verdict import Check, describe
from tp_engine.kernels.ops import torch_dtype
from tp_engine.launch import external_mpirun

PROMPT = [5, 6, 7, 8]
FAVOURED = (10, 100, 200)  # With a bias, so that penalties decide between them.
PENALTY = 2.0  # Well over any rounding error, so that a count which lags by a token shows.
DRAWS = 4096
CHOICES = 128  # Of one request, at most.
KEPT = 8  # The likeliest ids, whose frequencies are compared.
MAX_DEVIATION = 5  # Standard deviations of a count. A sound sampler passes with all but one seed in 100,000.


class Steps:
    """Each check runs on the same engine, which overlaps its steps."""

    def __init__(self, llm, reference, size):
        self.llm = llm
        self.exact = Oracle(reference)
        self.narrow = Oracle(reference, torch_dtype(size.options["dtype"]))
        self.size = size
        self.greedy = SamplingParams(max_tokens=2 * size.new_tokens, temperature=0, ignore_eos=True)

    def decoding_beside_a_long_prompt(self):
        long_prompt = [3 + index % 280 for index in range(self.size.options["max_num_tokens"] + 9)]
        prompts = [PROMPT, PROMPT[:2], long_prompt]
        results = self.llm.generate(prompts, self.greedy, use_tqdm=False)
        outputs = [result.outputs[0].token_ids for result in results]
        return self._are_greedy(prompts, outputs)

    def plain_sampling_draws_what_whole_logits_do(self):
        """Logprobs need whole logits. Without them, each rank draws from its slice."""
        plain = replace(self.greedy, temperature=3, seed=0)
        tokens = self._answer(plain).token_ids
        return Check(tokens == self._answer(replace(plain, logprobs=0)).token_ids, str(tokens))

    def top_k_and_top_p(self):
        output = self._answer(replace(self.greedy, temperature=5, top_k=4, top_p=0.9, seed=0, logprobs=4))
        places = [sum(value > own.value for _, value in own.top) for own in output.logprobs]
        return Check(0 < max(places) < 4, f"the tokens' places were {places}")

    def draws_follow_the_probabilities(self):
        """With a temperature alone, and with top-k. The probabilities are the engine's own logprobs."""
        temperature = 0.5
        top = self._answer(SamplingParams(max_tokens=1, temperature=0, logprobs=KEPT)).logprobs[0].top
        ids = [id for id, _ in top]
        logprobs = torch.tensor([value for _, value in top], dtype=torch.float64)
        deviations = [
            self._deviation(ids, logprobs.exp(), temperature=1),
            self._deviation(ids, (logprobs / temperature).softmax(0), temperature=temperature, top_k=KEPT),
        ]
        figures = " and ".join(f"{deviation:.1f}" for deviation in deviations)
        text = f"in {DRAWS} draws counts are {figures} standard deviations off, of {MAX_DEVIATION} allowed"
        return Check(max(deviations) <= MAX_DEVIATION, text)

    def penalties_overlap(self):
        params = replace(self.greedy, frequency_penalty=PENALTY, logit_bias=dict.fromkeys(FAVOURED, 100))
        before = self.llm.stats()["overlapped_steps"]
        tokens = self._answer(params).token_ids
        if self.llm.stats()["overlapped_steps"] - before != len(tokens) - 1:
            return Check(False, "some steps did not overlap")
        return self._are_greedy([PROMPT], [tokens], params)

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

    def _deviation(self, ids, probabilities, **settings):
        """The furthest that the count of any of these ids is from its expectation, in standard deviations."""
        seeds = range(DRAWS // CHOICES)
        params = [
            SamplingParams(max_tokens=1, n=CHOICES, seed=seed, ignore_eos=True, **settings) for seed in seeds
        ]
        results = self.llm.generate([PROMPT] * len(params), params, use_tqdm=False)
        counts = Counter(output.token_ids[0] for result in results for output in result.outputs)
        expected = DRAWS * probabilities
        differences = torch.tensor([counts[id] for id in ids]) - expected
        return (differences.abs() / (expected * (1 - probabilities)).sqrt()).max().item()

    def _are_greedy(self, prompts, outputs, params=None):
        """Whether each token is the best by transformers' logits, or within a rounding error of the best."""
        shortfall = 0.0
        rounding_error = 0.0
        for prompt, tokens in zip(prompts, outputs, strict=True):
            assert len(tokens) == self.greedy.max_tokens, "a request ended early"
            run = {"tokens": prompt + tokens[:-1], "first": len(prompt) - 1}
            logprobs = self.exact.run(**run).logprobs  # [new tokens, vocab]
            errors = (self.narrow.run(**run).logprobs - logprobs).abs()
            rounding_error = max(rounding_error, errors.max().item())
            for position, row in enumerate(logprobs if params else ()):
                for token, bias in params.logit_bias.items():
                    row[token] += bias
                for token, count in Counter(tokens[:position]).items():
                    row[token] -= count * params.frequency_penalty
            shortfalls = logprobs.amax(1) - logprobs[range(len(tokens)), tokens]
            shortfall = max(shortfall, shortfalls.max().item())
        allowed = 2 * rounding_error  # The token and the best one may each be off by that much.
        return Check(
            shortfall <= allowed,
            f"the worst token is {shortfall:.4f} below the best, of {allowed:.4f} allowed",
        )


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
    elif size.options.get("kernels") == "triton":
        use_interpreter()
    external_mpirun.take_place()
    show_the_all_reduces_choice()
    for variant in variants:
        with tempfile.TemporaryDirectory() as folder:
            model = tiny_model(Path(folder), **FAMILIES[variant.model] | size.config)
            switches = {"overlap_steps": True, "enable_kv_cache_reuse": False, "speculative": "none"}
            with planted(variant.fault), LLM(model, **size.options | switches | variant.options) as llm:
                steps = Steps(llm, reference_model(model), size)
                for name in (name for name in vars(Steps) if not name.startswith("_")):
                    try:
                        check = getattr(steps, name)()
                    except Exception as error:
                        traceback.print_exc()
                        check = Check(False, describe(error))
                    text = f"{variant}: {name.replace('_', ' ')}: {check.text}"
                    print(Check(check.passed, text), flush=True)


if __name__ == "__main__":
    main(*from_arguments(*sys.argv[1:]))
