"""A step as a list of passes, and the builder that makes the list from a plan.

A pass runs a forward and ends in a head. The model's own pass comes first, and a drafter's follow it. The
forward and the head are each a *segment*, which has its own collectives and its own CUDA graphs.

The list depends only on the plan, and is made before anything that can fail. So all ranks agree on it, and a
rank that fails can still join the collectives of the segments that remain.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tp_engine.declarations.collectives import Collective
from tp_engine.declarations.drafters import Chain, DrafterSpec, DraftPass, StepTokens
from tp_engine.declarations.shapes import Shape
from tp_engine.distributed.collectives import Collectives
from tp_engine.kernels.ops import Ops
from tp_engine.messages import CatchUp, Drafting, SamplingBatch, StepPlan
from tp_engine.model_executor.context import StepInputs
from tp_engine.worker.graphs import Graphs
from tp_engine.worker.inputs import Inputs


class Segment(ABC):
    """The part of a pass that one graph can hold: a forward, or a head."""

    def __init__(self, ops: Ops, collectives: Collectives, graphs: Graphs) -> None:
        self.ops = ops
        self.collectives = collectives
        self.graphs = graphs

    @abstractmethod
    def collectives_at(self, shape: Shape) -> tuple[Collective, ...]:
        """Return the collectives that `run` performs, in order."""

    @abstractmethod
    def run(self, shape: Shape) -> None:
        """Launch the segment's kernels. It allocates nothing, and reads only buffers that never move."""

    def capture(self, shape: Shape) -> None:
        """Capture the segment at this shape as a graph."""
        self.graphs.captured[shape] = self.ops.capture(partial(self._run_alone, shape))

    def _run_alone(self, shape: Shape) -> None:
        # Some back ends replay by calling this again, so the current list of collectives is set aside.
        with self.collectives.only(self.collectives_at(shape), shape.tokens):
            self.run(shape)


class Forward(Segment):
    """The layers of a pass."""

    def __init__(
        self,
        layers: Callable[[StepInputs], None] | None,
        declared: tuple[Collective, ...],
        inputs: Inputs,
        ops: Ops,
        collectives: Collectives,
        graphs: Graphs,
    ) -> None:
        """`layers` is None if another rank runs them alone, as it does a draft model's."""
        super().__init__(ops, collectives, graphs)
        self.layers = layers
        self.declared = declared
        self.inputs = inputs

    def collectives_at(self, shape: Shape) -> tuple[Collective, ...]:
        return self.declared

    def run(self, shape: Shape) -> None:
        if self.layers:
            self.layers(self.inputs.step(shape))

    def capture(self, shape: Shape) -> None:
        if self.layers:
            super().capture(shape)
        else:
            self.graphs.captured[shape] = partial(self.run, shape)


class Head(Segment):
    """The end of a pass, which turns some rows of the final hidden states into results.

    Its shape has one token for each of those rows.
    """

    def capture(self, shape: Shape) -> None:
        if self.ops.device.type == "cpu":  # A CPU's recording would leave out a head's calls to torch.
            self.graphs.captured[shape] = partial(self._run_alone, shape)
        else:
            super().capture(shape)

    @abstractmethod
    def call(self, plan: StepPlan, sampling: SamplingBatch | None, rows: int, may_replay: bool) -> "Call":
        """Decide how the head runs on this many rows of a step."""


class Call(NamedTuple):
    """One run of a segment within a step."""

    segment: Segment | None  # None for the transfers between pipeline stages, which are only collectives.
    shape: Shape  # With any padding.
    collectives: tuple[Collective, ...]
    replays: bool = False  # Whether it is replayed from a graph.


class Pass(NamedTuple):
    """One pass of a step."""

    forward: Call | None
    head: Call | None  # On every pipeline stage but the last, the model's pass ends by sending its states.
    receive: Call | None = None  # The hidden states of the stage before.
    tokens: StepTokens | Chain | CatchUp | None = None  # What a drafter's forward reads.
    drafts: int = 0  # How many drafts its head samples for each sequence.
    tower: Call | None = None  # Layers of the vision tower, which come before the forward.

    @property
    def head_rows(self) -> int:
        """The rows of the head's inputs, with any padding."""
        return self.head.shape.tokens if self.head and self.head.segment else 0

    def token_count(self, plan: StepPlan) -> int:
        """Return the number of tokens that its forward has in this step, without padding."""
        if isinstance(self.tokens, Chain) and plan.drafting:
            return self.tokens.length * plan.drafting.num_sequences
        return (self.tokens if isinstance(self.tokens, CatchUp) else plan).num_tokens


