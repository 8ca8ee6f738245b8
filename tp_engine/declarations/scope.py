"""The API with which a block spec declares its weights, buffers, KV cache and collectives on one rank."""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from tp_engine.declarations import activations
from tp_engine.declarations import adapters as lora
from tp_engine.declarations.activations import ADAPTER_IDS, ADAPTER_WEIGHTS, GATES, UPDATE, Buffer, BufferSize
from tp_engine.declarations.adapters import Adapter, update_name
from tp_engine.declarations.collectives import Collective, Exchange
from tp_engine.declarations.rope import Rope
from tp_engine.declarations.sharding import tiled_share
from tp_engine.declarations.weights import EXPERT, Columns, HeadRows, Part, Precision, Role, Sparsity, Weight
from tp_engine.kv_cache.spec import MAIN_CACHE, CacheId, CacheSpec, RecurrentState
from tp_engine.quantization.formats import FORMATS, WeightFormat


class HeldExperts(NamedTuple):
    """The experts of a layer that one rank holds, and its slice of their intermediate size."""

    numbers: range
    width: Columns
    sparsity: Sparsity


@dataclass
class Declarations:
    """Everything that one rank holds and exchanges, in the order of the forward."""

    weights: list[Weight] = field(default_factory=list)
    buffers: dict[Buffer, BufferSize] = field(default_factory=dict)
    collectives: list[Collective] = field(default_factory=list)
    caches: dict[CacheId, CacheSpec] = field(default_factory=dict)
    states: dict[int, RecurrentState] = field(default_factory=dict)  # By layer.
    ropes: set[Rope] = field(default_factory=set)


def input_buffer(weight: Weight) -> Buffer:
    """Return a projection's input buffer. Only projections with equal padding share one."""
    used = weight.used_columns
    return Buffer(f"input.{used.start}.{used.stop}.{len(weight.stored_columns)}")


def piece_name(name: str, index: int) -> str:
    """Return the name of one piece of a weight.

    A fused matrix or a stack of experts is stored in pieces if its parts differ in format.
    """
    return f"{name}.piece{index}" if index else name


