"""Warms up a spare world by loading the modules and CPU kernels that a serving world has loaded."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

from tp_engine.engine.handshake import Preload
from tp_engine.kernels.runtime.sources import is_module_of

LOWEST_PRIORITY = 19
CPU_KERNELS = "tp_engine.kernels.runtime.cpu.launch"


def loaded_here() -> Preload:
    """List the engine's modules and compiled CPU kernels in this process.

    GPU kernels are left out, because loading them would need a CUDA context.
    """
    modules = {name for name in list(sys.modules) if name.startswith("tp_engine.")}
    if os.environ.get("TRITON_INTERPRET"):  # They must be imported after that is set.
        modules = {name for name in modules if not is_module_of("gpu", name)}
    kernels: set[tuple[str, str, bytes]] = set()
    if CPU_KERNELS in modules:
        kernel_type = sys.modules[CPU_KERNELS].Kernel
        for module in modules:
            for name, value in vars(sys.modules[module]).items():
                if type(value) is kernel_type:
                    kernels |= {(module, name, pickle.dumps(stored)) for stored in value.compiled_for()}
    return Preload(frozenset(modules), frozenset(kernels))


def load_gently(preload: Preload) -> None:
    """Load the modules and kernels at the lowest priority, so that serving ranks keep their cores.

    On Linux a priority belongs to a thread, and only root may raise one. So the work gets a thread of its
    own, and the main thread keeps its priority for when it serves.
    """
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(LOWEST_PRIORITY,)) as thread:
        thread.submit(_load, preload).result()


def _load(preload: Preload) -> None:
    import_module("tp_engine.launch.loading")  # First, for the order in which a serving rank imports.
    for module in sorted(preload.modules):
        import_module(module)
    for module, name, stored in preload.kernels:
        kernel: Any = getattr(sys.modules[module], name)
        _ = kernel.reading(pickle.loads(stored)).compiled