def calls_of(passes: list[Pass]) -> Iterator[Call]:
    """Yield all the calls of these passes, in order."""
    for it in passes:
        yield from filter(None, (it.tower, it.receive, it.forward, it.head))


class DraftSegments(NamedTuple):
    """A drafter's segments, by the names that its spec uses."""

    spec: DrafterSpec
    forwards: dict[str, Forward]
    heads: dict[str, Head]


class PassBuilder:
    """Makes the list of passes for each of a rank's steps."""

    def __init__(
        self,
        forward: Forward,
        head: Head | None,
        drafter: DraftSegments | None,
        receives: tuple[Collective, ...],
        sends: tuple[Collective, ...],
    ) -> None:
        """Only the last pipeline stage has a head or a drafter."""
        self.forward = forward
        self.head = head
        self.drafter = drafter
        self.receives = receives
        self.sends = sends

    @property
    def segments(self) -> list[Segment]:
        """All of the rank's segments, in an order that is the same on every rank of its stage."""
        own: list[Segment] = [self.forward, *filter(None, [self.head])]
        if self.drafter is None:
            return own
        return [*own, *self.drafter.forwards.values(), *self.drafter.heads.values()]

    def build(
        self, plan: StepPlan, sampling: SamplingBatch | None, shape: Shape | None, replays: bool
    ) -> list[Pass]:
        """List a step's passes. If `shape` is given, it and `replays` say how the model's forward runs."""
        if shape is None:
            replays = not plan.injection  # An injected fault changes what a segment does.
            exact = _exact_shape(plan.num_tokens, plan.query_lens)
            forward = _forward_call(self.forward, exact, replays and not (plan.embeddings or plan.images))
        else:
            forward = Call(self.forward, shape, self.forward.declared, replays)
        head = _transfer(self.sends, plan, forward)
        if self.head and plan.rows:
            head = self.head.call(plan, sampling, plan.num_rows, replays)
        passes = [Pass(forward, head, _transfer(self.receives, plan, forward))]
        if self.drafter and plan.drafting:
            passes += self._draft_passes(self.drafter, plan, plan.drafting, forward, replays)
        return passes

    def _draft_passes(
        self, drafter: DraftSegments, plan: StepPlan, drafting: Drafting, model: Call, may_replay: bool
    ) -> Iterator[Pass]:
        sequences = drafting.num_sequences

        def forward_call(draft: DraftPass) -> Call | None:
            if draft.forward is None:
                return None
            forward = drafter.forwards[draft.forward]
            if isinstance(draft.tokens, Chain):
                length = draft.tokens.length
                return _forward_call(forward, Shape(sequences * length, sequences, length), may_replay)
            # It reads the inputs that the model's forward has left, so it must have the same padding.
            has_graph = model.replays and forward.graphs.has(model.shape)
            return Call(forward, model.shape, forward.declared, has_graph)

        if (catch_up := drafting.catch_up) and drafter.spec.catch_up:
            exact = _exact_shape(catch_up.num_tokens, catch_up.query_lens)
            call = _forward_call(drafter.forwards[drafter.spec.catch_up], exact, may_replay)
            yield Pass(call, head=None, tokens=catch_up)
        for draft in drafter.spec.passes(drafting.length):
            if draft.head is None:
                yield Pass(forward_call(draft), head=None, tokens=draft.tokens)
            else:
                head = drafter.heads[draft.head].call(plan, None, sequences * draft.drafts, may_replay)
                yield Pass(forward_call(draft), head, tokens=draft.tokens, drafts=draft.drafts)


def _exact_shape(tokens: int, query_lens: bytes) -> Shape:
    """A forward's shape before padding. An empty step still runs, on one token of padding."""
    lens = memoryview(query_lens).cast("i")
    return Shape(tokens=max(1, tokens), sequences=max(1, len(lens)), max_query=max(lens, default=1))


def _forward_call(forward: Forward, exact: Shape, may_replay: bool) -> Call:
    padded = forward.graphs.shape_for(exact) if may_replay else None
    return Call(forward, padded or exact, forward.declared, replays=padded is not None)


def _transfer(hand_overs: tuple[Collective, ...], plan: StepPlan, forward: Call) -> Call | None:
    """Size the transfers between pipeline stages to the unpadded tokens, or to one for an empty step."""
    if not hand_overs:
        return None
    return Call(None, forward.shape, tuple(it._replace(rows=max(1, plan.num_tokens)) for it in hand_overs))
