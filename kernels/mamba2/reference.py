"""The reference for Mamba-2, in plain float64 torch.

It is slow, and meant to be obvious.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.mamba2.interface import Mamba2
from tp_engine.kernels.norm.reference import norm
from tp_engine.kernels.recurrent.interface import StateBatch
from tp_engine.kernels.recurrent.reference import State, advance_slots, convolve
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued


def mamba2(inputs: Tensor, layer: Mamba2) -> Tensor:
    """Return Mamba-2's output [tokens, heads * head_dim] for one whole sequence."""
    return torch.stack([output for output, _ in mamba2_steps(layer, inputs, start=None)])


def mamba2_steps(layer: Mamba2, inputs: Tensor, start: State | None) -> Iterator[tuple[Tensor, State]]:
    """Yield each token's output and the state after it. With no `start`, the state begins at zero."""
    shape = layer.shape
    z, xbc, dt = layer.split(inputs.double())
    state = start.matrices if start else z.new_zeros(shape.heads, shape.state_size, shape.head_dim)

    convolved, recent_inputs = convolve(xbc, layer.convolution, start)
    x = convolved[:, : shape.width].unflatten(1, (shape.heads, shape.head_dim))
    b, c = convolved[:, shape.width :].unflatten(1, (2, shape.groups, shape.state_size)).unbind(1)
    group_of = torch.arange(shape.heads, device=inputs.device) // (shape.heads // shape.groups)
    dt = functional.softplus(dt + layer.dt_bias)
    decays = torch.exp(-layer.A_log.double().exp() * dt)

    for token in range(len(inputs)):
        update = torch.einsum("hn,hp->hnp", b[token, group_of], dt[token, :, None] * x[token])
        state = state * decays[token, :, None, None] + update
        y = torch.einsum("hn,hnp->hp", c[token, group_of], state) + layer.D[:, None] * x[token]
        output = y.flatten() * functional.silu(z[token])
        if layer.norm is not None:
            output = norm(output.view(shape.groups, -1), 1.0, layer.norm_eps).flatten() * layer.norm
        yield output, State(state, recent_inputs[token])


class TorchMamba2(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def mamba2(self, inputs: Tensor, batch: StateBatch, layer: Mamba2, out: Tensor) -> None:
        shape = layer.shape
        padded = layer.states[:, : shape.matrix_floats].unflatten(1, (shape.heads, shape.state_size, -1))
        steps = partial(mamba2_steps, layer)
        advance_slots(inputs, batch, steps, padded[..., : shape.head_dim], layer.convolution, out)
