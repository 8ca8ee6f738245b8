"""One rank's side of profiling: NVTX ranges, and torch's profiler with its Chrome trace."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from tp_engine.messages import ProfilerAction, ProfilerCommand, trace_path
from tp_engine.model_executor.context import Context

# On a CPU, torch's profiler cannot see the kernels, so each of these operations gets a range.
OPERATIONS = (
    "embed",
    "norm",
    "add",
    "gate",
    "scale_by_position",
    "square_sums",
    "norm_by",
    "linear",
    "gated_linear",
    "route",
    "experts",
    "rope_and_store",
    "attend",
    "rope_and_attend",
    "store_latents",
    "attend_to_latents",
    "delta_net",
    "mamba2",
    "layer_norm",
    "activate",
    "rope",
    "encoder_attention",
)


class Profiler:
    """Carries out the leader's profiler commands, between steps."""

    def __init__(self, context: Context, record_again: Callable[[], None]) -> None:
        """`record_again` drops the graphs that contain profiler ranges."""
        self._context = context
        self._record_again = record_again
        self._profile: torch.profiler.profile | None = None
        self._undo = ExitStack()  # Undoes everything that `_start` has changed.

    def run(self, command: ProfilerCommand) -> None:
        path = trace_path(command.stem, self._context.shard.world_rank)
        match command.action:
            case ProfilerAction.MARK_NVTX:
                torch.cuda.nvtx.mark("tp-engine")  # A build of torch without NVTX fails here, not in a step.
                self._context.ranges.markers.append(torch.cuda.nvtx.range)
                self._record_again()
            case ProfilerAction.START:
                self._start(path.parent)
            case ProfilerAction.SAVE:
                self._save(path)
            case ProfilerAction.DISCARD:
                self.close()

    def close(self) -> None:
        """Stop any profile. Under the user's mpirun, this rank may go on to serve another engine."""
        self._undo.close()

    def _start(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # So that a folder which cannot be written fails now.
        context = self._context
        activities = [ProfilerActivity.CPU]
        if context.ops.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        else:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs the lack of a GPU as an error.
            for name in OPERATIONS:
                self._give_range(context.ops, name, name)
            self._give_range(context.collectives, "run", "collective")
        context.ranges.markers.append(record_function)
        self._undo.callback(context.ranges.markers.remove, record_function)
        self._record_again()
        self._undo.callback(self._record_again)
        self._profile = self._undo.enter_context(torch.profiler.profile(activities=activities))

    def _save(self, path: Path) -> None:
        self.close()
        assert self._profile is not None
        profile, self._profile = self._profile, None
        profile.export_chrome_trace(str(path))
        if not path.exists():  # torch only logs a file that it cannot write.
            raise OSError(f"{path} could not be written")

    def _give_range(self, owner: object, method: str, name: str) -> None:
        """Put a range around one object's method until the profile ends, so it costs nothing otherwise."""
        ranges = self._context.ranges
        original: Callable[..., None] = getattr(owner, method)

        def within_range(*arguments: Any, **keywords: Any) -> None:
            if not ranges.in_forward:  # The head's recordings outlive the profile, and must hold no ranges.
                return original(*arguments, **keywords)
            with ranges.among_kernels(name):
                return original(*arguments, **keywords)

        setattr(owner, method, within_range)
        self._undo.callback(setattr, owner, method, original)
