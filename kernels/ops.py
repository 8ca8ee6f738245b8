"""The interface between the model and a kernel back end: the `Ops` protocol and its arguments.

Every operation writes into buffers that the caller owns and allocates nothing, so the memory plan is exact
and a forward can be captured and replayed. Activations are 2-D with a unit column stride and any row stride.
They are float32 on the Numba back end and the model's type on the Triton back end.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tp_engine.declarations.routing import Routing
from tp_engine.kernels.sizes import MLAShape
from tp_engine.kv_cache.state_spec import RecurrentState
from tp_engine.quantization.formats import WeightFormat

L2_NORM_EPS = 1e-6  # The epsilon of the L2 norm of Gated DeltaNet's queries and keys.


def torch_dtype(name: str) -> torch.dtype:
    """Return the torch type of a name, where "fp8" means float8_e4m3fn."""
    dtype: torch.dtype = getattr(torch, "float8_e4m3fn" if name == "fp8" else name)
    return dtype


def format_of(tensor: Tensor) -> str:
    """Return the name of a tensor's type. This is the inverse of `torch_dtype`."""
    return "fp8" if tensor.dtype == torch.float8_e4m3fn else str(tensor.dtype).removeprefix("torch.")


class Int8Rounding(NamedTuple):
    """How a GEMM's inputs are rounded to int8. `reference.through_int8` spells it out."""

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


@dataclass(frozen=True)
class Batch:
    """The attention metadata of one step, whose tokens are packed sequence after sequence.

    All tensors are int32. Sequences that share leading pages are adjacent. Padding comes last: a padding
    token has slot -1, position 0 and sequence -1, and a padding sequence has no tokens and a context of 0. A
    graph replay sees new tensor contents, so a launch may depend on shapes and on `max_query`, but never on
    values.

    A model may have several block tables, and a step then has a Batch for each. In the table of
    sliding-window layers, entries wholly behind the window of a sequence's first token in the step name page
    0.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] the slot mapping: page * page_size + offset, where the token's K and V go
    sequence_of: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1] each sequence's first token
    context_lens: Tensor  # [sequences] cached tokens plus this step's
    page_starts: Tensor  # [sequences] where each sequence's block table begins in `pages`
    pages: Tensor  # [at least the tables' total length] the block tables, end to end
    max_query: int  # No sequence has more tokens than this in the step.


@dataclass(frozen=True)
class Attention:
    """One attention layer's paged KV cache and settings, on one rank.

    Each back end chooses the order of the elements that one head has in one page.

    Slots that no token has been written to may hold anything, NaN included. Each page is contiguous, and
    pages lie `keys.stride(0)` apart, which may be more than a page. Layers may differ in every field.

    With KV scales, the cache holds each channel of a key (after RoPE) or of a value divided by its scale. An
    8-bit cache is float8_e4m3fn and saturates at 448, so the caller chooses scales under which all fits.
    """

    keys: Tensor  # [pages, kv_heads, page_size, head_dim]; page_size is a power of two
    values: Tensor  # the same
    heads: int  # The number of query heads, which is any multiple of kv_heads.
    scale: float
    window: int = 0  # The sliding window: a token sees this many positions, itself included. 0 is all.
    softcap: float = 0.0  # If set, a scaled score s becomes softcap * tanh(s / softcap).
    q_norm: Tensor | None = None  # [head_dim] float32: an RMSNorm of each head, before RoPE
    k_norm: Tensor | None = None
    norm_eps: float = 0.0
    normalizes_values: bool = False  # Whether each value head gets an RMSNorm with no weight.
    # [heads] float32: one more logit in each softmax, neither scaled nor capped, which has no value.
    sinks: Tensor | None = None
    writes_cache: bool = True  # If not, `qkv` holds only queries, and an earlier layer wrote these pages.
    # The KV scales: both or neither, each [kv_heads, head_dim] float32, contiguous and positive.
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


@dataclass(frozen=True)
class MLA:
    """One multi-head latent attention (MLA) layer's paged cache and weights, on one rank.

    What `Attention` says of slots and pages holds here too.

    A head's key is latent @ key_weights and then the rotary key, and its value is latent @ value_weights.T.
    """

    pages: Tensor  # [pages, page_size, kv_lora_rank + qk_rope_head_dim]
    key_weights: Matrix  # An unquantized stack of [kv_lora_rank, qk_nope_head_dim], one for each head.
    value_weights: Matrix  # An unquantized stack of [value_dim, kv_lora_rank], one for each head.
    norm: Tensor  # [kv_lora_rank] float32: an RMSNorm of the latent
    norm_eps: float
    scale: float
    rope_interleave: bool  # Whether RoPE pairs neighbours. Otherwise i pairs with i + qk_rope_head_dim / 2.
    # [kv_lora_rank + qk_rope_head_dim] float32. The cache holds each channel divided by its scale, as in
    # `Attention`. The two channels of a rotary pair have the same scale.
    cache_scales: Tensor | None = None

    @cached_property
    def shape(self) -> MLAShape:
        return MLAShape(
            heads=len(self.key_weights.data),
            kv_lora_rank=self.key_weights.rows,
            qk_nope_head_dim=self.key_weights.columns,
            qk_rope_head_dim=self.pages.shape[2] - self.key_weights.rows,
            value_dim=self.value_weights.rows,
        )


@dataclass(frozen=True)
class StateBatch:
    """The metadata of one step for recurrent layers, laid out and padded as in `Batch`.

    All tensors are int32. A slot here holds one sequence's recurrent state. No slot is both read and written
    in a step, or written twice. Several sequences may read the same one.
    """

    sequence_of: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1]
    sources: Tensor  # [sequences] the slot with the state before its first token, or -1 for zeros
    saves: Tensor  # [tokens] the slot for the state after this token, or -1
    max_query: int


@dataclass(frozen=True)
class DeltaNet:
    """One Gated DeltaNet layer's weights and recurrent states, on one rank.

    The weights are float32. Slots that have not been written may hold anything.
    """

    shape: RecurrentState
    states: Tensor  # [slots, shape.floats] float32, with any row stride
    conv_weights: Tensor  # [conv_kernel_size, channels], where the last row multiplies the current token
    A_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    norm_eps: float
    # Scratch buffers, which the back end may overwrite in any call.
    convolved: Tensor  # [at least tokens, channels], in the activations' type
    work: Tensor  # [at least tokens, WORK_FLOATS * value_heads] float32

    @property
    def recent_inputs(self) -> Tensor:
        """The conv state of each slot, which follows the recurrent matrices in its row."""
        return self.states[:, self.shape.matrix_floats :]


@dataclass(frozen=True)
class Router:
    """One MoE layer's routing rule, with the weights that the rule uses."""

    rule: Routing
    choice_bias: Tensor | None = None  # [experts] float32: added to the scores, for the choice alone
    expert_scales: Tensor | None = None  # [experts] float32: multiplies each weight, last of all


