"""The reference for the encoder kernels, in plain float64 torch.

It is slow, and meant to be obvious.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.encoder.interface import EncoderAttention
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
    "relu": torch.relu,
    "tanh": torch.tanh,
}


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    normed = functional.layer_norm(x.double(), x.shape[1:], weight.double(), eps=eps)
    return normed if bias is None else normed + bias


def activate(x: Tensor, activation: str, up: Tensor | None) -> Tensor:
    return FUNCTIONS[activation](x.double()) * (1 if up is None else up)


def rope(x: Tensor, head_dim: int, cos_sin: Tensor, positions: Tensor) -> Tensor:
    first, second = x.double().unflatten(1, (-1, head_dim)).chunk(2, dim=2)
    cos, sin = cos_sin[positions][:, None].chunk(2, dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).flatten(1)


def encoder_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, attention: EncoderAttention, out: Tensor
) -> Tensor:
    """Write the attention of every sequence to `out`, one head at a time, and return `out`."""
    head_dim = attention.head_dim
    group = queries.shape[1] // keys.shape[1]
    out.zero_()
    for first, end in bounds[: len(queries)].unique(dim=0).tolist():
        if first == end:
            continue
        positions = torch.arange(end - first, device=queries.device)
        for head, head_queries in enumerate(queries[first:end].split(head_dim, dim=1)):
            head_keys = keys[first:end].narrow(1, head // group * head_dim, head_dim).double()
            head_values = values[first:end].narrow(1, head // group * head_dim, head_dim).double()
            head_out = out[first:end].narrow(1, head * head_dim, head_dim)
            for rows in slices(end - first, end - first):
                scores = head_queries[rows].double() @ head_keys.T * attention.scale
                if attention.window:
                    scores[(positions[rows, None] - positions).abs() > attention.window] = -torch.inf
                head_out[rows] = scores.softmax(dim=1) @ head_values
    return out


def pool(x: Tensor, ranges: Tensor, use_max: bool) -> Tensor:
    pooled = x.new_zeros((len(ranges), x.shape[1]), dtype=torch.float64)
    for row, (first, end) in enumerate(ranges.tolist()):
        if first < end:
            pooled[row] = x[first:end].amax(dim=0) if use_max else x[first:end].mean(0, dtype=torch.float64)
    return pooled


class TorchEncoder(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> None:
        for tokens in slices(*x.shape):
            total = x[tokens].double()
            if residual is not None:
                total = total + residual[tokens]
                residual[tokens] = total
            out[tokens] = layer_norm(total, weight, bias, eps)

    @enqueued
    def activate(self, x: Tensor, activation: str, out: Tensor, up: Tensor | None = None) -> None:
        for tokens in slices(*x.shape):
            out[tokens] = activate(x[tokens], activation, None if up is None else up[tokens])

    @enqueued
    def rope(self, x: Tensor, head_dim: int, cos_sin: Tensor, positions: Tensor) -> None:
        for tokens in slices(*x.shape):
            x[tokens] = rope(x[tokens], head_dim, cos_sin, positions[tokens])

    @enqueued
    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bounds: Tensor,
        attention: EncoderAttention,
        out: Tensor,
    ) -> None:
        encoder_attention(queries, keys, values, bounds, attention, out)

    @enqueued
    def pool(self, x: Tensor, ranges: Tensor, out: Tensor, use_max: bool = False) -> None:
        for sequences in slices(*out.shape):
            out[sequences] = pool(x, ranges[sequences], use_max)
