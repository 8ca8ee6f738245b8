"""Warm-up: compile every kernel and capture every CUDA graph before the first request.

All ranks do this in lockstep.
"""

import math
from collections.abc import Iterator
from itertools import pairwise, zip_longest

import numpy as np

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.shapes import Shape, doublings, draft_warm_up_shapes, warm_up_shapes
from tp_engine.declarations.vision import COLOURS
from tp_engine.distributed.control import Control
from tp_engine.errors import EngineError
from tp_engine.messages import (
    ROW_SETTINGS,
    BlockTables,
    Failure,
    FailureKind,
    LogitEdits,
    Pixels,
    RowExtras,
    SamplingBatch,
    StepPlan,
    TowerWork,
)
from tp_engine.worker.model_runner import ModelRunner, failure_of
from tp_engine.worker.passes import Segment

ONE_TOKEN = Shape(tokens=1, sequences=1, max_query=1)
TRIED_TOKENS = 7  # How many other tokens are tried if token 0 gives an output that is not finite.


def warm_up(control: Control, runner: ModelRunner, every_variant: bool) -> None:
    """Run dummy steps, so that no request waits for a kernel to compile.

    `every_variant` runs every shape, which only Triton's compiler needs. Any other back end is ready after
    one step.
    """
    if not _run_step(control, runner, ONE_TOKEN):
        _check_other_tokens(control, runner)
    failures = [runner.rehearse(segment, shape) for segment, shape in _rehearsals(runner, every_variant)]
    for failure in _votes_against(control, next(filter(None, failures), None)):
        raise EngineError(
            f"rank {failure.rank} failed to run a head or a drafter before the first request: "
            f"{failure.cause}\n{failure.traceback}"
        )
    for work in dummy_images(runner.limits, every_variant):
        _run_step(control, runner, ONE_TOKEN, tower=work)
    if not every_variant:
        return
    shapes = dict.fromkeys([*warm_up_shapes(runner.limits), *runner.graphs.ladder])
    for shape, rows in zip_longest(shapes, doublings(runner.limits.logit_rows)):
        _run_step(control, runner, shape, rows or 1, with_extras=True)
        if rows and runner.shard.tp_size > 1:  # A slice of the logits takes other variants.
            _run_step(control, runner, ONE_TOKEN, rows)


def _rehearsals(runner: ModelRunner, every_variant: bool) -> Iterator[tuple[Segment, Shape]]:
    """Yield the heads and the drafter's forwards, with each shape that the dummy steps would not compile."""
    limits = runner.limits
    head_shapes = tuple(Shape(rows, rows, 1) for rows in doublings(limits.logit_rows))
    segments: list[tuple[Segment, tuple[Shape, ...]]] = []
    if runner.builder.head:
        batches = doublings(limits.max_batch_size) if limits.is_pooling else []
        segments.append((runner.builder.head, tuple(Shape(rows, rows, 1) for rows in batches)))
    if drafter := runner.builder.drafter:
        shapes = draft_warm_up_shapes(drafter.spec, limits)
        segments += [(forward, shapes[name]) for name, forward in drafter.forwards.items()]
        segments += [(head, head_shapes) for head in drafter.heads.values()]
    for segment, own in segments:
        for shape in dict.fromkeys([*own, *segment.graphs.ladder]) if every_variant else own[:1]:
            yield segment, shape


