"""The facts about a machine that decide what its kernels compute. A verdict holds only while they all do."""

import ctypes
import os
import platform
from importlib.metadata import version
from pathlib import Path

import torch
import xxhash

from tp_engine.kernels.backends import Backend, require_back_end

DRIVER_VERSION_FILE = Path("/sys/module/nvidia/version")
# The variables that make a compiler or a library produce other code.
CODE_VARIABLES = (
    "TRITON_PTXAS",
    "TRITON_F32",
    "DISABLE_MMA",
    "DISABLE_LLVM",
    "CUBLAS",
    "CUDNN",
    "HUMMING",
    "NVIDIA_TF32",
    "NUMBA_OPT",
)


def describe_machine(backend: Backend) -> dict[str, str]:
    """`doctor` prints these for a bug report, so none of them names a host, a user or a folder."""
    require_back_end(backend.device, backend.triton)
    facts = {"torch": str(torch.__version__)}
    facts |= _triton_facts(backend.device) if backend.triton else _numba_facts()
    settings = sorted(
        f"{name}={value}" for name, value in os.environ.items() if name.startswith(CODE_VARIABLES)
    )
    if settings:
        facts["compiler settings"] = xxhash.xxh3_64_hexdigest("\n".join(settings).encode(errors="replace"))
    return facts


def rounding_signature(backend: Backend) -> tuple[tuple[str, str], ...]:
    """Ranks with equal signatures get the same bits from the same inputs.

    Every rank runs an MoE's router for itself. If two of them round it differently, a near tie sends a token
    to different experts on each, and the sum of their parts is neither expert's output.
    """
    return tuple(describe_machine(backend).items())


def tuning_advice(backend: Backend) -> str | None:
    """A line for the log, if a GPU runs with tiles that were not tuned for it."""
    require_back_end(backend.device, backend.triton)
    from tp_engine.kernels.runtime.gpu.target import Target

    return Target.of(backend.device).tile_file.advice


def _numba_facts() -> dict[str, str]:
    import llvmlite
    import numba

    from tp_engine.kernels.gemm.cpu.dots import HOST_DOTS
    from tp_engine.kernels.runtime.cpu.intrinsics import CPU_FEATURES, LANES

    return {
        "Numba": numba.__version__,
        "llvmlite": llvmlite.__version__,
        "processor": f"{platform.machine()} {numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()}",
        "tiles": f"{LANES} lanes, {type(HOST_DOTS).__name__}",
        "features": " ".join(feature[1:] for feature in CPU_FEATURES if feature.startswith("+")),
    }


def _triton_facts(device: torch.device) -> dict[str, str]:
    import triton

    from tp_engine.kernels.attention.gpu import cudnn_attention
    from tp_engine.kernels.gemm.gpu import humming
    from tp_engine.kernels.runtime.gpu.target import Target

    target = Target.of(device)
    facts = {"Triton": triton.__version__, "tiles": xxhash.xxh3_64_hexdigest(target.tile_file.text)}
    if device.type == "cpu":
        return facts | {"GPU": f"none: Triton's interpreter, with {torch.backends.cpu.get_cpu_capability()}"}
    card = f"{target.name}, sm_{target.capability}, {target.num_sms} SMs"
    if humming.is_installed():
        facts["Humming"] = version("humming-kernels")
    if cudnn_attention.is_installed():
        facts["cuDNN"] = f"{torch.backends.cudnn.version()}, front end {version(cudnn_attention.PACKAGE)}"
    return facts | {"GPU": card, "CUDA": str(torch.version.cuda), "driver": _driver_version()}


def _driver_version() -> str:
    """The newest CUDA that the driver supports, and its own version where the kernel shows that."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    own = DRIVER_VERSION_FILE.read_text().strip() if DRIVER_VERSION_FILE.exists() else "unknown"
    return f"{own}, for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
