"""The MoE layer in Numba: out[tokens, hidden] is the weighted sum of each token's top-k experts.

A routed token is one token on its way to one of its top-k experts. Four launches do the work, and their sizes
depend only on shapes, never on the routing:

1. Sort the routed tokens into one bucket for each expert.
2. Run the gate-up GEMM and the activation on each bucket, into gated[routed tokens, width].
3. Run the down GEMM on each bucket of `gated`, into products[routed tokens, hidden].
4. Sum each token's products, weighted, in top-k order.

Experts with no gate get their activation, a squared ReLU, from one more launch after the second.

Both GEMMs call the dense kernel, so a token's bits do not depend on what else is in its bucket. The weights
of an expert with an empty bucket are never read.
"""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from tp_engine.kernels.gemm.cpu.activation import ACTIVATIONS, Activation
from tp_engine.kernels.gemm.cpu.matmul import Work, call_matmul, even_block, kernel_for
from tp_engine.kernels.gemm.cpu.panels import PANEL, Panels, panels_of
from tp_engine.kernels.moe.interface import RELU_SQUARED
from tp_engine.kernels.norm.cpu import gate
from tp_engine.kernels.ops import Experts, Matrix, TopK
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Rows,
    ceil_div,
    is_given,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import fma, load_upto, splat, store_upto
from tp_engine.kernels.runtime.cpu.workspace import CHUNK, EXPERT_TOKENS, block_tokens, padded_stride

READ_COST = 3  # Reading an expert's weights takes about as long as multiplying this many tokens by them.
MAX_TASKS_PER_THREAD = 8  # Costs are only estimates, and smaller tasks even out the threads.
SUM_TOKENS_PER_TASK = 16


class Buckets(NamedTuple):
    """The routed tokens of this rank's experts, sorted by expert. Each has a row in the GEMMs' outputs."""

    starts: Ints  # [experts + 1] each expert's first row
    token_of: Ints  # [rows]
    row_of_routed: Ints  # [tokens * top_k], or -1 for an expert that is not in these stacks
    experts: int


class TopKArrays(NamedTuple):
    """The `TopK` of a chunk of tokens, in the form that a Numba kernel takes."""

    ids: Ints  # [tokens, top_k]
    weights: Floats  # [tokens, top_k]
    tokens: int
    top_k: int


class Margins(NamedTuple):
    """Which columns of the down GEMM's input hold activations: those from `first` up to `end`.

    The down GEMM reads `columns` columns, so the others are set to zero.
    """

    first: int
    end: int
    columns: int


class Stack(NamedTuple):
    """The strides from one matrix of a stack to the next, and how to run the GEMM on them."""

    data_stride: int  # In bytes.
    row_scale_stride: int
    matmul: int  # The address of the dense GEMM kernel for the stack's format.
    block: int  # The approximate limit on the tokens in one call of that kernel.
    tasks: int


@Kernel
def _sort(
    task: int, _: Floats, topk: TopKArrays, expert_map: Ints, buckets: Buckets, gated: Rows, margins: Margins
) -> None:
    """Fill the buckets with a counting sort, and zero the margins of `gated`. This is a single task."""
    starts = buckets.starts
    num_routed = topk.tokens * topk.top_k
    for expert in range(buckets.experts + 1):
        starts[expert] = 0
    for routed in range(num_routed):
        expert = expert_map[topk.ids[routed]]
        if expert >= 0:
            starts[expert] += 1
    for expert in range(buckets.experts):
        starts[expert + 1] += starts[expert]
    # Each entry is now its bucket's end. Filling the buckets from the back moves it to the start.
    for routed in range(num_routed - 1, -1, -1):
        expert = expert_map[topk.ids[routed]]
        row = -1
        if expert >= 0:
            starts[expert] -= 1
            row = starts[expert]
            buckets.token_of[row] = routed // topk.top_k
        buckets.row_of_routed[routed] = row

    for row in range(starts[buckets.experts]):
        values = row_of(gated, row)
        for column in range(margins.first):
            values[column] = 0
        for column in range(margins.end, margins.columns):
            values[column] = 0


@subroutine
def _panel_cost(buckets: Buckets, expert: int) -> int:
    """Estimate the cost of one panel of an expert's weights, in units of one token's multiplication."""
    tokens = buckets.starts[expert + 1] - buckets.starts[expert]
    return tokens + READ_COST if tokens else 0


