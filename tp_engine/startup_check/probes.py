"""The calls that the start-up check makes: each operation that one rank's model uses, at its real shapes.

Which kernel a call takes depends on the power of two that its tokens round up to. So on a GPU each shape is
tried at every power of two and just above it, which covers both sides of every crossover.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise, product, takewhile
from typing import Any, NamedTuple

from tp_engine.declarations.activations import GATES
from tp_engine.declarations.architecture import LayerSpec
from tp_engine.declarations.buffers import Limits, cache_layout
from tp_engine.declarations.pooling import POOLER_PREFIX, Pooler
from tp_engine.declarations.rope import QueryScale
from tp_engine.declarations.scope import piece_name
from tp_engine.declarations.shapes import DECODE_SIZES, doublings
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.sharding import tiled_share
from tp_engine.declarations.vision import VisionSpec
from tp_engine.declarations.weights import Role, Weight
from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.cases.case import Case
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.compressed_attention.cases import CompressedLayer
from tp_engine.kernels.gemm.folded_norm_cases import BiasedShape
from tp_engine.kernels.implementations import (
    FOLDED_NORM,
    FUSED_QUANTIZATION,
    NORM_GEMV,
    Implementation,
    Operation,
)
from tp_engine.kernels.indexer.cases import IndexerLayer
from tp_engine.kernels.mla.cases import MLALayer
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.runtime.gpu.workspace import (
    FOLDED_NORM_DTYPES,
    FP8_GEMM_FORMATS,
    MIN_FP8_TOKENS,
    SMALL_BATCH,
    suits_humming,
)
from tp_engine.kernels.sizes import MatrixShape, mla_shape
from tp_engine.kv_cache.spec import MAIN_CACHE, CacheId
from tp_engine.layers.indexer.spec import INDEX_CACHE, IndexerShape
from tp_engine.layers.specs import (
    AnyBlockSpec,
    AttentionSpec,
    CompressedAttentionSpec,
    DeltaNetSpec,
    EncoderAttentionSpec,
    EncoderMlpSpec,
    LayerEmbeddingSpec,
    LayerInputSpec,
    Mamba2Spec,
    MLASpec,
    MlpAndMoESpec,
    MlpSpec,
    MoESpec,
)
from tp_engine.quantization.formats import ITEM_BYTES, WeightFormat

RAGGED_EDGE = 256  # A size that is cut down keeps its remainder by this, and so its last tile and group.
MAX_EMBEDDING_ROWS = 1024
ROW_TOKENS = (1, 37)  # For the operations that treat each token alone, and so have no crossover.
FUSED_FP8_TOKENS = (19, 67)  # On each side of the size from which block-fp8 prefers torch's GEMM.
PROBED_TOP_K = 64  # An indexer's real budget exceeds most probes' contexts, and so would leave no key out.
SHARING_SEQUENCES = 8  # The fewest whose common prefix a GPU attends to in a pass of its own.
SHORT_TURN = 20  # Tokens. They are too many for a GPU's decode pass, so its context pass splits them.
PADDING = 3  # Tokens, and as many sequences.
# The blocks that run as a `DenseBlock`, with the names of their first and their last matrix.
DENSE_ENDS: dict[type, tuple[str, str]] = {AttentionSpec: ("qkv", "out"), MlpSpec: ("gate_up", "down")}


@dataclass(frozen=True)
class Effort:
    """How much of a model the check can afford to try on one kind of device."""

    runs: int  # Of each call. They must all give the same bits.
    step_sizes: tuple[int, ...] | None  # In tokens. None is both sides of every power of two.
    max_context: int
    max_prompt: int
    max_width: int | None  # Of any matrix or vocabulary. None keeps the real sizes.
    max_expert_width: int | None
    max_held_experts: int | None
    distinct_experts: int
    draws_frequencies: bool = True


GPU_EFFORT = Effort(
    runs=3,
    step_sizes=None,
    max_context=4500,  # Past the usual window of 4,096.
    max_prompt=300,
    max_width=None,
    max_expert_width=None,
    max_held_experts=None,
    distinct_experts=3,
)
# A CPU's kernel is the same at any size. These steps meet each height of its tiles, and several blocks.
CPU_EFFORT = Effort(
    runs=2,
    step_sizes=(1, 2, 3, 4, 5, 6, 24, 103),
    max_context=1100,  # Three spans of its softmax.
    max_prompt=70,
    max_width=None,
    max_expert_width=512,
    max_held_experts=8,
    distinct_experts=3,
)
# Triton's interpreter takes milliseconds for each tile.
INTERPRETER_EFFORT = Effort(
    runs=2,
    step_sizes=(1, 24, 65),
    max_context=140,
    max_prompt=20,
    max_width=256,
    max_expert_width=256,
    max_held_experts=4,
    distinct_experts=3,
    draws_frequencies=False,
)


class Probe(NamedTuple):
    """One call to check."""

    operation: Operation
    name: str
    build: Callable[[Cases], Case]
    # Whether its activations are contiguous. Otherwise NaN lies beside them, which shows a stray access.
    is_contiguous: bool = False
    # The implementation that fuses this call's operations. Without it there is nothing new to check.
    fusion: Implementation | None = None
    tokens: int = 0  # Of a GEMM or an MoE.
    # If Humming can take its matrices: a name that all the probes of those matrices share.
    humming_group: str | None = None


def probes_of(shard: Shard, limits: Limits, effort: Effort) -> list[Probe]:
    """Each distinct call, in the order of the operations. Those that share weights stay together."""
    lister = _Lister(shard, limits, effort)
    distinct = {probe.name: probe for probe in lister.all()}
    order = list(Operation)
    return sorted(distinct.values(), key=lambda probe: order.index(probe.operation))


def long_prompt_probes(
    shard: Shard, limits: Limits, effort: Effort, min_tokens: int
) -> Iterator[tuple[Probe, Probe]]:
    """The steps that cuDNN may take, for each kind of attention layer and each power of two of tokens.

    Each pair has a step with long prompts, and one of that shape that has none, as in the warm-up.
    """
    return _Lister(shard, limits, effort).long_prompts(min_tokens)


def _probe(operation: Operation, name: str, method: Callable[..., Case], *args: Any, **options: Any) -> Probe:
    """`method` is one of those of `Cases`, and the rest are its arguments."""
    return Probe(operation, name, lambda cases: method(cases, *args, **options))


def _label(format: WeightFormat) -> str:
    return f"{format.name} ({format.scales} scales)" if format.is_quantized else format.name


def _shrunk(size: int, most: int | None) -> int:
    return size if most is None or size <= most else min(size, most + size % RAGGED_EDGE)


class _Lister:
    """Goes through what a shard declares. Layers that are alike give probes of the same names."""

    def __init__(self, shard: Shard, limits: Limits, effort: Effort) -> None:
        self.shard = shard
        self.limits = limits
        self.effort = effort
        self.weights = {weight.name: weight for weight in shard.weights}

    def all(self) -> Iterator[Probe]:
        hidden = self.shard.arch.hidden_size
        yield _probe(Operation.REPLAY, "replay of two adds", Cases.replay, 2, hidden)
        yield from self._layer_norms(hidden) if self.shard.arch.encoder else self._norms(hidden)
        for tokens in ROW_TOKENS:
            yield _probe(Operation.ELEMENTWISE, f"add, {tokens} tokens", Cases.add, tokens, hidden)
        for weight in self.shard.weights:
            yield from self._matrix(weight)
        yield from self._folded_norms()
        for layer, block in self._blocks():
            yield from self._block(block, layer)
            yield from self._encoder_block(block)
            if block.indexer_shape:
                yield from self._key_selection(block.indexer_shape)
        if self.shard.arch.vision and self.shard.stage.is_first:
            yield from self._vision_tower(self.shard.arch.vision)
        if connections := self.shard.arch.hyper_connections:
            for tokens, is_head in product(ROW_TOKENS, (False, True)):
                name = f"hyper-connection{' of the head' * is_head}, {tokens} tokens"
                yield _probe(
                    Operation.HYPER_CONNECTIONS,
                    name,
                    Cases.hyper_connection,
                    connections,
                    tokens,
                    hidden,
                    is_head,
                )
        if self.shard.stage.is_last:
            pooler = self.shard.arch.pooler
            yield from self._pooler(pooler) if pooler else self._logits()

    def _layers(self) -> dict[int, LayerSpec]:
        """Each layer that this rank runs, by its number."""
        arch = self.shard.arch
        stage = self.shard.stage
        layers = {number: arch.layers[number] for number in stage.layers}
        return layers | arch.draft_layers if stage.is_last else layers

    def _blocks(self) -> Iterator[tuple[int | None, AnyBlockSpec]]:
        """Each block that this rank runs, with the number of its layer."""
        if self.shard.stage.is_first:
            yield from ((None, block) for block in self.shard.arch.input_blocks)
        for number, layer in self._layers().items():
            yield from ((number, branch.block) for branch in layer.branches)

    def _block(self, block: AnyBlockSpec, layer: int | None) -> Iterator[Probe]:
        """What a block does beside multiplying by its dense matrices."""
        match block:
            case AttentionSpec():
                yield from self._attention(block, layer)
            case MLASpec():
                yield from self._mla(block, layer)
            case DeltaNetSpec():
                yield from self._delta_net(block)
            case MlpSpec() if not block.is_gated:
                width = len(tiled_share(block.width, self.shard.tp_size, self.shard.rank))
                yield from self._gates(width, "relu")
            case MlpSpec() if GATES in self.shard.buffers:  # Its gate and its up are two matrices.
                yield from self._gates(self.shard.buffers[GATES].columns, block.activation, limit=block.limit)
            case CompressedAttentionSpec():
                yield from self._compressed_attention(block)
            case Mamba2Spec():
                yield from self._mamba2(block)
            case MoESpec():
                yield from self._moe(block, layer)
            case MlpAndMoESpec():
                yield from self._block(block.mlp, layer)
                yield from self._block(block.experts, layer)
            case LayerEmbeddingSpec():
                yield from self._norms(block.width)
            case LayerInputSpec():
                yield from self._gates(block.width, "gelu_tanh")

    def _vision_tower(self, vision: VisionSpec) -> Iterator[Probe]:
        """What a tower does beside its GEMMs."""
        share = vision.share(self.shard.tp_size, self.shard.rank)
        heads, kv_heads = len(share.queries) // vision.head_dim, len(share.keys) // vision.head_dim
        tokens = ROW_TOKENS[-1]
        if vision.is_llama_like or vision.kind == "gemma3":
            yield from self._norms(vision.width)
        if not vision.is_llama_like:
            name = f"tower's LayerNorm of {vision.width}"
            yield _probe(Operation.ENCODER, name, Cases.layer_norm, tokens, vision.width, residual=None)
        for activation, is_gated in (
            (vision.activation, vision.is_llama_like),
            (vision.projector_activation, False),
        ):
            name = f"tower's {'gated ' * is_gated}{activation}"
            yield _probe(
                Operation.ENCODER, name, Cases.activate, tokens, len(share.mlp), activation, is_gated
            )
        if vision.rope_theta:
            yield _probe(Operation.ENCODER, "tower's RoPE", Cases.rope, tokens, heads, vision.head_dim)
        patches = [min(vision.max_patches, 3 * self.effort.max_prompt)]
        name = f"tower's attention, {heads} heads of {vision.head_dim}"
        yield _probe(
            Operation.ENCODER,
            name,
            Cases.encoder_attention,
            patches,
            heads,
            vision.head_dim,
            kv_heads=kv_heads,
        )

    def _step_sizes(self, most: int) -> list[int]:
        sizes = self.effort.step_sizes or [size + more for size in doublings(most) for more in (0, 1)]
        return sorted({min(size, most) for size in sizes})

    # Operations on each token alone

    def _norms(self, width: int) -> Iterator[Probe]:
        for tokens in ROW_TOKENS:
            for residual in (True, False):
                name = f"RMSNorm of {width}{' with a residual' * residual}, {tokens} tokens"
                yield _probe(Operation.NORM, name, Cases.norm, tokens, width, residual)

    def _gates(
        self, width: int, activation: str, one_gate: bool = False, limit: float = 0.0
    ) -> Iterator[Probe]:
        for tokens in ROW_TOKENS:
            name = f"{'one ' * one_gate}{activation} gate on {width}, {tokens} tokens"
            probe = _probe(
                Operation.ELEMENTWISE, name, Cases.gate, tokens, width, activation, one_gate, limit
            )
            yield probe._replace(is_contiguous=one_gate)  # A model's single column of gates is.

    def _query_scales(self, scale: QueryScale | None, width: int) -> Iterator[Probe]:
        if scale is None:
            return
        for tokens in ROW_TOKENS:
            name = f"{scale} on {width}, {tokens} tokens"
            arguments = (tokens, width, scale.beta, scale.interval)
            yield _probe(Operation.ELEMENTWISE, name, Cases.scale_by_position, *arguments)

    # Encoders and poolers

    def _encoder_block(self, block: AnyBlockSpec) -> Iterator[Probe]:
        if isinstance(block, EncoderAttentionSpec):
            yield from self._encoder_attention(block)
        elif isinstance(block, EncoderMlpSpec):
            width = len(tiled_share(block.width, self.shard.tp_size, self.shard.rank))
            yield from self._activations(width, block.activation, block.is_gated)

    def _layer_norms(self, width: int) -> Iterator[Probe]:
        encoder = self.shard.arch.encoder
        bias = encoder is not None and encoder.norm_bias
        for tokens, residual in product(ROW_TOKENS, (None, "pre", "post")):
            name = (
                f"LayerNorm of {width}{f' with a {residual}-norm residual' * bool(residual)}, {tokens} tokens"
            )
            yield _probe(Operation.ENCODER, name, Cases.layer_norm, tokens, width, bias, residual)

    def _activations(self, width: int, activation: str, is_gated: bool = False) -> Iterator[Probe]:
        for tokens in ROW_TOKENS:
            name = f"{'gated ' * is_gated}{activation} on {width}, {tokens} tokens"
            yield _probe(Operation.ENCODER, name, Cases.activate, tokens, width, activation, is_gated)

    def _encoder_attention(self, spec: EncoderAttentionSpec) -> Iterator[Probe]:
        heads = len(spec.own_heads(self.shard.tp_size, self.shard.rank))
        name = f"{heads} heads of {spec.head_dim}"
        if spec.rope:
            yield _probe(
                Operation.ENCODER, f"RoPE on {name}", Cases.rope, ROW_TOKENS[-1], 2 * heads, spec.head_dim
            )
        lengths = (1, 3 * self.effort.max_prompt + 1, SHORT_TURN)
        options = {"window": spec.window, "padding": PADDING}
        name = f"bidirectional attention of {name}, window {spec.window}"
        yield _probe(
            Operation.ENCODER, name, Cases.encoder_attention, lengths, heads, spec.head_dim, **options
        )

    def _pooler(self, pooler: Pooler) -> Iterator[Probe]:
        hidden = self.shard.arch.hidden_size
        yield _probe(
            Operation.ENCODER, f"pooling of {hidden}", Cases.pool, ROW_TOKENS, hidden, pooler.mode == "max"
        )
        for dense in pooler.dense:
            if dense.activation:
                yield from self._activations(dense.outputs, dense.activation)
            if dense.norm:
                yield from self._layer_norms(dense.outputs)

    # Matrices

    def _matrix(self, weight: Weight) -> Iterator[Probe]:
        if weight.columns is None or weight.head_rows:  # MLA's own cases have its heads' matrices.
            return
        if weight.role is Role.ADAPTER and weight.experts and weight.name.endswith(".a"):
            yield from self._experts(weight, self.weights[weight.name.removesuffix("a") + "b"], spec=None)
        if weight.is_routed_alone:
            yield from self._routed_linear(weight)
        if weight.is_only_looked_up or weight.name == "embedding":
            width = _shrunk(weight.columns.width, self.effort.max_width)
            rows = min(weight.rows, MAX_EMBEDDING_ROWS)
            name = f"embedding of {width} in {_label(weight.format)}"
            yield _probe(Operation.EMBEDDING, name, Cases.embed, weight.format, ROW_TOKENS[-1], rows, width)
        if not weight.is_only_looked_up and not weight.experts:
            yield from self._gemms(weight)

    def _shape(self, weight: Weight) -> MatrixShape:
        """A dense matrix at the size that the check can afford."""
        most = self.effort.max_width
        rows = 2 * _shrunk(weight.rows // 2, most) if weight.is_gated else _shrunk(weight.rows, most)
        return MatrixShape(weight.format, rows, _shrunk(len(weight.stored_columns), most))

    def _is_timed(self, tokens: int) -> bool:
        """Whether a step is the largest of those that share one choice of GEMM."""
        return tokens.bit_count() == 1 or tokens == self.limits.max_num_tokens

    def _gemms(self, weight: Weight) -> Iterator[Probe]:
        shape = self._shape(weight)
        is_head = weight.role is Role.HEAD
        options = {
            "activation": self._mlp_activation(weight.layer) if weight.is_gated else None,
            "bias": self._has_bias(weight),
            "logits": is_head or weight.name.endswith("router") or weight.name.startswith(POOLER_PREFIX),
        }
        details = "".join(f", {name if value is True else value}" for name, value in options.items() if value)
        subject = f"GEMM of {shape.rows} x {shape.columns} in {_label(weight.format)}{details}"
        humming_group = subject if self._suits_humming(weight, shape) else None
        for tokens in self._step_sizes(self.limits.logit_rows if is_head else self.limits.max_num_tokens):
            name = f"{subject}, {tokens} tokens"
            arguments = (weight.format, tokens, shape.rows, shape.columns)
            probe = _probe(Operation.GEMM, name, Cases.linear, *arguments, **options)
            yield probe._replace(
                is_contiguous=self._is_timed(tokens),
                tokens=tokens,
                humming_group=humming_group,
            )
        if (
            weight.columns is not None
            and weight.columns.used == range(self.shard.arch.hidden_size)
            and weight.role not in (Role.HEAD, Role.TOWER)
            and not self.shard.arch.encoder  # Only an RMSNorm is ever fused.
        ):
            yield from self._fusions(weight, shape, options, details)

    def _fusions(
        self, weight: Weight, shape: MatrixShape, options: dict[str, Any], details: str
    ) -> Iterator[Probe]:
        """A matrix that reads the hidden states, with the norm before it and any down projection after it."""
        most = self.effort.max_width
        hidden = min(shape.columns, self.shard.arch.hidden_size)
        name = f"RMSNorm and GEMM of {shape.rows} x {shape.columns} in {_label(weight.format)}{details}"
        arguments = {"shape": shape, "hidden": hidden, **options}
        probe = _probe(Operation.GEMM, f"{name}, 1 token", Cases.after_norm, tokens=1, **arguments)
        yield probe._replace(is_contiguous=True, fusion=NORM_GEMV)

        down = self.weights.get(weight.name.removesuffix("gate_up") + "down") if weight.is_gated else None
        second = None
        if down is not None and len(down.stored_columns) == weight.rows // 2:
            second = MatrixShape(down.format, _shrunk(down.rows, most), shape.rows // 2)
            name += f" and its down projection in {_label(down.format)}"
        for size in FUSED_FP8_TOKENS if weight.format in FP8_GEMM_FORMATS else ():
            if (tokens := min(size, self.limits.max_num_tokens)) >= MIN_FP8_TOKENS:
                step = f"{name}, {tokens} tokens"
                probe = _probe(
                    Operation.GEMM, step, Cases.after_norm, tokens=tokens, down=second, **arguments
                )
                yield probe._replace(is_contiguous=True, fusion=FUSED_QUANTIZATION)

    def _folded_norms(self) -> Iterator[Probe]:
        """Each dense block's projection, with the norm and the first linear layer of the next one."""
        if self.shard.tp_size > 1 or self.limits.activation_dtype not in FOLDED_NORM_DTYPES:
            return
        branches = [(number, it) for number, layer in self._layers().items() for it in layer.branches]
        for (number, before), (next_number, after) in pairwise(branches):
            if type(before.block) not in DENSE_ENDS or type(after.block) not in DENSE_ENDS:
                continue
            projection = self.weights[f"layers.{number}.{DENSE_ENDS[type(before.block)][1]}"]
            first = DENSE_ENDS[type(after.block)][0]
            first = "up" if isinstance(after.block, MlpSpec) and not after.block.is_gated else first
            names = (piece_name(f"layers.{next_number}.{first}", index) for index in count())
            pieces = [self.weights[name] for name in takewhile(self.weights.__contains__, names)]
            if pieces and pieces[0].columns and pieces[0].columns.width == projection.rows:
                yield from self._across_norm(projection, pieces)

    def _across_norm(self, projection: Weight, pieces: list[Weight]) -> Iterator[Probe]:
        first, *others = (BiasedShape(self._shape(it), self._has_bias(it)) for it in (projection, *pieces))
        hidden = min(first.shape.rows, *(it.shape.columns for it in others))
        first = first._replace(shape=first.shape._replace(rows=hidden))
        activation = self._mlp_activation(pieces[0].layer) if pieces[0].is_gated else None
        before, *after = (
            f"{shape.rows} x {shape.columns} in {_label(shape.format)}{', bias' * has_bias}"
            for shape, has_bias in (first, *others)
        )
        subject = f"GEMM of {before}, RMSNorm, and GEMM of {' and '.join(after)}"
        subject += f", {activation}" if activation else ""
        for tokens in self._step_sizes(self.limits.max_num_tokens):
            if 1 < tokens <= SMALL_BATCH:
                name = f"{subject}, {tokens} tokens"
                probe = _probe(Operation.GEMM, name, Cases.across_norm, first, others, tokens, activation)
                yield probe._replace(is_contiguous=self._is_timed(tokens), fusion=FOLDED_NORM, tokens=tokens)

    def _suits_humming(self, weight: Weight, shape: MatrixShape) -> bool:
        return weight.role is Role.MATRIX and suits_humming(shape, self.limits.activation_dtype)

    def _has_bias(self, weight: Weight) -> bool:
        """Where ranks add up their outputs, only the first has the bias."""
        assert weight.columns is not None
        return f"{weight.name}.bias" in self.weights and weight.columns.used.start == 0

    def _mlp_activation(self, layer: int | None) -> str:
        for number, block in self._blocks():
            mlp = block.shared if isinstance(block, MoESpec) else block
            mlp = mlp.mlp if isinstance(mlp, MlpAndMoESpec) else mlp
            if number == layer and isinstance(mlp, MlpSpec):
                return mlp.activation
        raise ValueError(f"Layer {layer} has a gated matrix, but no MLP.")

    def _moe(self, spec: MoESpec, layer: int | None) -> Iterator[Probe]:
        extras = (spec.has_choice_bias, spec.has_expert_scales, spec.hashed_tokens > 0)
        for tokens in ROW_TOKENS:
            name = f"routing among {spec.count} by {spec.routing} with {extras}, {tokens} tokens"
            yield _probe(Operation.ROUTING, name, Cases.route, tokens, spec.count, spec.routing, *extras)
        if spec.shared:
            yield from self._block(spec.shared, layer)
        if spec.has_shared_gate:
            yield from self._gates(self.shard.arch.hidden_size, "sigmoid", one_gate=True)
        for gate_up in self.shard.weights:
            if (
                gate_up.layer == layer
                and gate_up.experts
                and gate_up.name.endswith("gate_up")
                and gate_up.role is Role.MATRIX
                and not gate_up.is_routed_alone
            ):
                yield from self._experts(
                    gate_up, self.weights[gate_up.name.removesuffix("gate_up") + "down"], spec
                )

    def _routed_linear(self, stack: Weight) -> Iterator[Probe]:
        most = self.effort.max_expert_width
        shape = MatrixShape(stack.format, _shrunk(stack.rows, most), _shrunk(len(stack.stored_columns), most))
        options = {"bias": self._has_bias(stack), "logits": stack.adapts_head or ".router" in stack.name}
        experts = max(2, stack.sparsity.experts)
        name = f"grouped GEMM of {shape.rows} x {shape.columns} in {_label(stack.format)}"
        name += f" among {experts}, {options}"
        for tokens in self._step_sizes(
            self.limits.logit_rows if stack.adapts_head else self.limits.max_num_tokens
        ):
            yield _probe(
                Operation.MOE,
                f"{name}, {tokens} tokens",
                Cases.routed_linear,
                shape,
                experts,
                tokens,
                **options,
            )

    def _experts(self, gate_up: Weight, down: Weight, spec: MoESpec | None) -> Iterator[Probe]:
        """Without a `spec`, the two stacks are LoRA's A and B."""
        effort = self.effort
        most = effort.max_expert_width
        top_k, experts = gate_up.sparsity
        mixture = Mixture(
            format=gate_up.format,
            down_format=down.format,
            experts=experts,
            top_k=top_k,
            hidden=_shrunk(len(gate_up.stored_columns), most),
            width=_shrunk(gate_up.rows // 2 if gate_up.is_gated else gate_up.rows, most),
            outputs=_shrunk(down.rows, most),
            held=gate_up.experts[: effort.max_held_experts],
            distinct=effort.distinct_experts,
            activation=spec.activation if spec else None,
            limit=spec.limit if spec else 0.0,
            bias=self._has_bias(gate_up),
            has_down_bias=self._has_bias(down),
            first_column=down.used_columns.start,
        )
        sizes = f"{mixture.hidden} x {mixture.width} x {mixture.outputs}"
        name = f"{len(gate_up.experts)} of {experts} experts of {sizes}"
        name += f" in {_label(gate_up.format)} and {_label(down.format)}"
        name += f", {mixture.activation}, from column {mixture.first_column}"
        # An MoE adds to its shared expert's output, or to that of its other stacks. LoRA always adds.
        adds_to_shared = spec is not None and spec.shared is not None and not spec.latent_size
        accumulates = spec is None or adds_to_shared or ".piece" in gate_up.name
        most_tokens = self.limits.logit_rows if gate_up.adapts_head else self.limits.max_num_tokens
        graph_sizes = [size for size in DECODE_SIZES if size <= most_tokens and not effort.step_sizes]
        steps = [(tokens, 0) for tokens in sorted({*self._step_sizes(most_tokens), *graph_sizes})]
        if most_tokens > 2 * PADDING:
            steps.append((min(most_tokens, 24) - PADDING, PADDING))
        suit_humming = map(self._suits_humming, (gate_up, down), mixture.shapes)
        humming_group = name if all(suit_humming) else None
        for tokens, padding in steps:
            step = f"{name}{', added' * accumulates}, {tokens} tokens and {padding} of padding"
            probe = _probe(Operation.MOE, step, Cases.experts, mixture, tokens, accumulates, padding)
            yield probe._replace(tokens=tokens + padding, humming_group=humming_group)

    # Attention

    def _attention_layer(self, spec: AttentionSpec, number: int | None) -> Layer:
        limits = self.limits
        share = spec.head_share(self.shard.tp_size, self.shard.rank)
        return Layer(
            heads=len(share.queries),
            kv_heads=len(share.kv),
            head_dim=spec.head_dim,
            page_size=limits.page_size,
            cache=limits.kv_dtype,
            rotary_dim=2 * len(spec.rope.frequencies),
            window=spec.window,
            is_causal=spec.is_causal,
            softcap=spec.softcap,
            qk_norm=spec.qk_norm == "each head",
            normalizes_values=spec.normalizes_values,
            sinks=spec.has_sinks,
            writes_cache=spec.reads_cache_of is None,
            frees_pages=any(group.window for group in limits.cache_groups),
            page_gap=self._page_gap(number if spec.reads_cache_of is None else spec.reads_cache_of),
            has_kv_scales=limits.has_kv_scales,
            scale=spec.scale,
        )

    def long_prompts(self, min_tokens: int) -> Iterator[tuple[Probe, Probe]]:
        limits = self.limits
        blocks = [(number, it) for number, it in self._blocks() if isinstance(it, AttentionSpec)]
        layers = dict.fromkeys(self._attention_layer(block, number) for number, block in blocks)
        sizes = [
            size for size in doublings(min(limits.max_num_tokens, limits.max_seq_len)) if size >= min_tokens
        ]
        for layer, size in product(layers, sizes):
            # The first prompt continues a cached one. No length is a multiple of a page.
            new = max(size - 37, 2 ** ((size - 1).bit_length() - 1) + 1)
            spans = [Span(min(size // 2 + 5, limits.max_seq_len - new), new)]
            for span in (Span(size // 3, 1), Span(size // 9, SHORT_TURN), *[Span(0, new)] * 3):
                if sum(it.new for it in (*spans, span)) <= limits.max_num_tokens:
                    spans.append(span)
            name = f"attention of {_differences(layer, Layer(0, 0, 0))}, up to {size} tokens"
            attention = partial(
                _probe, Operation.ATTENTION, method=Cases.attention, layer=layer, max_query=size
            )
            full = attention(name, spans=spans[: limits.max_batch_size])
            yield full._replace(is_contiguous=True), attention(f"{name}, with only one", spans=[Span(0, 1)])

    def _attention(self, spec: AttentionSpec, number: int | None) -> Iterator[Probe]:
        layer = self._attention_layer(spec, number)
        for step, spans, padding in self._steps(self.effort.max_context):
            name = f"attention of {_differences(layer, Layer(0, 0, 0))}, {step}"
            yield _probe(Operation.ATTENTION, name, Cases.attention, layer, spans, padding, with_rope=True)
        width = layer.heads * layer.head_dim
        yield from self._query_scales(spec.query_scale, width)
        if spec.has_output_gate:
            yield from self._gates(width, "sigmoid")
        if spec.qk_norm == "all heads":
            yield _probe(
                Operation.NORM, f"RMSNorm of {width} in shards", Cases.split_norm, ROW_TOKENS[-1], width
            )

    def _mla(self, spec: MLASpec, number: int | None) -> Iterator[Probe]:
        layer = MLALayer(
            shape=mla_shape(spec, self.shard),
            page_size=self.limits.page_size,
            cache=self.limits.kv_dtype,
            rope_interleave=spec.rope_interleave,
            page_gap=self._page_gap(number),
            has_kv_scales=self.limits.has_kv_scales,
            scale=spec.scale,
            top_k=min(spec.indexer.top_k, PROBED_TOP_K) if spec.indexer else 0,
        )
        # The reference expands the keys and values of every head, so its contexts are shorter.
        for step, spans, padding in self._steps(max_context=self.effort.max_context // 2):
            name = f"MLA of {tuple(layer.shape)}, {step}"
            yield _probe(Operation.MLA, name, Cases.latent_attention, layer, spans, padding)
        yield from self._query_scales(spec.query_scale, layer.shape.heads * layer.shape.query_dim)
        if spec.q_lora_rank:
            yield from self._norms(spec.q_lora_rank)
        if spec.indexer and not spec.indexer.is_shared:
            indexer = IndexerLayer(
                spec.indexer.shape, self.limits.page_size, self._page_gap(number, INDEX_CACHE)
            )
            rope = spec.qk_rope_head_dim, spec.indexer.rope_interleave
            for step, spans, padding in self._steps(self.effort.max_context, can_share=False):
                name = f"index keys of {tuple(indexer.shape)}, {step}"
                yield _probe(Operation.INDEXER, name, Cases.store_index_keys, indexer, spans, *rope, padding)

    def _compressed_attention(self, spec: CompressedAttentionSpec) -> Iterator[Probe]:
        yield from self._norms(spec.q_lora_rank)
        probe = partial(_probe, Operation.COMPRESSED_ATTENTION)
        layer = CompressedLayer(
            heads=len(spec.own_heads(self.shard.tp_size, self.shard.rank)),
            head_dim=spec.head_dim,
            rotary_dim=2 * len(spec.rope.frequencies),
            window=spec.window,
            ratio=spec.compressor.ratio if spec.compressor else 0,
            overlaps=bool(spec.compressor and spec.compressor.overlaps),
            top_k=min(spec.indexer.top_k, PROBED_TOP_K) if spec.indexer else 0,
            page_size=self.limits.page_size,
            cache=self.shard.precision.dtype,
        )
        # The indexer's keys come from the same compressor, at another width.
        for each in [layer, layer._replace(head_dim=spec.indexer.keys.head_dim)] if spec.indexer else [layer]:
            for is_inverse in (False, True):
                name = f"RoPE{' backwards' * is_inverse} on {each.heads} heads of {each.head_dim}"
                yield probe(name, Cases.rotate_heads, each, ROW_TOKENS[-1], is_inverse)
            for step, spans, padding in self._steps(self.effort.max_context // 2):
                name = f"compressed attention of {tuple(each)}, {step}"
                yield probe(name, Cases.compressed_attention, each, spans, padding)

    def _key_selection(self, shape: IndexerShape) -> Iterator[Probe]:
        for top_k in {shape.top_k, min(shape.top_k, PROBED_TOP_K)}:
            layer = IndexerLayer(shape._replace(top_k=top_k), self.limits.page_size)
            for step, spans, padding in self._steps(self.effort.max_context):
                if top_k <= PROBED_TOP_K or step == "one long context":
                    name = f"indexer of {tuple(layer.shape)}, {step}"
                    yield _probe(Operation.INDEXER, name, Cases.select_keys, layer, spans, padding)

    def _delta_net(self, spec: DeltaNetSpec) -> Iterator[Probe]:
        shape = spec.shape(self.shard.tp_size, self.shard.rank)
        for step, spans, padding in self._steps(max_context=self.effort.max_prompt, can_share=False):
            name = f"Gated DeltaNet {tuple(shape)}, {step}"
            yield _probe(Operation.DELTA_NET, name, Cases.delta_net, shape, spans, padding)

    def _page_gap(self, layer: int | None, name: str = MAIN_CACHE) -> int:
        """The elements between one page of a cache and the next. A kernel is compiled for that stride."""
        assert layer is not None
        spec = self.shard.caches[CacheId(layer, name)]
        layout = cache_layout(self.shard, self.limits)
        table, regions = layout.places[CacheId(layer, name)]
        shapes = spec.page_shapes(layout.groups[table].page_size)
        item_bytes = ITEM_BYTES[spec.stored_dtype(self.limits.kv_dtype)]
        return regions[0].lane_bytes // item_bytes - math.prod(shapes[0])

    def _mamba2(self, spec: Mamba2Spec) -> Iterator[Probe]:
        shape = spec.shape(self.shard.tp_size, self.shard.rank)
        options = {"conv_bias": spec.conv_bias, "norm": not spec.cuts_groups(self.shard.tp_size)}
        for step, spans, padding in self._steps(max_context=self.effort.max_prompt, can_share=False):
            name = f"Mamba-2 {tuple(shape)}, {step}"
            yield _probe(Operation.MAMBA2, name, Cases.mamba2, shape, spans, padding, **options)
        if not options["norm"]:
            name = f"RMSNorm of {shape.width} in shards"
            yield _probe(Operation.NORM, name, Cases.split_norm, ROW_TOKENS[-1], shape.width)

    def _steps(self, max_context: int, can_share: bool = True) -> Iterator[tuple[str, list[Span], int]]:
        """Each kind of step that the limits allow: its name, its sequences, and its padding."""
        limits = self.limits
        context = min(max_context, limits.max_seq_len)
        page = limits.page_size

        def span(cached: int, new: int, shared: int = 0) -> Span:
            new = min(new, context, limits.max_num_tokens)
            return Span(min(cached, context - new), new, shared)

        steps = {"one long context": [span(context, 1)]}
        most_sequences = min(limits.max_batch_size, limits.max_num_tokens)
        for batch in doublings(most_sequences)[1:] if self.effort.step_sizes is None else [2]:
            steps[f"{batch} decoding"] = [
                span(index * 37 % 90 if index else 600, 1) for index in range(batch)
            ]
        prefix = (min(context, 200) - 1) // page * page
        if can_share and prefix:
            others = [span(prefix + index, 1, shared=prefix) for index in range(SHARING_SEQUENCES - 1)]
            steps["a shared prefix"] = [span(prefix, 1), *others]
        for new in self._step_sizes(self.effort.max_prompt)[1:]:
            steps[f"{new} new tokens"] = [span(130, new)]
        steps["a short turn on a long context"] = [span(context, SHORT_TURN)]
        steps["prompts beside decoding"] = [span(0, self.effort.max_prompt), span(600, 1), span(70, 3)]

        for name, spans in steps.items():
            spans = spans[: limits.max_batch_size]
            while len(spans) > 1 and sum(it.new for it in spans) > limits.max_num_tokens:
                spans[0] = spans[0]._replace(new=spans[0].new // 2)
                spans = [it for it in spans if it.new]
            room = min(
                limits.max_batch_size - len(spans), limits.max_num_tokens - sum(it.new for it in spans)
            )
            is_padded = name in ("a shared prefix", "prompts beside decoding")
            yield name, spans, min(PADDING, room) if is_padded else 0

    # Logits

    def _logits(self) -> Iterator[Probe]:
        shard = self.shard
        most = self.effort.max_width and 16 * self.effort.max_width
        vocab = _shrunk(shard.arch.vocab_size, most)
        own = shard.vocab_spans[shard.rank]
        most_rows = self.limits.logit_rows
        for rows in sorted(
            {1, min(3, most_rows), most_rows} if self.effort.step_sizes is None else {min(2, most_rows)}
        ):
            size = f"{rows} x {vocab}"
            yield _probe(Operation.LOGITS, f"log-sum-exp of {size}", Cases.log_normalizer, rows, vocab)
            yield _probe(Operation.LOGITS, f"grammar masks on {size}", Cases.mask_logits, rows, vocab)
            sample = partial(_probe, Operation.SAMPLING)
            yield sample(f"greedy sampling of {size}", Cases.sample, rows, vocab, 0.0)
            yield sample(f"top-k and top-p sampling of {size}", Cases.sample, rows, vocab, 2.0, 40, 0.8)
            yield sample(f"top-p sampling of {size}", Cases.sample, rows, vocab, 1.5, top_p=0.6)
            yield sample(f"min-p sampling of {size}", Cases.sample, rows, vocab, 3.0, min_p=0.1)
            name = f"sampling from this rank's slice of {size}"
            yield sample(name, Cases.sample, rows, _shrunk(len(own), most), 1.0, first_id=own.start)
        if self.effort.draws_frequencies:
            yield _probe(
                Operation.SAMPLING, "frequencies under top-k", Cases.frequencies, top_k=3, rows=most_rows
            )


def _differences(layer: Layer, plain: Layer) -> str:
    """The settings in which a layer differs from a plain one, as a probe's name shows them."""
    return " ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in vars(layer).items()
        if value != getattr(plain, name)
    )


def frugal(effort: Effort) -> Effort:
    """A smaller effort, for a device whose memory the usual one has exhausted."""
    return replace(effort, max_width=4096, max_expert_width=1024, max_held_experts=8, max_context=1100)
