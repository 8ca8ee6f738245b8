"""Assigns each rank its device, and its share of the host's cores and memory."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from mpi4py import MPI

from tp_engine.config import EngineOptions
from tp_engine.distributed.control import Control, together
from tp_engine.engine.connections import Placement
from tp_engine.engine.handshake import Seat
from tp_engine.errors import InputError
from tp_engine.launch.host import cpu_quota, host_memory
from tp_engine.planner.footprint import Device

WHOLE_HOST = Seat()
MIN_SM_MAJOR = 8


def place(
    control: Control,
    options: EngineOptions,
    avoid: Collection[str] = (),
    may_share: bool = True,
    seat: Seat = WHOLE_HOST,
) -> Placement:
    """Choose this rank's device, threads and memory budget. This is a collective call.

    `avoid` holds the UUIDs of GPUs that must not be used. `may_share` lets ranks share a GPU, and `seat` is
    this replica's position among those on the host.
    """
    gpus = together(control, lambda: _usable_gpus(options.device, avoid, seat))
    if not gpus and seat.count > 1:  # The kernels' threads, which start later, inherit this.
        os.sched_setaffinity(0, cores_of(seat, os.sched_getaffinity(0)))
    host = control.comm.Split_type(MPI.COMM_TYPE_SHARED)
    local_rank = host.rank
    core_masks = host.allgather(os.sched_getaffinity(0))
    gpus_of_ranks = host.allgather(list(gpus))
    host.Free()

    threads = _thread_count(local_rank, core_masks, seat.count, is_pinned=not gpus)
    # On a CPU the kernels have threads of their own, which torch's would compete with.
    torch.set_num_threads(threads if gpus else 1)
    # Replicas that start together each work out the whole host's assignment, and take their part of it.
    index, count = (seat.index, seat.count) if seat.memory is None else (0, 1)
    names = together(control, lambda: assign_gpus(gpus_of_ranks * count, may_share))
    name = names[index * len(gpus_of_ranks) + local_rank]
    device = torch.device("cuda", gpus[name]) if gpus else torch.device("cpu")
    sharers = names.count(name)

    # A CUDA context takes memory, so each rank makes its own before any rank measures.
    together(control, lambda: _create_context(device))
    total, free = together(control, lambda: _memory(device))
    limit = options.device_memory or total
    total = min(total, limit) // sharers
    free = min(free, limit) // sharers
    if seat.memory is not None:
        free = min(free, seat.memory // control.size)
    share = Device(
        kind=device.type,
        total=total,
        free=free,
        threads=1 if gpus else threads,
    )
    return Placement(device, name, share)


def assign_gpus(gpus_of_ranks: Sequence[Sequence[str]], may_share: bool) -> list[str]:
    """Assign each rank of one host a GPU that it can see, by UUID, or "cpu" if it sees none.

    An index would not do: Slurm can show each rank a different GPU, and each calls its own number 0.
    """
    users: Counter[str] = Counter()
    names = ["cpu"] * len(gpus_of_ranks)
    # Ranks with the least choice choose first.
    for rank, gpus in sorted(enumerate(gpus_of_ranks), key=lambda entry: len(entry[1])):
        if gpus:
            names[rank] = min(gpus, key=lambda uuid: users[uuid])
            users[names[rank]] += 1
    if not may_share and len(users) < users.total():
        raise InputError(f"This host has {len(users)} usable GPUs for {users.total()} ranks.")
    return names


def cores_of(seat: Seat, cpus: Collection[int]) -> set[int]:
    """Return the CPUs of one replica: a run of neighbouring cores, each with all its hyperthreads.

    If there are more replicas than cores, they share them.
    """
    cores: dict[str, set[int]] = {}
    for cpu in sorted(cpus):
        cores.setdefault(_physical_core(cpu), set()).add(cpu)
    ordered = list(cores.values())
    first = len(ordered) * seat.index // seat.count
    end = len(ordered) * (seat.index + 1) // seat.count
    return set().union(*ordered[first : max(end, first + 1)])


def _usable_gpus(device_option: str, avoid: Collection[str], seat: Seat) -> dict[str, int]:
    """Map the UUID of each usable GPU to its index in this process. It is empty for a rank on the CPU."""
    if device_option == "cpu" or (device_option == "auto" and not torch.cuda.is_available()):
        return {}
    if torch.version.hip:  # It reports AMD's cards as CUDA devices, with capabilities that are NVIDIA's too.
        raise InputError(
            "This torch is a ROCm build, and the GPU kernels run only on NVIDIA's cards. AMD's are not "
            "supported. Use --device cpu."
        )
    gpus = {}
    for index in range(torch.cuda.device_count()):
        uuid = str(torch.cuda.get_device_properties(index).uuid)
        if uuid not in avoid and (seat.gpus is None or uuid in seat.gpus):
            gpus[uuid] = index
    if not gpus:
        raise InputError(
            "torch finds no GPU. Check nvidia-smi and that torch is a CUDA build, or use --device cpu."
        )
    return gpus


def _create_context(device: torch.device) -> None:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device.index)
        if card.major < MIN_SM_MAJOR:
            raise InputError(
                f"The GPU kernels need sm_{MIN_SM_MAJOR}0 (Ampere) or newer, and {card.name} is "
                f"sm_{card.major}{card.minor}. Use --device cpu, or hide the card with CUDA_VISIBLE_DEVICES."
            )
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # An earlier engine in this process may have left memory in torch's cache.


def _memory(device: torch.device) -> tuple[int, int]:
    """Total and free bytes."""
    if device.type == "cpu":
        return host_memory()
    free, total = torch.cuda.mem_get_info(device)
    return total, free


def _thread_count(local_rank: int, core_masks: list[set[int]], replicas: int, is_pinned: bool) -> int:
    """Return one thread for each physical core in this rank's share, unless OMP_NUM_THREADS is set."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit():
        return max(1, int(asked))
    mask = core_masks[local_rank]
    sharers = [other for other in core_masks if other & mask]
    by_cores = len({_physical_core(cpu) for cpu in mask}) // len(sharers)
    if not is_pinned:
        by_cores //= replicas
    by_quota = int(cpu_quota() / (len(core_masks) * replicas))
    return max(1, min(by_cores, by_quota))


def _physical_core(cpu: int) -> str:
    """A name that the hyperthreads of one core have in common."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)