def dummy_images(limits: Limits, every_variant: bool) -> Iterator[TowerWork]:
    """Yield black images for the vision tower: one of a single token, or one of each size that compiles."""
    vision = limits.vision
    if vision is None:
        return
    longest = math.isqrt(vision.max_tokens)
    if vision.kind == "gemma4":
        longest = min(longest, vision.position_side // vision.merge_size)
    sides = doublings(longest) if every_variant else [1]
    for rows, columns in dict.fromkeys([*zip(sides, sides, strict=True), *pairwise(sides)]):
        shape = np.array([rows, columns]) * vision.patch_size * vision.merge_size
        image = Pixels.of(np.zeros((*shape, COLOURS), np.uint8), [1] * COLOURS, [0] * COLOURS)
        yield TowerWork(b"", 0, vision.layers, np.arange(rows * columns, dtype=np.int32).tobytes(), image)


def _check_other_tokens(control: Control, runner: ModelRunner) -> None:
    """Refuse to start unless one of a few other tokens gives a finite output.

    A few tokens that overflow fail only their own requests, but a model in which all do is broken.
    """
    vocab_size = runner.shard.arch.vocab_size
    for token in range(1, vocab_size, -(-vocab_size // TRIED_TOKENS)):
        if _run_step(control, runner, ONE_TOKEN, token=token):
            return
    raise EngineError(
        "The model's output is not finite for any token that was tried, so the engine does not start. "
        f"Its weights may be damaged, or it may overflow {runner.shard.precision.dtype}: try another --dtype."
    )


def capture_ladders(control: Control, runner: ModelRunner) -> list[Failure]:
    """Capture the CUDA graphs of every forward and head, and return any failures.

    Each graph is captured on all ranks together, and the first failure ends it: NCCL may talk to the other
    ranks during a capture, so none may go on after another has failed. Every step then runs eagerly.
    """
    own = [(segment, shape) for segment in runner.builder.segments for shape in segment.graphs.ladder]
    for index in range(max(control.agree(len(own)))):  # Only the last pipeline stage has heads.
        failure = _capture(runner, *own[index]) if index < len(own) else None
        if failures := _votes_against(control, failure):
            # torch does not clean up after a capture that CUDA invalidated, so no graph is safe to use.
            runner.drop_graphs()
            _check_device_survived(control, runner, failures[0])
            return failures
    return []


def _capture(runner: ModelRunner, segment: Segment, shape: Shape) -> Failure | None:
    try:
        segment.capture(shape)
    except Exception as error:
        return failure_of(error, runner.rank)
    return None


def _votes_against(control: Control, own: Failure | None) -> list[Failure]:
    return [vote for vote in control.agree(own) if vote is not None]


def _check_device_survived(control: Control, runner: ModelRunner, cause: Failure) -> None:
    try:
        _run_step(control, runner, ONE_TOKEN)
    except EngineError as error:
        raise EngineError(
            f"Run with --enforce_eager. A CUDA graph could not be captured ({cause.cause}), and then {error}"
        ) from error


def _run_step(
    control: Control,
    runner: ModelRunner,
    shape: Shape,
    rows: int = 1,
    with_extras: bool = False,
    token: int = 0,
    tower: TowerWork | None = None,
) -> bool:
    """Run a dummy step of one token on an unused page, and return whether its output was finite.

    The step is padded to `shape`, and sampled `rows` times.
    """
    zero = np.int32(0).tobytes()
    one = np.int32(1).tobytes()
    plan = StepPlan(
        token_ids=np.int32(token).tobytes(),
        query_lens=one,
        context_lens=one,
        tables=BlockTables.whole([[[0]] * len(runner.limits.cache_groups)]),
        rows=zero * rows,
        tower=[tower] if tower else [],
    )
    settings = bytes(rows * ROW_SETTINGS.itemsize)
    if runner.shard.tp_size > 1 and not with_extras:
        plan.plain_settings = settings
    sampling = None
    if runner.shard.rank == 0:
        extras = (
            {0: _every_extra(runner.shard.arch.vocab_size, runner.limits.max_logprobs)} if with_extras else {}
        )
        sampling = SamplingBatch(settings, extras)
    runner.launch(plan, sampling, shape)
    outcome = runner.collect()

    failures = _votes_against(control, outcome if isinstance(outcome, Failure) else None)
    for failure in failures:
        if failure.kind is not FailureKind.NAN:
            raise EngineError(
                f"rank {failure.rank} failed a forward of {shape.tokens} tokens before the first request: "
                f"{failure.cause}\n{failure.traceback}"
            )
    return not failures


def _every_extra(vocab_size: int, max_logprobs: int) -> RowExtras:
    """Sampling options that run every optional kernel, since CUDA loads each of torch's on first use."""
    no_change = LogitEdits(
        ids=np.zeros(1, np.int64), penalties=np.ones(1, np.float32), addends=np.zeros(1, np.float32)
    )
    every_token = np.packbits(np.ones(vocab_size, bool), bitorder="little").tobytes()
    return RowExtras(edits=no_change, allowed=every_token, top_logprobs=max_logprobs)
