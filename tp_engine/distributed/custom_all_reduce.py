"""The custom all-reduce, which bypasses NCCL on GPUs that NVLink joins. It uses torch's symmetric memory.

A small tensor takes the one-shot kernel of kernels/all_reduce, which can do the following RMSNorm too. A
larger one takes torch's multimem all-reduce, which adds in the NVSwitch, or else torch's two-shot all-reduce.
These can be verified only on real hardware, so each is used only after a trial at start-up has matched NCCL's
sums on every rank.
"""

import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import rms_norm

from tp_engine.declarations.buffers import ONE_SHOT_BYTES
from tp_engine.distributed.control import POLL_SECONDS, Control
from tp_engine.errors import EngineError
from tp_engine.kernels.gemm.interface import InputNorm

if TYPE_CHECKING:
    from tp_engine.kernels.all_reduce.gpu import OneShot

# torch's in-place operators, by the names that the log gives them.
OPERATORS = {"multimem": "multimem_all_reduce_", "two-shot": "two_shot_all_reduce_"}
OPERATOR_DTYPES = (torch.bfloat16, torch.float32)  # The only dtypes that those operators support.
TWO_SHOT_BYTES = 2**23  # The operators' largest tensor. Above it, their copies cost more than NCCL's latency.
WORD_BYTES = 4  # The operators need a tensor's size in bytes to be a multiple of this.
MIN_MULTIMEM_RANKS = 4  # With fewer, adding in the switch saves no traffic.
TRIAL_ROUNDS = 4  # The rounds run back to back with new numbers, so that a stale read gives a wrong sum.
TRIAL_SECONDS = 30
TRIAL_EPS = 1e-5

Call = Callable[[], object]
AllReduce = Callable[[Tensor], Call]


class CustomAllReduce:
    """One rank's symmetric memory, and the all-reduces on it that have passed their trials.

    A tensor's shape and dtype alone decide which one it takes, so all ranks agree, even while one drains a
    failed step.
    """

    buffer: Tensor  # uint8: TWO_SHOT_BYTES for torch's operators, and then the one-shot kernel's region
    handle: Any  # torch's handle to every rank's buffer.

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        """With no `group`, the peers are the whole world."""
        self.device = device
        self.one_shot: OneShot | None = None
        self.operator: str | None = None  # A key of OPERATORS.
        self._group: Any = group or dist.group.WORLD

    def all_reduce(self, x: Tensor) -> Call | None:
        """Return the call that replaces x with the sum of every rank's, or None to leave it to NCCL."""
        if self.one_shot is not None and self.one_shot.takes(x):
            return partial(self.one_shot.all_reduce, x)
        if self.operator is not None and _suits_operators(x):
            return partial(self._run_operator, self.operator, x)
        return None

    def choose(self, control: Control, plain: AllReduce, dtype: torch.dtype, hidden_size: int) -> str:
        """Set up the memory, turn on each all-reduce that passes its trial, and return a line for the log.

        Every rank must call this at once, and all make the same choice. `plain` is NCCL's all-reduce. The
        trials are on activations of the model's `dtype` and `hidden_size`.
        """
        places = control.agree((socket.gethostname(), self.device.index))
        if objection := self._first_objection(
            control, partial(self._check_links, places), self._allocate, self._share
        ):
            return f"all-reduces use NCCL, and never one shot: {objection}"

        new_trial = partial(_Trial, self.device, plain, self._wait_for_trial, hidden_size, seed=control.rank)
        parts = [self._try_one_shot(control, new_trial(ONE_SHOT_BYTES, dtype))]
        has_multicast = all(control.agree(self.handle.multicast_ptr != 0))
        wants_multimem = has_multicast and self.handle.world_size >= MIN_MULTIMEM_RANKS
        for name in list(OPERATORS)[0 if wants_multimem else 1 :]:
            trial = new_trial(TWO_SHOT_BYTES, dtype if dtype in OPERATOR_DTYPES else torch.float32)
            run = partial(trial.run, partial(self._run_operator, name))
            if objection := self._first_objection(control, trial.prepare, run, trial.compare):
                parts.append(f"they never take {name}: {objection}")
            else:
                self.operator = name
                parts.append(f"bfloat16 and float32 ones of up to {TWO_SHOT_BYTES >> 20} MiB take {name}")
                break
        return "; ".join(parts)

    def _try_one_shot(self, control: Control, trial: "_Trial") -> str:
        def set_up() -> None:
            self.one_shot = self._make_one_shot()
            trial.compile(self.one_shot)

        def run() -> None:
            assert self.one_shot is not None
            trial.run(self.one_shot.all_reduce, self.one_shot)

        if objection := self._first_objection(control, trial.prepare, set_up, run, trial.compare):
            self.one_shot = None
            return f"all-reduces never take one shot: {objection}"
        return f"all-reduces of up to {ONE_SHOT_BYTES >> 10} KiB take one shot, fused with the next RMSNorm"

    def _first_objection(self, control: Control, *stages: Callable[[], None]) -> str | None:
        """Run the stages in lockstep on all ranks, and stop after the first that raises on any rank.

        Every rank returns that error's text, or None if all the stages passed.
        """
        for stage in stages:
            own = None
            try:
                stage()
            except Exception as error:
                first_line, _, _ = str(error).partition("\n")
                own = f"{first_line or type(error).__name__} (rank {control.rank})"
            votes: list[tuple[str | None, bool]] = control.agree((own, self._ends_in_time()))
            if not all(has_ended for _, has_ended in votes):
                raise EngineError(
                    f"A trial of a custom all-reduce did not end in {TRIAL_SECONDS} s. "
                    "Run with --disable_custom_all_reduce, which uses NCCL alone."
                )
            if objection := next((objection for objection, _ in votes if objection), None):
                return objection
        return None

    def _check_links(self, places: Sequence[tuple[str, int]]) -> None:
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

    def _allocate(self) -> None:
        from torch.distributed import _symmetric_memory

        from tp_engine.kernels.all_reduce.gpu import REGION_BYTES

        size = TWO_SHOT_BYTES + REGION_BYTES
        self.buffer = _symmetric_memory.empty(size, dtype=torch.uint8, device=self.device).zero_()

    def _share(self) -> None:
        """Map the buffer into every peer. Every rank must call this at once."""
        from torch.distributed import _symmetric_memory

        self.handle = _symmetric_memory.rendezvous(self.buffer, self._group)

    def _make_one_shot(self) -> "OneShot":
        from tp_engine.kernels.all_reduce.gpu import OneShot

        handle = self.handle
        buffers = [
            handle.get_buffer(rank, self.buffer.shape, torch.uint8) for rank in range(handle.world_size)
        ]
        if buffers[handle.rank].data_ptr() != self.buffer.data_ptr():
            raise RuntimeError("torch maps the buffer at another address than its own")
        return OneShot([buffer.data_ptr() + TWO_SHOT_BYTES for buffer in buffers], handle.rank, self.device)

    def _run_operator(self, name: str, x: Tensor) -> None:
        """Sum x through the symmetric buffer. An operator ends only when no peer still uses this rank's."""
        part = self.buffer[: x.nbytes].view(x.dtype).view(x.shape)
        part.copy_(x)
        getattr(torch.ops.symm_mem, OPERATORS[name])(part, "sum", self._group.group_name)
        x.copy_(part)

    def _wait_for_trial(self) -> None:
        if not self._ends_in_time():
            raise RuntimeError("its trial took too long")

    def _ends_in_time(self) -> bool:
        """Whether the work queued so far ends in time. The kernels spin for their peers with no deadline."""
        deadline = time.monotonic() + TRIAL_SECONDS
        while not torch.cuda.current_stream(self.device).query():
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True


