"""One rank's part of a weight: where it comes from, how it is cut, and the format that it is stored in."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from tp_engine.quantization.formats import FLOAT32, FORMATS, FP8, INT8, Layout, WeightFormat

EXPERT = "{expert}"  # Stands for an expert's number, in the sources of a stack.


class Role(Enum):
    """What a weight is for, which decides its format and where it may live."""

    MATRIX = auto()
    HEAD = auto()  # A row for each token id. A tied embedding is one.
    LOOKUP = auto()  # A row for each token id, which is never multiplied.
    ROUTER = auto()  # Small and sensitive, so the engine never quantizes it.
    BY_HEAD = auto()  # Half of it is used transposed, which no group of scales survives. It is kept expanded.
    ADAPTER = auto()  # A stack of LoRA's A or B, in which each adapter is an expert.
    SCALE = auto()  # A vector that multiplies.
    BIAS = auto()  # A vector that is added.


def expert_name(source: str, expert: int) -> str:
    return source.replace(EXPERT, str(expert))


@dataclass(frozen=True)
class KVScales:
    """What a model's files give one layer for an fp8 KV cache: a scale for each of the model's KV heads."""

    keys: tuple[float, ...]
    values: tuple[float, ...]


@dataclass(frozen=True)
class Precision:
    """The format of every matrix of a model. Matrices go by their declared names, EXPERT included."""

    dtype: str  # float32, float16 or bfloat16: of the activations, and of the matrices that are not quantized
    quantization: str | None = None  # What the engine rounds to: a key of FORMATS.
    published: str | None = None  # Or else the method that the model came quantized with, such as awq.
    formats: dict[str, WeightFormat] = field(default_factory=dict)  # These come before `quantization`.
    # The experts that differ from the rest of their layer's, by number. None is not quantized.
    odd_experts: dict[str, dict[int, WeightFormat | None]] = field(default_factory=dict)
    kept_apart: tuple[str, ...] = ()  # Act-order matrices whose groups are not those of their neighbours.
    kv_scales: dict[int, KVScales] = field(default_factory=dict)  # By layer, if the files bring any.

    @property
    def name(self) -> str:
        """For messages and labels."""
        return self.published or self.quantization or self.dtype

    def format_of(self, source: str, role: Role, expert: int | None = None) -> WeightFormat:
        if role is Role.BY_HEAD:
            return FORMATS[self.dtype]
        if expert is not None and expert in self.odd_experts.get(source, ()):
            return self.odd_experts[source][expert] or FORMATS[self.dtype]
        if source in self.formats:
            return self.formats[source]
        if self.quantization is None or role is Role.ROUTER:
            return FORMATS[self.dtype]
        format = FORMATS[self.quantization]
        # fp8 pays only where activations are fp8 too. For the tables, int8 is as small and more accurate.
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
    """A rank's columns of a matrix."""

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
        """The share of the experts that a step reads, if the router favours none."""
        return 1 - (1 - self.top_k / self.experts) ** tokens


DENSE = Sparsity(top_k=1, experts=1)


class HeadRows(NamedTuple):
    """In latent attention's expansion, each head has the rows of its keys and then those of its values."""

    keys: int
    values: int


class PackedShape(NamedTuple):
    """Some matrices that a back end packs into one stack."""

    matrices: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Weight:
    """A matrix, a stack with a matrix for each of `experts`, or with no `columns` a float32 vector.

    Its rows are those of its parts, one under the other.
    """

    name: str
    parts: tuple[Part, ...]
    role: Role
    columns: Columns | None = None
    format: WeightFormat = FLOAT32
    layer: int | None = None
    is_gated: bool = False  # The parts are the gates and the ups.
    experts: tuple[int, ...] = ()
    sparsity: Sparsity = DENSE
    head_rows: HeadRows | None = None
    # A vector is used as (stored + offset) * factor.
    offset: float = 0.0
    factor: float = 1.0

    @property
    def rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def count(self) -> int:
        """Of matrices or vectors."""
        return len(self.experts) or 1

    @property
    def stored_columns(self) -> range:
        """A vector counts as one column."""
        return self.format.stored_columns(self.columns.used) if self.columns else range(1)

    @property
    def used_columns(self) -> slice:
        """Where the columns in use lie among the stored ones."""
        used = self.columns.used if self.columns else range(1)
        first = used.start - self.stored_columns.start
        return slice(first, first + len(used))

    @property
    def packed_shapes(self) -> list[PackedShape]:
        """With `head_rows`, a stack of each head's keys, transposed, and one of its values."""
        columns = len(self.stored_columns)
        if self.head_rows is None:
            return [PackedShape(self.count, self.rows, columns)]
        heads = self.rows // sum(self.head_rows)
        return [
            PackedShape(heads, rows=columns, columns=self.head_rows.keys),
            PackedShape(heads, rows=self.head_rows.values, columns=columns),
        ]

    def each(self) -> Iterator["Weight"]:
        """The weight itself, or a weight for each expert of a stack. These are what files hold."""
        if not self.experts:
            yield self
        for expert in self.experts:
            yield self.of_expert(expert)

    def of_expert(self, expert: int) -> "Weight":
        parts = tuple(part.named(expert_name(part.source, expert)) for part in self.parts)
        return replace(self, name=f"{self.name}.{expert}", parts=parts, experts=())

    def tensors(self) -> Layout:
        """The tensors that store one matrix or vector, in the order of the format's planes."""
        if self.columns is None:
            return {self.name: ((self.rows,), "float32")}
        layout = self.format.layout(self.rows, len(self.stored_columns))
        return {self.name + suffix: tensor for suffix, tensor in layout.items()}
