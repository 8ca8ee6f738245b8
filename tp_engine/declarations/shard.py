"""One rank's part of a model.

The converter, the memory planner, the loader and the code that finishes a failed step's collectives all read
it from here.
"""

from collections.abc import Iterator, Sequence

from tp_engine.declarations.activations import NORMED, RESIDUAL, UPDATE, BufferSize
from tp_engine.declarations.adapters import Adapter
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.collectives import Collective
from tp_engine.declarations.hand_over import declare_hand_over
from tp_engine.declarations.own_drafters import drafters_of
from tp_engine.declarations.scope import Declarations, Scope
from tp_engine.declarations.sharding import tiled_share
from tp_engine.declarations.stages import Stage
from tp_engine.declarations.vision import DEEPSTACK, MROPE_ROWS, VisionSpec
from tp_engine.declarations.weights import Columns, Precision, Role, Weight
from tp_engine.errors import InputError
from tp_engine.kv_cache.layout import CacheLayout
from tp_engine.kv_cache.spec import CacheGroup
from tp_engine.layers.hyper_connections.spec import HEAD_CONNECTION


def check_tp_size(arch: Architecture, tp_size: int) -> None:
    if not 1 <= tp_size <= arch.max_tp_size:
        heads = min((attention.heads for attention in arch.all_attentions), default=arch.max_tp_size)
        recurrent = min((layer.max_tp_size for layer in arch.recurrent_layers), default=heads)
        fewest = f"{recurrent} heads in its recurrent layers" if recurrent < heads else f"{heads} query heads"
        raise InputError(
            f"tp_size {tp_size} is impossible: this model has {fewest} "
            f"and each rank needs one. Choose a tp_size from 1 to {arch.max_tp_size}."
        )


class Shard:
    """The weights, buffers, caches and collectives of one rank, including the embedding, norms and heads.

    Under pipeline parallelism it covers only its `stage`, and `rank` is the TP rank within that stage.

    Ranks with identical arithmetic pick the same MoE experts independently. Ranks on different hardware may
    round the router's logits differently, so they are built with `shares_routing`, and use the first rank's
    top-k.
    """

    def __init__(
        self,
        arch: Architecture,
        precision: Precision,
        tp_size: int = 1,
        rank: int = 0,
        adapters: Sequence[Adapter] = (),
        stage: Stage | None = None,
        *,
        shares_routing: bool = False,
    ) -> None:
        check_tp_size(arch, tp_size)
        self.arch = arch
        self.precision = precision
        self.tp_size = tp_size
        self.rank = rank
        self.adapters = adapters
        self.shares_routing = shares_routing
        self.vocab_spans = [tiled_share(arch.vocab_size, tp_size, peer) for peer in range(tp_size)]

        only_stage = Stage(depths=(len(arch.layers),))
        self.stage = stage or only_stage
        self.world_rank = self.stage.number * tp_size + rank
        drafters = drafters_of(arch)
        self.drafter = drafters[-1] if drafters else None  # It runs on the last stage.
        self.draft_collectives: dict[str, tuple[Collective, ...]] = {}  # Of each of the drafter's forwards.
        whole = self._declare(only_stage)
        declared = whole if self.stage == only_stage else self._declare(self.stage)
        self.receives, self.sends = declare_hand_over(arch, self.stage, declared, whole)
        self.weights = declared.weights
        self.weights_of_all_stages = whole.weights
        # The collectives of one forward pass, between the receives and the sends.
        self.collectives = tuple(declared.collectives)
        self.caches = declared.caches
        self.caches_of_all_stages = whole.caches
        self.states = declared.states
        self.ropes = declared.ropes
        self.buffers = declared.buffers
        self.buffers[NORMED] = BufferSize.for_matmul(arch.hidden_size, self._padded_hidden_size())
        self._cache_layouts: dict[tuple[tuple[CacheGroup, ...], str], CacheLayout] = {}

    @classmethod
    def all_ranks(
        cls,
        arch: Architecture,
        precision: Precision,
        tp_size: int,
        adapters: Sequence[Adapter] = (),
        stage: Stage | None = None,
    ) -> list["Shard"]:
        check_tp_size(arch, tp_size)
        return [cls(arch, precision, tp_size, rank, adapters, stage) for rank in range(tp_size)]

    @property
    def widest_vocab(self) -> int:
        """The size of the largest vocabulary shard of any rank."""
        return max(map(len, self.vocab_spans))

    def stored_weights(self) -> Iterator[Weight]:
        """Yield the weights as files store them, with a separate weight for each expert of a stack."""
        for weight in self.weights:
            yield from weight.each()

    def cache_layout(self, groups: tuple[CacheGroup, ...], kv_dtype: str) -> CacheLayout:
        """Return the layout of this rank's paged caches. It is kept, because the planner asks many times."""
        if (groups, kv_dtype) not in self._cache_layouts:
            self._cache_layouts[groups, kv_dtype] = CacheLayout.of(self.caches, groups, kv_dtype)
        return self._cache_layouts[groups, kv_dtype]

    def _declare(self, stage: Stage) -> Declarations:
        arch = self.arch
        declared = Declarations()
        scope = Scope(
            declared,
            self.precision,
            self.tp_size,
            self.rank,
            arch.hidden_size,
            arch.norm_offset,
            self.adapters,
            self.shares_routing,
            norm_bias=arch.encoder is not None and arch.encoder.norm_bias,
        )
        _declare_stage(arch, stage, scope)
        for drafter in drafters_of(arch) if stage.is_last else ():
            self.draft_collectives = {name: tuple(it) for name, it in drafter.declare(scope).items()}
        return declared

    def _padded_hidden_size(self) -> int:
        """Return the hidden size, padded to whole quantization groups for every matrix that reads it."""
        hidden = Columns.whole(self.arch.hidden_size)
        return max(len(weight.stored_columns) for weight in self.weights if weight.columns == hidden)


