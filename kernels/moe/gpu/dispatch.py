"""Launches an MoE layer on the GPU: the sort, the gate-up GEMM, the down GEMM, and the weighted sum.

Between these kernels, every routed token (a token and one of its top-k experts) has a row in the scratch
buffer, whether or not its expert is on this rank. A step with one token skips the sort and uses GEMVs.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tp_engine.kernels.gemm.gpu import humming
from tp_engine.kernels.gemm.gpu.epilogue import Activation, epilogue
from tp_engine.kernels.gemm.gpu.formats import suits_fp8_instructions
from tp_engine.kernels.gemm.gpu.gather_inputs import gather_inputs
from tp_engine.kernels.gemm.gpu.quantize import quantize
from tp_engine.kernels.gemm.gpu.vendor import is_plain
from tp_engine.kernels.moe.gpu.expert_gemv import expert_gemv
from tp_engine.kernels.moe.gpu.grouped_gemm import SortedTokens, expert_matmul, sort_by_expert, weighted_sum
from tp_engine.kernels.moe.interface import RELU_SQUARED
from tp_engine.kernels.norm.gpu import gate
from tp_engine.kernels.ops import Experts, Matrix, TopK, format_of
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import FLOAT32_MATMUL, Target
from tp_engine.kernels.runtime.gpu.tiles import MatmulTile
from tp_engine.kernels.runtime.gpu.workspace import MIN_FP8_TOKENS, humming_experts_bytes, most_pair_tiles
from tp_engine.kernels.sizes import MatrixShape, MoEShape

# A function of (x, stack, activation, out) that multiplies each routed token by its expert's matrix.
Multiply = Callable[[Tensor, Matrix, Activation | None, Tensor], None]


def run_experts(
    target: Target,
    scratch: Scratch,
    x: Tensor,
    topk: TopK,
    experts: Experts,
    out: Tensor,
    *,
    accumulate: bool,
    in_fp8: bool,
) -> None:
    """Write the weighted sum of each token's local experts to `out`, or add it if `accumulate` is set.

    With `in_fp8`, the inputs of each fp8 stack are quantized to fp8. Set it only for calls that
    `rounds_to_fp8` accepts.
    """
    is_on_humming = isinstance(experts.gate_up, humming.HummingMatrix)
    step = _humming_step(scratch, x, topk, experts) if is_on_humming else len(x)
    if step < len(x):
        for start in range(0, len(x), step):
            part = slice(start, start + step)
            choices = TopK(topk.ids[part], topk.weights[part])
            rest = Scratch(scratch.rest)
            run_experts(
                target, rest, x[part], choices, experts, out[part], accumulate=accumulate, in_fp8=in_fp8
            )
        return
    num_routed = topk.ids.numel()
    width = experts.width
    gated = scratch.take((num_routed, experts.down.columns), x.dtype)
    results = scratch.take((num_routed, experts.down.rows), x.dtype)
    # Where a shard cuts a quantization group, the group's other columns must be multiplied by zeros.
    if width < experts.down.columns:
        gated.zero_()

    in_order_of = partial(_in_order_of, target, scratch, topk, experts.expert_map)
    multiply = _grouped_gemm(target, scratch, x, topk, experts, in_fp8)
    written = gated[:, experts.first_column : experts.first_column + width]
    is_gated = experts.gate_up.is_gated
    activation = Activation(experts.activation, experts.limit) if experts.activation and is_gated else None
    multiply(in_order_of(experts.gate_up, x), experts.gate_up, activation, written)
    if experts.activation == RELU_SQUARED:
        gate(target, written, "relu", written)
    multiply(in_order_of(experts.down, gated), experts.down, None, results)
    weighted_sum(target, results, topk, experts.expert_map, out, accumulate=accumulate)


def run_routed_linear(
    target: Target, scratch: Scratch, x: Tensor, ids: Tensor, stack: Matrix, expert_map: Tensor, out: Tensor
) -> None:
    """Run one of an MoE's two grouped GEMMs alone, with one expert for each token, straight into `out`."""
    topk = TopK(ids, weights=ids)  # Only the weighted sum reads the weights.
    multiply = _grouped_gemm(target, scratch, x, topk, Experts(stack, stack, expert_map, None), in_fp8=False)
    multiply(_in_order_of(target, scratch, topk, expert_map, stack, x), stack, None, out)


def _in_order_of(
    target: Target, scratch: Scratch, topk: TopK, expert_map: Tensor, stack: Matrix, inputs: Tensor
) -> Tensor:
    """Permute the inputs' columns into each expert's own order, if the stack has one."""
    if stack.order is None:
        return inputs
    gathered = scratch.take((topk.ids.numel(), stack.columns), inputs.dtype)
    gather_inputs(target, inputs, stack.order, gathered, chosen_experts=topk.ids, places=expert_map)
    return gathered


def _grouped_gemm(
    target: Target, scratch: Scratch, x: Tensor, topk: TopK, experts: Experts, in_fp8: bool
) -> Multiply:
    if isinstance(experts.gate_up, humming.HummingMatrix):
        return partial(_multiply_on_humming, target, scratch, topk, experts)
    if x.shape[0] == 1:
        return partial(expert_gemv, target, topk_ids=topk.ids, expert_map=experts.expert_map)
    return _sort(target, scratch, x, topk, experts, in_fp8)


