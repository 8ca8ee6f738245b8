"""Gathers a hyper-connection's weights. `HyperConnectedStreams` in the decoder applies them."""

from tp_engine.kernels.hyper_connections.interface import HyperConnection
from tp_engine.layers.hyper_connections.spec import PARTIAL_LOGITS
from tp_engine.model_executor.context import Context


def build_connection(context: Context, branch: str) -> HyperConnection | None:
    """Return the connection of the branch with this name, or None if this rank has none."""
    arch = context.shard.arch
    spec = arch.hyper_connections
    context = context.within(f"{branch}_hc.")
    if spec is None or not context.has("projection"):
        return None
    return HyperConnection(
        streams=spec.streams,
        projection=context.vector("projection").view(-1, spec.streams * arch.hidden_size),
        bias=context.vector("bias"),
        scales=context.vector("scales"),
        norm_eps=arch.norm_eps,
        eps=spec.eps,
        sinkhorn_iterations=spec.sinkhorn_iterations,
        work=context.buffer(PARTIAL_LOGITS),
    )