def _declare_stage(arch: Architecture, stage: Stage, scope: Scope) -> None:
    scope.buffer(RESIDUAL, arch.hidden_size)
    scope.buffer(UPDATE, arch.hidden_size)
    if scope.adapters:
        scope.adapter_choices()
    if stage.is_first or (stage.is_last and arch.tied):
        role = Role.HEAD if arch.tied else Role.LOOKUP
        scope.table("embedding", "model.embed_tokens", (arch.vocab_size, arch.hidden_size), role)
    if stage.is_first:
        scope.adapted_embedding(arch.vocab_size)
        scope.all_reduce(RESIDUAL)
        if arch.encoder:
            arch.encoder.declare_embeddings(scope)
        for block in arch.input_blocks:
            block.declare(scope)
    if arch.vision:
        _declare_vision(arch, arch.vision, stage, scope)
    for index in stage.layers:
        arch.layers[index].declare(scope.in_layer(index))
        if arch.hyper_connections:
            for branch in arch.layers[index].branches:
                arch.hyper_connections.declare(scope.in_layer(index), branch.name)
    if stage.is_last:
        _declare_heads(arch, scope)


def _declare_vision(arch: Architecture, vision: VisionSpec, stage: Stage, scope: Scope) -> None:
    if stage.is_first:
        vision.declare(scope)
    if stage.layers.start < len(vision.deepstack):
        scope.buffer(DEEPSTACK, len(vision.deepstack) * arch.hidden_size)
    if vision.mrope_section:
        scope.buffer(MROPE_ROWS, 2 * len(arch.attentions[0].rope.frequencies))


def _declare_heads(arch: Architecture, scope: Scope) -> None:
    table_shape = arch.vocab_size, arch.hidden_size
    if arch.hyper_connections:
        arch.hyper_connections.declare(scope.within(source="model."), HEAD_CONNECTION)
    if arch.encoder is None or arch.encoder.has_final_norm:
        scope.norm("final_norm", "model.norm")
    if arch.pooler:
        arch.pooler.declare(scope)
        return
    if not arch.tied:
        scope.table("head", "lm_head", table_shape, Role.HEAD)
    scope.adapted_head(arch.vocab_size)
