"""Mamba-2 in Triton: a causal convolution, the selective scan, and an RMSNorm of each group.

`mamba2`, at the end of the file, launches the kernels in this order:

1. The convolution applies the causal conv1d and SiLU to x, B and C.
2. The recurrent form updates the state token by token, for each sequence that has at most MAX_RECURRENT
   tokens in the step.
3. The chunked form (SSD) handles longer sequences on tensor cores. Within a chunk it is causal attention
   with no softmax, whose queries are C and whose keys are B. The state carries the earlier chunks.
4. The RMSNorm normalizes each group, unless ranks share one.

Both forms also add the skip connection and apply the gate. Each head's state is stored as
[head_dim, state_size], so that multiplying it by C sums along rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.mamba2.interface import Mamba2
from tp_engine.kernels.recurrent.gpu import (
    CHUNK,
    CONV_TOKENS,
    MAX_RECURRENT,
    Convolution,
    Matrices,
    below,
    chunked_grid,
    convolution_of,
    convolve,
    decay_matrix,
    dot,
    load_state,
    matrices_of,
    next_run,
    nth_chunked_sequence,
    recurrent_grid,
    softplus,
    state_tile,
)
from tp_engine.kernels.recurrent.interface import StateBatch
from tp_engine.kernels.runtime.gpu.host import cdiv, constant, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, RowTile, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target

CONV_CHANNELS = tl.constexpr(128)  # Channels in each program of the convolution.
# The rows of a head's state that one program holds.
RECURRENT_ROWS = tl.constexpr(32)
CHUNKED_ROWS = tl.constexpr(16)
CHUNKED_WARPS = tl.constexpr(8)
MAX_UNCUT_STATE = tl.constexpr(128)  # The largest state_size that one dot takes whole.


class Scan(NamedTuple):
    """What both forms of the scan read and write, apart from the states, as a kernel's argument.

    A row of `convolved` holds x, then B, then C. `z` and `dt` are columns of the same tensor.
    """

    convolved: tl.tensor
    convolved_stride: tl.tensor
    z: tl.tensor
    dt: tl.tensor
    input_stride: tl.tensor
    out: tl.tensor
    out_stride: tl.tensor
    A_log: tl.tensor
    dt_bias: tl.tensor
    D: tl.tensor
    saves: tl.tensor
    HEADS: tl.constexpr
    GROUPS: tl.constexpr


@triton.jit(do_not_specialize=["tokens"])
def mamba_convolution_kernel(conv: Convolution, bias: tl.tensor, out: Rows, tokens: tl.tensor) -> None:
    """Apply the causal conv1d and SiLU. A program takes CONV_TOKENS tokens by CONV_CHANNELS channels."""
    wait_for_previous_kernel()
    token = (tl.program_id(0) * CONV_TOKENS + tl.arange(0, CONV_TOKENS))[:, None]
    channel = (tl.program_id(1) * CONV_CHANNELS + tl.arange(0, CONV_CHANNELS))[None, :]
    results, live = convolve(conv, bias, token, tokens, channel, channel < conv.CHANNELS)
    tl.store(out.base + token.to(tl.int64) * out.stride + channel, results, live)


@triton.jit
def _b_and_c_columns(scan: Scan, states: Matrices, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the columns where the B and the C of a head's group begin in a row of `convolved`."""
    b = scan.HEADS * states.ROWS + head // (scan.HEADS // scan.GROUPS) * states.COLUMNS
    return b, b + scan.GROUPS * states.COLUMNS


