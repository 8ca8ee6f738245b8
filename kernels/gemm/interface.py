"""The interface of GEMMs and the embedding lookup: what a back end provides, and its arguments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from tp_engine.quantization.formats import WeightFormat


class Int8Rounding(NamedTuple):
    """How a GEMM's inputs are rounded to int8. `through_int8` in reference.py spells it out."""

    span: int  # The columns that share a scale.
    has_multipliers: bool  # Whether each pair of columns also has an integer multiplier.


@dataclass(frozen=True)
class Matrix:
    """A weight matrix of `rows` outputs (N) by `columns` inputs (K), or a stack with one for each expert.

    Until it is packed, its tensors are the planes of its format: the codes, the scales, the zero points and
    so on, as quantization/formats.py lays them out. In a stack every tensor, the bias included, has one more
    dimension in front.
    """

    format: WeightFormat
    rows: int
    columns: int  # A multiple of the format's column unit.
    data: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None  # [rows] float32
    _: KW_ONLY
    # Whether the rows are a gate projection followed by an up projection of the same size. Only
    # `gated_linear` and `experts` read such a matrix.
    is_gated: bool = False
    # The planes that only some formats have.
    high: Tensor | None = None
    zeros: Tensor | None = None
    mins: Tensor | None = None
    block_scales: Tensor | None = None
    block_mins: Tensor | None = None
    row_scales: Tensor | None = None
    group_of: Tensor | None = None
    order: Tensor | None = None

    @property
    def planes(self) -> dict[str, Tensor]:
        """The tensors that hold the weights, by the name of their field. The bias is not among them."""
        names = (plane.suffix.removeprefix(".") or "data" for plane in self.format.planes)
        # A back end may pack several planes into one.
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    @property
    def int8_rounding(self) -> Int8Rounding | None:
        """How a back end that has packed this matrix rounds its inputs to int8, if it does."""
        return None

    def with_planes(self, convert: Callable[[Tensor], Tensor]) -> "Matrix":
        """Return a copy with `convert` applied to each plane. The bias stays as it is."""
        converted: dict[str, Any] = {name: convert(tensor) for name, tensor in self.planes.items()}
        return replace(self, **converted)

    @classmethod
    def of(cls, format: WeightFormat, planes: Sequence[Tensor]) -> "Matrix":
        """Build an unpacked matrix from one tensor for each of the format's planes."""
        named: dict[str, Any] = {
            plane.suffix.removeprefix(".") or "data": tensor
            for plane, tensor in zip(format.planes, planes, strict=True)
        }
        rows, items = planes[0].shape
        return cls(format, rows, items * format.planes[0].columns_per_item, **named)


class GemmOperands(NamedTuple):
    """The arguments of `Ops.linear`: out [tokens, rows] = x [tokens, columns] @ matrix.T + bias."""

    x: Tensor
    matrix: Matrix
    out: Tensor


class InputNorm(NamedTuple):
    """A residual add and RMSNorm that has yet to write a GEMM's input, with the arguments of `Ops.norm`."""

    update: Tensor  # [tokens, hidden]
    weight: Tensor  # [hidden] float32
    eps: float
    residual: Tensor  # [tokens, hidden]
    # The GEMM that has yet to write `update`, if there is one. Only `FusedOps.across_norm` takes such a norm.
    projection: GemmOperands | None = None

    def of_tokens(self, tokens: slice) -> "InputNorm":
        return self._replace(update=self.update[tokens], residual=self.residual[tokens])


class FusedOps(Protocol):
    """Runs of operations that a back end can do in fewer launches than it would one by one.

    In each, x is [tokens, matrix.columns]. The norm writes its first `hidden` columns, and any others are 0.
    """

    def norm_linear(
        self, norm: InputNorm, x: Tensor, matrix: Matrix, out: Tensor, activation: str | None = None
    ) -> None:
        """Apply `norm` into x, and then run `linear`, or `gated_linear` if there is an activation."""

    def mlp(
        self,
        norm: InputNorm | None,
        x: Tensor,
        gate_up: Matrix,
        activation: str,
        gated: Tensor,
        down: Matrix,
        out: Tensor,
    ) -> None:
        """Apply any `norm` into x, run `gated_linear` into `gated`, and run `linear` from there into `out`.

        What `gated` [tokens, down.columns] holds afterwards is unspecified. `out` may be `norm.update`.
        """

    def may_fold_norm(self, tokens: int, matrix: Matrix) -> bool:
        """Whether `across_norm` can save a launch in a step of this size, with this matrix on either side."""

    def across_norm(
        self, norm: InputNorm, linears: Sequence[GemmOperands], activation: str | None = None
    ) -> None:
        """Run `norm.projection`, apply `norm`, and multiply it by the pieces of one linear layer.

        Each piece's x starts at the same column of one buffer, and only a single piece may be gated. What
        the norm's columns of x and `norm.update` hold afterwards is unspecified.
        """


class GemmOps(Protocol):
    """The part of `Ops` that serves GEMMs and the embedding lookup."""

    @property
    def fused(self) -> FusedOps | None:
        """The back end's fused operations, if it has any."""

    def pack(self, matrix: Matrix) -> Matrix:
        """Move an unpacked matrix from the host to the device, in the layout that the kernels read.

        With indexed groups (GPTQ's act-order), the result may have another format and more columns. It still
        takes the same inputs.
        """

    def pack_stack(self, matrices: Iterable[Matrix], count: int) -> Matrix:
        """Pack `count` plain matrices of one format and shape into a stack, holding one at a time."""

    def pack_into(self, stack: Matrix, index: int, matrix: Matrix) -> None:
        """Overwrite one matrix of a stack from `pack_stack` with an unpacked one of that shape and format."""

    def repack(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        """Give packed matrices the layout of a library, if the start-up check has chosen one for them.

        The arguments are one dense matrix, or the two stacks of an `Experts`, and must not be used again.
        They stay on the device, and only GEMMs with results in the activations' type read them.
        """

    def embed(self, ids: Tensor, table: Matrix, first_id: int, scale: float, out: Tensor) -> None:
        """out = table[ids - first_id] * scale, or zero for an id that this shard does not hold.

        `out` may be narrower than a table whose last group is padded. The table may be in pinned host memory.
        """

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = x @ matrix.T + bias. `out` has the type of x, or is float32 (for logits)."""

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: str, out: Tensor) -> None:
        """out = activation(gate) * up, from a gated matrix. The activation is "silu" or "gelu_tanh"."""
