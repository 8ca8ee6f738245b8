"""The routed experts of an MoE layer in which some adapter changes them.

LoRA's terms must be added between the steps that the fused MoE runs as one, so here each step is an operation
of its own. Every routed token (a token on its way to one of its top-k experts) gets a row in the buffers, and
so a step is taken in chunks of at most max_num_tokens / top_k tokens.
"""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tp_engine.declarations.activations import (
    ADAPTER_IDS,
    ROUTED_ADAPTER_IDS,
    ROUTED_GATES,
    ROUTED_INPUT,
    ROUTED_OUTPUT,
)
from tp_engine.declarations.adapters import ids_per_adapter, update_name
from tp_engine.declarations.scope import input_buffer
from tp_engine.errors import InputError
from tp_engine.kernels.moe.interface import RELU_SQUARED
from tp_engine.kernels.ops import TopK
from tp_engine.layers.moe.spec import SWIGLU_ALPHA, MoESpec
from tp_engine.model_executor.context import Context


class AdaptedStack:
    """One projection of the experts that share their formats, with the adapters' factors for it."""

    def __init__(self, context: Context, name: str) -> None:
        self.ops = context.ops
        self.weight = context.weights.declared[name]
        self.matrix = context.weights.matrices[name]
        self.expert_map = context.expert_map(self.weight)
        edges = accumulate((len(part.rows) for part in self.weight.parts), initial=0)
        self.updates = [
            update
            for index, (start, stop) in enumerate(pairwise(edges))
            for update in context.updates(
                update_name(name, index), self.weight.used_columns, slice(start, stop), ROUTED_ADAPTER_IDS
            )
        ]

    def __call__(self, x: Tensor, expert_ids: Tensor, out: Tensor) -> None:
        """Write the rows of `out` [routed tokens, rows] whose experts are in this stack."""
        inputs = x[:, : len(self.weight.stored_columns)]
        self.ops.routed_linear(inputs, expert_ids, self.matrix, self.expert_map, out)
        for update in self.updates:
            update.apply(self.ops, inputs, out)


class AdaptedExperts:
    """Computes this rank's part of the weighted sum of each token's top-k experts, with their LoRA terms."""

    def __init__(self, spec: MoESpec, context: Context, gate_up_names: list[str]) -> None:
        self.spec = spec
        self.context = context
        self.stacks = [
            (AdaptedStack(context, name), AdaptedStack(context, name.removesuffix("gate_up") + "down"))
            for name in gate_up_names
        ]
        self.input_columns = max(len(gate_up.weight.stored_columns) for gate_up, _ in self.stacks)
        self.chunk_tokens = len(context.buffer(ROUTED_INPUT)) // spec.routing.top_k
        if not self.chunk_tokens:
            raise InputError(f"Adapters of experts need a max_num_tokens of at least {spec.routing.top_k}.")

    def __call__(self, x: Tensor, topk: TopK, out: Tensor, accumulate: bool) -> None:
        if not accumulate:
            self.context.clear(out)
        adapter_ids = self.context.buffer(ADAPTER_IDS)[: len(x)]
        for first in range(0, len(x), self.chunk_tokens):
            chunk = slice(first, first + self.chunk_tokens)
            self._add_chunk(
                x[chunk], TopK(topk.ids[chunk], topk.weights[chunk]), adapter_ids[chunk], out[chunk]
            )

    def _add_chunk(self, x: Tensor, topk: TopK, adapter_ids: Tensor, out: Tensor) -> None:
        context = self.context
        routed = topk.ids.numel()
        inputs = context.buffer(ROUTED_INPUT)[:routed, : self.input_columns]
        outputs = context.buffer(ROUTED_OUTPUT)[:routed, : out.shape[1]]
        factor_ids = context.buffer(ROUTED_ADAPTER_IDS)[:routed].view(topk.ids.shape)

        def spread() -> None:
            inputs.unflatten(0, topk.ids.shape).copy_(x[:, None, : self.input_columns])
            torch.add(topk.ids, adapter_ids, alpha=ids_per_adapter(self.spec.count), out=factor_ids)
            outputs.zero_()  # The rows of other ranks' experts stay zero.

        context.ops.enqueue(spread)
        expert_ids = topk.ids.view(routed, 1)
        for gate_up, down in self.stacks:
            products = context.buffer(ROUTED_GATES)[:routed, : gate_up.weight.rows]
            padded = context.buffer(input_buffer(down.weight))[:routed]
            gate_up(inputs, expert_ids, products)
            self._activate(products, padded[:, down.weight.used_columns])
            down(padded, expert_ids, outputs)

        def weigh() -> None:
            outputs.mul_(topk.weights.view(routed, 1))

        context.ops.enqueue(weigh)
        for choice in outputs.unflatten(0, topk.ids.shape).unbind(1):
            context.ops.add(choice, out)

    def _activate(self, products: Tensor, out: Tensor) -> None:
        """Apply the activation to [routed tokens, gates and then ups], or to ups that have no gate."""
        context = self.context
        activation, limit = self.spec.activation, self.spec.limit
        gates, ups = products[:, : out.shape[1]], products[:, -out.shape[1] :]
        context.copy(ups, out)
        if activation == "clamped_swiglu":

            def clamp() -> None:
                gates.clamp_(max=limit).mul_(SWIGLU_ALPHA)  # g * sigmoid(alpha * g) = silu(alpha * g) / alpha
                out.clamp_(-limit, limit).add_(1).div_(SWIGLU_ALPHA)

            context.ops.enqueue(clamp)
            context.ops.gate(gates, "silu", out)
        else:
            context.ops.gate(gates, "relu" if activation == RELU_SQUARED else activation, out, limit)
