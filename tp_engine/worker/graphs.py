"""CUDA graph padding: the choice of the captured shape at which a step is replayed.

Every rank pads a step to the same shape. On a CPU, a graph is a recording of the forward's kernel calls.
"""

from collections.abc import Callable

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.shapes import Shape, graph_ladder
from tp_engine.declarations.sharding import round_up

MAX_RECORDINGS = 128
ENCODER_SIZE_BITS = 5  # The significant bits in the size of an encoder's recording.

Graph = Callable[[], None]


class Graphs:
    """The graphs of one forward or head, by shape. This base class captures none, so every run is eager."""

    def __init__(self) -> None:
        self.captured: dict[Shape, Graph] = {}
        self.ladder: tuple[Shape, ...] = ()  # The capture sizes, which are captured before the first request.

    def with_ladder(self, ladder: tuple[Shape, ...]) -> "Graphs":
        """Return an empty set of graphs of the same kind, for a segment with these capture sizes."""
        return Graphs()

    def has(self, shape: Shape) -> bool:
        """Whether there is a graph for exactly this padded shape."""
        return shape in self.captured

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

    def __init__(self, limits: Limits, ladder: tuple[Shape, ...] | None = None) -> None:
        """By default, the ladder is that of the model's own forward."""
        super().__init__()
        self._limits = limits
        self.ladder = graph_ladder(limits) if ladder is None else ladder

    def with_ladder(self, ladder: tuple[Shape, ...]) -> Graphs:
        return LadderGraphs(self._limits, ladder)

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
        self._limits = limits

    def with_ladder(self, ladder: tuple[Shape, ...]) -> Graphs:
        return ExactGraphs(self._limits)

    def has(self, shape: Shape) -> bool:
        return True

    def shape_for(self, exact: Shape) -> Shape:
        tokens = exact.tokens
        if self._limits.is_encoder:
            # Its steps come in every size, too many to keep a recording of each. This pads by 2% on average.
            unit = 2 ** max(0, tokens.bit_length() - ENCODER_SIZE_BITS)
            tokens = min(round_up(tokens, unit), self._limits.max_num_tokens)
        return Shape(tokens, min(tokens, self._limits.max_batch_size), tokens)

    def graph_at(self, shape: Shape, capture: Callable[[Shape], None]) -> Graph:
        if shape not in self.captured:
            if len(self.captured) == MAX_RECORDINGS:
                del self.captured[next(iter(self.captured))]
            capture(shape)
        return self.captured[shape]

    def record_again(self) -> None:
        self.captured.clear()