@dataclass(frozen=True)
class Scope:
    """Collects the declarations of one module of the model, on one rank.

    The names that its methods take are relative to that module.
    """

    declared: Declarations
    precision: Precision
    tp_size: int
    rank: int
    hidden_size: int
    norm_offset: float
    adapters: Sequence[Adapter] = ()
    shares_routing: bool = False  # As in `Shard`.
    norm_bias: bool = False  # Whether each norm is a LayerNorm with a bias.
    prefix: str = ""  # The prefix of the engine's weight names.
    source_prefix: str = ""  # The prefix of the Hugging Face tensor names.
    layer: int | None = None
    input_size: int | None = None  # The width of a `linear`'s input, if that is not the hidden size.

    def within(self, name: str = "", source: str = "") -> "Scope":
        """Return a scope with `name` added to the engine's prefix and `source` to the Hugging Face one."""
        return replace(self, prefix=self.prefix + name, source_prefix=self.source_prefix + source)

    def in_layer(self, layer: int) -> "Scope":
        return replace(self.within(f"layers.{layer}.", f"model.layers.{layer}."), layer=layer)

    def at_width(self, width: int) -> "Scope":
        """Return a scope for modules that read and write `width` columns in place of the hidden states."""
        return replace(self, hidden_size=width)

    def split(self, total: int) -> range:
        """Return this rank's share of `total` rows or columns."""
        return tiled_share(total, self.tp_size, self.rank)

    def whole(self, module: str, height: int) -> Part:
        """Return all the rows of a module, for a weight whose rows are not sharded."""
        return Part(module, range(height), height)

    # Weights

    def vector(self, name: str, part: Part, role: Role, factor: float = 1.0) -> None:
        """Declare a one-dimensional float32 weight, which is multiplied by `factor` when it is loaded."""
        self._add(name, [part], role=role, factor=factor)

    def joined_vector(self, name: str, parts: Sequence[Part], role: Role) -> None:
        """Declare a one-dimensional float32 weight that concatenates several tensors."""
        self._add(name, parts, role=role)

    def norm(self, name: str, module: str, size: int | None = None, rows: range | None = None) -> None:
        """Declare a norm's weight. By default it has the hidden size, and the rank holds all its rows."""
        size = size or self.hidden_size
        part = Part(f"{module}.weight", rows or range(size), size)
        weight = self._add(name, [part], role=Role.SCALE, offset=self.norm_offset)
        if self.norm_bias:
            self._add(f"{name}.bias", [part.named(f"{module}.bias")], role=Role.BIAS)
        for replacements in lora.norm_updates(self.adapters, weight):
            self.declared.weights.append(replacements)
            self.buffer(activations.NORM_WEIGHTS, size)

    def table(self, name: str, module: str, shape: tuple[int, int], role: Role) -> None:
        """Declare a vocabulary-parallel embedding table or LM head."""
        height, width = shape
        part = Part(f"{module}.weight", self.split(height), height)
        format = self.precision.format_of(self._declared_name(module), role)
        self._add(name, [part], role=role, columns=Columns.whole(width), format=format)

    def replicated_table(self, name: str, module: str, height: int, first_row: int = 0) -> None:
        """Declare a small embedding table, never quantized, which every rank holds from `first_row` on."""
        part = Part(f"{module}.weight", range(first_row, height), height)
        columns = Columns.whole(self.hidden_size)
        self._add(name, [part], role=Role.LOOKUP, columns=columns, format=FORMATS[self.precision.dtype])

    def linear(
        self, name: str, modules: Sequence[Part], bias: bool = False, role: Role = Role.MATRIX
    ) -> None:
        """Declare a linear layer on the hidden states, which fuses this rank's rows of several modules."""
        columns = Columns.whole(self.input_size or self.hidden_size)
        for index, run in enumerate(self._fusable_runs(modules, role)):
            format = self._format(run, role)
            self._matrix(piece_name(name, index), run, bias, role=role, columns=columns, format=format)

    def gated_linear(
        self, name: str, gate: Part, up: Part, bias: bool = False, may_fuse: bool = True
    ) -> None:
        """Declare a fused gate and up projection.

        If they cannot be fused, they become `NAME.gate` and `NAME.up`, and the `GATES` buffer is declared
        too.
        """
        # An adapter's update must be added before the activation.
        is_adapted = self._is_adapted([gate, up])
        if not may_fuse or is_adapted or len(self._fusable_runs([gate, up], Role.MATRIX)) > 1:
            self.linear(f"{name}.gate", [gate], bias)
            self.linear(f"{name}.up", [up], bias)
            self.buffer(GATES, len(gate.rows))
            return
        format = self._format([gate, up], Role.MATRIX)
        columns = Columns.whole(self.hidden_size)
        self._matrix(name, [gate, up], bias, role=Role.MATRIX, columns=columns, format=format, is_gated=True)

    def projection(self, name: str, module: str, columns: Columns, bias: bool = False) -> None:
        """Declare a linear layer back to the hidden size, with its own input buffer.

        If its columns are sharded (row-parallel), its outputs are partial sums.
        """
        self.projection_to(name, self.whole(module, self.hidden_size), columns, bias)

    def projection_to(self, name: str, module: Part, columns: Columns, bias: bool = False) -> None:
        """Declare a linear layer with its own input buffer, whose outputs are any rows of a module."""
        format = self._format([module], Role.MATRIX)
        weight = self._matrix(name, [module], bias, role=Role.MATRIX, columns=columns, format=format)
        self.matmul_input(input_buffer(weight), len(columns.used), len(weight.stored_columns))

    def tower_linear(self, module: Part, columns: Columns, bias: bool) -> None:
        """Declare a linear layer of a vision tower, under its module's name and with no buffer."""
        format = self._format([module], Role.TOWER)
        self._matrix(module.source, [module], bias, role=Role.TOWER, columns=columns, format=format)

    def head_matrices(self, name: str, module: Part, width: int, head_rows: HeadRows) -> None:
        """Declare MLA's kv_b_proj, which is loaded as the per-head stacks `NAME.keys` and `NAME.values`."""
        self._add(
            name,
            _tensors([module], "weight"),
            role=Role.BY_HEAD,
            columns=Columns.whole(width),
            format=self._format([module], Role.BY_HEAD),
            head_rows=head_rows,
        )

    def expert_stacks(self, name: str, module: str, held: HeldExperts, bias: bool, is_gated: bool) -> int:
        """Declare the experts' weights: a gate-up stack and a down stack for each pair of formats in use.

        If the experts have no gate, the first stack holds only their up projections. The result is the number
        of input columns that the stacks read, padding included.
        """
        width = held.width
        projections = ("gate", "up") if is_gated else ("up",)
        gate_up = [Part(f"{module}.{EXPERT}.{it}_proj", width.used, width.width) for it in projections]
        down = [self.whole(f"{module}.{EXPERT}.down_proj", self.hidden_size)]

        # A model may have tens of thousands of experts, so only those with an unusual format are looked up.
        names = [self._declared_name(module.source) for module in (*gate_up, *down)]
        odd = {expert for name in names for expert in self.precision.odd_experts.get(name, ())}
        by_formats: dict[tuple[WeightFormat, WeightFormat], list[int]] = {}
        if usual := [expert for expert in held.numbers if expert not in odd]:
            by_formats[self._format(gate_up, Role.MATRIX), self._format(down, Role.MATRIX)] = usual
        for expert in sorted(odd.intersection(held.numbers)):
            formats = self._format(gate_up, Role.MATRIX, expert), self._format(down, Role.MATRIX, expert)
            insort(by_formats.setdefault(formats, []), expert)

        hidden = Columns.whole(self.hidden_size)
        is_adapted = self._is_adapted([*gate_up, *down])  # Then the layer cannot use the fused MoE.
        for index, ((gated_format, down_format), experts) in enumerate(by_formats.items()):
            piece = piece_name(name, index)
            common = {"role": Role.MATRIX, "experts": tuple(experts), "sparsity": held.sparsity}
            common["is_routed_alone"] = is_adapted
            first = self._matrix(
                f"{piece}.gate_up",
                gate_up,
                bias,
                columns=hidden,
                format=gated_format,
                is_gated=is_gated and not is_adapted,
                **common,
            )
            second = self._matrix(f"{piece}.down", down, bias, columns=width, format=down_format, **common)
            if is_adapted:
                self._routed_buffers(first, second)
        padded = (len(format.stored_columns(hidden.used)) for format, _ in by_formats)
        return max(padded, default=self.hidden_size)

    def adapted_embedding(self, vocab_size: int) -> None:
        """Declare what adapters add to the embedding, or put in its place."""
        tokens = Part(lora.EMBEDDING, self.split(vocab_size), vocab_size)
        format = FORMATS[self.precision.dtype]
        for weight in lora.embedding_updates(self.adapters, format, tokens, self.hidden_size):
            self.declared.weights.append(weight)
            self.buffer(activations.ADAPTER_ROWS, 1)
            if weight.experts:
                rank = len(weight.stored_columns)
                self.matmul_input(activations.LOW_RANK, rank, rank)

    def adapted_head(self, vocab_size: int) -> None:
        """Declare what adapters add to the LM head, or put in its place."""
        part = Part(lora.HEAD, self.split(vocab_size), vocab_size)
        head = Weight("head", (part,), Role.HEAD, Columns.whole(self.hidden_size), adapts_head=True)
        if self._adapt(lora.HEAD_UPDATE, head, part, bias=False):
            self._add_buffer(activations.HEAD_ADAPTER_IDS, BufferSize(1, has_padding=True))

    # Buffers, collectives and the cache

    def buffer(self, buffer: Buffer, columns: int) -> None:
        """Declare that this block needs at least `columns` columns of an activation buffer."""
        self._add_buffer(buffer, BufferSize(columns))

    def matmul_input(self, buffer: Buffer, written: int, read: int) -> None:
        """Declare a GEMM's input buffer of `read` columns. Those from `written` on stay zero."""
        self._add_buffer(buffer, BufferSize.for_matmul(written, read))

    def adapter_choices(self) -> None:
        """Declare the buffers for each token's LoRA adapter id (at first 0) and its routing weight of 1."""
        self._add_buffer(ADAPTER_IDS, BufferSize(1, has_padding=True))
        self._add_buffer(ADAPTER_WEIGHTS, BufferSize(1))

    def all_reduce(self, buffer: Buffer = UPDATE) -> None:
        """Declare an all-reduce. It sums the whole buffer, so all blocks must declare the same width."""
        self.declared.collectives.append(Collective(Exchange.ALL_REDUCE, buffer.name, self.layer))

    def broadcast(self, buffer: Buffer) -> None:
        """Declare a broadcast of the buffer from the first rank of the pipeline stage."""
        self.declared.collectives.append(Collective(Exchange.BROADCAST, buffer.name, self.layer))

    def cache(self, spec: CacheSpec, name: str = MAIN_CACHE) -> None:
        """Declare one of this layer's paged caches. A layer may have several, under different names."""
        assert self.layer is not None
        self.declared.caches[CacheId(self.layer, name)] = spec

    def state(self, spec: RecurrentState) -> None:
        """Declare this layer's recurrent state."""
        assert self.layer is not None
        self.declared.states[self.layer] = spec

    def rope(self, rope: Rope) -> None:
        """Declare that this block needs a cos/sin table for `rope`."""
        self.declared.ropes.add(rope)

    def _declared_name(self, module: str) -> str:
        return f"{self.source_prefix}{module}.weight"

    def _format(self, modules: Sequence[Part], role: Role, expert: int | None = None) -> WeightFormat:
        """Return the format of a fused matrix. Modules that differ are dequantized to the model's dtype."""
        formats = {self.precision.format_of(self._declared_name(it.source), role, expert) for it in modules}
        return formats.pop() if len(formats) == 1 else FORMATS[self.precision.dtype]

    def _fusable_runs(self, modules: Sequence[Part], role: Role) -> list[list[Part]]:
        """Group consecutive modules that can be fused into one matrix."""

        def layout(module: Part) -> tuple[WeightFormat, str | None]:
            name = self._declared_name(module.source)
            return self._format([module], role), name if name in self.precision.kept_apart else None

        return [list(run) for _, run in groupby(modules, layout)]

    def _matrix(self, name: str, modules: Sequence[Part], bias: bool, **fields: Any) -> Weight:
        weight = self._add(name, _tensors(modules, "weight"), **fields)
        if bias:
            stack = {"experts": weight.experts, "sparsity": weight.sparsity}
            self._add(f"{name}.bias", _tensors(modules, "bias"), role=Role.BIAS, **stack)
        for index, part in enumerate(weight.parts):
            self._adapt(update_name(weight.name, index), weight, part, bias)
        return weight

    def _is_adapted(self, modules: Sequence[Part]) -> bool:
        names = [self._declared_name(module.source) for module in modules]
        return any(adapter.changes(name) for adapter in self.adapters for name in names)

    def _adapt(self, name: str, weight: Weight, part: Part, bias: bool) -> bool:
        """Declare the adapters' stacks for one part of a matrix, and return whether there are any."""
        if not any(adapter.changes(part.source) for adapter in self.adapters):
            return False
        format = FORMATS[self.precision.dtype]
        self.declared.weights += lora.matrix_updates(self.adapters, format, name, weight, part, bias)
        return True

    def _routed_buffers(self, gate_up: Weight, down: Weight) -> None:
        """Declare the buffers in which adapted experts run. They have a row for each routed token."""
        self.matmul_input(activations.ROUTED_INPUT, len(gate_up.stored_columns), len(gate_up.stored_columns))
        self.buffer(activations.ROUTED_ADAPTER_IDS, 1)
        self.buffer(activations.ROUTED_GATES, gate_up.rows)
        assert down.columns is not None
        self.matmul_input(input_buffer(down), len(down.columns.used), len(down.stored_columns))
        self.buffer(activations.ROUTED_OUTPUT, down.rows)

    def _add(self, name: str, parts: Sequence[Part], **fields: Any) -> Weight:
        published = tuple(part.named(self.source_prefix + part.source) for part in parts)
        weight = Weight(self.prefix + name, published, layer=self.layer, **fields)
        self.declared.weights.append(weight)
        return weight

    def _add_buffer(self, buffer: Buffer, size: BufferSize) -> None:
        buffers = self.declared.buffers
        if buffer not in buffers and any(other.name == buffer.name for other in buffers):
            raise ValueError(f"Two buffers of different types are both named {buffer.name!r}.")
        buffers[buffer] = max(buffers.get(buffer, size), size, key=lambda it: it.columns)


def _tensors(modules: Sequence[Part], suffix: str) -> list[Part]:
    return [module.named(f"{module.source}.{suffix}") for module in modules]
