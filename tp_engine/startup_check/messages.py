"""What passes between a rank and the child process that tries its kernels."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tp_engine.declarations.adapters import Adapter
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.stages import Stage
from tp_engine.declarations.weights import Precision
from tp_engine.kernels.backends import Backend
from tp_engine.startup_check.verdicts import Proof


@dataclass(frozen=True)
class Subject:
    """A model whose kernels are to be checked: the arguments of a `Shard`, and its limits."""

    arch: Architecture
    precision: Precision
    limits: Limits
    tp_size: int = 1
    rank: int = 0
    adapters: tuple[Adapter, ...] = ()
    stage: Stage | None = None

    def shard(self, shares_routing: bool = False) -> Shard:
        arguments = (self.arch, self.precision, self.tp_size, self.rank, self.adapters, self.stage)
        return Shard(*arguments, shares_routing=shares_routing)

    def facts(self) -> tuple[object, ...]:
        """What a verdict depends on. Sizes that follow the free memory would make every start a first one."""
        limits = self.limits
        steady = replace(limits, max_seq_len=limits.max_seq_len.bit_length(), state_slots=0)
        adapters = [(adapter.matrices, adapter.replaced) for adapter in self.adapters]
        return self.arch, self.precision, steady, self.tp_size, self.rank, adapters, self.stage


@dataclass(frozen=True)
class Job:
    """The child's orders. Its back end has the selection that is to be proved."""

    subjects: tuple[Subject, ...]
    backend: Backend
    may_time: bool  # Whether to try every implementation of each GEMM, and to time them.
    seed: int = 0
    proved: frozenset[tuple[str, str]] = frozenset()  # (implementation, probe), by an earlier child
    is_frugal: bool = False  # An earlier child ran out of memory.
    runs_in_rank: bool = False  # An earlier child could not open the device.


class Trying(NamedTuple):
    """The child is about to run a probe. If it now dies or hangs, this implementation is to blame."""

    operation: str
    implementation: str
    probe: str


class Faster(NamedTuple):
    """An implementation is clearly faster at one GEMM than the preferred one."""

    gemm: str
    implementation: str


class Timed(NamedTuple):
    """How long an implementation took on a probe. `make gpu-check` ranks the candidates by these."""

    probe: str
    implementation: str
    microseconds: float


class Failed(NamedTuple):
    """The implementation being tried is wrong. The child ends, since its device may be in any state."""

    reason: str


class OutOfMemory(NamedTuple):
    """The check itself needs more memory than there is, which is no fault of an implementation."""


class DeviceIsTaken(NamedTuple):
    """The GPU is in exclusive-process mode, so the child cannot open it beside its rank."""


class Finished(NamedTuple):
    """Every probe has passed."""


Report = Trying | Proof | Faster | Timed | Failed | OutOfMemory | DeviceIsTaken | Finished