@subroutine
def matrix_in(first: Panels, stack: Stack, expert: int) -> Panels:
    """Return the `Panels` of one matrix in a stack, given those of the first."""
    row_scales = first.row_scales
    column_scales = first.column_scales
    if is_given(column_scales):
        column_scales = column_scales + expert * ceil_div(first.columns, CHUNK) * CHUNK
    bias = first.bias
    order = first.order
    return Panels(
        data=first.data + expert * stack.data_stride,
        row_scales=row_scales + expert * stack.row_scale_stride if is_given(row_scales) else row_scales,
        column_scales=column_scales,
        bias=bias + expert * first.rows if is_given(bias) else bias,
        order=order + expert * first.columns if is_given(order) else order,
        rows=first.rows,
        columns=first.columns,
        panel_size=first.panel_size,
        panel_bytes=first.panel_bytes,
        input_stride=first.input_stride,
        gain=first.gain,
    )


@Kernel
def _multiply_buckets(
    task: int,
    scratch: Floats,
    *,
    x: Rows,
    sources: Ints,
    buckets: Buckets,
    weights: Panels,
    stack: Stack,
    activation: Activation,
    out: Rows,
) -> None:
    """Run the grouped GEMM: multiply each bucket by its expert's matrix.

    `sources` gives the row of x for each row of the buckets. If it is absent, x is already in bucket order.
    """
    # To balance the load, list all the experts' weight panels in order, and give each task a contiguous range
    # of them with an equal share of the estimated cost.
    panels = ceil_div(weights.rows, PANEL)
    whole_cost = 0
    for expert in range(buckets.experts):
        whole_cost += panels * _panel_cost(buckets, expert)
    stretch_start = whole_cost * task // stack.tasks
    stretch_end = whole_cost * (task + 1) // stack.tasks

    expert_end = 0
    for expert in range(buckets.experts):
        cost = _panel_cost(buckets, expert)
        expert_start = expert_end
        expert_end += panels * cost
        if cost == 0 or expert_end <= stretch_start or expert_start >= stretch_end:
            continue
        first_panel = ceil_div(max(0, stretch_start - expert_start), cost)
        end_panel = min(panels, ceil_div(stretch_end - expert_start, cost))
        if first_panel == end_panel:
            continue
        end_row = buckets.starts[expert + 1]
        block = even_block(end_row - buckets.starts[expert], stack.block)
        for row in range(buckets.starts[expert], end_row, block):
            tokens = min(block, end_row - row)
            inputs = x if is_given(sources) else Rows(row_of(x, row), x.stride)
            own_sources = sources + row if is_given(sources) else sources
            call_matmul(
                stack.matmul,
                scratch,
                inputs,
                matrix_in(weights, stack, expert),
                activation,
                Rows(row_of(out, row), out.stride),
                Work(
                    tokens=tokens,
                    block=tokens,
                    first_panel=first_panel,
                    end_panel=end_panel,
                    parts=1,
                    sources=own_sources,
                ),
            )


@Kernel
def _weighted_sum(
    task: int,
    _: Floats,
    topk: TopKArrays,
    buckets: Buckets,
    products: Rows,
    out: Rows,
    width: int,
    accumulate: bool,
) -> None:
    for token in range(task * SUM_TOKENS_PER_TASK, min((task + 1) * SUM_TOKENS_PER_TASK, topk.tokens)):
        target = row_of(out, token)
        for column in range(0, width, LANES):
            total = splat(0)
            for routed in range(token * topk.top_k, (token + 1) * topk.top_k):
                row = buckets.row_of_routed[routed]
                if row >= 0:
                    total = fma(load_upto(row_of(products, row), column, width), topk.weights[routed], total)
            if accumulate:
                total = total + load_upto(target, column, width)
            store_upto(target, column, width, total)


@Kernel
def _unsort(token: int, _: Floats, buckets: Buckets, products: Rows, out: Rows, width: int) -> None:
    """Copy a token's one product to its row of `out`, if it has one."""
    row = buckets.row_of_routed[token]
    if row >= 0:
        for column in range(0, width, LANES):
            store_upto(row_of(out, token), column, width, load_upto(row_of(products, row), column, width))


