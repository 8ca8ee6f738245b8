"""Times the parts of a step as the device runs them, without waiting for it."""

import time
from itertools import pairwise

import torch


class Stopwatch:
    """Marks points in a device's queue of work. With overlap, the host's clock says little about them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []  # A CPU has finished its work when a launch returns.

    def mark(self) -> None:
        if self._device.type == "cuda":
            event = torch.get_device_module(self._device).Event(enable_timing=True)
            event.record()
            self._events.append(event)
        else:
            self._times.append(time.perf_counter())

    def intervals(self) -> list[float]:
        """Return the seconds from each mark to the next. The device must have passed them all."""
        on_gpu = [start.elapsed_time(end) / 1000 for start, end in pairwise(self._events)]
        return on_gpu or [end - start for start, end in pairwise(self._times)]
