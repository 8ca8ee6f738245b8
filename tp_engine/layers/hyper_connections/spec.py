"""The spec of hyper-connections (mHC). Every rank holds all the streams and all their weights."""

from dataclasses import dataclass

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Role

STREAMS = Buffer("streams")  # [tokens, streams * hidden]: the residual streams, side by side
MIXING = Buffer("stream_mixing", "float32")  # The current branch's `post` and `comb`.
PARTIAL_LOGITS = Buffer("stream_logits", "float32")  # Scratch for the projection's split-K sums.
PROJECTION_SPLITS = 32  # The most splits of that projection.
HEAD_CONNECTION = "head"  # The name of the connection before the final norm.


@dataclass(frozen=True)
class HyperConnections:
    """A residual of several streams, which each branch reads and writes through learned gates."""

    streams: int
    sinkhorn_iterations: int
    eps: float

    @property
    def logits(self) -> int:
        """The outputs of a branch's projection: `pre` and `post` for each stream, and the matrix `comb`."""
        return (2 + self.streams) * self.streams

    @property
    def work_floats(self) -> int:
        return PROJECTION_SPLITS * (self.logits + 1)

    def declare(self, scope: Scope, branch: str) -> None:
        """Declare the connection of the branch with this name, or the HEAD_CONNECTION, which only reads."""
        logits, scales = (self.streams, 1) if branch == HEAD_CONNECTION else (self.logits, 3)
        width = self.streams * scope.hidden_size
        scope.buffer(STREAMS, width)
        scope.buffer(MIXING, self.logits - self.streams)
        scope.buffer(PARTIAL_LOGITS, self.work_floats)
        scope = scope.within(f"{branch}_hc.", f"{branch}_hc.")
        # The projection is a flattened matrix, since a vector is float32 in any model.
        scope.vector("projection", scope.whole("fn", logits * width), Role.BIAS)
        scope.vector("bias", scope.whole("base", logits), Role.BIAS)
        scope.vector("scales", scope.whole("scale", scales), Role.SCALE)
