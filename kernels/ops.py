"""The interface between the model and a kernel back end: the `Ops` protocol and its arguments.

Each subject's folder defines its own part in `interface.py`, and this module gathers them for the model.

Every operation writes into buffers that the caller owns and allocates nothing, so the memory plan is exact
and a forward can be captured and replayed. Activations are 2-D with a unit column stride and any row stride.
They are float32 on the Numba back end and the model's type on the Triton back end.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tp_engine.kernels.attention.interface import Attention, AttentionOps, Batch
from tp_engine.kernels.compressed_attention.interface import CompressedAttentionOps
from tp_engine.kernels.encoder.interface import EncoderAttention, EncoderOps
from tp_engine.kernels.gated_delta_net.interface import L2_NORM_EPS, DeltaNet, DeltaNetOps
from tp_engine.kernels.gemm.interface import GemmOps, Int8Rounding, Matrix
from tp_engine.kernels.hyper_connections.interface import HyperConnectionOps
from tp_engine.kernels.indexer.interface import IndexerOps, IndexKeys, IndexKeyWriter
from tp_engine.kernels.mamba2.interface import Mamba2, Mamba2Ops
from tp_engine.kernels.mla.interface import MLA, MLAOps
from tp_engine.kernels.moe.interface import Experts, MoEOps, Router, TopK
from tp_engine.kernels.norm.interface import NormOps
from tp_engine.kernels.recurrent.interface import StateBatch
from tp_engine.kernels.sampling.interface import Draws, Sampling, SamplingOps

__all__ = [
    "L2_NORM_EPS",
    "MLA",
    "Attention",
    "Batch",
    "DeltaNet",
    "Draws",
    "EncoderAttention",
    "Experts",
    "IndexKeyWriter",
    "IndexKeys",
    "Int8Rounding",
    "Mamba2",
    "Matrix",
    "Ops",
    "Router",
    "Sampling",
    "StateBatch",
    "TopK",
    "format_of",
    "torch_dtype",
]


def torch_dtype(name: str) -> torch.dtype:
    """Return the torch type of a name, where "fp8" means float8_e4m3fn."""
    dtype: torch.dtype = getattr(torch, "float8_e4m3fn" if name == "fp8" else name)
    return dtype


def format_of(tensor: Tensor) -> str:
    """Return the name of a tensor's type. This is the inverse of `torch_dtype`."""
    return "fp8" if tensor.dtype == torch.float8_e4m3fn else str(tensor.dtype).removeprefix("torch.")


class Ops(
    GemmOps,
    NormOps,
    MoEOps,
    AttentionOps,
    MLAOps,
    IndexerOps,
    DeltaNetOps,
    Mamba2Ops,
    CompressedAttentionOps,
    HyperConnectionOps,
    EncoderOps,
    SamplingOps,
    Protocol,
):
    """The operations that a kernel back end provides.

    Calls take effect in order, and may return before they are done.
    """

    device: torch.device

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate uninitialised device memory."""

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
