"""Which source files belong to each back end, for the caches of what is compiled from them.

A back end's modules are those named `cpu` or `gpu`, or in a package of that name, under any subject.
"""

import re
from functools import cache
from pathlib import Path
from typing import Literal

KERNELS = Path(__file__).parents[1]

# An import of the kernels' own code: its package or module, and then the names that it takes from there.
KERNEL_IMPORT = re.compile(r"^from tp_engine\.kernels([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

BackEnd = Literal["cpu", "gpu"]


def source_files(back_end: BackEnd) -> list[Path]:
    return sorted([*KERNELS.glob(f"*/{back_end}.py"), *KERNELS.glob(f"*/{back_end}/**/*.py")])


def source_bytes(back_end: BackEnd) -> bytes:
    """Return all of a back end's source, which the key of its tuned tiles is hashed from."""
    return b"".join(path.read_bytes() for path in source_files(back_end))


@cache
def reachable_bytes(path: Path) -> bytes:
    """Return all the source that a kernel in this file can inline, which its cache key is hashed from."""
    return b"".join(file.read_bytes() for file in reachable_files(path))


def reachable_files(path: Path) -> list[Path]:
    """Return a kernel's file and every file of the kernels that it imports, directly or through others."""
    found = {path}
    pending = [path]
    while pending:
        new = _imported_files(pending.pop()) - found
        found |= new
        pending += new
    return sorted(found)


@cache
def _imported_files(path: Path) -> frozenset[Path]:
    candidates = []
    for module, names in KERNEL_IMPORT.findall(path.read_text()):
        source = KERNELS.joinpath(*module.split("."))
        candidates += [source / name for name in re.findall(r"\w+", names)] if source.is_dir() else [source]
    return frozenset(file for it in candidates if (file := it.with_suffix(".py")).is_file())


def is_module_of(back_end: BackEnd, module: str) -> bool:
    """Whether a module, such as tp_engine.kernels.moe.gpu.routing, belongs to a back end."""
    parts = module.split(".")
    return parts[1:2] == ["kernels"] and parts[3:4] == [back_end]
