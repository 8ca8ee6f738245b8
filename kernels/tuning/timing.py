"""How a kernel is timed, by the tuner and by the benchmarks."""

import statistics
import time
from collections.abc import Callable

import torch

REPEATS = 20
FLUSH_FLOATS = 64 << 20  # Several times any card's L2 cache.


class Clock:
    """Measures the median time of a call, in microseconds.

    On a GPU it replays a CUDA graph, and flushes the L2 cache before each replay.
    """

    def __init__(self, device: torch.device, repeats: int) -> None:
        self.repeats = repeats
        self._flush = torch.zeros(FLUSH_FLOATS, device=device) if device.type == "cuda" else None

    def microseconds(self, call: Callable[[], object]) -> float:
        call()  # It may compile.
        if self._flush is None:
            return statistics.median(_time_on_host(call) for _ in range(self.repeats))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        starts = [torch.cuda.Event(enable_timing=True) for _ in range(self.repeats)]
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(self.repeats)]
        for start, end in zip(starts, ends, strict=True):
            self._flush.sum()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        milliseconds = [float(start.elapsed_time(end)) for start, end in zip(starts, ends, strict=True)]
        return 1e3 * statistics.median(milliseconds)


def _time_on_host(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
