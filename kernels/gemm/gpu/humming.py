"""The 4-bit GEMMs of Humming (the optional package `humming-kernels`), for dense matrices and for experts.

Humming reads a layout of its own, so a matrix that has been repacked for it runs there at every step size.
The start-up check decides that for each shape, before the weights load. Only shapes that need no padding are
taken, so a repacked matrix is never larger than the planner was told.

Humming's Stream-K adds 16-bit parts with atomics, in any order. We ask for its batch-invariant kernels, since
a graph must give the same bits as an eager step. Its PDL is left off, since our gate cannot inspect it.
"""

import json
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_engine.kernels.gemm.interface import Matrix
from tp_engine.kernels.gemm.planes import pack_bits
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.workspace import suits_humming
from tp_engine.kernels.sizes import MatrixShape

MIDDLE = 8  # Our int4 codes and zeros are signed, and Humming's are this much larger.
# Humming's names for the scales that it keeps as they are. Any others must have the activations' type.
BYTE_SCALES = {"e8m0": "float8e8m0", "fp8": "float8e4m3"}


@dataclass(frozen=True)
class HummingMatrix(Matrix):
    """A matrix or a stack whose planes and bias are in Humming's layout, which no other kernel reads."""

    config: Any = field(kw_only=True)  # Humming's `LayerConfig`.


class Routes(NamedTuple):
    """Routed tokens that are sorted into blocks by expert, as vLLM's `moe_align_block_size` leaves them."""

    sorted_ids: Tensor  # [blocks * block size] int32. Padding has the number of routed tokens.
    expert_ids: Tensor  # [blocks] int32
    num_tokens_padded: Tensor  # [1] int32


class Kernel(NamedTuple):
    """The kernel that Humming's heuristics choose for one matrix and one size of step."""

    compute_config: str
    tuning_config: str
    block_size: int  # The tokens in one of its tiles.


@cache
def is_installed() -> bool:
    return find_spec("humming") is not None


def may_repack(matrices: tuple[Matrix, ...], dtype: torch.dtype) -> bool:
    """Whether Humming is installed and can take all of these matrices, with activations of this type."""
    name = str(dtype).removeprefix("torch.")
    return (
        all(suits_humming(MatrixShape(it.format, it.rows, it.columns), name) for it in matrices)
        and is_installed()
    )


def layout_key(matrices: tuple[Matrix, ...]) -> str:
    """Return the key in `Selection.fastest` of a dense matrix's layout, or of an MoE's two stacks'."""

    def describe(matrix: Matrix) -> str:
        experts = f"{len(matrix.data)} x " if matrix.data.dim() == 3 else ""
        return f"{experts}{matrix.rows} x {matrix.columns}, {matrix.format.name}{', gated' * matrix.is_gated}"

    return "the layout of " + " and ".join(map(describe, matrices))


def has_4_bit_zeros(matrix: Matrix) -> bool:
    """Whether any zero points fit Humming's four bits. GPTQ's first format can store one that does not."""
    return matrix.zeros is None or bool(((matrix.zeros >= -MIDDLE) & (matrix.zeros < MIDDLE)).all())


def repack(matrix: Matrix, dtype: torch.dtype) -> HummingMatrix:
    """Rearrange a packed matrix or stack for Humming. That overwrites the codes of the original."""
    from humming.schema import HummingWeightSchema
    from humming.transform import prepare_and_transform_humming_tensors

    format = matrix.format
    assert matrix.scales is not None
    # Humming's eight codes in an int32 lie as ours do, with the first column in the lowest bits.
    tensors = {"weight": matrix.data.view(torch.int32)}
    if format.scales == "e8m0":
        tensors["weight_scale"] = matrix.scales.view(torch.float8_e8m0fnu)
    else:
        tensors["weight_scale"] = matrix.scales if format.scales in BYTE_SCALES else matrix.scales.to(dtype)
    if matrix.zeros is not None:  # Eight rows share an int32.
        tensors["zero_point"] = (
            pack_bits((matrix.zeros.mT + MIDDLE).to(torch.uint8), 4).view(torch.int32).mT.contiguous()
        )
    if matrix.row_scales is not None:
        tensors["weight_scale_2"] = matrix.row_scales.squeeze(-1).to(dtype)
    if matrix.bias is not None:
        tensors["bias"] = matrix.bias.to(dtype)
    schema = HummingWeightSchema(
        b_dtype="uint4" if format.codes == "int4" else "float4e2m1",
        bs_dtype=BYTE_SCALES.get(str(format.scales)),
        weight_scale_group_size=format.group,
        weight_scale_2_type="channel" if format.has_row_scales else None,
        has_zero_point=matrix.zeros is not None,
    )
    config, repacked = prepare_and_transform_humming_tensors(
        tensors,
        shape_n=matrix.rows,
        shape_k=matrix.columns,
        weight_schema=schema,
        num_experts=len(matrix.data) if matrix.data.dim() == 3 else None,
        has_bias=matrix.bias is not None,
        torch_dtype=dtype,
        device=matrix.data.device,
        allow_inplace=True,
    )
    return HummingMatrix(
        format,
        matrix.rows,
        matrix.columns,
        data=repacked["weight"],
        scales=repacked["weight_scale"],
        bias=repacked.get("bias"),
        is_gated=matrix.is_gated,
        zeros=repacked.get("zero_point"),
        row_scales=repacked.get("weight_scale_2"),
        config=config,
    )


def kernel_for(matrix: HummingMatrix, rows: int) -> Kernel:
    """Return the kernel for about this many tokens, or routed tokens. It is right for any number of them.

    The number is rounded up to a power of two, so that the warm-up compiles every kernel.
    """
    return _kernel_for(matrix.config, next_power_of_2(rows), matrix.data.device)


@cache
def _kernel_for(config: Any, rows: int, device: torch.device) -> Kernel:
    from humming.tune import get_heuristics_config

    compute = {"gemm_type": "indexed" if config.num_experts else "dense", "use_batch_invariant": True}
    tuning = get_heuristics_config(config, shape_m=rows, device=device, **compute) | {"use_pdl": False}
    return Kernel(json.dumps(compute), json.dumps(tuning), tuning["block_shape"][0])


def multiply(
    x: Tensor, matrix: HummingMatrix, out: Tensor, kernel: Kernel, routes: Routes | None = None
) -> None:
    """Write out = x @ matrix.T + bias. Both x and `out` are contiguous, aligned and of one 16-bit type.

    For a stack, `out` has a row for each routed token, and x has one for each token or each routed token.
    """
    from humming.forward import humming_forward

    humming_forward(
        matrix.config,
        inputs=x,
        weight=matrix.data,
        weight_scale=matrix.scales,
        zero_point=matrix.zeros,
        bias=matrix.bias,
        weight_scale_2=matrix.row_scales,
        outputs=out,
        top_k=len(out) // len(x),
        compute_config=kernel.compute_config,
        tuning_config=kernel.tuning_config,
        **(routes._asdict() if routes else {}),
    )
