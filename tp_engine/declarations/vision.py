"""A vision tower as data: a vision transformer, and the projector that turns its output into embeddings.

The tower's attention is sharded by heads and its MLP by columns. The patch embedding and the projector are
small, so every rank has them whole. All its tensors go by the same names in every family.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.collectives import Collective, Exchange
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.sharding import head_share, scaled, tiled_share
from tp_engine.declarations.weights import Columns, Part, Role
from tp_engine.quantization.formats import Layout

TowerKind = Literal["idefics3", "gemma3", "qwen3_vl", "pixtral", "gemma4"]

PREFIX = "vision."  # Of the tower's weights, and of its tensors' declared names.
COLOURS = 3
CACHED_TOKENS = 4096  # The encoder cache has room for at least this many tokens, if a prompt has.
TOWER_UPDATE = "vision.update"  # The buffer that the tower all-reduces.

# These have a row for each of a step's tokens.
DEEPSTACK = Buffer("deepstack")  # [tokens, levels * hidden]: what is added after the decoder's first layers
MROPE_ROWS = Buffer("mrope_rows", "float32")  # [tokens, rotary_dim]: each token's own cosines and sines


class TowerShare(NamedTuple):
    """One rank's columns of a layer of the tower. A block with too few heads or columns is replicated."""

    queries: range
    keys: range
    mlp: range
    splits_attention: bool
    splits_mlp: bool


