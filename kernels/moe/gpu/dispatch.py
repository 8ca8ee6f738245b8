"""Which kernels run a layer's experts: sort, gate and up, down, and the weighted sum.

Between the steps, each (token, choice) pair has a row in the scratch buffer, held or not.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import Activation
from tp_engine.kernels.gemm.gpu.formats import suits_fp8_instructions
from tp_engine.kernels.gemm.gpu.gather_inputs import gather_inputs
from tp_engine.kernels.gemm.gpu.quantize import quantize
from tp_engine.kernels.moe.gpu.expert_gemv import expert_gemv
from tp_engine.kernels.moe.gpu.grouped_gemm import SortedPairs, expert_matmul, sort_by_expert, sum_choices
from tp_engine.kernels.ops import Experts, Matrix, TopK
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import FLOAT32_MATMUL, Target
from tp_engine.kernels.runtime.gpu.tiles import MatmulTile
from tp_engine.kernels.runtime.gpu.workspace import SMALL_BATCH, most_pair_tiles

# Multiplies (x, stack, activation, out), taking each pair to its expert.
Multiply = Callable[[Tensor, Matrix, Activation | None, Tensor], None]


def run_experts(
    target: Target,
    scratch: Scratch,
    x: Tensor,
    choices: TopK,
    experts: Experts,
    out: Tensor,
    *,
    accumulate: bool,
    in_fp8: bool,
) -> None:
    """`in_fp8` rounds the inputs of each fp8 stack to fp8. It is for calls that `rounds_to_fp8` accepts."""
    pairs = choices.ids.numel()
    width = experts.width
    gated = scratch.take((pairs, experts.down.columns), x.dtype)
    results = scratch.take((pairs, experts.down.rows), x.dtype)
    if width < experts.down.columns:  # The other columns of a cut group must meet zeros.
        gated.zero_()

    def in_order_of(stack: Matrix, inputs: Tensor) -> Tensor:
        if stack.order is None:
            return inputs
        gathered = scratch.take((pairs, stack.columns), x.dtype)
        gather_inputs(inputs, stack.order, gathered, chosen_experts=choices.ids, places=experts.expert_map)
        return gathered

    multiply: Multiply
    if x.shape[0] == 1:
        multiply = partial(expert_gemv, target, chosen_experts=choices.ids, places=experts.expert_map)
    else:
        multiply = _sort(target, scratch, x, choices, experts, in_fp8)
    written = gated[:, experts.first_column : experts.first_column + width]
    activation = Activation(experts.activation, experts.limit) if experts.activation else None
    multiply(in_order_of(experts.gate_up, x), experts.gate_up, activation, written)
    multiply(in_order_of(experts.down, gated), experts.down, None, results)
    sum_choices(results, choices, experts.expert_map, out, accumulate=accumulate)


def rounds_to_fp8(target: Target, x: Tensor, choices: TopK, experts: Experts) -> bool:
    """Whether a call has an fp8 stack, and enough tokens for each expert that fp8 tensor cores pay."""
    stacks = (experts.gate_up, experts.down)
    if x.shape[0] == 1 or not any(suits_fp8_instructions(target, stack, x.dtype) for stack in stacks):
        return False
    return _tile_for(target, x, choices, experts, experts.gate_up).tokens > SMALL_BATCH


def _tile_for(target: Target, x: Tensor, choices: TopK, experts: Experts, stack: Matrix) -> MatmulTile:
    """The tile for one of a call's two stacks. Both stacks' tiles hold equally many pairs."""
    if torch.float32 in (x.dtype, experts.gate_up.data.dtype, experts.down.data.dtype):
        return FLOAT32_MATMUL
    # A tile holds twice an expert's even share, so that most experts are read once. Rounding the tokens
    # up means that a warm-up at powers of two meets every tile.
    tokens, top_k = choices.ids.shape
    share = cdiv(next_power_of_2(tokens) * top_k, experts.expert_map.shape[0])
    return target.matmul_tiles(2 * share, x.dtype, stack.format)[0]


def _sort(
    target: Target, scratch: Scratch, x: Tensor, choices: TopK, experts: Experts, in_fp8: bool
) -> Multiply:
    """Sort the pairs into tiles, and return the matmul that reads them."""
    tokens, top_k = choices.ids.shape
    held = experts.gate_up.data.shape[0]
    tile_for = partial(_tile_for, target, x, choices, experts)
    tile_pairs = tile_for(experts.gate_up).tokens
    tiles = most_pair_tiles(tokens * min(top_k, held), held, tile_pairs)
    sorted_pairs = SortedPairs(
        places=scratch.take((tiles,), torch.int32), pairs=scratch.take((tiles, tile_pairs), torch.int32)
    )
    sort_by_expert(choices.ids, experts.expert_map, held, sorted_pairs)
    launch = partial(expert_matmul, target, sorted_pairs=sorted_pairs)

    def multiply(inputs: Tensor, stack: Matrix, activation: Activation | None, out: Tensor) -> None:
        if in_fp8 and suits_fp8_instructions(target, stack, inputs.dtype):
            rounded, scales = quantize(inputs, Scratch(scratch.rest))
            tile = target.matmul_tiles(tile_pairs, rounded.dtype, stack.format)[0]
            launch(rounded, stack, activation, out, tile=tile, x_scales=scales)
        else:
            launch(inputs, stack, activation, out, tile=tile_for(stack))

    return multiply
