"""CUDA graph padding: the choice of the captured shape at which a step is replayed.

Every rank pads a step to the same shape. On a CPU, a graph is a recording of the forward's kernel calls.
"""

from collections.abc import Callable

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.shapes import Shape, graph_ladder

MAX_RECORDINGS = 128

Graph = Callable[[], None]


class Graphs:
    """A model runner's captured forwards, by shape. This base class captures none, so every step is eager."""

    def __init__(self) -> None:
        self.captured: dict[Shape, Graph] = {}
        self.ladder: tuple[Shape, ...] = ()  # The capture sizes, which are captured before the first request.

    def shape_for(self, exact: Shape) -> Shape | None:
        """The padded shape at which a step of this size is replayed, or None if it runs eagerly."""
        return None

    def graph_at(self, shape: Shape, capture: Callable[[Shape], None]) -> Graph:
        """The graph for a shape from `shape_for`. A subclass may call `capture` to add it to `captured`."""
        return self.captured[shape]

    def record_again(self) -> None:
        """Drop the graphs that contain profiler ranges, which have changed. Only a CPU's recordings do."""


class LadderGraphs(Graphs):
    """CUDA graphs at a fixed ladder of sizes. A step is padded up to the first that holds it.

    On a GPU, a capture is slow and takes memory, while padding costs little.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self.ladder = graph_ladder(limits)

    def shape_for(self, exact: Shape) -> Shape | None:
        for shape in self.ladder:
            if shape.holds(exact):
                return shape if shape in self.captured else None
        return None


class ExactGraphs(Graphs):
    """CPU recordings at exact token counts, since a CPU would pay for any padding.

    Each size is recorded when it is first needed. That costs less than one eager forward, whose Python runs
    with cold caches between the kernels.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._max_batch_size = limits.max_batch_size

    def shape_for(self, exact: Shape) -> Shape:
        tokens = exact.tokens
        return Shape(tokens, min(tokens, self._max_batch_size), tokens, exact.is_draft)

    def graph_at(self, shape: Shape, capture: Callable[[Shape], None]) -> Graph:
        if shape not in self.captured:
            if len(self.captured) == MAX_RECORDINGS:
                del self.captured[next(iter(self.captured))]
            capture(shape)
        return self.captured[shape]

    def record_again(self) -> None:
        self.captured.clear()