@dataclass(frozen=True)
class VisionSpec:
    """A model's vision tower. Its input is one image, or one tile of an image, and is cut into patches."""

    kind: TowerKind
    image_token_id: int  # The placeholder whose embeddings the tower's output replaces.
    patch_size: int
    merge_size: int  # A square of this many patches on a side becomes one token.
    max_patches: int  # Of one input. The tower's buffers are planned for it.
    image_size: int = 0  # The side of every input, or 0 if inputs may have any shape.

    layers: int = 0
    width: int = 0
    mlp_width: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    activation: str = "gelu_tanh"
    norm_eps: float = 1e-6
    rope_theta: float = 0.0  # Of the 2-D RoPE, or 0 without one.
    position_side: int = 0  # The rows, and the columns, that the learned position table covers.
    frames: int = 1  # Qwen's patches span several frames, and an image is repeated in each.
    is_clipped: bool = False  # Whether Gemma 4's linear layers clamp their inputs and outputs.
    is_standardized: bool = False  # Whether Gemma 4 shifts and scales the pooled patches.
    projector_activation: str = "gelu"
    projector_bias: bool = False
    projector_eps: float = 1e-6

    # What an image changes in the decoder.
    deepstack: tuple[int, ...] = ()  # The output of the j-th of these layers is added after decoder layer j.
    mrope_section: tuple[int, ...] = ()  # M-RoPE's frequencies for time, rows and columns.
    bidirectional: Literal["none", "all", "window"] = "none"  # The layers in which its tokens see each other.
    stand_in_id: int | None = None  # The id that per-layer embeddings look up for an image's tokens.

    # Sizes

    @property
    def max_pixels(self) -> int:
        return self.max_patches * self.patch_size**2

    @property
    def max_tokens(self) -> int:
        """The most embeddings that one input gives."""
        return self.max_patches // self.merge_size**2

    @property
    def patch_values(self) -> int:
        return COLOURS * self.frames * self.patch_size**2

    @property
    def joined_width(self) -> int:
        """The width of a token's patches, side by side."""
        return self.width * self.merge_size**2

    @property
    def is_llama_like(self) -> bool:
        """Whether it has RMSNorms, a gated MLP and no biases, in place of a classic ViT's parts."""
        return self.kind in ("pixtral", "gemma4")

    def token_grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of tokens that an input of this many pixels becomes."""
        side = self.patch_size * self.merge_size
        return height // side, width // side

    def patch_count(self, height: int, width: int) -> int:
        rows, columns = self.token_grid(height, width)
        return rows * columns * self.merge_size**2

    def span_length(self, height: int, width: int) -> int:
        """Return the positions that an input takes in a prompt. Pixtral ends each row with a text token."""
        rows, columns = self.token_grid(height, width)
        return rows * (columns + (self.kind == "pixtral"))

    def layer_cost(self, patches: int) -> int:
        """Return the multiply-adds of one layer on an input of this many patches."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim * self.width
        mlp = (3 if self.is_llama_like else 2) * self.mlp_width * self.width
        return patches * (attention + mlp + 2 * patches * self.heads * self.head_dim)

    def within(self, tokens: int) -> "VisionSpec":
        """Return the tower with room only for inputs of at most this many tokens."""
        return replace(self, max_patches=min(self.max_patches, tokens * self.merge_size**2))

    def check(self, height: int, width: int, length: int) -> None:
        """Raise ValueError unless the tower can take an input of this size for a span of this length."""
        side = self.patch_size * self.merge_size
        size = f"The image was resized to {width}x{height} pixels"
        if self.image_size and (height, width) != (self.image_size, self.image_size):
            raise ValueError(f"{size}, but the model takes only {self.image_size}x{self.image_size}.")
        if not self.image_size and (not height * width or height % side or width % side):
            raise ValueError(f"{size}, but the model needs sides that are multiples of {side}.")
        if self.kind == "gemma4" and max(height, width) > self.position_side * self.patch_size:
            raise ValueError(f"{size}, but no side may exceed {self.position_side * self.patch_size}.")
        if self.patch_count(height, width) > self.max_patches:
            in_one_step = " This model reads an image in one step, so max_num_tokens must hold its tokens."
            raise ValueError(
                f"{size}, but the engine has room for {self.max_pixels} pixels in an image."
                + (in_one_step if self.bidirectional != "none" else "")
            )
        if length != self.span_length(height, width):
            raise ValueError(f"{size}, which is {self.span_length(height, width)} tokens and not {length}.")

    # What a rank holds and exchanges

    def share(self, tp_size: int, rank: int) -> TowerShare:
        splits_attention = 1 < tp_size <= self.heads
        splits_mlp = 1 < tp_size <= self.mlp_width
        heads = head_share(self.heads, self.kv_heads, *((tp_size, rank) if splits_attention else (1, 0)))
        mlp = tiled_share(self.mlp_width, tp_size, rank) if splits_mlp else range(self.mlp_width)
        queries, keys = (scaled(it, self.head_dim) for it in (heads.queries, heads.kv))
        return TowerShare(queries, keys, mlp, splits_attention, splits_mlp)

    def collectives(self, tp_size: int, layers: int, patches: int) -> tuple[Collective, ...]:
        """Return the collectives of this many layers, on an input of this many patches."""
        share = self.share(tp_size, 0)
        count = layers * (share.splits_attention + share.splits_mlp)
        return (Collective(Exchange.ALL_REDUCE, TOWER_UPDATE, rows=patches),) * count

    def cache_rows(self, max_seq_len: int) -> int:
        """Return the tokens that the encoder cache holds: one image being read, and one being encoded."""
        return max(2 * self.max_tokens, min(max_seq_len, CACHED_TOKENS))

    def buffers(self, share: TowerShare, hidden: int, step_tokens: int, context: int, dtype: str) -> Layout:
        """Return the layout of the tower's activations and of the encoder cache.

        GEMMs take the patches in pieces of `step_tokens`, for which the kernels' workspace is sized. So only
        what attention needs has a row for every patch.
        """
        patches = self.max_patches
        piece = min(patches, step_tokens)
        widest = max(self.patch_values, len(share.mlp), len(share.queries), self.joined_width, hidden)
        return {
            "vision.states": ((patches, self.width), dtype),
            "vision.normed": ((patches, self.width), dtype),
            TOWER_UPDATE: ((patches, self.width), dtype),
            "vision.queries": ((patches, len(share.queries)), dtype),
            "vision.keys": ((patches, len(share.keys)), dtype),
            "vision.values": ((patches, len(share.keys)), dtype),
            "vision.attended": ((patches, len(share.queries)), dtype),
            "vision.bounds": ((patches, 2), "int32"),
            "vision.counting": ((patches,), "int32"),
            "vision.cos_sin": ((patches if self.rope_theta else 0, self.head_dim), "float32"),
            "vision.first": ((piece * widest,), dtype),
            "vision.second": ((piece * widest,), dtype),
            "vision.clipped": ((piece * widest if self.is_clipped else 0,), dtype),
            "vision.cache": ((self.cache_rows(context), (1 + len(self.deepstack)) * hidden), dtype),
        }

    def temporary_bytes(self, hidden: int, step_tokens: int) -> int:
        """Return an upper bound on the pixels, positions and gathered rows that a step holds for a moment."""
        piece = min(self.max_patches, step_tokens) * 2 * max(self.patch_values, self.width)
        gathered = step_tokens * (1 + len(self.deepstack)) * hidden
        return 2 * COLOURS * self.max_pixels + 64 * self.max_patches + 4 * max(piece, gathered)

    def declare(self, scope: Scope) -> None:
        """Declare the tower's weights on one rank."""
        weights = _Weights(self, replace(scope.within(PREFIX, PREFIX), adapters=(), norm_offset=0.0))
        weights.embedding()
        for layer in range(self.layers):
            weights.layer(f"layers.{layer}.")
        weights.projector()


