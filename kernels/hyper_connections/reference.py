"""The reference for hyper-connections, in plain float64 torch.

It is slow, and meant to be obvious.
"""

import torch
from torch import Tensor

from tp_engine.kernels.hyper_connections.interface import HyperConnection
from tp_engine.kernels.norm.reference import norm
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices


def read_streams(streams: Tensor, connection: HyperConnection) -> tuple[Tensor, Tensor]:
    """Return a block's input [tokens, hidden], and each token's `post` and `comb` if there are any."""
    count = connection.streams
    kinds = torch.arange(len(connection.bias), device=streams.device).div(count, rounding_mode="floor")
    projected = norm(streams, 1.0, connection.norm_eps) @ connection.projection.double().T
    logits = projected * connection.scales[kinds.clamp(max=2)] + connection.bias
    pre, post, comb = logits.tensor_split([count, 2 * count], dim=1)
    collapsed = torch.einsum(
        "ts,tsh->th", pre.sigmoid() + connection.eps, streams.double().unflatten(1, (count, -1))
    )
    if len(connection.bias) == count:
        return collapsed, post
    comb = comb.unflatten(1, (count, count)).softmax(dim=2) + connection.eps
    for iteration in range(connection.sinkhorn_iterations):
        if iteration > 0:
            comb = comb / (comb.sum(dim=2, keepdim=True) + connection.eps)
        comb = comb / (comb.sum(dim=1, keepdim=True) + connection.eps)
    return collapsed, torch.cat([2 * post.sigmoid(), comb.flatten(1)], dim=1)


def write_streams(update: Tensor, mixing: Tensor, streams: Tensor) -> Tensor:
    """Return the streams [tokens, streams * hidden] after a block whose output is `update`."""
    before = streams.double().unflatten(1, (-1, update.shape[1]))
    count = before.shape[1]
    post, comb = mixing.double().tensor_split([count], dim=1)
    remixed = torch.einsum("tij,tih->tjh", comb.unflatten(1, (count, count)), before)
    return (remixed + post[:, :, None] * update.double()[:, None]).flatten(1)


class TorchHyperConnections(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def read_streams(self, streams: Tensor, connection: HyperConnection, mixing: Tensor, out: Tensor) -> None:
        for tokens in slices(*streams.shape):
            out[tokens], weights = read_streams(streams[tokens], connection)
            mixing[tokens, : weights.shape[1]] = weights

    @enqueued
    def write_streams(self, update: Tensor, mixing: Tensor, streams: Tensor) -> None:
        for tokens in slices(*streams.shape):
            streams[tokens] = write_streams(update[tokens], mixing[tokens], streams[tokens])
