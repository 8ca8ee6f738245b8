"""Tells whether ranks compute alike, so that the same inputs give each of them the same bits.

Every rank runs an MoE's router for itself. If two of them round it differently, a near tie sends a token to
different experts on each, and the sum of their parts is neither expert's output.
"""

import torch

from tp_engine.packages import require
from tp_engine.worker.build import Backend


def rounding_signature(backend: Backend) -> tuple[object, ...]:
    """Everything that decides how a rank rounds: its processor, its compilers and its tile sizes."""
    if backend.device.type == "cuda":
        require("Running on a GPU", "triton")
        import triton

        from tp_engine.kernels.gpu.target import Target

        target = Target.of(backend.device)
        return torch.__version__, triton.__version__, repr(target), target.tile_file.text
    if backend.triton:  # The interpreter computes with NumPy and torch.
        return torch.__version__, torch.backends.cpu.get_cpu_capability()
    require("Running on a CPU", "numba")
    import numba

    from tp_engine.kernels.cpu.intrinsics import CPU_FEATURES

    return torch.__version__, numba.__version__, *sorted(CPU_FEATURES)
