"""The reference for Gated DeltaNet, in plain float64 torch.

It is slow, and meant to be obvious.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.gated_delta_net.interface import L2_NORM_EPS, DeltaNet
from tp_engine.kernels.norm.reference import norm
from tp_engine.kernels.recurrent.interface import StateBatch
from tp_engine.kernels.recurrent.reference import State, advance_slots, convolve
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued


def delta_net(x: Tensor, net: DeltaNet) -> Tensor:
    """Return Gated DeltaNet's output [tokens, value_heads * value_dim] for one whole sequence."""
    return torch.stack([output for output, _ in delta_net_steps(net, x, start=None)])


def delta_net_steps(net: DeltaNet, x: Tensor, start: State | None) -> Iterator[tuple[Tensor, State]]:
    """Yield each token's output and the state after it. With no `start`, the state begins at zero."""
    shape = net.shape
    heads = shape.value_heads
    key_width = shape.key_heads * shape.key_dim
    value_width = heads * shape.value_dim
    inputs, z, b, a = x.double().split_with_sizes([shape.channels, value_width, heads, heads], dim=1)
    state = start.matrices if start else inputs.new_zeros(heads, shape.key_dim, shape.value_dim)

    convolved, recent_inputs = convolve(inputs, net.convolution, start)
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
        yield gated, State(state, recent_inputs[token])


class TorchDeltaNet(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def delta_net(self, x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
        shape = net.shape
        padded = net.states[:, : shape.matrix_floats].unflatten(1, (shape.value_heads, shape.key_dim, -1))
        steps = partial(delta_net_steps, net)
        advance_slots(x, batch, steps, padded[..., : shape.value_dim], net.convolution, out)
