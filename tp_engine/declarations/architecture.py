"""A model's architecture as data: an embedding, a list of layers made of blocks, and an LM head."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tp_engine.declarations.draft_layer import DraftModules
from tp_engine.declarations.drafters import DrafterSpec, EncodedDrafter
from tp_engine.declarations.pooling import EncoderSpec, Pooler
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.vision import VisionSpec
from tp_engine.declarations.weights import Part, Role
from tp_engine.layers.base import ExpertSplit
from tp_engine.layers.compressed_attention.spec import CompressedAttentionSpec
from tp_engine.layers.hyper_connections.spec import HyperConnections
from tp_engine.layers.specs import AnyBlockSpec, AttentionSpec, DeltaNetSpec, Mamba2Spec, MLASpec


@dataclass(frozen=True)
class Branch:
    """A residual branch: residual += output_norm(block(input_norm(residual))).

    Each norm is given as its Hugging Face module name, or None.
    """

    name: str
    block: AnyBlockSpec
    input_norm: str | None = None
    output_norm: str | None = None


@dataclass(frozen=True)
class LayerSpec:
    """A decoder layer. It usually has two branches: attention or another token mixer, then an MLP or MoE."""

    branches: tuple[Branch, ...]
    has_output_scale: bool = False  # Whether a learned scalar multiplies the residual stream after the layer.

    def declare(self, scope: Scope) -> None:
        """Declare the layer's blocks and norms, in a scope from `Scope.in_layer`."""
        for branch in self.branches:
            if branch.input_norm:
                scope.norm(f"{branch.name}_norm", branch.input_norm)
            branch.block.declare(scope)
            if branch.output_norm:
                scope.norm(f"{branch.name}_out_norm", branch.output_norm)
        if self.has_output_scale:
            scope.vector("output_scale", Part("layer_scalar", range(1), 1), Role.SCALE)


@dataclass(frozen=True)
class DraftLayerSpec:
    """A multi-token prediction (MTP) layer, which only drafts tokens.

    Its index follows that of the model's last layer.
    """

    layer: LayerSpec
    modules: DraftModules


