"""Describes one rank's part of a weight: its source tensors, how it is sharded, and its storage format."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from tp_engine.quantization.formats import FLOAT32, FORMATS, FP8, INT8, Layout, WeightFormat

EXPERT = "{expert}"  # A placeholder for the expert's index in the source names of a stack of experts.


class Role(Enum):
    """What a weight is for, which decides its format and where it may live."""

    MATRIX = auto()
    HEAD = auto()  # An LM head, or an embedding that is tied to one.
    LOOKUP = auto()  # An embedding table that is only looked up.
    ROUTER = auto()  # Small and sensitive, so the engine never quantizes it.
    # MLA's kv_b_proj. It stays unquantized, because its key half is used transposed, which scale groups do
    # not survive.
    BY_HEAD = auto()
    TOWER = auto()  # A vision tower's. It is small and its time is all arithmetic, so it stays unquantized.
    # What adapters bring: a stack in which each adapter is an expert, their embedding tables or their norms.
    ADAPTER = auto()
    SCALE = auto()  # A vector that multiplies.
    BIAS = auto()  # A vector that is added.


def expert_name(source: str, expert: int) -> str:
    return source.replace(EXPERT, str(expert))


@dataclass(frozen=True)
class KVScales:
    """One layer's FP8 KV cache scales from the checkpoint, with one for each of the model's KV heads."""

    keys: tuple[float, ...]
    values: tuple[float, ...]


@dataclass(frozen=True)
class Precision:
    """A model's dtype, and the weight format of each of its matrices.

    Matrices are keyed by their declared source names, in which the EXPERT placeholder is not filled in.
    """

    dtype: str  # float32, float16 or bfloat16: of the activations, and of the matrices that are not quantized
    quantization: str | None = None  # The format that the engine itself quantizes to: a key of FORMATS.
    published: str | None = None  # Or else the method that the model came quantized with, such as awq.
    formats: dict[str, WeightFormat] = field(default_factory=dict)  # These override `quantization`.
    # The experts whose format differs from the rest of their layer's, by index. None means unquantized.
    odd_experts: dict[str, dict[int, WeightFormat | None]] = field(default_factory=dict)
    # Act-order matrices that cannot be fused, because their g_idx differs from their neighbours'.
    kept_apart: tuple[str, ...] = ()
    kv_scales: dict[int, KVScales] = field(default_factory=dict)  # By layer, if the files bring any.

    @property
    def name(self) -> str:
        """A short name for messages and labels."""
        return self.published or self.quantization or self.dtype

    def format_of(self, source: str, role: Role, expert: int | None = None) -> WeightFormat:
        """Return the storage format of a source matrix, or of one expert's."""
        if role in (Role.BY_HEAD, Role.TOWER):
            return FORMATS[self.dtype]
        if expert is not None and expert in self.odd_experts.get(source, ()):
            return self.odd_experts[source][expert] or FORMATS[self.dtype]
        if source in self.formats:
            return self.formats[source]
        if self.quantization is None or role is Role.ROUTER:
            return FORMATS[self.dtype]
        format = FORMATS[self.quantization]
        # FP8 helps only where activations are FP8 too. For embeddings and LM heads, int8 is as small and more
        # accurate.
        if format == FP8 and role is not Role.MATRIX:
            return INT8
        return format


class Part(NamedTuple):
    """A rank's rows of one published tensor."""

    source: str
    rows: range
    height: int  # The whole tensor's rows.

    def named(self, source: str) -> "Part":
        return self._replace(source=source)


class Columns(NamedTuple):
    """The input columns of a matrix that one rank uses."""

    used: range
    width: int  # The whole matrix's.

    @classmethod
    def whole(cls, width: int) -> "Columns":
        return cls(range(width), width)


class Sparsity(NamedTuple):
    """Each token reads `top_k` of a layer's `experts`."""

    top_k: int
    experts: int

    def share_read(self, tokens: int) -> float:
        """Return the expected fraction of the experts that a step reads, if routing is uniform."""
        return 1 - (1 - self.top_k / self.experts) ** tokens


DENSE = Sparsity(top_k=1, experts=1)


class HeadRows(NamedTuple):
    """The rows per head of MLA's kv_b_proj, in which a head's key rows precede its value rows."""

    keys: int
    values: int


class PackedShape(NamedTuple):
    """The shape of a stack of matrices that a back end packs together."""

    matrices: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Weight:
    """One rank's part of a matrix, of a stack of expert matrices, or of a vector.

    A stack has `experts`, and a vector, which is float32, has no `columns`. The rows are those of `parts`,
    concatenated.
    """

    name: str
    parts: tuple[Part, ...]
    role: Role
    columns: Columns | None = None
    format: WeightFormat = FLOAT32
    layer: int | None = None
    is_gated: bool = False  # Whether the parts are a gate projection and an up projection.
    experts: tuple[int, ...] = ()
    sparsity: Sparsity = DENSE
    is_routed_alone: bool = False  # Whether a stack runs by itself, and not as one of a fused MoE's two.
    adapts_head: bool = False  # Whether a stack is an adapter's change to the LM head.
    head_rows: HeadRows | None = None
    # A vector is used as (stored + offset) * factor.
    offset: float = 0.0
    factor: float = 1.0

    @property
    def rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def is_only_looked_up(self) -> bool:
        """Whether this is an embedding table that no GEMM reads."""
        return self.role is Role.LOOKUP or (self.role is Role.ADAPTER and not self.experts)

    @property
    def count(self) -> int:
        """The number of experts in a stack, and otherwise 1."""
        return len(self.experts) or 1

    @property
    def stored_columns(self) -> range:
        """The columns that this rank stores, widened to whole quantization groups. A vector has one."""
        return self.format.stored_columns(self.columns.used) if self.columns else range(1)

    @property
    def used_columns(self) -> slice:
        """The position of the used columns within the stored ones."""
        used = self.columns.used if self.columns else range(1)
        first = used.start - self.stored_columns.start
        return slice(first, first + len(used))

    @property
    def packed_shapes(self) -> list[PackedShape]:
        """The shapes that the back end packs.

        MLA's kv_b_proj becomes two per-head stacks: the keys, transposed, and the values.
        """
        columns = len(self.stored_columns)
        if self.head_rows is None:
            return [PackedShape(self.count, self.rows, columns)]
        heads = self.rows // sum(self.head_rows)
        return [
            PackedShape(heads, rows=columns, columns=self.head_rows.keys),
            PackedShape(heads, rows=self.head_rows.values, columns=columns),
        ]

    def each(self) -> Iterator["Weight"]:
        """Yield the weight as files store it: itself, or one weight for each expert of a stack."""
        if not self.experts:
            yield self
        for expert in self.experts:
            yield self.of_expert(expert)

    def of_expert(self, expert: int) -> "Weight":
        parts = tuple(part.named(expert_name(part.source, expert)) for part in self.parts)
        return replace(self, name=f"{self.name}.{expert}", parts=parts, experts=())

    def tensors(self) -> Layout:
        """Return the tensors that store one matrix or vector, in the order of the format's planes."""
        if self.columns is None:
            return {self.name: ((self.rows,), "float32")}
        layout = self.format.layout(self.rows, len(self.stored_columns))
        return {self.name + suffix: tensor for suffix, tensor in layout.items()}