@dataclass(frozen=True)
class TopK:
    """The experts that each token goes to, best first. Both tensors are contiguous [tokens, top_k]."""

    ids: Tensor  # int32
    weights: Tensor  # float32


@dataclass(frozen=True)
class Experts:
    """The experts of one MoE layer that this rank holds in one pair of formats. There is at least one.

    The stacks may be in pinned host memory, and then only the chosen experts cross the bus.
    """

    gate_up: Matrix  # A gated stack of [2 * width, hidden].
    down: Matrix  # A stack of [hidden, at least width].
    expert_map: Tensor  # [all the layer's experts] int32: each one's index in the stacks, or -1
    # One of "silu", "gelu_tanh" or "clamped_swiglu". With g = min(gate, limit) and
    # u = clamp(up, -limit, limit), the last is (u + 1) * g * sigmoid(1.702 * g).
    # With None, `gate_up` is a plain stack of [width, inputs], which is how LoRA's A and B run.
    activation: str | None
    limit: float = 0.0
    # The column of `down` that the first activated value multiplies. If sharding cuts through a quantization
    # group, the group's other columns multiply zeros.
    first_column: int = 0

    @property
    def width(self) -> int:
        """The intermediate size of one expert on this rank."""
        return self.gate_up.rows // 2 if self.activation else self.gate_up.rows


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of each row of logits. Every tensor is [rows]."""

    temperature: Tensor  # float32; 0 is greedy, and a tie goes to the lowest id
    top_p: Tensor  # float32; 1 is off
    min_p: Tensor  # float32; 0 is off
    top_k: Tensor  # int32; 0 is off
    noise: Tensor  # int64: a hash of (seed, choice index, position), from which each id's noise is drawn


@dataclass(frozen=True)
class Draws:
    """The token that was sampled from each row of logits. Both tensors are [rows]."""

    ids: Tensor  # int32
    scores: Tensor  # float64: the drawn id's score. It is +inf if the row has a NaN or +inf.


class Ops(Protocol):
    """The operations that a kernel back end provides.

    Calls take effect in order, and may return before they are done.
    """

    device: torch.device

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate uninitialised device memory."""

    def pack(self, matrix: Matrix) -> Matrix:
        """Move an unpacked matrix from the host to the device, in the layout that the kernels read.

        With indexed groups (GPTQ's act-order), the result may have another format and more columns. It still
        takes the same inputs.
        """

    def pack_stack(self, matrices: Iterable[Matrix], count: int) -> Matrix:
        """Pack `count` plain matrices of one format and shape into a stack, holding one at a time."""

    def prepare(self, batch: Batch, attention: Attention) -> None:
        """Do the work that a step's `attend` calls on one block table share, such as finding prefixes.

        It is called once for each table, with one of its layers, before the step's first `attend`.
        """

    def embed(self, ids: Tensor, table: Matrix, first_id: int, scale: float, out: Tensor) -> None:
        """out = table[ids - first_id] * scale, or zero for an id that this shard does not hold.

        `out` may be narrower than a table whose last group is padded. The table may be in pinned host memory.
        """

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        """out = RMSNorm(x) * weight (float32). Given a residual, add x to it and normalise that instead.

        `out` may be `x`.
        """

    def add(self, x: Tensor, out: Tensor, x_scale: float = 1.0, out_scale: float = 1.0) -> None:
        """out = (out + x * x_scale) * out_scale."""

    def gate(self, gates: Tensor, activation: str, x: Tensor) -> None:
        """x *= activation(gates), for "sigmoid", "silu" or "gelu_tanh". `gates` is like x, or one column."""

    def square_sums(self, x: Tensor, out: Tensor) -> None:
        """out = the sum of each row's squares. `out` is [tokens] float32, with any stride."""

    def norm_by(self, x: Tensor, square_sums: Tensor, width: int, weight: Tensor, eps: float) -> None:
        """Apply this rank's columns of an RMSNorm that is `width` wide over all ranks.

        x *= weight / sqrt(square_sums / width + eps).
        """

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = x @ matrix.T + bias. `out` has the type of x, or is float32 (for logits)."""

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: str, out: Tensor) -> None:
        """out = activation(gate) * up, from a gated matrix. The activation is "silu" or "gelu_tanh"."""

    def route(self, logits: Tensor, router: Router, out: TopK) -> None:
        """Choose each token's top-k experts from float32 router logits [tokens, experts].

        A tie goes to the lowest index.

        Whatever the logits hold, each token gets distinct, valid experts. A NaN makes its weights NaN.
        """

    def experts(self, x: Tensor, choices: TopK, experts: Experts, out: Tensor, accumulate: bool) -> None:
        """Run the fused MoE: each token goes through those of its top-k experts that `experts` holds.

        out is the sum over those experts of weight * down(activation(gate_up(x))).

        x is [tokens, gate_up.columns] and out is [tokens, hidden]. Both matrices add their biases. A token
        with no such choice gets zeros. With `accumulate`, the sum is added to what `out` holds.
        """

    def rope_and_store(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, attention: Attention) -> None:
        """Rotate the queries in place, and write rotated keys and values to their slots.

        qkv is [tokens, (heads + 2 * kv_heads) * head_dim]. cos_sin is [positions, rotary_dim] float32,
        cosines and then sines. Element i pairs with i + rotary_dim / 2; those past rotary_dim stay.
        The queries are also multiplied by any key scales, so `attend` need not scale the keys that it reads.
        """

    def attend(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> None:
        """Run causal attention over the paged KV cache. `queries` and `out` are [tokens, heads * head_dim].

        What a padding token's row of `out` holds afterwards is unspecified.
        """

    def rope_and_attend(
        self, qkv: Tensor, cos_sin: Tensor, rope_rows: Tensor, batch: Batch, attention: Attention, out: Tensor
    ) -> None:
        """Run `rope_and_store`, with `rope_rows` as the positions, and then `attend`.

        A back end may do both in one launch, and then leaves the queries in `qkv` as they were.
        """

    def store_latents(
        self, queries: Tensor, latents: Tensor, cos_sin: Tensor, batch: Batch, attention: MLA
    ) -> None:
        """Rotate the queries in place, and write each token's normed latent and rotated key to its slot.

        queries is [tokens, heads * (qk_nope_head_dim + qk_rope_head_dim)].
        latents is [tokens, kv_lora_rank + qk_rope_head_dim], and may be overwritten. cos_sin is as for
        `rope_and_store`. The queries' rotary parts are also multiplied by any scales of the rotary key.
        """

    def attend_to_latents(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        """Run causal MLA over the paged latents. out is [tokens, heads * value_dim].

        It needs no `prepare`.

        What a padding token's row of `out` holds afterwards is unspecified.
        """

    def delta_net(self, x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
        """Run Gated DeltaNet, advancing each sequence's state as `reference.delta_net` spells out.

        A row of x is q, k, v and z for all heads, and then b and a. out is [tokens, value_heads * value_dim].
        """

    def log_normalizer(self, logits: Tensor, out: Tensor) -> None:
        """out = logsumexp of each float32 row. It is not finite if the row has a NaN or +inf."""

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In each of these rows (int32), make a logit -inf unless its bit is set in the row's mask.

        `masks` is uint8 [len(rows), at least vocab / 8], with the lowest id in the lowest bit.
        """

    def sample(self, logits: Tensor, sampling: Sampling, out: Draws, first_id: int = 0) -> None:
        """Draw the id with the highest score, logit + temperature * Gumbel noise, that the filters keep.

        Column 0 is `first_id`. No score depends on the other ids, so each slice of the vocabulary can be
        sampled separately.

        The filters apply after the temperature, in the order top-k, top-p, min-p, and keep ties.
        Logits may be -inf. Whatever they hold, the result is a valid id, and they are left unchanged.
        """

    def enqueue(self, call: Callable[[], None]) -> None:
        """Run a call, such as a collective, in order with the kernels. A replay runs it again."""

    def bind(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats these few operations on the same tensors.

        Unlike `capture`, this costs nothing to set up.
        """

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        """Record the calls that `forward` makes, without running them, and return a function that replays
        them.

        On a GPU this captures a CUDA graph, and the same forward has already run once, at the same shapes.
        """