def _suits_operators(x: Tensor) -> bool:
    return x.dtype in OPERATOR_DTYPES and 0 < x.nbytes <= TWO_SHOT_BYTES and x.nbytes % WORD_BYTES == 0


class _Trial:
    """Computes the same sums with a custom all-reduce and over NCCL, on one token and on the most that fit.

    They are sums of small integers, so any order of adding is exact.
    """

    def __init__(
        self,
        device: torch.device,
        plain: AllReduce,
        wait: Callable[[], None],
        width: int,
        max_bytes: int,
        dtype: torch.dtype,
        *,
        seed: int,
    ) -> None:
        self._device = device
        self._plain = plain
        self._wait = wait
        self._dtype = dtype
        self._width = width
        self._most_tokens = max(1, max_bytes // (width * dtype.itemsize))
        self._generator = torch.Generator().manual_seed(seed)
        self._sums: list[Tensor] = []
        self._expected: list[Tensor] = []
        self._norms: list[tuple[InputNorm, Tensor]] = []  # For each sum: its norm, and that norm's output.
        self._fused: list[int] = []  # The indices of the sums whose norms have been computed.

    def prepare(self) -> None:
        """Make every tensor, and NCCL's sums. Allocating later could wait for a kernel that is stuck."""
        weight = torch.linspace(0.5, 1.5, self._width).to(self._device)
        for tokens in (1, self._most_tokens):
            for _ in range(TRIAL_ROUNDS):
                part = torch.randint(-8, 9, (tokens, self._width), generator=self._generator)
                x = part.to(self._device, self._dtype)
                self._sums.append(x)
                self._expected.append(x.clone())
                self._plain(self._expected[-1])()
                self._norms.append((InputNorm(x, weight, TRIAL_EPS, torch.ones_like(x)), torch.zeros_like(x)))

    def compile(self, one_shot: "OneShot") -> None:
        """Compile the kernel, and cut the sums down to the tokens that it takes."""
        from tp_engine.kernels.all_reduce.gpu import MAX_TOKENS

        tokens = slice(MAX_TOKENS)
        self._sums = [x[tokens] for x in self._sums]
        self._expected = [x[tokens] for x in self._expected]
        self._norms = [(norm.of_tokens(tokens), out[tokens]) for norm, out in self._norms]
        if not one_shot.takes(self._sums[0]):
            raise RuntimeError("the model is too wide for it")
        one_shot.compile(*self._norms[0])

    def run(self, all_reduce: Callable[[Tensor], None], fused: "OneShot | None" = None) -> None:
        """Run the custom sums. With `fused`, half of them take the norm too.

        Loading another variant of a kernel waits for the device, so it must not follow one that is stuck.
        This therefore waits after each pair, where the variant may change.
        """
        for index, x in enumerate(self._sums):
            if fused is not None and index // 2 % 2:
                fused.all_reduce_and_norm(*self._norms[index])
                self._fused.append(index)
            else:
                all_reduce(x)
            if index % 2:
                self._wait()

    def compare(self) -> None:
        if not all(map(torch.equal, self._sums, self._expected)):
            raise RuntimeError("its sums differ from NCCL's")
        rounding = max(torch.finfo(self._dtype).eps, 1e-5)
        for index in self._fused:
            norm, out = self._norms[index]
            residual = self._expected[index] + 1
            expected = rms_norm(residual.float(), [self._width], norm.weight, norm.eps)
            if not torch.equal(norm.residual, residual) or not out.float().allclose(expected, rounding):
                raise RuntimeError("its RMSNorm differs from torch's")
