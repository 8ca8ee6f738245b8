"""Chooses the collectives' library (NCCL, gloo or MPI), connects the ranks, and tests the connections."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import torch

from tp_engine.config import EngineOptions
from tp_engine.declarations.stages import WorldShape
from tp_engine.distributed.control import Control, together
from tp_engine.distributed.links import Links
from tp_engine.distributed.transports import MpiTransport, StagedTransport, TorchTransport, Transport
from tp_engine.engine.handshake import Fatal, PeerAccessError, Status
from tp_engine.errors import EngineError
from tp_engine.planner.footprint import Device
from tp_engine.startup_check.collectives import deadline, objection_to_collectives

NO_PEER_ACCESS = "NCCL_P2P_DISABLE"
EXIT_DELAY_SECONDS = 3  # Time for the front to read the error before a hung rank exits.

Tell = Callable[[Status | Fatal], None]  # Sends the front a message. Only the leader's arrive.


@dataclass(frozen=True)
class Placement:
    """The device that a rank runs on, and its share of that device's memory and threads."""

    device: torch.device
    name: str  # The GPU's UUID, or "cpu".
    share: Device


class Connections(NamedTuple):
    """A rank's channels for tensors: collectives within its stage, and links between stages."""

    transport: Transport | None = None  # Within its stage, unless it is alone there.
    links: Links | None = None  # To the other stages, if there are any.

    def close(self) -> None:
        for connection in (self.transport, self.links):
            if connection is not None:
                connection.close()


def connect_and_measure(
    control: Control,
    options: EngineOptions,
    placement: Placement,
    dtype: torch.dtype,
    hidden_size: int,
    tell: Tell,
) -> tuple[Connections, Device]:
    """Connect the ranks, test the collectives, and measure the GPU memory that they take.

    It returns the connections, and this rank's share with that memory recorded. Every rank must call this at
    once. `dtype` and `hidden_size` are those of the activations.
    """
    if control.size == 1:
        return Connections(), placement.share
    device = placement.device
    names = control.agree(placement.name)
    if device.type == "cpu":
        return _first_that_works(control, options, names, torch.empty(0, dtype=dtype), tell), placement.share

    free_before = _free_bytes(control, device)
    connections = _first_that_works(control, options, names, torch.empty(0, dtype=dtype, device=device), tell)
    wants_one_shot = options.collectives == "auto" and not options.disable_custom_all_reduce
    if wants_one_shot and _may_use_peer_access() and isinstance(connections.transport, TorchTransport):
        tell(Status(connections.transport.try_one_shot(control, device, dtype, hidden_size)))
    taken = max(0, free_before - _free_bytes(control, device))
    return connections, replace(placement.share, collectives=taken // names.count(placement.name))


def libraries_to_try(choice: str, on_gpu: bool, gpus_are_shared: bool) -> list[str]:
    """The collectives' implementations in order of preference, or only the one that the user has chosen."""
    if choice != "auto":
        return [choice]
    return ["torch", "mpi"] if on_gpu and not gpus_are_shared else ["mpi", "torch"]


def connect(control: Control, library: str, device: torch.device, gpus_are_shared: bool) -> Transport:
    """A transport for the whole world. `library` is "mpi", or "torch" for NCCL or gloo."""
    if library == "torch":
        return TorchTransport(control.comm, device, gpus_are_shared)
    return StagedTransport(control.comm) if device.type == "cuda" else MpiTransport(control.comm)


def uses_peer_access(library: str, on_gpu: bool, gpus_are_shared: bool) -> bool:
    """Whether GPUs write to each other's memory. On some PCIe machines that hangs, or loses the writes."""
    is_nccl = library == "torch" and on_gpu
    return is_nccl and not gpus_are_shared and _may_use_peer_access()


def _may_use_peer_access() -> bool:
    return os.environ.get(NO_PEER_ACCESS) != "1"


def _first_that_works(
    control: Control, options: EngineOptions, names: list[str], like: torch.Tensor, tell: Tell
) -> Connections:
    """Connect with the first library whose collectives give right results on every rank.

    `names` has each rank's `Placement.name`. `like` has the device and dtype of the activations.
    """
    on_gpu = like.device.type == "cuda"
    gpus_are_shared = on_gpu and len(set(names)) < len(names)
    shape = WorldShape.of(control.size, options.pp_size)

    def connect_stages(library: str) -> Connections:
        world = connect(control, library, like.device, gpus_are_shared)
        if shape.pp_size == 1:
            return Connections(world)
        within_stage = world.split(shape.tp_size) if shape.tp_size > 1 else None
        return Connections(within_stage, Links(control.comm, world, shape.tp_size))

    def try_library(library: str) -> Connections | str:
        """Return working connections over this library, or a description of what went wrong."""
        name = "MPI" if library == "mpi" else "NCCL" if on_gpu else "gloo"
        may_blame_peers = uses_peer_access(library, on_gpu, gpus_are_shared)

        def give_up() -> None:
            hang = f"{name}'s first collectives did not end in {options.startup_check_timeout:g} s"
            advice = "On several hosts, check that each reaches the others on any port."
            _exit_with(
                _peer_access_error(hang) if may_blame_peers else EngineError(f"{hang}. {advice}"), tell
            )

        with deadline(options.startup_check_timeout, give_up):
            connections = together(control, lambda: connect_stages(library))
            own = together(
                control, lambda: objection_to_collectives(*connections, control.rank, shape.tp_size, like)
            )
            objection = next(filter(None, control.agree(own)), None)
        if objection is None:
            return connections
        connections.close()
        if may_blame_peers:
            raise _peer_access_error(f"over {name}, {objection}")
        return f"over {name}, {objection}"

    failures: list[str] = []
    for library in libraries_to_try(options.collectives, on_gpu, gpus_are_shared):
        outcome = try_library(library)
        if isinstance(outcome, Connections):
            for failure in failures:
                tell(
                    Status(
                        f"start-up check: {failure}. The ranks use slower collectives instead",
                        is_warning=True,
                    )
                )
            return outcome
        failures.append(outcome)
    raise EngineError(
        f"The ranks cannot exchange tensors rightly, so the engine does not start: {'; '.join(failures)}."
    )


def _peer_access_error(symptom: str) -> PeerAccessError:
    return PeerAccessError(
        f"The GPUs cannot exchange tensors: {symptom}. The usual cause is broken peer access over PCIe, "
        f"which {NO_PEER_ACCESS}=1 avoids."
    )


def _exit_with(error: EngineError, tell: Tell) -> NoReturn:
    """End a rank that is stuck in a collective. Every other rank is stuck too, or waits for this one."""
    tell(Fatal.of(error))
    time.sleep(EXIT_DELAY_SECONDS)
    os._exit(error.exit_status)


def _free_bytes(control: Control, device: torch.device) -> int:
    """The GPU's free memory, after every rank (some may share this GPU) has emptied torch's cache."""
    together(control, torch.cuda.empty_cache)
    free, _ = together(control, lambda: torch.cuda.mem_get_info(device))
    return free
