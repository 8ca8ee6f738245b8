"""gptManagerBenchmark's figures, under its names and in its order."""

import math
from statistics import fmean

from tp_engine.benchmarks.bench.harness import Trial
from tp_engine.messages import Stats
from tp_engine.user_files.replacing import FileKind

Report = dict[str, int | float]
CSV = FileKind("a report that bench wrote", rb"num_samples,num_error_samples,[^\n]*\n[\d.,]*\n\Z")
PERCENTILES = (99, 90, 50)


def summarize(trials: list[Trial], speculation: Report) -> Report:
    """A failed request adds to the time and to nothing else."""
    good = [trial for trial in trials if trial.error is None]
    seconds = max(trial.ended for trial in trials) - trials[0].sent
    times_to_first_token = []
    gaps_between_tokens = []
    for trial in good:
        if trial.first_token is not None:
            times_to_first_token.append(trial.first_token - trial.sent)
            if trial.tokens > 1:
                gaps_between_tokens.append((trial.ended - trial.first_token) / (trial.tokens - 1))
    return {
        "num_samples": len(good),
        "num_error_samples": len(trials) - len(good),
        "total_latency(ms)": 1000 * seconds,
        "seq_throughput(seq/sec)": len(good) / seconds,
        "token_throughput(token/sec)": sum(trial.tokens for trial in good) / seconds,
        **speculation,
        **_spread("sequence_latency", [trial.ended - trial.sent for trial in good]),
        **_spread("time_to_first_token", times_to_first_token),
        **_spread("inter_token_latency", gaps_between_tokens),
    }


def acceptance(before: Stats, after: Stats) -> Report:
    """How speculation fared between two moments."""
    steps = max(1, after.sampling_steps - before.sampling_steps)
    return {
        "avg_acceptance_rate(tokens/decoding steps)": (after.output_tokens - before.output_tokens) / steps,
        "num_draft_tokens": after.draft_tokens - before.draft_tokens,
        "num_accepted_draft_tokens": after.accepted_draft_tokens - before.accepted_draft_tokens,
    }


def step_counts(before: Stats, after: Stats) -> Report:
    """The work since `before`, and every failure, since one in warm-up is a failure too."""
    return {
        "num_steps": after.steps - before.steps + before.failed_steps,
        "num_failed_steps": after.failed_steps,
        "num_recovered_steps": after.recovered_steps,
        "num_preemptions": after.preemptions - before.preemptions,
        "num_cached_tokens": after.cached_tokens - before.cached_tokens,
    }


def _spread(name: str, seconds: list[float]) -> Report:
    if not seconds:
        return {}
    ordered = sorted(seconds)
    percentiles = {f"p{p}": ordered[math.ceil(p * len(ordered) / 100) - 1] for p in PERCENTILES}
    figures = {"avg": fmean(ordered), "max": ordered[-1], "min": ordered[0], **percentiles}
    return {f"{stat}_{name}(ms)": 1000 * value for stat, value in figures.items()}


def to_lines(report: Report) -> str:
    return "".join(f"[BENCHMARK] {name} {_spell(value)}\n" for name, value in report.items())


def to_csv(report: Report) -> str:
    """The names are ours and the values are numbers, so nothing needs quoting."""
    return f"{','.join(report)}\n{','.join(map(_spell, report.values()))}\n"


def _spell(value: int | float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.2f}"
