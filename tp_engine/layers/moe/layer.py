"""Mixtures of experts, on this rank's experts or its slice of each."""

import torch
from torch import Tensor

from tp_engine.kernels.ops import Experts, Router, TopK
from tp_engine.layers.mlp.layer import MlpBlock
from tp_engine.layers.specs import MlpAndMoESpec, MoESpec
from tp_engine.model_executor.context import Context, StepInputs


class MoEBlock:
    """Routes every token, and adds up what this rank's experts make of them.

    Every rank holds the whole router. Ranks that compute alike get the same bits from it, and so choose the
    same experts. Otherwise the first rank's choices are broadcast.
    """

    def __init__(self, spec: MoESpec, context: Context) -> None:
        self.context = context
        self.router_matrix = context.linear("router")
        self.router = Router(
            spec.routing,
            choice_bias=context.optional_vector("choice_bias"),
            expert_scales=context.optional_vector("expert_scales"),
        )
        self.chosen, self.weights = (context.buffers[name] for name in spec.choice_buffers)
        self.broadcasts = spec.choice_buffers if context.shard.shares_routing else ()
        if self.broadcasts:  # A rank that fails sends whatever its buffer holds, which must be valid experts.
            self.chosen.copy_(torch.arange(spec.routing.top_k))
        # There are none if this rank has no expert, and several if its experts differ in format.
        self.stacks = [_stack(spec, context, name) for name in context.pieces("experts", ".gate_up")]
        self.shared = MlpBlock(spec.shared, context.within("shared.")) if spec.shared else None
        self.shared_gate = context.linear("shared_gate") if spec.has_shared_gate else None

    def forward(self, x: Tensor, step: StepInputs) -> None:
        self.mix(x, self.route(x))

    def route(self, x: Tensor) -> TopK:
        tokens = len(x)
        logits = self.context.buffers["router_logits"][:tokens, : self.router_matrix.rows]
        choices = TopK(self.chosen[:tokens], self.weights[:tokens])
        self.router_matrix(x, logits)
        self.context.ops.route(logits, self.router, choices)
        for buffer in self.broadcasts:
            self.context.collectives.run(buffer)
        return choices

    def mix(self, x: Tensor, choices: TopK) -> None:
        context = self.context
        update = context.buffers["update"][: len(x)]
        is_started = False
        if self.shared:  # It is split like any MLP, so the all-reduce counts it once.
            self.shared.partial_sums(x, update)
            is_started = True
        if self.shared_gate:
            gates = context.buffers["shared_gate"][: len(x)]  # [tokens, 1]
            self.shared_gate(x, gates)
            context.ops.gate(gates, "sigmoid", update)
        for experts, columns in self.stacks:
            context.ops.experts(x[:, :columns], choices, experts, update, accumulate=is_started)
            is_started = True
        if not is_started:
            context.clear(update)
        context.collectives.run("update")


def _stack(spec: MoESpec, context: Context, gate_up_name: str) -> tuple[Experts, int]:
    """The experts of one pair of formats, and the columns that they read of the hidden state."""
    gate_up = context.weights.declared[gate_up_name]
    down = context.weights.declared[gate_up_name.removesuffix("gate_up") + "down"]
    experts = Experts(
        gate_up=context.weights.matrices[gate_up.name],
        down=context.weights.matrices[down.name],
        expert_map=context.expert_map(gate_up),
        activation=spec.activation,
        limit=spec.limit,
        first_column=down.used_columns.start,
    )
    return experts, len(gate_up.stored_columns)


class MlpAndMoEBlock:
    """Gemma 4's norm(MLP) + norm(experts). It overwrites its input once the MLP has read it."""

    def __init__(self, spec: MlpAndMoESpec, context: Context) -> None:
        self.context = context
        self.mlp = MlpBlock(spec.mlp, context)
        self.experts = MoEBlock(spec.experts, context)
        self.dense_out_norm = context.vector("dense_out_norm")
        self.router_norm = context.vector("router_norm")
        self.experts_norm = context.vector("experts_norm")
        self.experts_out_norm = context.vector("experts_out_norm")

    def forward(self, x: Tensor, step: StepInputs) -> None:
        context = self.context
        residual = context.buffers["residual"][: len(x)]
        update = context.buffers["update"][: len(x)]
        dense_output = context.buffers["dense_output"][: len(x)]
        normed = x[:, : residual.shape[1]]

        self.mlp.forward(x, step)
        context.norm(update, self.dense_out_norm, dense_output)

        context.norm(residual, self.router_norm, normed)
        choices = self.experts.route(x)
        context.norm(residual, self.experts_norm, normed)
        self.experts.mix(x, choices)
        context.norm(update, self.experts_out_norm, update)
        context.ops.add(dense_output, update)
