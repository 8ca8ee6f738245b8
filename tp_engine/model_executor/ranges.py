"""Named ranges around a rank's work, for NVTX and for torch's profiler."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

# Opens a range of the given name, as `torch.cuda.nvtx.range` and `torch.profiler.record_function` do.
Marker = Callable[[str], AbstractContextManager[object]]
_NO_RANGE = nullcontext()


class Ranges:
    """Emits named ranges to each active profiler, and does nothing if there is none.

    Ranges inside a forward pass open and close through the back end's `enqueue`. A recorded CPU forward
    therefore replays them in order among its kernels, whereas a CUDA graph holds only kernels.
    """

    def __init__(self, enqueue: Callable[[Callable[[], None]], None]) -> None:
        self.markers: list[Marker] = []
        self.in_forward = False  # True while an `among_kernels` range is open.
        self._enqueue = enqueue
        self._open: list[ExitStack] = []

    def on_host(self, name: str) -> AbstractContextManager[None]:
        """Return a range for Python code that is never recorded, such as the launch of a whole step."""
        return self._on_host(name) if self.markers else _NO_RANGE

    def among_kernels(self, name: str) -> AbstractContextManager[None]:
        """Return a range for a part of a forward pass, such as a layer."""
        return self._among_kernels(name) if self.markers else _NO_RANGE

    @contextmanager
    def _on_host(self, name: str) -> Iterator[None]:
        depth = len(self._open)
        self._push(name)
        try:
            yield
        finally:
            while len(self._open) > depth:  # A forward that fails leaves its own ranges open.
                self._pop()

    @contextmanager
    def _among_kernels(self, name: str) -> Iterator[None]:
        was_in_forward = self.in_forward
        self.in_forward = True
        self._enqueue(partial(self._push, name))
        try:
            yield
        finally:
            self.in_forward = was_in_forward
        self._enqueue(self._pop)

    def _push(self, name: str) -> None:
        opened = ExitStack()
        for marker in self.markers:
            opened.enter_context(marker(name))
        self._open.append(opened)

    def _pop(self) -> None:
        self._open.pop().close()
