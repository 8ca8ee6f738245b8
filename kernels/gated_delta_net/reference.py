"""The reference for Gated DeltaNet, in plain float64 torch.

It is slow, and meant to be obvious.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.gated_delta_net.interface import L2_NORM_EPS, DeltaNet, StateBatch
from tp_engine.kernels.norm.reference import norm
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices


class DeltaState(NamedTuple):
    """One sequence's recurrent state and conv state in a Gated DeltaNet layer."""

    matrices: Tensor  # [value_heads, key_dim, value_dim]
    recent_inputs: Tensor  # [conv_kernel_size - 1, channels]: the convolution's last inputs, oldest first


def delta_net(x: Tensor, net: DeltaNet) -> Tensor:
    """Return Gated DeltaNet's output [tokens, value_heads * value_dim] for one whole sequence."""
    return torch.stack([output for output, _ in delta_net_steps(x, net, start=None)])


def delta_net_steps(
    x: Tensor, net: DeltaNet, start: DeltaState | None
) -> Iterator[tuple[Tensor, DeltaState]]:
    """Yield each token's output and the state after it. With no `start`, the state begins at zero."""
    shape = net.shape
    heads = shape.value_heads
    key_width = shape.key_heads * shape.key_dim
    value_width = heads * shape.value_dim
    inputs, z, b, a = x.double().split_with_sizes([shape.channels, value_width, heads, heads], dim=1)
    state, recent_inputs = start or (
        inputs.new_zeros(heads, shape.key_dim, shape.value_dim),
        inputs.new_zeros(shape.conv_kernel_size - 1, shape.channels),
    )

    padded = torch.cat([recent_inputs, inputs])
    convolved = functional.silu((padded.unfold(0, shape.conv_kernel_size, 1) * net.conv_weights.T).sum(2))
    q, k, v = convolved.split_with_sizes([key_width, key_width, value_width], dim=1)

    def unit_heads(flat: Tensor) -> Tensor:
        by_key_head: Tensor = flat.unflatten(1, (shape.key_heads, -1))
        by_head = by_key_head.repeat_interleave(heads // shape.key_heads, dim=1)
        return by_head * (by_head.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt()

    queries = unit_heads(q) * shape.key_dim**-0.5
    keys = unit_heads(k)
    values = v.unflatten(1, (heads, -1))
    decays = torch.exp(-net.A_log.double().exp() * functional.softplus(a + net.dt_bias))
    beta = b.sigmoid()

    for token in range(len(x)):
        state = state * decays[token, :, None, None]
        error = values[token] - torch.einsum("hk,hkv->hv", keys[token], state)
        state = state + torch.einsum("hk,hv->hkv", keys[token], beta[token, :, None] * error)
        output = torch.einsum("hk,hkv->hv", queries[token], state)
        gated = norm(output, net.norm, net.norm_eps).flatten() * functional.silu(z[token])
        yield gated, DeltaState(state, padded[token + 1 : token + shape.conv_kernel_size])


class TorchDeltaNet(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def delta_net(self, x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
        starts = batch.query_starts.tolist()
        saves = batch.saves.tolist()
        out.zero_()
        for source, first, end in zip(batch.sources.tolist(), starts, starts[1:], strict=False):
            state = None if source < 0 else DeltaState(*(it.double() for it in _slot(net, source)))
            for part in slices(end - first, x.shape[1] * net.shape.conv_kernel_size):
                steps = delta_net_steps(x[first:end][part], net, state)
                for token, (output, state) in enumerate(steps, start=first + part.start):
                    out[token] = output
                    if saves[token] >= 0:
                        for saved, current in zip(_slot(net, saves[token]), state, strict=True):
                            saved.copy_(current)


def _slot(net: DeltaNet, slot: int) -> DeltaState:
    """Return views of the recurrent state in one slot."""
    shape = net.shape
    matrices = net.states[slot, : shape.matrix_floats].view(shape.value_heads, shape.key_dim, -1)
    recent = net.recent_inputs[slot, : (shape.conv_kernel_size - 1) * shape.channels].view(-1, shape.channels)
    return DeltaState(matrices[..., : shape.value_dim], recent)