@dataclass(frozen=True)
class Architecture:
    """Everything that defines a model's computation except its weights. Layers may differ from each other."""

    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_eps: float
    layers: tuple[LayerSpec, ...]
    input_blocks: tuple[AnyBlockSpec, ...] = ()  # They read the token ids and embeddings, before the layers.
    tied: bool = False
    norm_offset: float = 0.0  # Added to every norm's stored weight.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # Multiplies each branch's output.
    logit_divisor: float = 1.0
    logit_softcap: float = 0.0
    medusa_heads: int = 0
    medusa_depth: int = 0  # Residual blocks in each Medusa head.
    draft_layer: DraftLayerSpec | None = None
    encoded_drafter: EncodedDrafter | None = None
    # Regular expressions for checkpoint tensors that are ignored, such as a vision tower's.
    unused_tensors: tuple[str, ...] = ()
    hyper_connections: HyperConnections | None = None  # If set, they replace the residual adds.
    length_limit_reason: str = ""  # Why `max_positions` is less than the model was trained for, if it is.
    vision: VisionSpec | None = None  # The vision tower, if the model takes images.
    no_vision_reason: str = ""  # Why a multimodal model takes no images, if it does not.
    encoder: EncoderSpec | None = None  # If set, the model attends both ways, and has no cache.
    pooler: Pooler | None = (
        None  # If set, it takes the place of the LM head, and the model generates nothing.
    )

    def with_pooler(self, pooler: Pooler) -> "Architecture":
        """Return the model with a pooler in place of its LM head and of whatever drafts for that."""
        text_model = self.without_vision("A pooling model reads only text.")
        return replace(text_model, pooler=pooler, tied=False, draft_layer=None)

    @property
    def default_context(self) -> int:
        """The max_seq_len to aim for. A pooling model's files may give less than its positions allow."""
        return (self.pooler and self.pooler.max_length) or self.max_positions

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether a prompt must be computed in one step, with no chunks and no reused prefix."""
        return self.encoder is not None or (self.pooler is not None and self.pooler.mode != "last")

    def without_vision(self, reason: str) -> "Architecture":
        """Return the text model alone. `reason` is a sentence for anyone who sends it an image."""
        return replace(self, vision=None, no_vision_reason=reason) if self.vision else self

    def with_drafter(self, drafter: DrafterSpec) -> "Architecture":
        """Return the model with a drafter that is not part of its checkpoint."""
        return replace(self, encoded_drafter=EncodedDrafter.of(drafter))

    @cached_property
    def drafter(self) -> DrafterSpec | None:
        """The drafter that `with_drafter` added, if any."""
        return self.encoded_drafter.decode() if self.encoded_drafter else None

    def blocks(self) -> Iterator[AnyBlockSpec]:
        """Yield every block in order, except those of the draft layer."""
        yield from self.input_blocks
        for layer in self.layers:
            for branch in layer.branches:
                yield branch.block

    @property
    def draft_layers(self) -> dict[int, LayerSpec]:
        """The layers of the drafter or the MTP layer, by number. They follow the model's own."""
        if self.drafter:
            return self.drafter.layers
        return {len(self.layers): self.draft_layer.layer} if self.draft_layer else {}

    @property
    def draft_attentions(self) -> list[AttentionSpec]:
        blocks = (branch.block for layer in self.draft_layers.values() for branch in layer.branches)
        return [block for block in blocks if isinstance(block, AttentionSpec)]

    def layer(self, number: int) -> LayerSpec:
        """Return one of the model's own layers, or one of the draft layers that follow them."""
        return self.layers[number] if number < len(self.layers) else self.draft_layers[number]

    @property
    def attends_without_a_norm(self) -> bool:
        """Whether any attention reads the residual stream as it is, as OLMo 2's does."""
        branches = (branch for layer in self.layers for branch in layer.branches)
        return any(isinstance(it.block, AttentionSpec) and not it.input_norm for it in branches)

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [block for block in self.blocks() if isinstance(block, AttentionSpec)]

    @property
    def mla_layers(self) -> list[MLASpec]:
        return [block for block in self.blocks() if isinstance(block, MLASpec)]

    @property
    def all_attentions(self) -> list[AttentionSpec | MLASpec | CompressedAttentionSpec]:
        compressed = [block for block in self.blocks() if isinstance(block, CompressedAttentionSpec)]
        return [*self.attentions, *self.mla_layers, *compressed]

    @property
    def delta_nets(self) -> list[DeltaNetSpec]:
        return [block for block in self.blocks() if isinstance(block, DeltaNetSpec)]

    @property
    def recurrent_layers(self) -> list[DeltaNetSpec | Mamba2Spec]:
        return [block for block in self.blocks() if isinstance(block, DeltaNetSpec | Mamba2Spec)]

    @property
    def max_tp_size(self) -> int:
        return min(self.vocab_size, *(block.max_tp_size for block in self.blocks()))

    @property
    def long_rope_after(self) -> int:
        """The sequence length above which LongRoPE uses its long factors, or 0 without LongRoPE."""
        return max((attention.rope.long_after for attention in self.all_attentions), default=0)

    def with_expert_split(self, split: ExpertSplit | None, tp_size: int) -> "Architecture":
        """Return the model with its experts sharded by `split`, or by default as suits `tp_size`."""

        def changed(branch: Branch) -> Branch:
            return replace(branch, block=branch.block.with_expert_split(split, tp_size))

        def changed_layer(layer: LayerSpec) -> LayerSpec:
            return replace(layer, branches=tuple(map(changed, layer.branches)))

        draft = self.draft_layer
        if draft is not None:
            draft = replace(draft, layer=changed_layer(draft.layer))
        return replace(self, layers=tuple(map(changed_layer, self.layers)), draft_layer=draft)
