"""Which shapes of step are replayed from a graph. Every rank pads a step to the same shape."""

from collections.abc import Callable

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.shapes import Shape, graph_ladder

KEPT_RECORDINGS = 128

Graph = Callable[[], None]


class Graphs:
    """A runner's captured forwards. This base class captures none."""

    def __init__(self) -> None:
        self.captured: dict[Shape, Graph] = {}
        self.ladder: tuple[Shape, ...] = ()  # To be captured before the first request.

    def shape_for(self, exact: Shape) -> Shape | None:
        """The shape at which a step of this size is replayed."""
        return None

    def graph_at(self, shape: Shape, capture: Callable[[Shape], None]) -> Graph:
        """For a shape from `shape_for`. `capture` adds one to `captured`."""
        return self.captured[shape]

    def record_again(self) -> None:
        """The forward's ranges have changed. Only a CPU's recordings hold any."""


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


class ExactGraphs(Graphs):
    """For a CPU, which would compute any padding. Each size is recorded when it first comes.

    That costs less than one eager forward, whose Python runs with cold caches between the kernels.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._max_batch_size = limits.max_batch_size

    def shape_for(self, exact: Shape) -> Shape:
        tokens = exact.tokens
        return Shape(tokens, min(tokens, self._max_batch_size), tokens, exact.is_draft)

    def graph_at(self, shape: Shape, capture: Callable[[Shape], None]) -> Graph:
        if shape not in self.captured:
            if len(self.captured) == KEPT_RECORDINGS:
                del self.captured[next(iter(self.captured))]
            capture(shape)
        return self.captured[shape]

    def record_again(self) -> None:
        self.captured.clear()
