"""The rank's side of `tp-engine doctor`, which reruns the start-up check uncached. Rank 0 prints the report.

The report is meant to be sent with a bug, so it names no host, user or folder.
"""

import pickle
import platform
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from mpi4py import MPI

from tp_engine.config import EngineOptions
from tp_engine.distributed.control import Control, together
from tp_engine.distributed.transports import Transport
from tp_engine.engine import startup
from tp_engine.engine.connections import Placement, connect_and_measure
from tp_engine.engine.handshake import NOT_KEPT, Fatal, Start, Status
from tp_engine.errors import TpEngineError
from tp_engine.keeper.trial import objection_to_sharing
from tp_engine.kernels.backends import Backend
from tp_engine.kernels.cases.verdict import Check
from tp_engine.kernels.ops import torch_dtype
from tp_engine.launch.placement import place
from tp_engine.launch.rank import crash, join_world
from tp_engine.planner.plan import show_bytes
from tp_engine.startup_check.machine import describe_machine
from tp_engine.startup_check.sample import sample_subject
from tp_engine.startup_check.verdicts import Verdicts, source_digest
from tp_engine.startup_check.world import StartupCheck

ALL_REDUCE_SIZES = (2**10, 2**17)  # float32 elements
TIMED_CALLS = 50


class Doctor:
    """Runs the checks on every rank at once, and remembers whether any has failed."""

    def __init__(self, control: Control) -> None:
        self.control = control
        self.all_passed = True

    def show(self, check: Check) -> None:
        self.all_passed = self.all_passed and check.passed
        if self.control.rank == 0:
            print(check, flush=True)

    def tell(self, message: Status | Fatal) -> None:
        """Report a message that the engine would log.

        A warning counts as a failed check, since it means that something failed and was worked around.
        """
        if isinstance(message, Fatal):
            self.show(Check(False, message.cause))
        elif message.is_warning:
            self.show(Check(False, message.text))
        elif self.control.rank == 0:
            print(f"{'':<6}{message.text}", flush=True)

    def examine(self, options: EngineOptions, start: Start | None) -> StartupCheck:
        """Check the model that `start` describes, or else the sample model's kernels."""
        control = self.control
        library, release = MPI.get_vendor()
        self.show(Check(True, f"MPI: {control.size} ranks on {library} {'.'.join(map(str, release))}"))
        placement = place(control, options)
        backend = startup.backend_of(options, placement)
        self._show_by_rank(together(control, lambda: list(_machine_lines(placement, backend))))

        self._try_keeping_memory(placement.device, options.startup_check_timeout)
        verdicts = Verdicts({}, reads_cache=False)
        if start is None:
            subject = sample_subject(backend)
            dtype = torch_dtype(subject.limits.activation_dtype)
            connections, _ = connect_and_measure(
                control, options, placement, dtype, subject.arch.hidden_size, self.tell
            )
            self._time_all_reduces(connections.transport, placement.device)
            connections.close()
            check = startup.new_check(control, options, verdicts, self.tell)
            check.choose_kernels([subject], backend, placement.name)
        else:
            loaded = startup.load(control, start, placement, self.tell, verdicts)
            self._time_all_reduces(loaded.runner.collectives.transport, placement.device)
            loaded.runner.close()
            check = loaded.check
        self._show_by_rank(list(check.verdict.passed_lines()))
        for gemm, name in check.selection.fastest.items():
            self.show(Check(True, f"{name} is faster than the preferred GEMM at {gemm}"))
        if check.compared_shapes and not check.graphs_objection:
            self.show(
                Check(True, f"graphs: replayed steps equal eager ones at {check.compared_shapes} shapes")
            )
        self.show(Check(True, f"the kernels' check took {max(control.agree(check.verdict.seconds)):.1f} s"))
        return check

    def _try_keeping_memory(self, device: torch.device, timeout: float) -> None:
        """Report whether memory can outlive a rank. The engine works without that, so it is no failure."""
        objection = together(self.control, lambda: objection_to_sharing(device, 0, timeout))
        self._show_by_rank(
            [f"{NOT_KEPT}: {objection}" if objection else "weights and the KV cache can outlive a rank"]
        )

    def _show_by_rank(self, own: list[str]) -> None:
        """Gather every rank's lines and show them. A line that all ranks have is shown once."""
        by_rank = self.control.agree(own)
        for line in dict.fromkeys(line for lines in by_rank for line in lines):
            ranks = [str(rank) for rank, lines in enumerate(by_rank) if line in lines]
            self.show(Check(True, line if len(ranks) == len(by_rank) else f"rank {', '.join(ranks)}: {line}"))

    def _time_all_reduces(self, transport: Transport | None, device: torch.device) -> None:
        """Time all-reduces of a few sizes, without checking their results.

        Connecting has already compared each kind of collective with its true result.
        """
        if transport is None:
            return
        for size in ALL_REDUCE_SIZES:
            x = torch.zeros(size, device=device).view(-1, min(size, 4096))  # Rows, like activations.
            all_reduce = transport.all_reduce(x)
            all_reduce()
            started = time.perf_counter()
            for _ in range(TIMED_CALLS):
                all_reduce()
            torch.get_device_module(device).synchronize()
            microseconds = (time.perf_counter() - started) / TIMED_CALLS * 1e6
            kind = type(transport).__name__
            self.show(Check(True, f"all-reduce of {show_bytes(x.nbytes)} on {kind}: {microseconds:.0f} µs"))


def _machine_lines(placement: Placement, backend: Backend) -> Iterator[str]:
    share = placement.share
    yield f"system: {platform.system()} {platform.release()}, Python {platform.python_version()}"
    yield f"engine source: {source_digest()}"
    for name, fact in describe_machine(backend).items():
        yield f"{name}: {fact}"
    yield f"memory: {show_bytes(share.total)}" + (
        f", threads: {share.threads}" if share.kind == "cpu" else ""
    )


class Orders(NamedTuple):
    """The arguments that the doctor command passes to rank 0 in a pickle file."""

    options: EngineOptions
    start: Start | None  # If a model is given.
    save_selection: Path | None


def main(world_size: int, orders_file: Path) -> int:
    control = join_world(world_size)
    orders = Orders(
        *control.comm.bcast(pickle.loads(orders_file.read_bytes()) if control.rank == 0 else None)
    )
    doctor = Doctor(control)
    try:
        check = doctor.examine(orders.options, orders.start)
    except TpEngineError as error:
        doctor.show(Check(False, str(error)))
        return 1
    except Exception:  # The other ranks would wait for this one for ever.
        crash(control.rank)
    if orders.save_selection and control.rank == 0:
        orders.save_selection.write_bytes(msgspec.json.format(msgspec.json.encode(check.selection)) + b"\n")
    return 0 if doctor.all_passed else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), Path(sys.argv[2])))
