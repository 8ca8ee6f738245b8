"""The forward pass of a mixture of experts (MoE), on this rank's experts or its slice of every expert."""

from dataclasses import replace

import torch
from torch import Tensor

from tp_engine.declarations.activations import RESIDUAL, UPDATE
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.ops import Experts, Router, TopK
from tp_engine.layers.mlp.layer import MlpBlock
from tp_engine.layers.moe.adapted import AdaptedExperts
from tp_engine.layers.moe.spec import (
    DENSE_OUTPUT,
    LATENT_INPUT,
    ROUTER_LOGITS,
    SHARED_GATE,
    MlpAndMoESpec,
    MoESpec,
)
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.input_norm import AppliesInputNorm


class MoEBlock(AppliesInputNorm):
    """Routes every token to its top-k experts, runs this rank's part of them, and all-reduces the output.

    The router is replicated. Ranks with the same arithmetic get identical logits from it, and so pick the
    same experts. Otherwise the first rank broadcasts its top-k ids and weights.
    """

    def __init__(self, spec: MoESpec, context: Context) -> None:
        self.context = context
        self.router_matrix = context.linear("router")
        table = context.optional_vector("token_experts")
        self.router = Router(
            spec.routing,
            choice_bias=context.optional_vector("choice_bias"),
            expert_scales=context.optional_vector("expert_scales"),
            token_experts=None if table is None else table.view(spec.hashed_tokens, -1),
        )
        self.router_logits = context.buffer(ROUTER_LOGITS)[:, : self.router_matrix.rows]
        self.topk_ids, self.topk_weights = map(context.buffer, spec.choice_buffers)
        self.broadcasts = spec.choice_buffers if context.shard.shares_routing else ()
        # A failed rank broadcasts its buffer as it is, so that must always hold valid expert ids.
        if self.broadcasts:
            self.topk_ids.copy_(torch.arange(spec.routing.top_k))
        # There is one stack of experts per weight format, and none if this rank has no experts.
        names = list(context.pieces("experts", ".gate_up"))
        is_adapted = any(context.weights.declared[name].is_routed_alone for name in names)
        self.adapted = AdaptedExperts(spec, context, names) if is_adapted else None
        self.stacks = [] if is_adapted else [_expert_stack(spec, context, name) for name in names]
        self.shared = MlpBlock(spec.shared, context.within("shared.")) if spec.shared else None
        self.shared_gate = context.linear("shared_gate") if spec.has_shared_gate else None
        self.shared_gate_logits = context.optional_buffer(SHARED_GATE)
        self.update = context.buffer(UPDATE)

    def forward(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> Tensor:
        self.mix(x, self.route(x, step, norm))
        return self.update[: len(x)]

    def route(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> TopK:
        """Run the router, and return each token's top-k expert ids and weights."""
        tokens = len(x)
        logits = self.router_matrix(x, self.router_logits[:tokens], norm)
        topk = TopK(self.topk_ids[:tokens], self.topk_weights[:tokens])
        router = self.router
        if router.token_experts is not None:
            router = replace(router, token_ids=step.token_ids)
        self.context.ops.route(logits, router, topk, step.sequence_of)
        for buffer in self.broadcasts:
            self.context.broadcast(buffer)
        return topk

    def mix(self, x: Tensor, topk: TopK) -> None:
        """Sum the routed experts and any shared expert into `update`, and all-reduce it."""
        context = self.context
        update = self.update[: len(x)]
        has_output = False
        if self.shared:  # The shared expert is sharded like any MLP, so the all-reduce counts it once.
            self.shared.partial_sums(x, update)
            has_output = True
        if self.shared_gate:
            assert self.shared_gate_logits is not None
            gates = self.shared_gate(x, self.shared_gate_logits[: len(x)])  # [tokens, 1]
            context.ops.gate(gates, "sigmoid", update)
        self.run_experts(x, topk, update, has_output)
        context.all_reduce(UPDATE)

    def run_experts(self, x: Tensor, topk: TopK, out: Tensor, accumulate: bool) -> None:
        """Write this rank's part of the routed experts' sum to `out`, or add it if `accumulate` is set."""
        if self.adapted:
            self.adapted(x, topk, out, accumulate)
            return
        for experts, columns in self.stacks:
            self.context.ops.experts(x[:, :columns], topk, experts, out, accumulate=accumulate)
            accumulate = True
        if not accumulate:
            self.context.clear(out)


class LatentMoEBlock(MoEBlock):
    """An MoE whose routed experts run between a projection to a narrow latent and a projection back."""

    def __init__(self, spec: MoESpec, context: Context) -> None:
        super().__init__(spec, context)
        self.to_latent = context.linear("to_latent")
        self.from_latent = context.projection("from_latent")
        self.latents = context.buffer(LATENT_INPUT)
        self.shared_output = context.buffer(DENSE_OUTPUT)

    def mix(self, x: Tensor, topk: TopK) -> None:
        tokens = len(x)
        latents = self.latents[:tokens]
        self.to_latent(x, latents[:, : self.to_latent.rows])
        self.run_experts(latents, topk, self.from_latent.input(tokens), accumulate=False)
        update = self.from_latent(self.update[:tokens])
        if self.shared:
            self.context.ops.add(self.shared.partial_sums(x, self.shared_output[:tokens]), update)
        self.context.all_reduce(UPDATE)


def build_moe(spec: MoESpec, context: Context) -> MoEBlock:
    return LatentMoEBlock(spec, context) if spec.latent_size else MoEBlock(spec, context)


def _expert_stack(spec: MoESpec, context: Context, gate_up_name: str) -> tuple[Experts, int]:
    """Return the experts that share their weight formats, and their padded input width."""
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
    """Gemma 4's feed-forward, norm(MLP) + norm(MoE). It overwrites `x` once the MLP has read it."""

    def __init__(self, spec: MlpAndMoESpec, context: Context) -> None:
        self.context = context
        self.mlp = MlpBlock(spec.mlp, context)
        self.experts = MoEBlock(spec.experts, context)
        self.dense_out_norm = context.vector("dense_out_norm")
        self.router_norm = context.vector("router_norm")
        self.experts_norm = context.vector("experts_norm")
        self.experts_out_norm = context.vector("experts_out_norm")
        self.residual = context.buffer(RESIDUAL)
        self.dense_output = context.buffer(DENSE_OUTPUT)
        self.update = context.buffer(UPDATE)

    def forward(self, x: Tensor, step: StepInputs) -> Tensor:
        context = self.context
        residual = self.residual[: len(x)]
        update = self.update[: len(x)]
        dense_output = self.dense_output[: len(x)]
        normed = x[:, : residual.shape[1]]

        context.norm(self.mlp.forward(x, step), self.dense_out_norm, dense_output)

        context.norm(residual, self.router_norm, normed)
        topk = self.experts.route(x, step)
        context.norm(residual, self.experts_norm, normed)
        self.experts.mix(x, topk)
        context.norm(update, self.experts_out_norm, update)
        context.ops.add(dense_output, update)
        return update
