"""Which source files belong to each back end, for the caches of what is compiled from them.

A back end's modules are those named `cpu` or `gpu`, or in a package of that name, under any subject.
"""

from pathlib import Path
from typing import Literal

KERNELS = Path(__file__).parents[1]

BackEnd = Literal["cpu", "gpu"]


def source_files(back_end: BackEnd) -> list[Path]:
    return sorted([*KERNELS.glob(f"*/{back_end}.py"), *KERNELS.glob(f"*/{back_end}/**/*.py")])


def source_bytes(back_end: BackEnd) -> bytes:
    """Return all of a back end's source, which cache keys are hashed from."""
    return b"".join(path.read_bytes() for path in source_files(back_end))


def is_module_of(back_end: BackEnd, module: str) -> bool:
    """Whether a module, such as tp_engine.kernels.moe.gpu.routing, belongs to a back end."""
    parts = module.split(".")
    return parts[1:2] == ["kernels"] and parts[3:4] == [back_end]