class ExpertRunner:
    """Builds the launches of `Ops.experts` and `Ops.routed_linear`.

    `workspace.expert_buffers` gives the sizes of its buffers.
    """

    def __init__(self, integers: Tensor, floats: Tensor, threads: int) -> None:
        self._integers = integers
        self._floats = floats
        self._threads = threads

    def launches(
        self, x: Tensor, choices: TopK, experts: Experts, out: Tensor, accumulate: bool
    ) -> list[Launch]:
        """Return the four launches for every chunk of EXPERT_TOKENS tokens."""
        launches = []
        for first in range(0, len(x), EXPERT_TOKENS):
            chunk = slice(first, first + EXPERT_TOKENS)
            topk_ids = choices.ids[chunk]
            topk = TopKArrays(topk_ids, choices.weights[chunk], tokens=len(topk_ids), top_k=topk_ids.shape[1])
            launches += self._chunk(x[chunk], topk, experts, out[chunk], accumulate)
        return launches

    def _chunk(
        self, x: Tensor, topk: TopKArrays, experts: Experts, out: Tensor, accumulate: bool
    ) -> list[Launch]:
        gate_up = experts.gate_up
        down = experts.down
        num_routed = topk.tokens * topk.top_k
        buckets = self._buckets(gate_up, num_routed)
        sizes = [num_routed * padded_stride(down.columns), num_routed * padded_stride(down.rows)]
        gated, products = (
            part.view(num_routed, -1) for part in self._floats[: sum(sizes)].split_with_sizes(sizes)
        )
        margins = Margins(experts.first_column, experts.first_column + experts.width, down.columns)
        activation = ACTIVATIONS[experts.activation] if gate_up.is_gated else Activation()
        if experts.activation in ("clamped_silu", "clamped_swiglu"):
            activation = activation._replace(limit=experts.limit)
        multiply = partial(self._multiply, buckets, topk.tokens)
        written = gated[:, margins.first : margins.end]
        return [
            _sort(
                1,
                topk=topk,
                expert_map=experts.expert_map,
                buckets=buckets,
                gated=rows(gated),
                margins=margins,
            ),
            multiply(x, buckets.token_of, gate_up, activation, written),
            *([gate(written, "relu", written)] if experts.activation == RELU_SQUARED else []),
            multiply(gated, None, down, Activation(), products),
            _weighted_sum(
                ceil_div(topk.tokens, SUM_TOKENS_PER_TASK),
                topk=topk,
                buckets=buckets,
                products=rows(products),
                out=rows(out),
                width=out.shape[1],
                accumulate=accumulate,
            ),
        ]

    def routed_linear(
        self, x: Tensor, ids: Tensor, stack: Matrix, expert_map: Tensor, out: Tensor
    ) -> list[Launch]:
        """Return a sort, a grouped GEMM and a copy for every chunk of EXPERT_TOKENS tokens."""
        launches = []
        for first in range(0, len(x), EXPERT_TOKENS):
            chunk = slice(first, first + EXPERT_TOKENS)
            tokens = len(ids[chunk])
            topk = TopKArrays(ids[chunk], weights=None, tokens=tokens, top_k=1)
            buckets = self._buckets(stack, tokens)
            products = self._floats[: tokens * padded_stride(stack.rows)].view(tokens, -1)
            no_margins = Margins(first=0, end=0, columns=0)
            launches += [
                _sort(
                    1,
                    topk=topk,
                    expert_map=expert_map,
                    buckets=buckets,
                    gated=rows(products),
                    margins=no_margins,
                ),
                self._multiply(buckets, tokens, x[chunk], buckets.token_of, stack, Activation(), products),
                _unsort(
                    tokens, buckets=buckets, products=rows(products), out=rows(out[chunk]), width=out.shape[1]
                ),
            ]
        return launches

    def _buckets(self, stack: Matrix, num_routed: int) -> Buckets:
        num_local_experts = len(stack.data)
        sizes = [num_local_experts + 1, num_routed, num_routed]
        starts, token_of, row_of_routed = self._integers[: sum(sizes)].split_with_sizes(sizes)
        return Buckets(starts, token_of, row_of_routed, experts=num_local_experts)

    def _multiply(
        self,
        buckets: Buckets,
        tokens: int,
        x: Tensor,
        sources: Tensor | None,
        matrix: Matrix,
        activation: Activation,
        out: Tensor,
    ) -> Launch:
        weights = panels_of(matrix)
        stack = Stack(
            data_stride=matrix.data.stride(0) * matrix.data.itemsize,
            row_scale_stride=matrix.data.shape[1],
            matmul=kernel_for(matrix).compiled.address,
            block=block_tokens(weights.input_stride),
            tasks=self._threads * min(MAX_TASKS_PER_THREAD, tokens),
        )
        return _multiply_buckets(
            stack.tasks,
            x=rows(x),
            sources=sources,
            buckets=buckets,
            weights=weights,
            stack=stack,
            activation=activation,
            out=rows(out),
        )