class _Weights(NamedTuple):
    """Declares a tower's weights. Each has the name of its module."""

    spec: VisionSpec
    scope: Scope

    def embedding(self) -> None:
        spec = self.spec
        self._linear("patches", spec.width, spec.patch_values, bias=not spec.is_llama_like)
        if spec.kind == "pixtral":
            self._norm("first_norm", spec.width)
        else:  # Gemma 4 has a table for x and one for y.
            rows = 2 * spec.position_side if spec.kind == "gemma4" else spec.position_side**2
            self._vector("positions.weight", rows * spec.width, Role.BIAS)

    def layer(self, prefix: str) -> None:
        spec = self.spec
        share = spec.share(self.scope.tp_size, self.scope.rank)
        query_width, key_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        inputs = {
            "q_proj": (share.queries, query_width),
            "k_proj": (share.keys, key_width),
            "v_proj": (share.keys, key_width),
            "up_proj": (share.mlp, spec.mlp_width),
        }
        if spec.is_llama_like:
            inputs["gate_proj"] = inputs["up_proj"]
        outputs = {"o_proj": inputs["q_proj"], "down_proj": inputs["up_proj"]}
        bias = not spec.is_llama_like
        for name, (rows, height) in inputs.items():
            self.scope.tower_linear(Part(prefix + name, rows, height), Columns.whole(spec.width), bias)
        for name, columns in outputs.items():
            self.scope.tower_linear(self.scope.whole(prefix + name, spec.width), Columns(*columns), bias)
        for name in ("attention_norm", "mlp_norm"):
            self._norm(prefix + name, spec.width)
        if spec.kind == "gemma4":
            for name in ("attention_out_norm", "mlp_out_norm"):
                self._norm(prefix + name, spec.width)
            for name in ("q_norm", "k_norm"):
                self._norm(prefix + name, spec.head_dim)
        for name in (*inputs, *outputs) if spec.is_clipped else ():
            for side in ("input", "output"):
                self._vector(f"{prefix}{name}.{side}_min", 1, Role.BIAS)
                self._vector(f"{prefix}{name}.{side}_max", 1, Role.SCALE)

    def projector(self) -> None:
        spec = self.spec
        hidden = self.scope.hidden_size
        if spec.kind != "gemma4":
            self._norm("last_norm", spec.width)
        match spec.kind:
            case "idefics3":
                self._linear("projection", hidden, spec.joined_width)
            case "gemma3":
                replace(self.scope, norm_offset=1.0).norm("pooled_norm.weight", "pooled_norm", spec.width)
                self._linear("projection", hidden, spec.width)
            case "gemma4":
                if spec.is_standardized:
                    self._vector("std_bias", spec.width, Role.BIAS)
                    self._vector("std_scale", spec.width, Role.SCALE)
                self._linear("projection", hidden, spec.width)
            case "pixtral":
                self._linear("merging", spec.width, spec.joined_width)
                self._linear("merger.up_proj", hidden, spec.width, spec.projector_bias)
                self._linear("merger.down_proj", hidden, hidden, spec.projector_bias)
            case "qwen3_vl":
                levels = [f"deepstack.{level}" for level in range(len(spec.deepstack))]
                for name in ("merger", *levels):
                    self._linear(f"{name}.up_proj", spec.joined_width, spec.joined_width, bias=True)
                    self._linear(f"{name}.down_proj", hidden, spec.joined_width, bias=True)
                for name in levels:
                    self._norm(f"{name}.norm", spec.joined_width)

    def _linear(self, name: str, rows: int, columns: int, bias: bool = False) -> None:
        self.scope.tower_linear(self.scope.whole(name, rows), Columns.whole(columns), bias)

    def _norm(self, name: str, size: int) -> None:
        self._vector(f"{name}.weight", size, Role.SCALE)
        if not self.spec.is_llama_like:
            self._vector(f"{name}.bias", size, Role.BIAS)

    def _vector(self, name: str, size: int, role: Role) -> None:
        self.scope.vector(name, self.scope.whole(name, size), role)
