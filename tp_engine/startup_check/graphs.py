"""Compares replayed steps with eager ones on the loaded model, before any request meets a graph.

At each shape a prompt and the step after it are replayed, and then run eagerly with the same padding. The
two steps differ in their tokens, positions and lengths, so a graph that holds a stale input gets one wrong.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tp_engine.declarations.shapes import Shape, head_ladder
from tp_engine.distributed.control import Control
from tp_engine.errors import EngineError
from tp_engine.messages import ROW_SETTINGS, BlockTables, Failure, FailureKind, SamplingBatch, StepPlan
from tp_engine.worker.model_runner import ModelRunner

MAX_SEQUENCES = 4
MAX_QUERY = 24
# NCCL may add three or more ranks' parts in another order within a graph. A stale input is off by far more.
REORDERED_SUM_TOLERANCE = 0.1


def objection_to_graphs(
    control: Control, runner: ModelRunner, shapes: Sequence[Shape], pages: int, has_exact_sums: bool
) -> str | None:
    """Why the graphs cannot be trusted, or None. Every rank calls this at once, and gets the same answer.

    `pages` is the size of the KV pool, in which nothing is held yet.
    """
    for shape in shapes:
        plans = list(_two_steps(runner, shape, pages))
        replayed = [it for plan in plans for it in _outputs(control, runner, plan, shape, replays=True)]
        eager = [it for plan in plans for it in _outputs(control, runner, plan, shape, replays=False)]
        own = None
        if not all(_agree(*pair, has_exact_sums) for pair in zip(replayed, eager, strict=True)):
            own = f"a replayed step of {shape.tokens} tokens differs from the eager one on rank {runner.rank}"
        if objection := next(filter(None, control.agree(own)), None):
            return str(objection)
    return None


def _two_steps(runner: ModelRunner, shape: Shape, pages: int) -> Iterator[StepPlan]:
    """A few sequences' first tokens and then their next ones, each of which fits the shape."""
    limits = runner.limits
    sequences = min(MAX_SEQUENCES, shape.sequences, limits.state_slots or MAX_SEQUENCES)
    while sequences > 1 and sequences * limits.table_entries(2) > pages:
        sequences -= 1
    lengths = range(1, min(limits.max_seq_len, 2 * MAX_QUERY) + 1)
    room = max(length for length in lengths if sequences * limits.table_entries(length) <= pages)
    query = max(1, min(shape.max_query, shape.tokens // sequences, room // 2))
    free_pages = iter(range(pages))
    tables = [
        [list(islice(free_pages, group.pages_for(room))) for group in limits.cache_groups]
        for _ in range(sequences)
    ]
    last_tokens = np.arange(1, sequences + 1) * query - 1
    # A head is compared at a size of its own graphs, since an eager head is not padded.
    has_head_graph = runner.graphs.ladder and Shape(shape.tokens, shape.tokens, 1) in head_ladder(limits)
    rows = shape.tokens if has_head_graph else 1
    generator = np.random.default_rng(shape.tokens)
    for step in range(min(2, room)):
        plan = StepPlan(
            token_ids=_words(generator.integers(runner.shard.arch.vocab_size, size=sequences * query)),
            query_lens=_words([query] * sequences),
            context_lens=_words([(step + 1) * query] * sequences),
            tables=BlockTables.whole(tables),
            rows=_words(np.sort(np.arange(rows) % (sequences * query))),
        )
        if limits.state_slots and step == 0:
            plan.state_sources = _words([-1] * sequences)
            plan.state_saves = _words(np.stack([last_tokens, np.arange(sequences)], axis=1))
        elif limits.state_slots:
            plan.state_sources = _words(range(sequences))
        yield plan


def _words(values: object) -> bytes:
    return np.asarray(values, np.int32).tobytes()


def _outputs(
    control: Control, runner: ModelRunner, plan: StepPlan, shape: Shape, replays: bool
) -> list[Tensor]:
    """Run a step, and copy this rank's results to the host.

    They are the forward's hidden states, [tokens, hidden], and any head's tokens and scores, [rows, 2].
    """
    settings = np.zeros(plan.num_rows, ROW_SETTINGS)
    settings["temperature"] = settings["top_p"] = 1
    settings["seed"] = np.arange(plan.num_rows)
    if runner.shard.tp_size > 1:
        plan.plain_settings = settings.tobytes()
    sampling = SamplingBatch(settings.tobytes(), {}) if runner.shard.rank == 0 else None
    runner.launch(plan, sampling, shape, replays)
    outcome = runner.collect()
    is_error = isinstance(outcome, Failure) and outcome.kind is not FailureKind.NAN
    for failure in filter(None, control.agree(outcome if is_error else None)):
        kind, advice = ("replayed", " Run with --enforce_eager.") if replays else ("eager", "")
        raise EngineError(
            f"rank {failure.rank} failed a {kind} step of {shape.tokens} tokens in the start-up check: "
            f"{failure.cause}{advice}\n{failure.traceback}"
        )
    buffer = "normed" if runner.shard.stage.is_last else "residual"
    states = runner.buffers[buffer][: plan.num_tokens, : runner.shard.arch.hidden_size]
    outputs = [states.to("cpu", copy=True).float()]
    if runner.head:
        columns = [runner.buffers[name][: plan.num_rows].cpu().double() for name in ("sampled", "checks")]
        outputs.append(torch.stack(columns, dim=1))
    return [it.nan_to_num(0, 0, 0) for it in outputs]  # A token may overflow either way.


def _agree(replayed: Tensor, eager: Tensor, has_exact_sums: bool) -> bool:
    if has_exact_sums:
        return torch.equal(replayed, eager)
    errors = (replayed - eager).norm(dim=1) / eager.norm(dim=1).clamp(min=1e-30)
    return bool(errors.median() <= REORDERED_SUM_TOLERANCE)
