"""Which shapes of step are replayed from a graph. Every rank holds the same shapes, so they all agree."""

from collections import Counter
from collections.abc import Callable

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.shapes import MAX_GRAPH_TOKENS, Shape, graph_ladder

CAPTURE_AFTER = 2  # Eager runs of a shape.

Graph = Callable[[], None]


class Graphs:
    """A runner's captured forwards. This base class captures none."""

    def __init__(self) -> None:
        self.captured: dict[Shape, Graph] = {}
        self.ladder: tuple[Shape, ...] = ()  # To be captured before the first request.
        self.due: list[Shape] = []  # To be captured before the next step.

    def shape_for(self, exact: Shape) -> Shape | None:
        """The shape at which a step of this size is replayed, now or once that is captured."""
        return None

    def note_eager_run(self, shape: Shape) -> None:
        """A step has run at a shape from `shape_for` that is not captured."""

    def take_due(self) -> list[Shape]:
        due = self.due
        self.due = []
        return due


class LadderGraphs(Graphs):
    """For a GPU, where a capture is slow and takes memory, and padding costs little."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self.ladder = graph_ladder(limits)

    def shape_for(self, exact: Shape) -> Shape | None:
        for shape in self.ladder:
            if shape.holds(exact):
                return shape if shape in self.captured else None
        return None


class RecurringGraphs(Graphs):
    """For a CPU, which would compute any padding. Its captures are cheap, so each size has its own."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._max_batch_size = limits.max_batch_size
        self._eager_runs: Counter[Shape] = Counter()

    def shape_for(self, exact: Shape) -> Shape | None:
        tokens = exact.tokens
        if tokens > MAX_GRAPH_TOKENS:
            return None
        return exact._replace(sequences=min(tokens, self._max_batch_size), max_query=tokens)

    def note_eager_run(self, shape: Shape) -> None:
        self._eager_runs[shape] += 1
        if self._eager_runs[shape] == CAPTURE_AFTER:
            self.due.append(shape)
