"""A mixture of experts: out[tokens, hidden] = the weighted sum of each token's chosen experts.

A pair is a token and one of its choices. Four launches do the work, and their sizes follow from shapes alone:

1. Sort the pairs by expert, into buckets.
2. gated[pairs, width] = each bucket's tokens through its expert's gate and up.
3. products[pairs, hidden] = each bucket of `gated` through its expert's down.
4. Sum each token's products, in the order of its choices.

The matmuls are the dense kernel's, so a token's bits do not depend on its bucket. An expert with an empty
bucket is never read.
"""

from typing import NamedTuple

from torch import Tensor

from tp_engine.kernels.gemm.cpu.activation import ACTIVATIONS, Activation
from tp_engine.kernels.gemm.cpu.matmul import Work, call_matmul, even_block, kernel_for
from tp_engine.kernels.gemm.cpu.panels import PANEL, Panels, panels_of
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
TASKS_PER_THREAD = 8  # At most. Costs are only estimates, and smaller tasks even out the threads.
SUMMED_TOKENS = 16  # In a task.


class Buckets(NamedTuple):
    """The pairs of the experts that this rank holds, sorted by expert."""

    starts: Ints  # [experts + 1] each expert's first row
    token_of: Ints  # [rows]
    row_of_pair: Ints  # [tokens * top_k], or -1 for an expert that is not here
    experts: int


class Pairs(NamedTuple):
    """The `TopK` of some tokens."""

    experts: Ints  # [tokens, top_k]
    weights: Floats  # [tokens, top_k]
    tokens: int
    top_k: int


class Margins(NamedTuple):
    """Only the columns from `first` to `end` get gated values. The down matrix reads `columns`."""

    first: int
    end: int
    columns: int


class Stack(NamedTuple):
    """What takes the first expert's `Panels` to the others', and how their matmul is run."""

    data_stride: int  # In bytes.
    row_scale_stride: int
    matmul: int  # The address of the dense kernel for their format.
    block: int  # About the most tokens in one call of it.
    tasks: int


@Kernel
def _sort(
    task: int, _: Floats, pairs: Pairs, places: Ints, buckets: Buckets, gated: Rows, margins: Margins
) -> None:
    starts = buckets.starts
    pair_count = pairs.tokens * pairs.top_k
    for expert in range(buckets.experts + 1):
        starts[expert] = 0
    for pair in range(pair_count):
        expert = places[pairs.experts[pair]]
        if expert >= 0:
            starts[expert] += 1
    for expert in range(buckets.experts):
        starts[expert + 1] += starts[expert]
    # Each entry is now its bucket's end. Filling the buckets from the back moves it to the start.
    for pair in range(pair_count - 1, -1, -1):
        expert = places[pairs.experts[pair]]
        row = -1
        if expert >= 0:
            starts[expert] -= 1
            row = starts[expert]
            buckets.token_of[row] = pair // pairs.top_k
        buckets.row_of_pair[pair] = row

    for row in range(starts[buckets.experts]):
        values = row_of(gated, row)
        for column in range(margins.first):
            values[column] = 0
        for column in range(margins.end, margins.columns):
            values[column] = 0


@subroutine
def _panel_cost(buckets: Buckets, expert: int) -> int:
    tokens = buckets.starts[expert + 1] - buckets.starts[expert]
    return tokens + READ_COST if tokens else 0


@subroutine
def matrix_in(first: Panels, stack: Stack, expert: int) -> Panels:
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
    """`sources` has the row of x for each row of the buckets. If it is absent, x is in buckets already."""
    # The panels of all the experts lie end to end on a line of cost, and each task takes an equal stretch.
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
def _sum_choices(
    task: int,
    _: Floats,
    pairs: Pairs,
    buckets: Buckets,
    products: Rows,
    out: Rows,
    width: int,
    accumulate: bool,
) -> None:
    for token in range(task * SUMMED_TOKENS, min((task + 1) * SUMMED_TOKENS, pairs.tokens)):
        target = row_of(out, token)
        for column in range(0, width, LANES):
            total = splat(0)
            for pair in range(token * pairs.top_k, (token + 1) * pairs.top_k):
                row = buckets.row_of_pair[pair]
                if row >= 0:
                    total = fma(load_upto(row_of(products, row), column, width), pairs.weights[pair], total)
            if accumulate:
                total = total + load_upto(target, column, width)
            store_upto(target, column, width, total)


class ExpertRunner:
    """Makes the launches of `Ops.experts`, on buffers that `workspace.expert_buffers` has sized."""

    def __init__(self, integers: Tensor, floats: Tensor, threads: int) -> None:
        self._integers = integers
        self._floats = floats
        self._threads = threads

    def launches(
        self, x: Tensor, choices: TopK, experts: Experts, out: Tensor, accumulate: bool
    ) -> list[Launch]:
        launches = []
        for first in range(0, len(x), EXPERT_TOKENS):
            chunk = slice(first, first + EXPERT_TOKENS)
            chosen = choices.ids[chunk]
            pairs = Pairs(chosen, choices.weights[chunk], tokens=len(chosen), top_k=chosen.shape[1])
            launches += self._chunk(x[chunk], pairs, experts, out[chunk], accumulate)
        return launches

    def _chunk(
        self, x: Tensor, pairs: Pairs, experts: Experts, out: Tensor, accumulate: bool
    ) -> list[Launch]:
        gate_up = experts.gate_up
        down = experts.down
        held = len(gate_up.data)
        pair_count = pairs.tokens * pairs.top_k
        sizes = [held + 1, pair_count, pair_count]
        starts, token_of, row_of_pair = self._integers[: sum(sizes)].split_with_sizes(sizes)
        buckets = Buckets(starts, token_of, row_of_pair, experts=held)
        sizes = [pair_count * padded_stride(down.columns), pair_count * padded_stride(down.rows)]
        gated, products = (
            part.view(pair_count, -1) for part in self._floats[: sum(sizes)].split_with_sizes(sizes)
        )
        margins = Margins(experts.first_column, experts.first_column + experts.width, down.columns)
        activation = ACTIVATIONS[experts.activation] if experts.activation else Activation()
        if experts.activation == "clamped_swiglu":
            activation = activation._replace(limit=experts.limit)
        tasks = self._threads * min(TASKS_PER_THREAD, pairs.tokens)

        def multiply(
            x: Tensor, sources: Tensor | None, matrix: Matrix, activation: Activation, out: Tensor
        ) -> Launch:
            weights = panels_of(matrix)
            stack = Stack(
                data_stride=matrix.data.stride(0) * matrix.data.itemsize,
                row_scale_stride=matrix.data.shape[1],
                matmul=kernel_for(matrix).compiled.address,
                block=block_tokens(weights.input_stride),
                tasks=tasks,
            )
            return _multiply_buckets(
                tasks,
                x=rows(x),
                sources=sources,
                buckets=buckets,
                weights=weights,
                stack=stack,
                activation=activation,
                out=rows(out),
            )

        return [
            _sort(
                1, pairs=pairs, places=experts.expert_map, buckets=buckets, gated=rows(gated), margins=margins
            ),
            multiply(x, token_of, gate_up, activation, gated[:, margins.first :]),
            multiply(gated, None, down, Activation(), products),
            _sum_choices(
                ceil_div(pairs.tokens, SUMMED_TOKENS),
                pairs=pairs,
                buckets=buckets,
                products=rows(products),
                out=rows(out),
                width=out.shape[1],
                accumulate=accumulate,
            ),
        ]
