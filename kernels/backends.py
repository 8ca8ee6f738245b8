"""Chooses a kernel back end and builds its `Ops`. A back end is imported only if it is used."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tp_engine.kernels.implementations import AS_PREFERRED, INTEGER_TILES, Selection, implementations_of
from tp_engine.kernels.ops import Ops, torch_dtype
from tp_engine.kernels.sizes import Extents
from tp_engine.packages import require


@dataclass(frozen=True)
class Backend:
    """Where a rank's kernels run, and which of their implementations it may use."""

    device: torch.device
    triton: bool
    threads: int = 1
    selection: Selection = AS_PREFERRED


def require_back_end(device: torch.device, triton: bool) -> None:
    """Check that a back end's compiler is installed. A CPU needs no Triton, and a GPU no Numba.

    For Triton on a CPU, this also turns on the interpreter, so it must come before Triton is imported.
    """
    if not triton:
        require("Running on a CPU", "numba")
        return
    require("Running on a GPU, or with --kernels triton,", "triton")
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"


def make_ops(
    device: torch.device,
    triton: bool,
    extents: Extents,
    threads: int,
    selection: Selection = AS_PREFERRED,
    weight_memory: Callable[[tuple[int, ...], torch.dtype], torch.Tensor] | None = None,
) -> Ops:
    """Build a back end, with each operation on the first implementation that `selection` allows.

    A CPU packs matrices straight into `weight_memory`, if that is given, which saves a copy.
    """
    require_back_end(device, triton)
    ops: Ops
    if triton:
        from tp_engine.kernels.runtime.gpu.backend import TritonOps

        ops = TritonOps(device, extents, selection=selection)
    else:
        from tp_engine.kernels.gemm.cpu.dots import HOST_DOTS, NO_DOTS
        from tp_engine.kernels.runtime.cpu.backend import NumbaOps

        ops = NumbaOps(
            extents, threads, HOST_DOTS if selection.allows(INTEGER_TILES) else NO_DOTS, weight_memory
        )
    if on_reference := selection.on_reference(implementations_of(triton, extents.may_round_inputs)):
        from tp_engine.kernels.torch_ops import with_reference

        return with_reference(ops, on_reference, torch_dtype(extents.dtype))
    return ops
