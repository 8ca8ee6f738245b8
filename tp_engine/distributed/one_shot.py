"""The custom all-reduce for small tensors: each GPU reads its peers' inputs and adds them in rank order.

The kernel is torch's one-shot all-reduce, on its symmetric memory over NVLink. It can be verified only on
real hardware, so it is used only after a trial at start-up has matched NCCL's sums on every rank.
"""

import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations, product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tp_engine.declarations.buffers import ONE_SHOT_BYTES
from tp_engine.distributed.control import POLL_SECONDS, Control
from tp_engine.errors import EngineError

DTYPES = (torch.bfloat16, torch.float32)  # torch's kernel has no others.
WORD_BYTES = 4  # The kernel needs a size that is a multiple of this.
TRIAL_BYTES = (WORD_BYTES, 8 * 1024, ONE_SHOT_BYTES)
TRIAL_ROUNDS = 4  # Back to back, each with new numbers, so that a stale read shows.
TRIAL_SECONDS = 30

AllReduce = Callable[[Tensor], Callable[[], object]]


class OneShot:
    """The one-shot all-reduce, with the buffer on this rank's GPU that its peers read.

    A tensor's size and dtype alone decide whether it is reduced this way, so all ranks agree, even while one
    drains a failed step.
    """

    buffer: Tensor  # uint8

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        """With no `group`, the peers are the whole world."""
        self.device = device
        self._group: Any = group or dist.group.WORLD

    def takes(self, x: Tensor) -> bool:
        """Whether this tensor's size and dtype suit the one-shot all-reduce."""
        return x.dtype in DTYPES and x.nbytes <= ONE_SHOT_BYTES and x.nbytes % WORD_BYTES == 0

    def all_reduce(self, x: Tensor) -> Callable[[], None]:
        part = self.buffer[: x.nbytes].view(x.dtype).view(x.shape)

        def call() -> None:
            # torch has an operator that also copies, but it may signal its peers before the copy is whole.
            part.copy_(x)
            self.add_up(part, x)

        return call

    def check_links(self, places: Sequence[tuple[str, int]]) -> None:
        """Raise unless NVLink joins all the group's GPUs. Over PCIe, peer reads are slow or wrong.

        `places` has the host and device number of each rank in the world.
        """
        places = [places[rank] for rank in dist.get_process_group_ranks(self._group)]
        if len({host for host, _ in places}) > 1:
            raise RuntimeError("the ranks are on several hosts")
        c10d: Any = torch._C._distributed_c10d
        links = c10d._detect_dma_connectivity(torch._C._autograd.DeviceType.CUDA, "nvlink").matrix
        if not all(links[one][other] for (_, one), (_, other) in permutations(places, 2)):
            raise RuntimeError("torch finds no NVLink between some of the GPUs")

    def allocate(self) -> None:
        from torch.distributed import _symmetric_memory

        self.buffer = _symmetric_memory.empty(ONE_SHOT_BYTES, dtype=torch.uint8, device=self.device)

    def share(self) -> None:
        """Map the buffer into every peer. Every rank must call this at once."""
        from torch.distributed import _symmetric_memory

        _symmetric_memory.rendezvous(self.buffer, self._group)

    def add_up(self, part: Tensor, out: Tensor) -> None:
        """Write the sum of every rank's `part`, a view of `buffer`, to `out`.

        The kernel ends only when no peer is still reading `part`.
        """
        torch.ops.symm_mem.one_shot_all_reduce_out(part, "sum", self._group.group_name, out)

    def wait(self, seconds: float) -> bool:
        """Whether the work queued so far ends in time. The kernel spins for its peers with no deadline."""
        deadline = time.monotonic() + seconds
        while not torch.cuda.current_stream(self.device).query():
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True


def objection_to(one_shot: OneShot, control: Control, plain: AllReduce) -> str | None:
    """Set up and test the one-shot all-reduce. Return why it cannot be used, or None if it works.

    Every rank must call this at once, and all get the same answer.
    """
    places = control.agree((socket.gethostname(), one_shot.device.index))
    trial = _Trial(one_shot, plain, seed=control.rank)
    stages: list[Callable[[], None]] = [partial(one_shot.check_links, places)]
    stages += [one_shot.allocate, one_shot.share, trial.add_plainly, trial.add_in_one_shot]
    for stage in stages:
        if objection := _first_error(control, stage):
            break
    if not all(control.agree(one_shot.wait(TRIAL_SECONDS))):
        raise EngineError(
            f"A trial of the one-shot all-reduce did not end in {TRIAL_SECONDS} s. "
            "Run with --disable_custom_all_reduce, which uses NCCL alone."
        )
    return objection or _first_error(control, trial.compare)


def describe_choice(objection: str | None) -> str:
    """The log line that says which all-reduce is used."""
    if objection:
        return f"all-reduces use NCCL, and never one shot: {objection}"
    sums = f"bfloat16 and float32 all-reduces of up to {ONE_SHOT_BYTES // 1024} KiB"
    return f"{sums} take one shot, which has matched NCCL on every rank"


def _first_error(control: Control, stage: Callable[[], None]) -> str | None:
    """Run a stage on every rank, and give all of them the first rank's error."""
    own = None
    try:
        stage()
    except Exception as error:
        first_line, _, _ = str(error).partition("\n")
        own = f"{first_line or type(error).__name__} (rank {control.rank})"
    return next(filter(None, control.agree(own)), None)


class _Trial:
    """Computes the same sums in one shot and over NCCL. They are of small integers, so any order is exact."""

    def __init__(self, one_shot: OneShot, plain: AllReduce, seed: int) -> None:
        self._one_shot = one_shot
        self._plain = plain
        self._generator = torch.Generator().manual_seed(seed)
        self._sums: list[Tensor] = []
        self._expected: list[Tensor] = []

    def add_plainly(self) -> None:
        for dtype, size, _ in product(DTYPES, TRIAL_BYTES, range(TRIAL_ROUNDS)):
            part = torch.randint(-8, 9, (size // dtype.itemsize,), generator=self._generator)
            self._sums.append(part.to(self._one_shot.device, dtype))
            self._expected.append(self._sums[-1].clone())
            self._plain(self._expected[-1])()

    def add_in_one_shot(self) -> None:
        """Run the one-shot sums, and wait after each size and dtype.

        Loading another variant of the kernel waits for the device, so it must not follow one that is stuck.
        """
        for start in range(0, len(self._sums), TRIAL_ROUNDS):
            for x in self._sums[start : start + TRIAL_ROUNDS]:
                self._one_shot.all_reduce(x)()
            if not self._one_shot.wait(TRIAL_SECONDS):
                raise RuntimeError("its trial took too long")

    def compare(self) -> None:
        if not all(map(torch.equal, self._sums, self._expected)):
            raise RuntimeError("its sums differ from NCCL's")
