"""CUDA graph capture.

engine/warm_up.py captures every graph at start-up, and worker/graphs.py chooses the one that a step replays.
"""

from collections.abc import Callable
from weakref import WeakSet

import torch

# After CUDA invalidates a capture, torch 2.11's allocators go on asking that graph's object whether an
# allocation is meant for it. So it must never be freed.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class GraphRecorder:
    """Captures CUDA graphs. They share one memory pool, since only one of them runs at a time."""

    def __init__(self) -> None:
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # NCCL cannot shut down while one lives.

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        """Capture `forward` as a CUDA graph, and return the function that replays it.

        If this raises, eager launches still work, but torch cannot be trusted to capture or replay again.
        """
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self._graphs), None)  # It lasts while any of its graphs does.
        stream = torch.cuda.current_stream()
        try:
            # In the default mode a CUDA call from another thread, such as NCCL's watchdog, ruins the capture.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                forward()
        except Exception:
            _failed_graphs.append(graph)
            torch.cuda.set_stream(stream)  # torch stays on its capture stream if the capture cannot be ended.
            graph.reset()  # Let go of NCCL's communicator, if the forward's first part was recorded.
            raise
        self._graphs.add(graph)
        return graph.replay