@triton.jit
def _time_steps(
    scan: Scan, head: tl.tensor, token: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each token's time step, softplus(dt + dt_bias), and its log decay, -exp(A_log) times that.

    Both are 0 where `live` is false, so such a token leaves the state as it is.
    """
    dt = tl.load(scan.dt + token.to(tl.int64) * scan.input_stride + head, live, other=0.0).to(tl.float32)
    steps = tl.where(live, softplus(dt + tl.load(scan.dt_bias + head)), 0.0)
    return steps, -tl.exp(tl.load(scan.A_log + head)) * steps


@triton.jit
def _store_gated(
    scan: Scan, y: tl.tensor, x: tl.tensor, token: tl.tensor, column: tl.tensor, live: tl.tensor
) -> None:
    """Store (y + D * x) * SiLU(z) in these rows and columns of the output."""
    row = token.to(tl.int64)
    z = tl.load(scan.z + row * scan.input_stride + column, live, other=0.0).to(tl.float32)
    outputs = (y + tl.load(scan.D + tl.program_id(1)) * x) * z * tl.sigmoid(z)
    tl.store(scan.out + row * scan.out_stride + column, outputs, live)


@triton.jit
def _recurrent_sequence(
    scan: Scan, states: Matrices, token: tl.tensor, end: tl.tensor, source: tl.tensor
) -> None:
    """Scan one sequence's tokens, from `token` up to `end`, one at a time."""
    in_head = tl.program_id(0) * RECURRENT_ROWS + tl.arange(0, RECURRENT_ROWS)
    head = tl.program_id(1)
    column = head * states.ROWS + in_head
    is_row = in_head < states.ROWS
    element = tl.arange(0, states.PADDED_COLUMNS)
    is_element = element < states.COLUMNS
    b_column, c_column = _b_and_c_columns(scan, states, head)
    state_offsets, state_mask = state_tile(states, head, in_head)
    state = load_state(states, source, state_offsets, state_mask)

    while token < end:
        inputs = scan.convolved + token.to(tl.int64) * scan.convolved_stride
        x = tl.load(inputs + column, is_row, other=0.0).to(tl.float32)
        b = tl.load(inputs + b_column + element, is_element, other=0.0).to(tl.float32)
        c = tl.load(inputs + c_column + element, is_element, other=0.0).to(tl.float32)
        step, log_decay = _time_steps(scan, head, token, token < end)
        save = tl.load(scan.saves + token).to(tl.int64)

        state = state * tl.exp(log_decay) + (step * x)[:, None] * b[None, :]
        tl.store(states.base + save * states.slot_stride + state_offsets, state, state_mask & (save >= 0))
        _store_gated(scan, tl.sum(state * c[None, :], 1), x, token, column, is_row)
        token += 1


@triton.jit(do_not_specialize=["sequences"])
def mamba_recurrence_kernel(
    scan: Scan, states: Matrices, query_starts: tl.tensor, sources: tl.tensor, sequences: tl.tensor
) -> None:
    """Run the recurrent form on each sequence that has at most MAX_RECURRENT tokens in the step.

    A program reads its rows of the state once for each sequence, and writes them once for each saved state.
    """
    wait_for_previous_kernel()
    sequence = tl.program_id(2)
    while sequence < sequences:
        start = tl.load(query_starts + sequence)
        end = tl.load(query_starts + sequence + 1)
        if (start < end) & (end - start <= MAX_RECURRENT):
            _recurrent_sequence(scan, states, start, end, tl.load(sources + sequence))
        sequence = tl.where(start < end, sequence + tl.num_programs(2), sequences)  # Padding comes last.


@triton.jit
def _times_transposed(c: tl.tensor, other: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return c @ other.T in float32, for two tiles whose columns are the padded state_size.

    Every warp holds the whole left operand of a dot, which at a state size of 256 spills. So the columns of
    such a state are cut into a batch of parts, which the warps share out.
    """
    PARTS: tl.constexpr = CHUNKED_WARPS
    if c.shape[1] <= MAX_UNCUT_STATE:
        product = dot(c, tl.trans(other), dtype)
    else:
        left = tl.permute(tl.reshape(c, [c.shape[0], PARTS, c.shape[1] // PARTS]), 1, 0, 2)
        right = tl.permute(tl.reshape(other, [other.shape[0], PARTS, c.shape[1] // PARTS]), 1, 2, 0)
        product = tl.sum(dot(left, right, dtype), 0)
    return product


@triton.jit
def _chunked_sequence(
    scan: Scan, states: Matrices, start: tl.tensor, end: tl.tensor, source: tl.tensor
) -> None:
    """Scan one sequence's tokens, from `start` up to `end`, one run at a time.

    A run ends with its chunk, with the sequence, or at a token whose state is saved.
    """
    in_head = tl.program_id(0) * CHUNKED_ROWS + tl.arange(0, CHUNKED_ROWS)
    head = tl.program_id(1)
    column = head * states.ROWS + in_head[None, :]
    dtype: tl.constexpr = scan.convolved.dtype.element_ty
    element = tl.arange(0, states.PADDED_COLUMNS)[None, :]
    b_column, c_column = _b_and_c_columns(scan, states, head)
    state_offsets, state_mask = state_tile(states, head, in_head)
    state = load_state(states, source, state_offsets, state_mask)

    while start < end:
        token, stop, save = next_run(scan.saves, start, end)
        live = (token >= start) & (token < stop)
        live_elements = live[:, None] & below(element, states.COLUMNS, states.PADDED_COLUMNS)
        live_columns = live[:, None] & below(in_head[None, :], states.ROWS, CHUNKED_ROWS)

        inputs = scan.convolved + token.to(tl.int64)[:, None] * scan.convolved_stride
        x = tl.load(inputs + column, live_columns, other=0.0).to(tl.float32)  # [tokens, rows]
        b = tl.load(inputs + b_column + element, live_elements, other=0.0)  # [tokens, padded state_size]
        c = tl.load(inputs + c_column + element, live_elements, other=0.0)
        steps, log_decay = _time_steps(scan, head, token, live)
        between = decay_matrix(log_decay) * steps[None, :]  # The weight of token j's update, as i sees it.

        since_start = tl.exp(tl.cumsum(log_decay, 0))[:, None]
        y = since_start * _times_transposed(c, state.to(dtype), dtype)
        y += dot(_times_transposed(c, b, dtype) * between, x, dtype)
        _store_gated(scan, y, x, token[:, None], column, live_columns)

        is_last = tl.arange(0, CHUNK)[:, None] == CHUNK - 1
        until_stop = tl.sum(tl.where(is_last, between, 0.0), 0)[:, None]
        state = state * tl.exp(tl.sum(log_decay)) + dot(tl.trans(until_stop * x), b, dtype)
        if save >= 0:
            tl.store(states.base + save * states.slot_stride + state_offsets, state, state_mask)
        start = stop


@triton.jit(do_not_specialize=["sequences"])
def mamba_chunks_kernel(
    scan: Scan, states: Matrices, query_starts: tl.tensor, sources: tl.tensor, sequences: tl.tensor
) -> None:
    """Run the chunked form on each sequence that has more than MAX_RECURRENT tokens in the step."""
    wait_for_previous_kernel()
    number = tl.program_id(2)
    sequence = nth_chunked_sequence(query_starts, sequences, number)
    while sequence >= 0:
        start = tl.load(query_starts + sequence)
        end = tl.load(query_starts + sequence + 1)
        _chunked_sequence(scan, states, start, end, tl.load(sources + sequence))
        number += tl.num_programs(2)
        sequence = nth_chunked_sequence(query_starts, sequences, number)


@triton.jit
def mamba_norm_kernel(
    x: Rows, weight: tl.tensor, eps: tl.tensor, GROUP_WIDTH: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Apply an RMSNorm in place. A program takes one group of one token."""
    wait_for_previous_kernel()
    in_group = tl.arange(0, WIDTH)
    live = in_group < GROUP_WIDTH
    column = tl.program_id(1) * GROUP_WIDTH + in_group
    pointers = x.base + tl.program_id(0).to(tl.int64) * x.stride + column
    values = tl.load(pointers, live, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / GROUP_WIDTH + eps)
    tl.store(pointers, values * tl.load(weight + column, live), live)


def mamba2(target: Target, inputs: Tensor, batch: StateBatch, layer: Mamba2, out: Tensor) -> None:
    """Launch one Mamba-2 layer. The recurrent and chunked forms skip each other's sequences."""
    shape = layer.shape
    tokens = len(inputs)
    z, xbc, dt = layer.split(inputs)
    mamba_convolution_kernel[cdiv(tokens, CONV_TOKENS.value), cdiv(shape.channels, CONV_CHANNELS.value)](
        conv=convolution_of(xbc, batch, layer.convolution),
        bias=layer.conv_bias,
        out=rows_of(layer.convolved),
        tokens=tokens,
        num_warps=4,
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
    )

    scan = Scan(
        convolved=layer.convolved,
        convolved_stride=layer.convolved.stride(0),
        z=z,
        dt=dt,
        input_stride=inputs.stride(0),
        out=out,
        out_stride=out.stride(0),
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        D=layer.D,
        saves=batch.saves,
        HEADS=constant(shape.heads),
        GROUPS=constant(shape.groups),
    )
    states = matrices_of(
        layer.states, rows=shape.head_dim, columns=shape.state_size, head_floats=shape.head_floats
    )
    arguments = {
        "scan": scan,
        "states": states,
        "query_starts": batch.query_starts,
        "sources": batch.sources,
        "sequences": len(batch.sources),
        "maxnreg": 255,
        "launch_pdl": target.uses_pdl,
    }
    grid = recurrent_grid(batch, shape.heads, shape.head_dim, RECURRENT_ROWS.value)
    mamba_recurrence_kernel[grid](**arguments, num_warps=4)
    if batch.max_query > MAX_RECURRENT.value:
        grid = chunked_grid(batch, shape.heads, shape.head_dim, CHUNKED_ROWS.value)
        mamba_chunks_kernel[grid](**arguments, num_warps=CHUNKED_WARPS.value)

    if layer.norm is not None:
        group_width = shape.width // shape.groups
        tile = RowTile(tokens=1, width=next_power_of_2(group_width))
        mamba_norm_kernel[tokens, shape.groups](
            x=rows_of(out),
            weight=layer.norm,
            eps=float(layer.norm_eps),
            GROUP_WIDTH=group_width,
            WIDTH=tile.width,
            num_warps=tile.warps,
            maxnreg=ROW_KERNEL_REGISTERS,
            launch_pdl=target.uses_pdl,
        )