def rounds_to_fp8(target: Target, x: Tensor, experts: Experts) -> bool:
    """Return whether a call has fp8 weights, and as many tokens as a dense GEMM needs to round to fp8."""
    stacks = (experts.gate_up, experts.down)
    has_fp8_stack = any(suits_fp8_instructions(target, stack, x.dtype) for stack in stacks)
    return len(x) >= MIN_FP8_TOKENS and has_fp8_stack and not _is_in_float32(x, experts)


def _is_in_float32(x: Tensor, experts: Experts) -> bool:
    return torch.float32 in (x.dtype, experts.gate_up.data.dtype, experts.down.data.dtype)


def _tile_for(target: Target, x: Tensor, topk: TopK, experts: Experts, stack: Matrix) -> MatmulTile:
    """Return the GEMM tile for one of a call's two stacks. Both stacks' tiles hold equally many tokens."""
    if _is_in_float32(x, experts):
        return FLOAT32_MATMUL
    # A tile holds twice the average number of tokens per expert, so most experts' weights are read once.
    # The token count is rounded up, so a warm-up at powers of two compiles every tile size.
    tokens, top_k = topk.ids.shape
    share = cdiv(next_power_of_2(tokens) * top_k, experts.expert_map.shape[0])
    return target.matmul_tiles(2 * share, x.dtype, stack.format)[0]


def _sort(
    target: Target, scratch: Scratch, x: Tensor, topk: TopK, experts: Experts, in_fp8: bool
) -> Multiply:
    """Sort the routed tokens into tiles by expert, and return the grouped GEMM that reads those tiles."""
    tile_for = partial(_tile_for, target, x, topk, experts)
    tile_size = tile_for(experts.gate_up).tokens
    sorted_tokens = _sorted_tokens(target, scratch, topk, experts, tile_size)
    launch = partial(expert_matmul, target, sorted_tokens=sorted_tokens)

    def multiply(inputs: Tensor, stack: Matrix, activation: Activation | None, out: Tensor) -> None:
        if in_fp8 and suits_fp8_instructions(target, stack, inputs.dtype):
            rounded, scales = quantize(target, inputs, Scratch(scratch.rest), stack.format.group)
            tile = target.matmul_tiles(tile_size, rounded.dtype, stack.format)[0]
            launch(rounded, stack, activation, out, tile=tile, x_scales=scales)
        else:
            launch(inputs, stack, activation, out, tile=tile_for(stack))

    return multiply


def _sorted_tokens(
    target: Target, scratch: Scratch, topk: TopK, experts: Experts, tile_size: int
) -> SortedTokens:
    tokens, top_k = topk.ids.shape
    num_local_experts = len(experts.gate_up.data)
    tiles = most_pair_tiles(tokens * min(top_k, num_local_experts), num_local_experts, tile_size)
    shapes = ((tiles,), (tiles, tile_size), (1,))
    sorted_tokens = SortedTokens(*(scratch.take(shape, torch.int32) for shape in shapes))
    sort_by_expert(target, topk.ids, experts.expert_map, num_local_experts, sorted_tokens)
    return sorted_tokens


def _humming_step(scratch: Scratch, x: Tensor, topk: TopK, experts: Experts) -> int:
    """Return the most tokens, as a power of two, that Humming can take at a time.

    It does not fuse the activation, so it needs more scratch than the workspace was sized for.
    """
    gate_up, down = (MatrixShape(it.format, it.rows, it.columns) for it in (experts.gate_up, experts.down))
    shape = MoEShape(len(experts.expert_map), len(experts.gate_up.data), topk.ids.shape[1], gate_up, down)
    step = next_power_of_2(len(x))
    while step > 1 and humming_experts_bytes(step, shape, format_of(x)) > len(scratch.rest):
        step //= 2
    return step


def _multiply_on_humming(
    target: Target,
    scratch: Scratch,
    topk: TopK,
    experts: Experts,
    x: Tensor,
    stack: Matrix,
    activation: Activation | None,
    out: Tensor,
) -> None:
    """Run one grouped GEMM on Humming. Each has a sort of its own, since their tiles may differ in size."""
    assert isinstance(stack, humming.HummingMatrix)
    scratch = Scratch(scratch.rest)
    tokens, top_k = topk.ids.shape
    local_share = cdiv(next_power_of_2(tokens) * top_k * len(stack.data), len(experts.expert_map))
    kernel = humming.kernel_for(stack, local_share)
    tiles, routed_ids, used = _sorted_tokens(target, scratch, topk, experts, kernel.block_size)
    if not is_plain(x):
        x = scratch.take(x.shape, x.dtype).copy_(x)
    is_direct = activation is None and is_plain(out)
    product = out if is_direct else scratch.take((len(out), stack.rows), x.dtype)
    humming.multiply(x, stack, product, kernel, humming.Routes(routed_ids.view(-1), tiles, used))
    if not is_direct:
        epilogue(target, product, out, bias=None, activation=activation)
